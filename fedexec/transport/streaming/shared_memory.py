"""Passes a message's blobs between the processes of one `LocalCluster` without the socket.

The sender copies them into a segment: a file in memory that has no path, and so ends with the last
process that uses it. The receiver opens it through `/proc`, which only the same user can, and uses
it where it lies. Its mapping is private, so no write of its own reaches another process.

A segment starts with a byte for each time that it was sent. A receiver locks the file, and then
sets its byte. The kernel keeps that lock until the last array in the mapping has gone, even one in
a forked child. So a segment is written again only once all its bytes are set, and nobody locks it.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import mmap
import os
import re
import secrets
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedexec.machine import free_memory
from fedexec.tensor_memory import ALIGNMENT, aligned_bytes
from fedexec.transport.streaming.protocol_pb2 import SharedBlobs

AVAILABLE = hasattr(os, "memfd_create")
# Less is quicker through the socket.
LEAST_BYTES = 2**17
IDLE_SECONDS = 10.0
_RECEIPTS = 4096
_MOST_SPARE = 3
_ALWAYS_FITS = 2**24


class _Segment:
    def __init__(self, size: int) -> None:
        self.name = f"fedexec-{secrets.token_hex(16)}"
        self.file = os.memfd_create(self.name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, self.file)
        os.fchmod(self.file, 0o600)
        # A page that is missing when it is touched would be a SIGBUS. This way it is an error.
        os.posix_fallocate(self.file, 0, size)
        fcntl.fcntl(self.file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self.bytes = np.frombuffer(mmap.mmap(self.file, size), np.uint8)
        self.copy: Any = lambda: None
        self.receivers: list[LocalPeer] = []
        self.last_used = time.monotonic()

    def describe(self) -> SharedBlobs:
        return SharedBlobs(process=os.getpid(), file=self.file, name=self.name)

    def is_awaited(self) -> bool:
        """Whether a receiver that it was sent to may yet come to open it."""
        return not all(each.closed for each in self._absent())

    def is_free(self) -> bool:
        # A receiver that was given up on may only be frozen, and would read it when it thaws.
        if self.copy() is not None or self._absent():
            return False
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self.file, fcntl.LOCK_UN)
        return True

    def _absent(self) -> list[LocalPeer]:
        return [each for index, each in enumerate(self.receivers) if not self.bytes[index]]


class SharedCopy:
    """Blobs in a segment, which stays as it is while this lives."""

    def __init__(self, blobs: Sequence[np.ndarray]) -> None:
        self._blobs = blobs  # So that their addresses name no others meanwhile.
        self._segment: _Segment | None = None
        self._filling = threading.Lock()
        self.takers = 0

    def fill(self) -> None:
        with self._filling:
            if self._segment is None:
                *starts, end = _offsets([len(blob) for blob in self._blobs])
                segment = _pool.take(end, self)
                for start, blob in zip(starts, self._blobs):
                    segment.bytes[start : start + len(blob)] = blob
                self._segment = segment

    def address_to(self, receiver: LocalPeer) -> SharedBlobs:
        """For a message that is now certain to be sent."""
        assert self._segment is not None
        shared = self._segment.describe()
        shared.sizes.extend(map(len, self._blobs))
        with _pool.lock:
            shared.receipt = len(self._segment.receivers)
            self._segment.receivers.append(receiver)
            if self._segment not in _pool.segments:  # It has to outlast this copy.
                _pool.segments.append(self._segment)
        return shared


class _Pool:
    """Keeps segments for the next round, since new pages have to be cleared."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.segments: list[_Segment] = []
        self.copies: weakref.WeakValueDictionary[Any, SharedCopy] = weakref.WeakValueDictionary()

    def take(self, size: int, copy: SharedCopy) -> _Segment:
        with self.lock:
            fitting = [each for each in self.segments if size <= len(each.bytes) <= 2 * size]
            if segment := next(filter(_Segment.is_free, fitting), None):
                self.segments.remove(segment)
            else:
                unused = [s for s in self.segments if s.copy() is None and not s.is_awaited()]
                for spare in unused[:-_MOST_SPARE]:
                    self.segments.remove(spare)
        if segment is None:
            if size > _ALWAYS_FITS and size > free_memory():
                raise MemoryError
            segment = _Segment(size)
        segment.bytes[:_RECEIPTS] = 0
        segment.copy, segment.receivers = weakref.ref(copy), []
        segment.last_used = time.monotonic()
        with self.lock:
            self.segments.append(segment)
        return segment

    def drop_idle(self, seconds: float) -> None:
        """A copy holds on to its own segment, and nobody may be left to free it here later."""
        since = time.monotonic() - seconds
        with self.lock:
            self.segments = [s for s in self.segments if s.last_used > since or s.is_awaited()]


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


class LocalPeer:
    """The process at the other end of one stream. Each end shows the other a segment to try.

    Attributes:
        process: Its ID, once its segment could be opened.
        reads_ours: Whether it has said the same of ours.
    """

    def __init__(self) -> None:
        self.process = 0
        self.reads_ours = self.closed = False
        self._probe: _Segment | None = None

    def probe(self) -> SharedBlobs | None:
        with contextlib.suppress(OSError):
            self._probe = _Segment(_RECEIPTS)
        return self._probe.describe() if self._probe else None

    def close(self) -> None:
        self.closed, self._probe = True, None
        drop_idle_segments(0)

    def meet(self, probe: SharedBlobs) -> bool:
        with contextlib.suppress(OSError):
            os.close(_open(probe.process, probe))
            self.process = probe.process
        return bool(self.process)

    def pack(self, blobs: Sequence[Any], call: object = None) -> SharedCopy | None:
        """None if the socket is to take them. The messages of one `call` may share a copy."""
        if not (self.process and self.reads_ours) or sum(map(len, blobs)) < LEAST_BYTES:
            return None
        # These travel once and are kept, so a segment would be one more copy at either end.
        views = [memoryview(blob) for blob in blobs]
        frozen = [view for view in views if view.readonly and isinstance(view.obj, np.ndarray)]
        if sum(map(len, frozen)) > _ALWAYS_FITS:
            return None
        arrays = [np.frombuffer(blob, np.uint8) for blob in blobs]
        # Each worker's message has bytes of its own for the same computation.
        names = [
            b if isinstance(b, bytes) else (a.ctypes.data, len(a)) for b, a in zip(blobs, arrays)
        ]
        key = (call or object(), *names)
        with _pool.lock:
            if (copy := _pool.copies.get(key)) is None or copy.takers == _RECEIPTS:
                copy = _pool.copies[key] = SharedCopy(arrays)
            copy.takers += 1
        try:
            copy.fill()
        except (OSError, MemoryError):
            return None
        if self.closed:
            drop_idle_segments(0)
        return copy

    def unpack(self, shared: SharedBlobs) -> list[np.ndarray]:
        """Raises `OSError`, or `ValueError` if the segment is not as described."""
        *starts, end = _offsets(shared.sizes)
        file = _open(self.process, shared)
        try:
            if end > os.fstat(file).st_size or shared.receipt >= _RECEIPTS:
                raise ValueError
            fcntl.flock(file, fcntl.LOCK_SH)
            os.pwrite(file, b"\1", shared.receipt)
            memory = np.frombuffer(mmap.mmap(file, end, access=mmap.ACCESS_COPY), np.uint8)
        finally:
            os.close(file)
        return [memory[start : start + size] for start, size in zip(starts, shared.sizes)]


def drop_idle_segments(seconds: float = IDLE_SECONDS) -> None:
    """The receivers' mappings are not affected."""
    _pool.drop_idle(seconds)


def for_keeping(blob: np.ndarray) -> np.ndarray:
    """A copy if it lies in a segment, all of which it would hold on to."""
    owner: Any = blob
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not isinstance(getattr(owner, "obj", owner), mmap.mmap):
        return blob
    copy = aligned_bytes(len(blob))
    copy[:] = blob
    return copy


def _offsets(sizes: Sequence[int]) -> list[int]:
    padded = (size + -size % ALIGNMENT for size in sizes)
    return list(itertools.accumulate(padded, initial=_RECEIPTS))


def _open(process: int, shared: SharedBlobs) -> int:
    """Opens only a segment, and only for a peer that knows its name, which is secret."""
    found = os.open(f"/proc/{process}/fd/{shared.file}", os.O_PATH)
    try:
        is_named = os.readlink(f"/proc/self/fd/{found}") == f"/memfd:{shared.name} (deleted)"
        if not is_named or not re.fullmatch("fedexec-[0-9a-f]{32}", shared.name):
            raise FileNotFoundError
        return os.open(f"/proc/self/fd/{found}", os.O_RDWR)
    finally:
        os.close(found)
