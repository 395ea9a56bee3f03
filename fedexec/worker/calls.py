"""Admits a worker's calls, and sees to it that they end."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator

import psutil
from absl import logging

from fedexec.concurrency.cancellation import Cancellation, Cancelled
from fedexec.errors import DeadlineExceededError, WorkerUnavailableError
from fedexec.language.caches import Caches
from fedexec.limits import Limits
from fedexec.machine import free_memory

# TensorFlow cannot stop a running kernel. After this long, only ending the process does.
STOP_SECONDS = 60.0
EXIT_STUCK = 70
# A call is suspect once it has taken this many times the memory that is still free.
_MOST_TIMES_FREE = 3
# One turn in this many is kept for coordinators that have none, since a call may take hours.
_KEPT_FREE = 8


@dataclasses.dataclass(eq=False)
class _Call:
    coordinator: Hashable
    stop: Cancellation
    warn: Callable[[str], object]
    started: float = 0.0
    stopped: float | None = None
    overdue: bool = False
    # The worker's size when the call was first seen running alone.
    memory_before: int | None = None


class Calls:
    def __init__(self, limits: Limits) -> None:
        self.last_ended = time.monotonic()
        self._limits, self._caches = limits, Caches(limits)
        self._changed = threading.Condition()
        self._running: set[_Call] = set()
        # The coordinator that has gone longest without a turn comes first.
        self._waiting: dict[Hashable, collections.deque[_Call]] = {}
        self._draining = False

    @property
    def idle(self) -> bool:
        return not self._running

    @property
    def load(self) -> tuple[int, int]:
        """How many calls are running, and how many are waiting."""
        return len(self._running), sum(map(len, list(self._waiting.values())))

    @contextlib.contextmanager
    def admitted(
        self, coordinator: Hashable, stop: Cancellation, warn: Callable[[str], object] = bool
    ) -> Iterator[None]:
        """Waits for a turn, and runs the block under `stop`. Refuses if too many are waiting.

        `warn` tells the call's coordinator that the call may be about to end the worker.
        """
        call = _Call(coordinator, stop, warn)
        try:
            with stop.calling(self._notify), self._changed:
                self._waiting.setdefault(coordinator, collections.deque()).append(call)
                self._hand_out_turns()
                if call not in self._running:
                    self._check_room_to_wait(coordinator)
                self._changed.wait_for(lambda: stop.cancelled or call in self._running)
            with stop.applied(), self._caches.applied():
                stop.check()
                yield
        except Cancelled:
            if not call.overdue:
                raise
            raise DeadlineExceededError(
                f"The call ran past the limit call_seconds of {self._limits.call_seconds}. Raise "
                "it with the worker's --limit call_seconds=N."
            ) from None
        finally:
            self._end(call)

    def _hand_out_turns(self) -> None:
        """Each goes to the coordinator that has the fewest."""
        while self._waiting:
            held = collections.Counter(call.coordinator for call in self._running)
            coordinator, most = min(self._waiting, key=held.__getitem__), self._limits.running_calls
            if len(self._running) >= most - (most // _KEPT_FREE if held[coordinator] else 0):
                return
            call = self._waiting[coordinator].popleft()
            call.started = time.monotonic()
            self._running.add(call)
            self._send_to_back(coordinator)
            self._changed.notify_all()

    def _check_room_to_wait(self, coordinator: Hashable) -> None:
        """Another's backlog does not keep out a coordinator's first call."""
        lengths, own = list(map(len, self._waiting.values())), len(self._waiting[coordinator])
        if own > 1 or own == max(lengths):
            self._limits.check("waiting_calls", sum(lengths), "The number of waiting calls")

    def _end(self, call: _Call) -> None:
        with self._changed:
            if call in self._running:
                self._running.remove(call)
            else:
                self._waiting[call.coordinator].remove(call)
            self._send_to_back(call.coordinator)
            self.last_ended = time.monotonic()
            self._hand_out_turns()

    def _send_to_back(self, coordinator: Hashable) -> None:
        if calls := self._waiting.pop(coordinator, None):
            self._waiting[coordinator] = calls

    def enforce_deadlines(self) -> None:
        now = time.monotonic()
        with self._changed:
            running = list(self._running)
        for call in running:
            if now - call.started > self._limits.call_seconds:
                call.overdue = True
                call.stop.cancel()
            if call.stop.cancelled:
                call.stopped = call.stopped or now
                if now - call.stopped > STOP_SECONDS:
                    logging.error("A cancelled call will not stop, so the worker exits to end it.")
                    os._exit(EXIT_STUCK)

    def watch_memory(self) -> None:
        """The kernel gives no warning before it kills, so the sign must be sent beforehand."""
        if (call := self._only_call()) is not None:
            size = psutil.Process().memory_info().rss
            call.memory_before = call.memory_before or size
            if size - call.memory_before > _MOST_TIMES_FREE * free_memory():
                call.memory_before = size
                call.warn("was lost after this call had taken most of its free memory")
                logging.warning("A call has taken most of the free memory.")

    def report_crash(self) -> None:
        if (call := self._only_call()) is not None:
            call.warn("crashed while it ran this call")

    def _only_call(self) -> _Call | None:
        """Among several, none can be blamed. It takes no lock, which a crashed thread may hold."""
        running = list(self._running)
        return running[0] if len(running) == 1 else None

    def check_open(self) -> None:
        """For a call's first request. The later ones of a call are let in during a drain too."""
        if self._draining:
            raise WorkerUnavailableError("The worker is shutting down.")

    def drain(self, seconds: float, between_requests: Callable[[], bool] = bool) -> None:
        """Takes no new calls, and waits for those that were taken."""
        self._draining = True
        logging.warning("Shutting down: running calls have %g s to finish.", seconds)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and (
            self._running or self._waiting or between_requests()
        ):
            time.sleep(0.02)

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()
