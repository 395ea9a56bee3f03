"""One call, from routing to its result, through whatever reruns that takes."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any, Callable

from google.protobuf.message import DecodeError

from fedexec.cancellation import Cancellation, Cancelled
from fedexec.coordinator.attendance import Attendance
from fedexec.coordinator.options import Options
from fedexec.coordinator.recording import Recording
from fedexec.coordinator.reports import CallReport
from fedexec.coordinator.roster import Roster
from fedexec.coordinator.routing import find_route
from fedexec.coordinator.stack import build_stack
from fedexec.errors import (
    ArgumentError,
    DeadlineExceededError,
    FedexecError,
    UnknownClientError,
    WorkerUnavailableError,
)
from fedexec.executors.eager import EagerTFExecutor
from fedexec.executors.spare_threads import finish, start_thread
from fedexec.limits import TOO_DEEP, Limits
from fedexec.transport.connection import Connection
from fedexec.transport.conversation import Traffic

MOST_RERUNS = 3


class Call:
    """A lost worker is cured by running it all again, so every aggregate has the same clients."""

    def __init__(
        self,
        recording: Recording,
        roster: Roster,
        server: EagerTFExecutor,
        options: Options,
        limits: Limits,
    ) -> None:
        self._recording, self._roster, self._server = recording, roster, server
        self._options, self._limits = options, limits
        self._started = time.monotonic()
        self._traffic: dict[Connection, Traffic] = collections.defaultdict(Traffic)
        self._attendance = Attendance(
            self._started, options.min_clients, needs_all=recording.returns_client_values
        )
        self._late: list[Connection] = []
        self._reruns = 0

    def run(self) -> Any:
        while True:
            self._late = []
            try:
                with self._deadline():
                    result = self._run_until_answered()
            except DeadlineExceededError as error:
                if self._options.min_clients is None or not self._late:
                    raise
                self._count_rerun(error)
                self._attendance.do_without(self._late, error)
            else:
                self._attendance.warn()
                return result

    def _run_until_answered(self) -> Any:
        self._choose_workers()
        while True:
            try:
                return self._attempt()
            except WorkerUnavailableError as error:
                self._count_rerun(error)
                self._choose_workers()
                # One partition silences many workers, each noticed at a moment of its own. Finding
                # them all now costs one rerun instead of one for each.
                self._roster.call_the_roll({w: self._traffic[w] for w in self._attendance.workers})
                self._choose_workers()
            except UnknownClientError as error:  # The client may have moved to another worker.
                tried = self._attendance.chosen
                self._roster.refresh()
                self._choose_workers()
                if self._attendance.chosen == tried:
                    raise
                self._count_rerun(error)
            except DeadlineExceededError as error:  # The worker's own limit.
                self._late = [w for w in self._attendance.workers if w.name == error.worker]
                raise

    def _count_rerun(self, error: FedexecError) -> None:
        self._reruns += 1
        if self._reruns > MOST_RERUNS:
            if isinstance(error, WorkerUnavailableError):
                error._message += (
                    f" The call lost a worker {self._reruns} times, so it may be what ends it: see "
                    "the worker's log, and its memory."
                )
            raise error

    def _choose_workers(self) -> None:
        self._forget_questions()
        if self._recording.uses_clients:
            default = self._options.default_num_clients
            count = default if self._recording.clients is None else self._recording.clients
            self._limits.check("clients", count or 0, "The number of clients")
            self._attendance.take(find_route(self._recording, self._roster, default))

    def _forget_questions(self) -> None:
        """Requests that were withdrawn because another worker failed do not make a worker late."""
        for traffic in self._traffic.values():
            traffic.unanswered = False

    def _attempt(self) -> Any:
        route, chosen = self._attendance.route, self._attendance.chosen
        included = [index for index, worker in enumerate(chosen) if worker]
        positions = collections.defaultdict(list)
        for position, index in enumerate(included):
            positions[chosen[index]].append(position)
        groups = {
            worker: positions[worker] for worker in self._roster.workers if worker in positions
        }

        def edit(members: list[Any]) -> list[Any]:
            members = route.for_workers(members)
            return [members[index] for index in included]

        stack = build_stack(self._server, groups, self._traffic)
        try:
            return finish(self._recording.run(stack, edit))
        except FedexecError as error:
            if error._position is not None:
                error._position = included[error._position]
                if route.ids is not None:
                    error.client_id = error.client_id or route.ids[error._position]
            raise
        except DecodeError:  # How protobuf refuses to copy a type that is nested too deeply.
            raise ArgumentError(TOO_DEEP) from None
        finally:
            stack.close()

    @contextlib.contextmanager
    def _deadline(self) -> Iterator[None]:
        """Raises `DeadlineExceededError`, with the workers that are to blame in `_late`."""
        seconds = min(
            self._options.deadline or self._limits.call_seconds, self._limits.call_seconds
        )
        stop, ended, passed = Cancellation(), threading.Event(), threading.Event()

        def expire() -> None:
            passed.set()
            stop.cancel()

        start_thread(lambda: _unless_in_time(ended, seconds, expire))
        try:
            with stop.applied():
                yield
        except Cancelled:
            if not passed.is_set():
                raise
            workers = self._attendance.workers
            self._late = [w for w in workers if self._traffic[w].unanswered or not w.alive]
            names = [worker.name for worker in self._late]
            setting = "deadline" if seconds == self._options.deadline else "limit call_seconds"
            raise DeadlineExceededError(
                f"The call was stopped at its {setting} of {seconds:g} s"
                f"{', waiting for ' + ', '.join(names) if names else ''}. If it only needs longer, "
                "raise that in connect.",
                worker=names[0] if names else None,
            ) from None
        finally:
            ended.set()

    def report(self) -> CallReport:
        attendance = self._attendance
        dropped, counts = attendance.dropped, collections.Counter(attendance.chosen)
        workers = {}
        for worker in self._roster.workers:
            lost = worker in attendance.lost
            if lost or worker in self._traffic:
                own = [i for i in dropped if lost and worker in attendance.route.candidates[i]]
                traffic = self._traffic[worker]
                workers[worker.name] = CallReport(
                    seconds=traffic.seconds,
                    round_trips=traffic.round_trips,
                    bytes_sent=traffic.bytes_sent,
                    bytes_received=traffic.bytes_received,
                    clients=counts[worker],
                    dropped=[attendance.label(index) for index in own],
                )
        return CallReport(
            seconds=time.monotonic() - self._started,
            round_trips=max((each.round_trips for each in workers.values()), default=0),
            bytes_sent=sum(each.bytes_sent for each in workers.values()),
            bytes_received=sum(each.bytes_received for each in workers.values()),
            clients=len(attendance.chosen) - len(dropped),
            dropped=[attendance.label(index) for index in dropped],
            workers=workers,
        )


def _unless_in_time(ended: threading.Event, seconds: float, expire: Callable[[], None]) -> None:
    if not ended.wait(min(float(seconds), threading.TIMEOUT_MAX)):
        expire()
