"""Runs a worker as a process, from binding its port to its last call."""

from __future__ import annotations

import concurrent.futures
import gc
import hashlib
import json
import os
import shlex
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

import grpc
from absl import flags, logging
from grpc_health.v1 import health, health_pb2_grpc

from fedexec.compat import for_workers
from fedexec.data.data_options import person_column
from fedexec.display import printable
from fedexec.errors import ArgumentError
from fedexec.policy.guard import Guard, Setup
from fedexec.policy.rules import WHO_IS_A_PERSON, Policy, PolicyFile
from fedexec.transport.channels import addresses, tls
from fedexec.transport.channels.addresses import PrivateSocket
from fedexec.transport.dial_out.joining import Joining
from fedexec.transport.streaming import framing
from fedexec.worker import state_folders
from fedexec.worker.records import Metrics, Records
from fedexec.worker.worker_options import WorkerOptions

if TYPE_CHECKING:
    from fedexec.worker.runtime import Runtime

# Under the 30 seconds that Kubernetes allows by default.
GRACE_SECONDS = 25.0
_RELEASE_MEMORY_AFTER_SECONDS = 10.0
_LAST_WORDS_SECONDS = 1.0
_DAY = 24 * 60 * 60
# Who a person is, in each table.
_People = dict[str | None, str | None]


def serve(options: WorkerOptions, *, cluster_name: str | None = None) -> NoReturn:
    """Serves until SIGTERM or SIGINT. `cluster_name` is given by the cluster that started us."""
    signals: list[int] = []  # A handler that took a lock could deadlock.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signals.append(received))
    worker = _Worker(options, cluster_name)
    while not signals:
        time.sleep(0.1)
        worker.tend()
    worker.drain()
    sys.stdout.flush()
    os._exit(0)  # Python would wait for any kernel that is still running.


class _Worker:
    def __init__(self, options: WorkerOptions, cluster_name: str | None) -> None:
        people = _people(options)
        knows_people = _knows_people(options, people, in_cluster=cluster_name is not None)
        options = state_folders.with_state(options)
        self._guard, metrics = Guard(_setup(options, knows_people)), Metrics()
        policy = PolicyFile(options.policy, knows_callers=True, closed=options.closed).current()
        records = Records(options.audit_log, metrics)
        limits = options.limits()
        # Every stream and every plain request holds a thread. They start only when needed.
        threads = 2 * limits.coordinators + limits.running_calls + limits.waiting_calls
        self._server = grpc.server(
            concurrent.futures.ThreadPoolExecutor(threads),
            options=[
                *addresses.MESSAGE_SIZE_OPTIONS,
                ("grpc.so_reuseport", 0),
                addresses.stuck_write_option(limits.idle_seconds or framing.IDLE_SECONDS),
            ],
        )
        credentials = self._guard.credentials
        certified = credentials.current().own.certificate.name if credentials else None
        name = options.name or cluster_name or ""
        if options.join:
            name = _joining_name(options, certified)
        self._private = PrivateSocket() if options.join else None
        address = self._bind(options)

        # Only now, so that a mistake above is reported without waiting for TensorFlow.
        gc.disable()  # Until `tune_process`: imports leave little garbage among much else.
        for_workers.import_tff()
        from fedexec.graphs.speed import speedups
        from fedexec.worker import process
        from fedexec.worker.runtime import Runtime
        from fedexec.worker.streaming_service import StreamingService
        from fedexec.worker.tff_service import TffService

        flags.FLAGS.mark_as_parsed()  # Or the log would open with a complaint.
        logging.use_absl_handler()
        # A cluster's output reaches its user, who wants no line for each call.
        logging.set_verbosity(logging.WARNING if cluster_name else logging.INFO)
        process.tune_process(options.cores)
        self._release_memory, self._released, self._next_warning = process.release_memory, 0.0, 0.0
        _warn_of_other_data(options)
        # Replicas have names of their own, and must call their clients the same.
        known_as = None if options.shared else cluster_name or certified
        self._runtime: Runtime = Runtime(
            options, self._guard, records, trusted=cluster_name is not None, known_as=known_as
        )
        for speedup, reason in speedups.probe_all().items():
            logging.info("The speed-up of %s is off: %s.", speedup, reason)
        self._streaming = StreamingService(self._runtime, name)
        self._tff = TffService(self._runtime)
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self._server.add_generic_rpc_handlers([self._streaming.handler(), self._tff.handler()])
        self._stopping = threading.Event()
        self._serve_metrics(metrics, options)
        self._warn_of_expiry()
        for line in _terms(options, policy, people):
            logging.info("%s", printable(line, keep=""))
        process.on_crash(self._last_words)
        self._server.start()
        self._joining = self._private and Joining(
            options.routes, name, credentials, self._private.path, limits.coordinators
        )
        joined = [f"joining {text}" for text in options.join]
        print(*joined or [f"listening on {address}"], sep="\n", flush=True)

    def tend(self) -> None:
        calls = self._runtime.calls
        calls.enforce_deadlines()
        calls.watch_memory()
        self._streaming.drop_silent_coordinators()
        self._tff.drop_idle_sessions()
        self._warn_of_expiry()
        quiet_since = time.monotonic() - _RELEASE_MEMORY_AFTER_SECONDS
        if calls.idle and self._released < calls.last_ended < quiet_since:
            self._release_memory()
            self._released = calls.last_ended

    def drain(self) -> None:
        self._stopping.set()
        self._health.enter_graceful_shutdown()
        if self._joining:
            self._joining.leave()
        # The port closes first, so that a coordinator that is turned away waits for our successor.
        stopped, end = self._server.stop(GRACE_SECONDS), time.monotonic() + GRACE_SECONDS
        self._runtime.calls.drain(GRACE_SECONDS, self._streaming.has_open_calls)
        self._streaming.say_goodbye()
        stopped.wait(max(1, end - time.monotonic()))
        if self._joining and self._private:
            self._joining.flush(max(1, end - time.monotonic()))
            self._private.close()

    def _last_words(self) -> None:
        self._runtime.calls.report_crash()
        self._streaming.say_goodbye()
        self._server.stop(_LAST_WORDS_SECONDS).wait(_LAST_WORDS_SECONDS)
        if self._joining:
            self._joining.flush(_LAST_WORDS_SECONDS)

    def _bind(self, options: WorkerOptions) -> str:
        host = self._private.address if self._private else options.host
        if addresses.is_unix(host):
            address = host
            with socket.socket(socket.AF_UNIX) as probe:  # gRPC would take a live socket over.
                if probe.connect_ex(host.removeprefix("unix:")) == 0:
                    raise ArgumentError(f"Another process is listening on {host}. Choose another.")
        else:
            host = f"[{host}]" if ":" in host and not host.startswith("[") else host
            address = f"{host}:{options.port}"
        try:
            if self._guard.credentials is None:
                port = self._server.add_insecure_port(address)
            else:
                port = self._server.add_secure_port(
                    address, tls.for_server(self._guard.credentials)
                )
        except RuntimeError:
            raise ArgumentError(
                f"Cannot listen on {address}: the port is taken, or the host is not this "
                "machine's. Choose another --port, or --port 0 for any free one."
            ) from None
        return address if addresses.is_unix(host) else f"{host}:{port}"

    def _serve_metrics(self, metrics: Metrics, options: WorkerOptions) -> None:
        if options.metrics_port is None:
            return
        runtime = self._runtime
        metrics.watch("running_calls", "Calls that are running", lambda: runtime.calls.load[0])
        metrics.watch("waiting_calls", "Calls that await a turn", lambda: runtime.calls.load[1])
        metrics.watch("coordinators", "Open streams", self._streaming.count_coordinators)
        metrics.watch("clients", "Clients whose data is here", runtime.count_clients)
        metrics.watch_budget(self._guard.balance)
        metrics.serve(options.metrics_port, self._stopping)

    def _warn_of_expiry(self) -> None:
        if self._guard.credentials is not None and time.time() > self._next_warning:
            self._next_warning = time.time() + _DAY
            if warning := self._guard.credentials.current().own.expiry_warning():
                logging.warning("%s", warning)


def _people(options: WorkerOptions) -> _People:
    from fedexec.data.sources.choose import dictionary_files  # It loads Arrow.

    files = dictionary_files(options)  # It checks --data, so a mistyped path gets no state folder.
    return {file.first.table: file.first.person for file in files} or {None: options.person}


def _knows_people(options: WorkerOptions, people: _People, *, in_cluster: bool) -> bool:
    """A closed worker has to. In a cluster with one table, each row is a person by default."""
    if all(people.values()) or (in_cluster and len(people) == 1) or not options.has_data:
        return True
    if options.closed:
        raise ArgumentError(
            f"The site's rules count people, so say who a person is. {WHO_IS_A_PERSON}. A "
            'dictionary\'s "person" does the same. For data that needs no rules, pass '
            "--unrestricted."
        )
    return False


def _warn_of_other_data(options: WorkerOptions) -> None:
    last = options.closed and options.state_dir and state_folders.last_data_set(options.state_dir)
    if last and last != state_folders.data_set(options):
        logging.warning(
            "This --state-dir last served %r. Its approvals and its ledger now hold for this "
            "worker's data. Unless that has only moved, give it a folder of its own.",
            last,
        )


def _terms(options: WorkerOptions, policy: Policy, people: _People) -> Iterator[str]:
    """What the operator is told at the start."""
    if options.has_data or options.allow_read or options.has_rules:
        rules = policy.model_dump(mode="json", exclude_defaults=True)
        kind = "closed" if options.closed else "unrestricted"
        yield f"This worker is {kind}. Its rules: {json.dumps(rules) if rules else 'none'}"
    for table, person in people.items():
        each = "Each" if table is None else f"In the table {table!r}, each"
        if column := person_column(person):
            yield f"{each} ID in the column {column!r} is one person"
        elif person:
            # In a dictionary, these words name a column if there is one.
            yield f"{each} {person} is one person" + ", unless a column has that name" * (
                options.person is None
            )
    if options.audit_log is not None:
        yield f"Its audit log is {options.audit_log}"
    if options.state_dir is not None:
        yield f"Its state is in {options.state_dir}"
        if policy.approved is not None:
            command = f"fedexec review list --state-dir {shlex.quote(options.state_dir)}"
            yield f"To see what waits for approval: {command}"


def _setup(options: WorkerOptions, knows_people: bool) -> Setup:
    return Setup(
        certs=options.certs,
        policy=options.policy,
        state_dir=options.state_dir,
        routes=tuple(options.routes),
        closed=options.closed,
        knows_people=knows_people,
        is_replica=options.shared,
        has_data=options.has_data,
        has_dictionary=bool(options.dictionary),
        shares_schema=options.shares_schema,
        exports_datasets=options.allow_dataset_export or not (options.has_data or options.closed),
    )


def _joining_name(options: WorkerOptions, certified: str | None) -> str:
    """A coordinator knows a returning worker by this, so it should survive a restart."""
    if options.name not in (None, certified) and any(route.is_hub for route in options.routes):
        raise ArgumentError(
            f"A hub knows a worker by its certificate, which is for {certified!r}. Drop --name, or "
            f"get a certificate for {options.name!r}."
        )
    if name := options.name or certified:
        return name
    source = options.data or options.loader or "".join(options.dictionary) or str(os.getpid())
    return f"{socket.gethostname()}-{hashlib.sha256(os.fsencode(source)).hexdigest()[:6]}"
