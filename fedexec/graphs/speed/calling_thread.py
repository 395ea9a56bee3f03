"""Runs a function on the calling thread, and caps the threads of its ops.

TensorFlow sends every function that is called by name to its pool of threads. It runs a single op
where it is called, so the function is called through the op that calls functions.
"""

from __future__ import annotations

import collections
import contextlib
import secrets
import threading
from collections.abc import Callable, Iterator

from fedexec import _tensorflow
from fedexec._tff import tf
from fedexec.graphs.nodes import (
    AttrValue,
    FunctionDef,
    GraphDef,
    NodeDef,
    add_function,
    add_node,
    argument_types,
    finish_function,
    result_types,
)
from fedexec.graphs.speed.speedups import Speedup

OP = "StatefulPartitionedCall"
SINGLE_THREADED = b"SINGLE_THREADED_EXECUTOR"

_lock = threading.Lock()
_running: collections.Counter[str] = collections.Counter()
_stale: set[str] = set()
_NO_CAP = 1_000_000


class OpCall:
    """The attributes of the op for one function, and the upkeep of what TensorFlow builds for it.

    TensorFlow keeps the function's kernels, constants included, under a wrapper that it shares
    between all functions with as many inputs and outputs. Only removing that frees them.
    """

    def __init__(self, function: FunctionDef) -> None:
        taken, given = argument_types(function), result_types(function)
        self.attrs = ("Tin", taken, "Tout", given, "f", function.signature.name)
        self.wrapper = _tensorflow.call_wrapper_prefix(len(taken), len(given))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with _lock:
            if _stale:
                _remove_idle_wrappers()
            _running[self.wrapper] += 1
        try:
            yield
        finally:
            with _lock:
                _running[self.wrapper] -= 1

    def release(self) -> None:
        """Takes effect at the next run of any graph, so a finalizer may call it."""
        _stale.add(self.wrapper)


def _remove_idle_wrappers() -> None:
    idle = tuple(wrapper for wrapper in _stale.copy() if not _running[wrapper])
    _stale.difference_update(idle)
    for name in _tensorflow.function_names() if idle else ():
        if name.startswith(idle):
            _tensorflow.remove_function(name)


def check_square(edit: Callable[[NodeDef], None] | None = None, *attrs: object) -> None:
    """For probes: squares a matrix in a function whose one node is edited. Raises if that fails."""
    dtypes = [tf.float32.as_datatype_enum]
    function, (matrix,) = add_function(GraphDef(), f"fedexec_{secrets.token_hex(8)}", dtypes)
    node = add_node(
        function.node_def, "square", "MatMul", [matrix] * 2, T=AttrValue(type=dtypes[0])
    )
    if edit is not None:
        edit(node)
    call = OpCall(finish_function(function, ["square:product:0"], dtypes))
    inputs, manager = [tf.constant([[1.0, 2.0], [3.0, 4.0]])], _tensorflow.CancellationManager()
    _tensorflow.add_function(function)
    try:
        with call.running():
            (square,) = _tensorflow.execute(OP, 1, inputs, (*call.attrs, *attrs), manager)
            if not any(name.startswith(call.wrapper) for name in _tensorflow.function_names()):
                raise LookupError("the kernels of a call are not where they could be freed")
    finally:
        call.release()
        _tensorflow.remove_function(function.signature.name)
    if square.numpy().tolist() != [[7, 10], [15, 22]]:
        raise ArithmeticError("a product is wrong")


def _probe() -> str | None:
    if len(tf.config.list_logical_devices()) > 1:
        return "an op has one device, and here a graph may spread over several"
    check_square(None, "executor_type", SINGLE_THREADED)
    return None


is_possible = Speedup("running graphs on the calling thread", _probe)


def _probe_cap() -> None:
    _tensorflow.op_thread_setter()(_NO_CAP)


_can_cap = Speedup("sharing cores between clients", _probe_cap)


@contextlib.contextmanager
def op_threads(count: int) -> Iterator[None]:
    """Caps the threads of each op that is run from this thread, during the block.

    TensorFlow's Python setting is fixed for the life of the process, which suits either a round
    of one client or a round of many. Its C++ library has one for each thread.
    """
    if not _can_cap():
        yield
        return
    _tensorflow.op_thread_setter()(count)
    try:
        yield
    finally:
        _tensorflow.op_thread_setter()(_NO_CAP)
