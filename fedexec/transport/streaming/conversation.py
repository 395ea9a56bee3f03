"""The coordinator's end of one stream: requests, and the replies that answer them."""

from __future__ import annotations

import dataclasses
import itertools
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from absl import logging

from fedexec.concurrency import cancellation
from fedexec.display import printable
from fedexec.errors import FedexecError, PolicyError, facts
from fedexec.transport import wire_errors
from fedexec.transport.streaming.encoding import ArgumentCache
from fedexec.transport.streaming.framing import Link, Received
from fedexec.transport.streaming.merge_window import PlaceInWindow
from fedexec.transport.streaming.protocol_pb2 import Hello, Message

REMINDER_SECONDS = 60.0
_MOST_DIGESTS = 2**14


@dataclasses.dataclass
class Traffic:
    """What one call exchanged with one worker."""

    round_trips: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    seconds: float = 0.0
    # Whether the latest request is still without its answer.
    unanswered: bool = False
    # Whether the connection ended before that answer, and what trouble the worker had reported.
    interrupted: bool = False
    distress: str = ""
    # Whether each column that the worker has read as numbers holds dates.
    dated: dict[str, bool] = dataclasses.field(default_factory=dict)
    # Set for each attempt by the default stack, which merges the workers' results in order.
    place: PlaceInWindow | None = None


def remind(worker: str, started: float) -> None:
    logging.warning("Still waiting for worker %s after %.0f s.", worker, time.monotonic() - started)


class Conversation:
    """Executors at the worker live only as long as the conversation that made them."""

    def __init__(self, link: Link, hello: Hello, name: Callable[[], str]) -> None:
        """The worker's `name` changes if another turns out to have the same certificate."""
        self.link, self.hello, self._name = link, hello, name
        self.sent_computations: set[bytes] = set()
        self.sent_arguments = ArgumentCache(hello.dataset_bytes, hello.array_bytes)
        self.catalogue_version = ""
        self._ids = itertools.count(1)
        self._lock = threading.Lock()
        self._waiting: dict[int, tuple[queue.SimpleQueue, Traffic]] = {}
        self._ended: FedexecError | None = None

    def note_sent(self, digests: set[bytes]) -> None:
        """A computation that has been forgotten is merely sent again."""
        if len(self.sent_computations) >= _MOST_DIGESTS:
            self.sent_computations = set()
        self.sent_computations |= digests

    def new_id(self) -> int:
        return next(self._ids)

    def request(self, message: Message, blobs: Sequence[Any], traffic: Traffic) -> Received:
        """Blocks until the reply comes, the conversation ends or the call is cancelled."""
        answer: queue.SimpleQueue = queue.SimpleQueue()
        self.link.check_size(sum(map(len, blobs)))
        message.id = self.new_id()
        if (place := traffic.place) and message.HasField("batch"):
            message.hold_over = place.window.most_bytes(place.index)
        # Kept until the reply, so that all the workers of an attempt get one copy of the model.
        copy = self.link.pack(blobs, place and place.window)
        with self._lock:
            self._waiting[message.id] = answer, traffic
            traffic.distress, traffic.unanswered = "", True
            if self._ended is not None:
                answer.put(self._ended)
        try:
            with cancellation.current().calling(lambda: answer.put(cancellation.Cancelled())):
                traffic.bytes_sent += self.link.send(message, blobs, copy=copy)
                reply = self._wait(answer, traffic)
                if place and isinstance(reply, Received) and reply.message.waiting_bytes:
                    reply = self._fetch(reply.message, place, answer, traffic)
        finally:
            del copy  # An error's traceback would hold on to it.
            with self._lock:
                del self._waiting[message.id]
        if not isinstance(reply, Received) or reply.message.HasField("error"):
            self.link.withdraw(message.id)
        if isinstance(reply, cancellation.Cancelled):
            self._cancel(message)
            raise reply
        if isinstance(reply, FedexecError):
            raise type(reply)(facts(reply).message, worker=self._name())
        traffic.bytes_received += reply.size
        traffic.dated.update(reply.message.dated)
        traffic.unanswered = False
        if reply.refusal is not None:
            self._cancel(message)  # Or the rest of the reply would still be sent.
            raise PolicyError(facts(reply.refusal).message, worker=self._name())
        if reply.message.HasField("error"):
            raise wire_errors.from_proto(reply.message.error, self._name())
        return reply

    def _fetch(
        self, notice: Message, place: PlaceInWindow, answer: queue.SimpleQueue, traffic: Traffic
    ) -> Any:
        """The worker has done its part, so until its turn it is neither late nor slow."""
        place.window.when_due(place.index, notice.waiting_bytes, lambda: answer.put(None))
        if (reply := answer.get()) is not None:
            return reply
        traffic.unanswered = True
        self.link.send(Message(id=notice.id, fetch=True), urgent=True)
        return self._wait(answer, traffic)

    def _cancel(self, message: Message) -> None:
        self.link.send(Message(id=message.id, cancel=True), urgent=True)

    def _wait(self, answer: queue.SimpleQueue, traffic: Traffic) -> Any:
        started = time.monotonic()
        traffic.round_trips += 1
        try:
            while True:
                try:
                    return answer.get(timeout=REMINDER_SECONDS)
                except queue.Empty:
                    remind(self._name(), started)
        finally:
            traffic.seconds += time.monotonic() - started

    def deliver(self, received: Received) -> None:
        """A reply that nobody is waiting for belongs to an abandoned attempt, and is dropped."""
        message = received.message
        self.catalogue_version = message.catalogue_version or self.catalogue_version
        with self._lock:
            waiting = self._waiting.get(message.id)
            if waiting is not None and message.HasField("distress"):
                waiting[1].distress = printable(message.distress, keep="")
            elif waiting is not None:
                waiting[1].unanswered = False
                waiting[0].put(received)
            elif not message.id and message.error.kind == "ComputationError":
                # The worker can no longer read this stream, and says why.
                for answer, _ in self._waiting.values():
                    answer.put(received)

    def end(self, error: FedexecError) -> None:
        with self._lock:
            self._ended = self._ended or error
            for answer, traffic in self._waiting.values():
                traffic.interrupted = True
                answer.put(self._ended)
