"""Messages over a pair of byte streams, the same at both ends whichever dialled.

A frame's first byte is its kind. A small message is one frame. A larger one is a start frame with
its id and the sizes of its parts, and then the parts in chunks. Heartbeats and urgent messages go
between those chunks, so they never wait for a model to be sent.
"""

from __future__ import annotations

import collections
import dataclasses
import struct
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import psutil
from google.protobuf.message import DecodeError

from fedexec.aligned import aligned_bytes
from fedexec.errors import PolicyError
from fedexec.limits import Limits
from fedexec.transport.protocol_pb2 import Message

PROTOCOL_VERSION = 1
# How long a worker waits for a silent coordinator, unless its limits say otherwise.
IDLE_SECONDS = 120
SERVICE, METHOD = "fedexec.v1.Worker", "Converse"
# Any frame counts as a sign of life, so on a slow network a chunk must not take long.
NETWORK_CHUNK_BYTES = 2**17
LOCAL_CHUNK_BYTES = 2**20

HEARTBEAT, WHOLE, START, CHUNK, ABANDON = (bytes([kind]) for kind in range(5))
_ALWAYS_FITS = 2**28
# Only a start frame can be longer than a chunk. This one would announce eight million parts.
_LONGEST_FRAME = 2**26
_BYTES_PER_PART = 512


class ProtocolError(Exception):
    """The other end sent something that makes no sense."""


@dataclasses.dataclass
class Received:
    """A message, or with `refusal` just the id of one that was too large to take."""

    message: Message
    blobs: Sequence[np.ndarray] = ()
    size: int = 0
    refusal: PolicyError | None = None


class Link:
    def __init__(self, limits: Limits) -> None:
        self.heartbeat_seconds = 1.0
        self.chunk_bytes = NETWORK_CHUNK_BYTES
        self.last_heard = time.monotonic()
        self._limits = limits
        self._changed = threading.Condition()
        self._urgent: collections.deque[bytes] = collections.deque()
        self._queue: collections.deque[tuple[int, Iterator[bytes]]] = collections.deque()
        self._closed = False

    def send(self, message: Message, blobs: Sequence[Any] = (), *, urgent: bool = False) -> int:
        """Queues a message and returns its size. The blobs must not change until they are sent."""
        parts = [memoryview(part) for part in (message.SerializeToString(), *blobs)]
        with self._changed:
            if urgent:
                self._urgent.append(WHOLE + parts[0])
            elif not self._closed:
                self._queue.append((message.id, self._frames(message.id, parts)))
            self._changed.notify()
        return sum(map(len, parts))

    def withdraw(self, message_id: int) -> None:
        """Drops what has not been sent of a message."""
        with self._changed:
            if self._queue and self._queue[0][0] == message_id:
                self._urgent.append(ABANDON)
            self._queue = collections.deque(item for item in self._queue if item[0] != message_id)
            self._changed.notify()

    def close(self, *, flush: bool = False) -> None:
        with self._changed:
            self._closed = True
            if not flush:
                self._queue.clear()
            self._changed.notify()

    def outgoing(self) -> Iterator[bytes]:
        """The frames to write. It blocks until there is one, and ends with `close`."""
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._urgent or self._queue or self._closed, self.heartbeat_seconds
                )
                if self._urgent:
                    frame = self._urgent.popleft()
                elif self._queue:
                    if not (frame := next(self._queue[0][1], b"")):
                        self._queue.popleft()
                        continue
                elif self._closed:
                    return
                else:
                    frame = HEARTBEAT
            yield frame

    def _frames(self, message_id: int, parts: Sequence[memoryview]) -> Iterator[bytes]:
        size = self.chunk_bytes
        if len(parts) == 1 and len(parts[0]) <= size:
            yield WHOLE + parts[0]
            return
        yield START + struct.pack(f"<{1 + len(parts)}Q", message_id, *map(len, parts))
        for part in parts:
            for start in range(0, len(part), size):
                yield CHUNK + part[start : start + size]

    def incoming(self, frames: Iterable[bytes]) -> Iterator[Received]:
        """The messages in a stream of frames. Raises `ProtocolError`."""
        assembly: _Assembly | None = None
        for frame in frames:
            self.last_heard = time.monotonic()
            kind, body = frame[:1], memoryview(frame)[1:]
            if len(frame) > _LONGEST_FRAME:
                raise ProtocolError("a frame that is too long")
            if kind == WHOLE:
                yield Received(_parse(body), size=len(body))
            elif kind == START and assembly is None and len(body) >= 16 and len(body) % 8 == 0:
                message_id, *sizes = struct.unpack(f"<{len(body) // 8}Q", body)
                refusal = self._refusal(sizes)
                assembly = _Assembly(sizes, keep=refusal is None)
                if refusal is not None:
                    yield Received(Message(id=message_id), refusal=refusal)
            elif kind == CHUNK and assembly is not None:
                assembly.add(body)
                if assembly.complete:
                    if assembly.parts:
                        yield assembly.take()
                    assembly = None
            elif kind == ABANDON:
                assembly = None
            elif kind != HEARTBEAT:
                raise ProtocolError("a frame of an unexpected kind")

    def check_size(self, size: int) -> None:
        self._limits.check("value_bytes", size, "The size of a message in bytes")

    def _refusal(self, sizes: Sequence[int]) -> PolicyError | None:
        try:
            self.check_size(size := sum(sizes))
        except PolicyError as error:
            return error
        needed = size + _BYTES_PER_PART * len(sizes)
        if needed > _ALWAYS_FITS and needed > psutil.virtual_memory().available:
            return PolicyError(
                f"A message of {size:,} bytes does not fit in the receiver's free memory. Send "
                "less at once, or give it more."
            )
        return None


class _Assembly:
    """A message whose chunks are arriving."""

    def __init__(self, sizes: Sequence[int], keep: bool) -> None:
        if not all(sizes):
            raise ProtocolError("a message with an empty part")
        self._sizes = sizes
        self.parts = [aligned_bytes(size) for size in sizes] if keep else []
        self._index = self._filled = 0

    @property
    def complete(self) -> bool:
        return self._index == len(self._sizes)

    def add(self, chunk: memoryview) -> None:
        end = self._filled + len(chunk)
        if end > self._sizes[self._index]:
            raise ProtocolError("a chunk past the end of its part")
        if self.parts:
            self.parts[self._index][self._filled : end] = np.frombuffer(chunk, np.uint8)
        self._filled = end
        if end == self._sizes[self._index]:
            self._index, self._filled = self._index + 1, 0

    def take(self) -> Received:
        return Received(_parse(self.parts[0].tobytes()), self.parts[1:], sum(self._sizes))


def _parse(serialized: bytes | memoryview) -> Message:
    try:
        return Message.FromString(bytes(serialized))
    except DecodeError:
        raise ProtocolError("a message that cannot be parsed") from None
