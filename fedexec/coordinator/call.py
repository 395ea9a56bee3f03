"""One call, from routing to its result, through whatever reruns that takes."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedexec.cancellation import Cancellation, Cancelled
from fedexec.coordinator.options import Options
from fedexec.coordinator.recording import Recording
from fedexec.coordinator.reports import CallReport
from fedexec.coordinator.roster import Roster
from fedexec.coordinator.routing import Route, find_route
from fedexec.coordinator.stack import build_stack
from fedexec.errors import (
    DeadlineExceededError,
    FedexecError,
    UnknownClientError,
    WorkerUnavailableError,
)
from fedexec.executors.eager import EagerTFExecutor
from fedexec.executors.threads import finish
from fedexec.limits import Limits
from fedexec.transport.connection import Connection
from fedexec.transport.conversation import Traffic

MOST_RERUNS = 3
Lost = Mapping[Connection, FedexecError]


class Call:
    """A lost worker is cured by running the whole call again, so all aggregates cover the same clients."""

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
        self._route = Route([])
        self._chosen: Sequence[Connection | None] = []
        self._lost: dict[Connection, FedexecError] = {}
        self._reruns = 0

    def run(self) -> Any:
        while True:
            try:
                with self._deadline():
                    result = self._run_until_answered()
            except DeadlineExceededError as error:
                late = [worker for worker, traffic in self._traffic.items() if traffic.unanswered]
                if self._options.min_clients is None or not late:
                    raise
                self._lost.update(dict.fromkeys(late, error))
                self._count_rerun(error)
                continue
            if self._lost:
                self._warn()
            return result

    def _run_until_answered(self) -> Any:
        while True:
            if self._recording.uses_clients:
                self._choose_workers()
            try:
                return self._attempt()
            except WorkerUnavailableError as error:
                self._count_rerun(error)
            except UnknownClientError as error:  # A worker no longer has what it told us.
                self._roster.refresh()
                self._count_rerun(error)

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
        """Waits for the workers that are needed, and does without those that the options allow."""
        self._limits.check("clients", self._recording.clients or 0, "The number of clients")
        self._route = find_route(self._recording, self._roster, self._options.default_num_clients)
        needed = {worker for workers in self._distinct_candidates() for worker in workers}
        # A worker that was given up on before this call began is not waited for again.
        long_gone = {
            worker: worker.unavailable()
            for worker in needed
            if (worker.down_since or self._started) + worker.timeout <= self._started
        }
        with contextlib.suppress(FedexecError):
            self._assign({**long_gone, **self._lost})
            self._lost.update(long_gone)
        while True:
            self._chosen, already = self._assign(self._lost), len(self._lost)
            for worker in dict.fromkeys(filter(None, self._chosen)):
                try:
                    worker.wait_until_alive(self._started)
                except WorkerUnavailableError as error:
                    self._lost[worker] = error
            if len(self._lost) == already:
                return

    def _distinct_candidates(self) -> Sequence[Sequence[Connection]]:
        return self._route.candidates[:1] if self._route.anywhere else self._route.candidates

    def _assign(self, lost: Lost) -> list[Connection | None]:
        """Raises a lost worker's error unless the call may go on without it."""
        route, least = self._route, self._options.min_clients
        chosen = route.assign(lost)
        if route.anywhere and least is None and chosen != route.assign(()):
            raise next(iter(lost.values()))
        if None not in chosen:
            return chosen
        error = lost[route.candidates[chosen.index(None)][0]]
        if least is None:
            raise error
        left = len({self._label(index) for index, worker in enumerate(chosen) if worker})
        if self._recording.returns_client_values:
            reason = "A call that returns a value for each client cannot drop any."
        elif left < least:
            reason = f"That leaves {left} distinct clients, and min_clients is {least}."
        else:
            return chosen
        raise type(error)(f"{error._message} {reason}", worker=error.worker)

    def _attempt(self) -> Any:
        included = [index for index, worker in enumerate(self._chosen) if worker]
        positions = collections.defaultdict(list)
        for position, index in enumerate(included):
            positions[self._chosen[index]].append(position)
        groups = {
            worker: positions[worker] for worker in self._roster.workers if worker in positions
        }
        for traffic in self._traffic.values():
            traffic.unanswered = False

        def edit(members: list[Any]) -> list[Any]:
            members = self._route.for_workers(members)
            return [members[index] for index in included]

        stack = build_stack(self._server, groups, self._traffic)
        try:
            return finish(self._recording.run(stack, edit))
        except FedexecError as error:
            if error._position is not None:
                error._position = included[error._position]
                if self._route.ids is not None:
                    error.client_id = error.client_id or self._route.ids[error._position]
            raise
        finally:
            stack.close()

    @contextlib.contextmanager
    def _deadline(self) -> Iterator[None]:
        seconds = min(
            self._options.deadline or self._limits.call_seconds, self._limits.call_seconds
        )
        stop, passed = Cancellation(), threading.Event()
        timer = threading.Timer(seconds, lambda: (passed.set(), stop.cancel()))
        timer.daemon = True
        timer.start()
        try:
            with stop.applied():
                yield
        except Cancelled:
            if not passed.is_set():
                raise
            late = [worker.name for worker, traffic in self._traffic.items() if traffic.unanswered]
            setting = "deadline" if seconds == self._options.deadline else "limit call_seconds"
            raise DeadlineExceededError(
                f"The call was stopped at its {setting} of {seconds:g} s"
                f"{', waiting for ' + ', '.join(late) if late else ''}. If it only needs longer, "
                "raise that in connect.",
                worker=late[0] if late else None,
            ) from None
        finally:
            timer.cancel()
            timer.join()

    def _label(self, index: int) -> str | int:
        return index if self._route.ids is None else self._route.ids[index]

    def _warn(self) -> None:
        dropped = self._chosen.count(None)
        outcome = f"{dropped} of {len(self._chosen)} clients were dropped (see last_call.dropped)"
        causes = " ".join(dict.fromkeys(error._message for error in self._lost.values()))
        warnings.warn(
            f"The call finished without {', '.join(worker.name for worker in self._lost)}: "
            f"{outcome if dropped else 'other workers ran all the clients'}. {causes}",
            RuntimeWarning,
            stacklevel=1,
        )

    def report(self) -> CallReport:
        dropped = [index for index, worker in enumerate(self._chosen) if worker is None]
        counts = collections.Counter(self._chosen)
        workers = {}
        for worker in self._roster.workers:
            if worker in self._traffic or worker in self._lost:
                t = self._traffic[worker]
                own = [self._label(i) for i in dropped if worker in self._route.candidates[i]]
                workers[worker.name] = CallReport(
                    t.seconds, t.round_trips, t.bytes_sent, t.bytes_received, counts[worker], own
                )
        return CallReport(
            seconds=time.monotonic() - self._started,
            round_trips=max((each.round_trips for each in workers.values()), default=0),
            bytes_sent=sum(each.bytes_sent for each in workers.values()),
            bytes_received=sum(each.bytes_received for each in workers.values()),
            clients=len(self._chosen) - len(dropped),
            dropped=[self._label(index) for index in dropped],
            workers=workers,
        )
