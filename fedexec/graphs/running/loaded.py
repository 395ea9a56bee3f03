"""A graph whose functions TensorFlow holds, and the running of it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

from fedexec import _tensorflow
from fedexec._tff import tf
from fedexec.concurrency import cancellation
from fedexec.graphs import failures
from fedexec.graphs.nodes import FunctionDef, GraphDef, all_nodes, bodies
from fedexec.graphs.safety import reads
from fedexec.graphs.safety.bind import Callbacks
from fedexec.graphs.speed import calling_thread
from fedexec.graphs.speed.scaled_products import OUT_OF_RANGE
from fedexec.graphs.speed.xla.steps import COMPILED

# In a failure's message, they say that it comes from a speed-up.
RERUN_SIGNS = (OUT_OF_RANGE, COMPILED)
# What a loaded graph holds beyond its serialised bytes: kernels and executors for each node.
_BYTES_PER_NODE = 4096
_ATTRS = ("executor_type", "", "config_proto", tf.compat.v1.ConfigProto().SerializeToString())


def estimated_bytes(graph: GraphDef) -> int:
    return graph.ByteSize() + _BYTES_PER_NODE * sum(len(nodes) for nodes, _ in bodies(graph))


class LoadedGraph:
    """Runs a graph on flat lists of eager tensors. Any number of threads may call it at once.

    Args:
        straight: Whether the graph has been shaped to run on the calling thread.
        tagged: Whether it takes its run's tag (see `reads`) after its inputs.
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
        tagged: bool,
        load_plain: Callable[[], LoadedGraph] | None,
    ) -> None:
        self.name, self._outputs = main.signature.name, len(main.signature.output_arg)
        self._callbacks = callbacks  # TensorFlow holds them only weakly.
        self._tagged, self._load_plain = tagged, load_plain
        self._plain: LoadedGraph | None = None
        self._op_call = calling_thread.OpCall(main) if straight else None
        self._ops_by_node = {node.name: node.op for node in all_nodes(graph)}
        self._checks = failures.messages_of_checks(graph)
        self.size = estimated_bytes(graph)
        added: list[str] = []
        weakref.finalize(self, _unload, added, self._op_call).atexit = False
        for function in graph.library.function:
            _tensorflow.add_function(function)
            added.append(function.signature.name)

    def tags(self) -> list[tf.Tensor]:
        return [reads.current_tag()] if self._tagged else []

    def __call__(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        try:
            return self._run(inputs)
        except tf.errors.OpError as error:
            failure = error.with_traceback(None)  # Or a cycle would hold on to the inputs.
        if self._load_plain and any(sign in failure.message for sign in RERUN_SIGNS):
            self._plain = self._plain or self._load_plain()  # Other clients are likely to need it.
            return self._plain(inputs)
        if self._load_plain and not failures.names_its_cause(failure, self._ops_by_node):
            plain = self._load_plain()
            try:
                plain._run(inputs)
            except tf.errors.OpError as again:
                if type(again) is type(failure):
                    raise failures.translate(again, plain._ops_by_node, plain._checks) from None
        raise failures.translate(failure, self._ops_by_node, self._checks)

    def _run(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        # A manager for each run, since TensorFlow cancels all that share one when a run fails.
        manager = _tensorflow.CancellationManager()
        call, inputs = cancellation.current(), [*inputs, *self.tags()]

        def run(op: str, attrs: tuple[object, ...]) -> list[tf.Tensor]:
            return _tensorflow.execute(op, self._outputs, inputs, attrs, manager)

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
        _tensorflow.remove_function(name)
