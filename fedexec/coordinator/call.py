"""One call, from routing to its result, through whatever reruns that takes."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError

from fedexec.concurrency import alarms
from fedexec.concurrency.cancellation import Cancellation, Cancelled
from fedexec.concurrency.threads import finish
from fedexec.coordinator.assignment import Assignment
from fedexec.coordinator.catalogue import MOST_RERUNS, Catalogue
from fedexec.coordinator.connect_options import Options
from fedexec.coordinator.recording import Recording
from fedexec.coordinator.reports import CallReport
from fedexec.coordinator.routing import find_route
from fedexec.data.convert import dates
from fedexec.errors import (
    ArgumentError,
    DeadlineExceededError,
    FedexecError,
    UnknownClientError,
    WorkerUnavailableError,
    facts,
)
from fedexec.executors.eager import EagerTFExecutor
from fedexec.executors.stack import build_stack
from fedexec.executors.strategies.latecomers import Latecomers
from fedexec.limits import TOO_DEEP
from fedexec.transport.connection import Connection
from fedexec.transport.streaming.conversation import Traffic


class Call:
    """A lost worker is cured by running it all again, so every aggregate has the same clients.

    So is a late one, unless the running attempt can leave it behind.
    """

    def __init__(
        self, recording: Recording, catalogue: Catalogue, server: EagerTFExecutor, options: Options
    ) -> None:
        self._recording, self._catalogue, self._server = recording, catalogue, server
        self._options, self._limits = options, options.limits
        self._started = time.monotonic()
        self._traffic: dict[Connection, Traffic] = collections.defaultdict(Traffic)
        self._assignment = Assignment(
            self._started, options.min_clients, needs_all=recording.returns_client_values
        )
        self._late: list[Connection] = []
        self._reruns = 0
        # The latest attempt's workers, in the order of their groups.
        self._running: tuple[list[Connection], Latecomers] = [], Latecomers()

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
                self._assignment.do_without(self._late, error)
            else:
                self._assignment.warn()
                return result

    def _run_until_answered(self) -> Any:
        self._choose_workers()
        while True:
            try:
                return self._attempt()
            except WorkerUnavailableError as error:
                self._count_rerun(error)
                self._note_losses()
                self._choose_workers()
                # One partition silences many workers, each noticed at a moment of its own. Finding
                # them all now costs one rerun instead of one for each.
                self._catalogue.check_alive({w: self._traffic[w] for w in self._assignment.workers})
                self._choose_workers()
            except UnknownClientError as error:  # The client may have moved to another worker.
                tried = self._assignment.chosen
                self._catalogue.refresh()
                self._choose_workers()
                if self._assignment.chosen == tried:
                    if (lookup := self._assignment.route.lookup) and lookup.doubt:
                        facts(error).message += f" {lookup.doubt}"
                    raise
                self._count_rerun(error)
            except DeadlineExceededError as error:  # The worker's own limit.
                self._late = [w for w in self._assignment.workers if w.name == error.worker]
                raise

    def _note_losses(self) -> None:
        for worker in self._assignment.workers:
            traffic = self._traffic[worker]
            if traffic.unanswered and (traffic.interrupted or not worker.alive):
                self._assignment.note_loss(worker, traffic.distress)

    def _count_rerun(self, error: FedexecError) -> None:
        self._reruns += 1
        if self._reruns > MOST_RERUNS:
            facts(error).is_outage = False
            if isinstance(error, WorkerUnavailableError):
                facts(error).message += (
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
            strangers = self._catalogue.never_answered()
            self._assignment.take(find_route(self._recording, self._catalogue, default))
            if self._catalogue.never_answered() != strangers:  # It was not known what they hold.
                self._choose_workers()

    def _forget_questions(self) -> None:
        """Requests that were withdrawn because another worker failed do not make a worker late."""
        for traffic in self._traffic.values():
            traffic.unanswered = traffic.interrupted = False

    def _attempt(self) -> Any:
        route, chosen = self._assignment.route, self._assignment.chosen
        included = [index for index, worker in enumerate(chosen) if worker]
        positions = collections.defaultdict(list)
        for position, index in enumerate(included):
            positions[chosen[index]].append(position)
        groups = {
            worker: positions[worker] for worker in self._catalogue.workers if worker in positions
        }

        def edit(members: list[Any]) -> list[Any]:
            members = route.for_workers(members)
            return [members[index] for index in included]

        # What a late worker's clients have saved is void only under the new version of a rerun.
        latecomers = Latecomers(
            self._options.min_clients is not None
            and not any(function.saves_state for function in self._recording.functions)
        )
        self._running = list(groups), latecomers
        stack = build_stack(self._server, groups, self._traffic, latecomers)
        try:
            result, dated = finish(self._recording.run(stack, edit)), dict[str, bool]()
            for worker in groups:
                if worker not in self._assignment.lost:
                    dates.require_alike(dated, self._traffic[worker].dated)
            return result
        except FedexecError as error:
            if (failed := facts(error).position) is not None:
                facts(error).position = included[failed]
                if route.ids is not None:
                    error.client_id = error.client_id or route.ids[included[failed]]
            # Its frames are in a cycle with it, and hold the totals that did arrive.
            traceback.clear_frames(error.__traceback__)
            raise
        except DecodeError:  # How protobuf refuses to copy what is nested too deeply.
            raise ArgumentError(
                f"{TOO_DEEP} If it is federated computations that are nested too deeply, call the "
                "inner ones one after another, or join them in one tff.tensorflow.computation."
            ) from None
        finally:
            stack.close()

    @contextlib.contextmanager
    def _deadline(self) -> Iterator[None]:
        """Raises `DeadlineExceededError`, with the workers that are to blame in `_late`."""
        seconds = min(
            self._options.deadline or self._limits.call_seconds, self._limits.call_seconds
        )
        stop, passed = Cancellation(), threading.Event()

        def expire() -> bool:
            if self._leave_late_behind(seconds):
                return True
            passed.set()
            stop.cancel()
            return False

        try:
            with alarms.after(seconds, expire), stop.applied():
                yield
        except Cancelled:
            if not passed.is_set():
                raise
            self._late, error = self._find_late(seconds)
            raise error from None

    def _find_late(self, seconds: float) -> tuple[list[Connection], DeadlineExceededError]:
        late = [w for w in self._assignment.workers if self._traffic[w].unanswered or not w.alive]
        late.sort(key=lambda worker: worker.alive)  # The error names one that is away, if any is.
        names = [worker.name for worker in late]
        setting = "deadline" if seconds == self._options.deadline else "limit call_seconds"
        error = DeadlineExceededError(
            f"The call was stopped at its {setting} of {seconds:g} s"
            f"{', waiting for ' + ', '.join(names) if names else ''}. If it only needs longer, "
            "raise that in connect.",
            worker=names[0] if names else None,
        )
        facts(error).is_outage = any(not worker.alive for worker in late)
        return late, error

    def _leave_late_behind(self, seconds: float) -> bool:
        """On the alarm's thread. It stands for a rerun, and counts as one."""
        workers, latecomers = self._running
        if not latecomers.is_open or self._reruns >= MOST_RERUNS:
            return False
        late, error = self._find_late(seconds)

        def agree() -> bool:
            self._reruns += (agreed := self._assignment.drop_only(late, error))
            return agreed

        groups = [group for group, worker in enumerate(workers) if worker in late]
        return len(groups) == len(late) and latecomers.leave_behind(groups, agree)

    def report(self) -> CallReport:
        assignment = self._assignment
        dropped, counts = assignment.dropped, collections.Counter(assignment.chosen)
        workers = {}
        for worker in self._catalogue.workers:
            lost = worker in assignment.lost
            if lost or worker in self._traffic:
                own = [i for i in dropped if lost and worker in assignment.route.candidates[i]]
                traffic = self._traffic[worker]
                workers[worker.name] = CallReport(
                    seconds=traffic.seconds,
                    round_trips=traffic.round_trips,
                    bytes_sent=traffic.bytes_sent,
                    bytes_received=traffic.bytes_received,
                    clients=counts[worker],
                    dropped=[assignment.label(index) for index in own],
                )
        return CallReport(
            seconds=time.monotonic() - self._started,
            round_trips=max((each.round_trips for each in workers.values()), default=0),
            bytes_sent=sum(each.bytes_sent for each in workers.values()),
            bytes_received=sum(each.bytes_received for each in workers.values()),
            clients=len(assignment.chosen) - len(dropped),
            dropped=[assignment.label(index) for index in dropped],
            workers=workers,
        )
