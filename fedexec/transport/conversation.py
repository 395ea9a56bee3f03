"""The coordinator's end of one stream: requests, and the replies that answer them."""

from __future__ import annotations

import dataclasses
import itertools
import queue
import threading
import time
from collections.abc import Sequence
from typing import Any

from absl import logging

from fedexec import cancellation
from fedexec.errors import FedexecError, PolicyError
from fedexec.transport import wire_errors
from fedexec.transport.kept import KeptDatasets
from fedexec.transport.link import Link, Received
from fedexec.transport.protocol_pb2 import Hello, Message

REMINDER_SECONDS = 60.0


@dataclasses.dataclass
class Traffic:
    """What one call exchanged with one worker."""

    round_trips: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    seconds: float = 0.0
    # Whether the latest request is still without its answer.
    unanswered: bool = False


def remind(worker: str, started: float) -> None:
    logging.warning("Still waiting for worker %s after %.0f s.", worker, time.monotonic() - started)


class Conversation:
    """Executors at the worker live only as long as the conversation that made them."""

    def __init__(self, link: Link, hello: Hello, name: str) -> None:
        self.link, self.hello, self.name = link, hello, name
        self.sent_computations: set[bytes] = set()
        self.sent_datasets = KeptDatasets(hello.dataset_bytes)
        self.catalogue_version = ""
        self._ids = itertools.count(1)
        self._lock = threading.Lock()
        self._waiting: dict[int, queue.SimpleQueue] = {}
        self._ended: FedexecError | None = None

    def new_id(self) -> int:
        return next(self._ids)

    def request(self, message: Message, blobs: Sequence[Any], traffic: Traffic) -> Received:
        """Blocks until the reply comes, the conversation ends or the call is cancelled."""
        self.link.check_size(sum(map(len, blobs)))
        message.id = self.new_id()
        answer: queue.SimpleQueue = queue.SimpleQueue()
        with self._lock:
            self._waiting[message.id] = answer
            if self._ended is not None:
                answer.put(self._ended)
        started, traffic.unanswered = time.monotonic(), True
        try:
            with cancellation.current().calling(lambda: answer.put(cancellation.Cancelled())):
                traffic.bytes_sent += self.link.send(message, blobs)
                traffic.round_trips += 1
                reply = self._wait(answer, started)
        finally:
            traffic.seconds += time.monotonic() - started
            with self._lock:
                del self._waiting[message.id]
        if not isinstance(reply, Received) or reply.message.HasField("error"):
            self.link.withdraw(message.id)
        if isinstance(reply, cancellation.Cancelled):
            self._cancel(message)
            raise reply
        if isinstance(reply, FedexecError):
            raise type(reply)(reply._message, worker=self.name)
        traffic.bytes_received += reply.size
        traffic.unanswered = False
        if reply.refusal is not None:
            self._cancel(message)  # Or the rest of the reply would still be sent.
            raise PolicyError(reply.refusal._message, worker=self.name)
        if reply.message.HasField("error"):
            raise wire_errors.from_proto(reply.message.error, self.name)
        return reply

    def _cancel(self, message: Message) -> None:
        self.link.send(Message(id=message.id, cancel=True), urgent=True)

    def _wait(self, answer: queue.SimpleQueue, started: float) -> Any:
        while True:
            try:
                return answer.get(timeout=REMINDER_SECONDS)
            except queue.Empty:
                remind(self.name, started)

    def deliver(self, received: Received) -> None:
        """A reply that nobody is waiting for belongs to an abandoned attempt, and is dropped."""
        self.catalogue_version = received.message.catalogue_version or self.catalogue_version
        with self._lock:
            if (answer := self._waiting.get(received.message.id)) is not None:
                answer.put(received)

    def end(self, error: FedexecError) -> None:
        with self._lock:
            self._ended = self._ended or error
            for answer in self._waiting.values():
                answer.put(error)
