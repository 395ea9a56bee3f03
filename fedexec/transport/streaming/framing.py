"""Messages over a pair of byte streams, the same at both ends whichever dialled.

A frame's first byte is its kind. A small message is one frame. A larger one is a start frame with
its id and the sizes of its parts, and then the parts in chunks. Heartbeats and urgent messages go
between those chunks, so they never wait for a model to be sent. Within a `LocalCluster` the parts
after the first go through shared memory instead.
"""

from __future__ import annotations

import collections
import dataclasses
import errno
import struct
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from fedexec._version import __version__
from fedexec.errors import PolicyError
from fedexec.limits import Limits
from fedexec.machine import free_memory
from fedexec.tensor_memory import aligned_bytes, tend_spares
from fedexec.transport.channels.addresses import OF_OWN_CLUSTERS
from fedexec.transport.streaming import shared_memory
from fedexec.transport.streaming.protocol_pb2 import Hello, Message

PROTOCOL_VERSION = 2
# How long a worker waits for a silent coordinator, unless its limits say otherwise.
IDLE_SECONDS = 120
SERVICE, METHOD = "fedexec.v1.Worker", "Converse"
# Any frame counts as a sign of life, so on a slow network a chunk must not take long.
NETWORK_CHUNK_BYTES = 2**17
LOCAL_CHUNK_BYTES = 2**20

HEARTBEAT, WHOLE, START, CHUNK, ABANDON = (bytes([kind]) for kind in range(5))
# Below this, asking for the free memory would cost a message too much.
_ALWAYS_FITS = 2**24
# Only a start frame can be longer than a chunk. This one would announce eight million parts.
_LONGEST_FRAME = 2**26
_BYTES_PER_PART = 512


def mismatch(peer: Hello) -> str | None:
    """Why the other end cannot be spoken to, if it has another version of the protocol."""
    if peer.protocol == PROTOCOL_VERSION:
        return None
    return (
        f"it runs fedexec {peer.version[:40]!r} with protocol {peer.protocol}, and this is fedexec "
        f"{__version__!r} with protocol {PROTOCOL_VERSION}. Install one version at both ends"
    )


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
    """One end of a stream. `address` is the worker's, at either end."""

    def __init__(self, limits: Limits, address: str = "") -> None:
        self.heartbeat_seconds = 1.0
        self.chunk_bytes = NETWORK_CHUNK_BYTES
        self.last_heard = time.monotonic()
        self._limits = limits
        self._changed = threading.Condition()
        self._urgent: collections.deque[bytes] = collections.deque()
        self._queue: collections.deque[tuple[int, Iterator[bytes]]] = collections.deque()
        self._closed = False
        is_near = shared_memory.AVAILABLE and address in OF_OWN_CLUSTERS
        self._peer = shared_memory.LocalPeer() if is_near else None
        # By the id of a batch: the size above which its result must wait, and then that result.
        self._hold_over: dict[int, int] = {}
        self._held: dict[int, list[memoryview]] = {}

    def send(
        self,
        message: Message,
        blobs: Sequence[Any] = (),
        *,
        urgent: bool = False,
        copy: shared_memory.SharedCopy | None = None,
    ) -> int:
        """Queues a message and returns its size. The blobs must not change until they are sent."""
        if self._peer and message.HasField("hello") and (probe := self._peer.probe()):
            message.hello.probe.CopyFrom(probe)
        parts = [memoryview(part) for part in (message.SerializeToString(), *blobs)]
        size = sum(map(len, parts))
        with self._changed:
            if urgent:
                self._urgent.append(WHOLE + parts[0])
                self._changed.notify()
                return size
            if size > self._hold_over.pop(message.id, size) and message.HasField("result"):
                self._held[message.id] = parts
                parts = [memoryview(Message(id=message.id, waiting_bytes=size).SerializeToString())]
        self._enqueue(message.id, parts, copy)
        return size

    def pack(self, blobs: Sequence[Any], call: object = None) -> shared_memory.SharedCopy | None:
        """Copies blobs into shared memory, if they are to go that way."""
        return self._peer.pack(blobs, call) if self._peer else None

    def _enqueue(
        self,
        message_id: int,
        parts: Sequence[memoryview],
        copy: shared_memory.SharedCopy | None = None,
    ) -> None:
        if len(parts[0]) < _LONGEST_FRAME // 2 and (copy := copy or self.pack(parts[1:])):
            frames = self._shared_frame(parts[0], copy)
        else:
            frames = self._frames(message_id, parts)
        with self._changed:
            if not self._closed:
                self._queue.append((message_id, frames))
            self._changed.notify()

    def _send_held(self, message_id: int) -> None:
        if (parts := self._held.pop(message_id, None)) is not None:
            self._enqueue(message_id, parts)

    def withdraw(self, message_id: int) -> None:
        """Drops what has not been sent of a message."""
        with self._changed:
            self._hold_over.pop(message_id, None)
            self._held.pop(message_id, None)
            if self._queue and self._queue[0][0] == message_id:
                self._urgent.append(ABANDON)
            self._queue = collections.deque(item for item in self._queue if item[0] != message_id)
            self._changed.notify()

    def close(self, *, flush: bool = False) -> None:
        for message_id in list(self._held) if flush else ():
            self._send_held(message_id)
        with self._changed:
            self._closed = True
            self._held.clear()
            if not flush:
                self._queue.clear()
            self._changed.notify()
        if self._peer and not flush:
            self._peer.close()
            tend_spares(last=True)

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
            if self._peer:
                shared_memory.drop_idle_segments()
                tend_spares()
            yield frame

    def _shared_frame(
        self, serialized: memoryview, copy: shared_memory.SharedCopy
    ) -> Iterator[bytes]:
        assert self._peer is not None
        # Protobuf reads two messages in a row as one.
        yield (WHOLE + serialized + Message(shared=copy.address_to(self._peer)).SerializeToString())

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
        for received in self._assembled(frames):
            message = received.message
            if message.fetch:
                self._send_held(message.id)
            elif message.reads_shared and self._peer:
                self._peer.reads_ours = True
            else:
                if message.HasField("hello"):
                    self._meet(message)
                if message.hold_over and message.HasField("batch"):
                    self._hold_over[message.id] = message.hold_over
                yield self._unpacked(received) if message.HasField("shared") else received
            del received, message  # They may hold a model, and the next may be long in coming.

    def _meet(self, first: Message) -> None:
        if self._peer is None or self._peer.process:
            return
        if self._peer.meet(first.hello.probe):
            self.send(Message(reads_shared=True), urgent=True)
        else:  # So a worker shows its probe only to a process of its own user and machine.
            self._peer = None

    def _unpacked(self, received: Received) -> Received:
        message = received.message
        if self._peer is None or not self._peer.process:
            raise ProtocolError("a reference to shared memory, which was not agreed on")
        size = received.size + sum(message.shared.sizes)
        try:
            # First, so that the sender has its receipt even for a message that is refused.
            blobs = self._peer.unpack(message.shared)
            self.check_size(size)
        except PolicyError as refusal:
            return Received(Message(id=message.id), refusal=refusal)
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) == errno.ENOMEM:
                return Received(Message(id=message.id), refusal=_no_room(size))
            raise ProtocolError(f"shared memory that cannot be opened ({error!r})") from None
        message.ClearField("shared")
        return Received(message, blobs, message.ByteSize() + sum(map(len, blobs)))

    def _assembled(self, frames: Iterable[bytes]) -> Iterator[Received]:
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
                try:
                    assembly = _Assembly(sizes, keep=refusal is None)
                except MemoryError:
                    assembly, refusal = _Assembly(sizes, keep=False), _no_room(sum(sizes))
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
        return _no_room(size) if needed > _ALWAYS_FITS and needed > free_memory() else None


def _no_room(size: int) -> PolicyError:
    return PolicyError(
        f"A message of {size:,} bytes does not fit in the receiver's free memory. Send less at "
        "once, or give it more."
    )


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
