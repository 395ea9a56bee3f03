"""Runs a function on the calling thread.

TensorFlow sends every function that is called by name to its pool of threads. It runs a single op
where it is called, so the function is called through the op that calls functions.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Iterator

from tensorflow.python.eager import context

from fedexec._tff import tf
from fedexec.graphs.nodes import FunctionDef

OP = "StatefulPartitionedCall"

_lock = threading.Lock()
_running: collections.Counter[str] = collections.Counter()
_stale: set[str] = set()


@functools.cache
def is_possible() -> bool:
    """An op has one device, while a function may spread over the CPU and an accelerator."""
    return len(tf.config.list_logical_devices()) == 1


class OpCall:
    """The attributes of the op for one function, and the upkeep of what TensorFlow builds for it.

    TensorFlow keeps the function's kernels, constants included, under a wrapper that it shares
    between all functions with as many inputs and outputs. Only removing that frees them.
    """

    def __init__(self, function: FunctionDef) -> None:
        signature = function.signature
        taken, given = (
            [a.type for a in part] for part in (signature.input_arg, signature.output_arg)
        )
        self.attrs = ("Tin", taken, "Tout", given, "f", signature.name)
        self._wrapper = f"__wrapped__{OP}_Tin_{len(taken)}_Tout_{len(given)}_"

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with _lock:
            if _stale:
                _remove_idle_wrappers()
            _running[self._wrapper] += 1
        try:
            yield
        finally:
            with _lock:
                _running[self._wrapper] -= 1

    def release(self) -> None:
        """Takes effect at the next run of any graph, so a finalizer may call it."""
        _stale.add(self._wrapper)


def _remove_idle_wrappers() -> None:
    idle = tuple(wrapper for wrapper in _stale.copy() if not _running[wrapper])
    _stale.difference_update(idle)
    for name in context.context().list_function_names() if idle else ():
        if name.startswith(idle):
            context.remove_function(name)
