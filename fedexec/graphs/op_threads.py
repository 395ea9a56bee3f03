"""Shares the cores between clients that run side by side."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path
from typing import Callable

from fedexec._tff import tf


def limit_op_threads(count: int) -> None:
    """Caps the threads of each op that is run from this thread.

    TensorFlow's Python setting is fixed for the life of the process, which suits either a round
    of one client or a round of many. Its C++ library has one for each thread.
    """
    _setter()(count)


@functools.cache
def _setter() -> Callable[[int], None]:
    library = ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")))
    return library._ZN10tensorflow26SetPerThreadMaxParallelismEi
