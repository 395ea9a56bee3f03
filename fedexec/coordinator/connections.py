"""Gets a federation its connections: by dialling workers, or by waiting for them to dial."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import grpc

from fedexec.coordinator.connect_options import Options
from fedexec.errors import ArgumentError, WorkerUnavailableError
from fedexec.executors.remote import connection_class
from fedexec.pki.certificates import COORDINATOR
from fedexec.pki.folders import MemberFolder
from fedexec.transport.channels import addresses
from fedexec.transport.channels.endpoints import Endpoint, endpoint_of
from fedexec.transport.connection import Connection
from fedexec.transport.dial_out.lines import AtHub, Via
from fedexec.transport.dial_out.listener import Listener
from fedexec.transport.dial_out.route import Route


class Connections:
    """Connections to distinct workers, which have answered unless `min_clients` excuses them."""

    def __init__(
        self, endpoints: Sequence[Endpoint], options: Options, routes: contextlib.ExitStack
    ) -> None:
        """Takes over `routes`, which closes what the endpoints rest on."""
        self.options, self._routes = options, routes.pop_all()
        kind = connection_class(options.rpc_mode)
        namesakes: dict[str, set[str]] = {}
        self.workers: list[Connection] = [
            kind(endpoint, options.timeout, options.limits, namesakes) for endpoint in endpoints
        ]
        try:
            self._wait()
            self._check_distinct()
        except BaseException:
            self.close()
            raise

    @classmethod
    def dial(cls, targets: Sequence[str | grpc.Channel], options: Options) -> Connections:
        _check_targets(targets, options)
        with contextlib.ExitStack() as routes:
            return cls(_endpoints(targets, options, _credentials(options), routes), options, routes)

    @classmethod
    def listen(
        cls, address: str, workers: int, options: Options, dial: Sequence[str | grpc.Channel] = ()
    ) -> Connections:
        if not isinstance(address, str) or addresses.is_unix(address):
            raise ArgumentError(f"Listen on HOST:PORT, as in 0.0.0.0:8470, not on {address!r}.")
        addresses.check(address, options.insecure or options.certs is not None)
        if isinstance(workers, bool) or not isinstance(workers, int) or workers < 1:
            raise ArgumentError(f"workers is how many to wait for, from 1, not {workers!r}.")
        if address in dial:
            raise ArgumentError(f"dial lists {address}, where we listen. List workers' addresses.")
        if options.via is not None and not dial:
            raise ArgumentError("via is for the workers in dial. Name some, or leave it out.")
        _check_targets(dial, options, others=workers)
        credentials = _credentials(options)
        with contextlib.ExitStack() as routes:
            dialled = _endpoints(dial, options, credentials, routes)
            routes.callback((listener := Listener(address, workers, credentials)).close)
            connections = cls([*dialled, *listener.slots], options, routes)
        # Aggregates are merged in this order, which must not depend on who dialled first.
        connections.workers.sort(key=lambda worker: worker.name)
        return connections

    def close(self) -> None:
        for worker in self.workers:
            worker.begin_closing()
        for worker in self.workers:
            worker.close()
        self._routes.close()

    def _wait(self) -> None:
        started, failures = time.monotonic(), []
        for worker in self.workers:
            try:
                worker.wait_until_alive(started)
            except WorkerUnavailableError as error:
                if self.options.min_clients is None:
                    raise
                failures.append(error)
        if len(failures) == len(self.workers):
            raise failures[0]
        for failure in failures:
            warnings.warn(f"{failure} It joins when it answers.", RuntimeWarning, stacklevel=6)

    def _check_distinct(self) -> None:
        instances: dict[str, Connection] = {}
        names: dict[str, Connection] = {}
        for worker in self.workers:
            twin = instances.setdefault(worker.hello.instance or worker.address, worker)
            if twin is not worker:
                raise ArgumentError(
                    f"{twin.address} and {worker.address} are the same worker. List it once."
                )
            if (twin := names.setdefault(worker.name, worker)) is not worker:
                raise ArgumentError(
                    f"The workers at {twin.address} and {worker.address} are both called "
                    f"{worker.name!r}. Start one with another --name."
                )


def as_targets(workers: Any, argument: str = "workers", least: int = 1) -> list[str | grpc.Channel]:
    if isinstance(workers, (str, grpc.Channel)):
        workers = [workers]
    targets = list(workers) if isinstance(workers, Iterable) else [workers]
    if len(targets) < least or not all(isinstance(each, (str, grpc.Channel)) for each in targets):
        raise ArgumentError(
            f"{argument} must be a list of addresses or grpc.Channels, such as cluster.addresses "
            f'or ["clinic-a:8470"], but is {workers!r}.'
        )
    return targets


def _check_targets(
    targets: Sequence[str | grpc.Channel], options: Options, others: int = 0
) -> None:
    count = len(targets) + others
    options.limits.check("workers", count, "The number of workers")
    for index, target in enumerate(targets):
        if not isinstance(target, str) and options.certs is not None:
            raise ArgumentError("certs cannot secure a grpc.Channel. Pass its address instead.")
        if isinstance(target, str) and options.via is None:
            addresses.check(target, options.insecure or options.certs is not None)
        if target in targets[:index]:
            raise ArgumentError(f"The worker {target} is listed twice. List it once.")


def _endpoints(
    targets: Sequence[Any],
    options: Options,
    credentials: MemberFolder | None,
    routes: contextlib.ExitStack,
) -> list[Endpoint]:
    if options.via is None or credentials is None:
        return [endpoint_of(target, credentials) for target in targets]
    routes.callback((via := Via(Route.to_hub(options.via, "via"), credentials)).close)
    return [AtHub(via, name) for name in targets]


def _credentials(options: Options) -> MemberFolder | None:
    if options.certs is None:
        return None
    credentials = MemberFolder(options.certs, COORDINATOR)
    if warning := credentials.current().own.expiry_warning():
        warnings.warn(warning, RuntimeWarning, stacklevel=5)
    return credentials
