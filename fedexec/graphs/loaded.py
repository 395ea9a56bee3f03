"""A graph whose functions TensorFlow holds, and the running of it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Callable

from tensorflow.python.eager import cancellation as tf_cancellation
from tensorflow.python.eager import context, execute

from fedexec import cancellation
from fedexec._tff import tf
from fedexec.graphs import calling_thread, failures
from fedexec.graphs.bind import Callbacks
from fedexec.graphs.nodes import FunctionDef, GraphDef, all_nodes, bodies

# What a loaded graph holds beyond its serialised bytes: kernels and executors for each node.
_BYTES_PER_NODE = 4096
_ATTRS = ("executor_type", "", "config_proto", tf.compat.v1.ConfigProto().SerializeToString())


def estimated_bytes(graph: GraphDef) -> int:
    return graph.ByteSize() + _BYTES_PER_NODE * sum(len(nodes) for nodes, _ in bodies(graph))


class LoadedGraph:
    """Runs a graph on flat lists of eager tensors. Any number of threads may call it at once.

    Args:
        straight: Whether the graph has been shaped to run on the calling thread.
        load_plain: Loads it without that. The single-threaded executor does not say which op
            failed, so a failure is repeated there to find out.
    """

    def __init__(
        self,
        graph: GraphDef,
        main: FunctionDef,
        callbacks: Callbacks,
        *,
        straight: bool,
        load_plain: Callable[[], LoadedGraph] | None,
    ) -> None:
        self.name, self._outputs = main.signature.name, len(main.signature.output_arg)
        self._callbacks = callbacks  # TensorFlow holds them only weakly.
        self._load_plain = load_plain
        self._op_call = calling_thread.OpCall(main) if straight else None
        self._ops_by_node = {node.name: node.op for node in all_nodes(graph)}
        self.size = estimated_bytes(graph)
        self._context = context.context()
        added: list[str] = []
        weakref.finalize(self, _unload, added, self._op_call).atexit = False
        for function in graph.library.function:
            self._context.add_function_def(function)
            added.append(function.signature.name)

    def __call__(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        try:
            return self._run(inputs)
        except tf.errors.OpError as error:
            failure = error.with_traceback(None)  # Or a cycle would hold on to the inputs.
        if self._load_plain and not failures.names_its_cause(failure, self._ops_by_node):
            plain = self._load_plain()
            try:
                plain._run(inputs)
            except tf.errors.OpError as again:
                if type(again) is type(failure):
                    raise failures.translate(again, plain._ops_by_node) from None
        raise failures.translate(failure, self._ops_by_node)

    def _run(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        # A manager for each run, since TensorFlow cancels all that share one when a run fails.
        manager = tf_cancellation.CancellationManager()
        call = cancellation.current()

        def run(op: str, attrs: tuple[object, ...]) -> list[tf.Tensor]:
            return execute.execute_with_cancellation(
                op, self._outputs, inputs, attrs, self._context, manager
            )

        try:
            with call.calling(manager.start_cancel):
                if self._op_call is None:
                    return run(self.name, _ATTRS)
                with self._op_call.running():
                    return run(calling_thread.OP, self._op_call.attrs)
        except tf.errors.OpError:
            call.check()
            raise


def _unload(names: Sequence[str], op_call: calling_thread.OpCall | None) -> None:
    if op_call is not None:
        op_call.release()
    for name in names:
        context.remove_function(name)
