"""Shares the cores between clients that run side by side."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Callable

from fedexec._tff import tf

_NO_CAP = 1_000_000


@contextlib.contextmanager
def op_threads(count: int) -> Iterator[None]:
    """Caps the threads of each op that is run from this thread, during the block.

    TensorFlow's Python setting is fixed for the life of the process, which suits either a round
    of one client or a round of many. Its C++ library has one for each thread.
    """
    _setter()(count)
    try:
        yield
    finally:
        _setter()(_NO_CAP)


@functools.cache
def _setter() -> Callable[[int], None]:
    library = ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")))
    return library._ZN10tensorflow26SetPerThreadMaxParallelismEi
