"""The only uses of TensorFlow's private names, which any release of it may change.

Those that fedexec cannot do without are looked up on import. The others are looked up when they
are used, and `graphs/speed/speedups.py` tries each before anything relies on it.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fedexec._tff import tf

# isort: split
# After that import, which names a wrong version of TensorFlow.
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.dataset_options_pb2 import Options as DatasetOptions
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.data.ops import random_op
from tensorflow.python.data.ops.dataset_ops import _VariantDataset as VariantDataset
from tensorflow.python.eager.cancellation import CancellationManager
from tensorflow.python.eager.context import context, remove_function
from tensorflow.python.eager.execute import execute_with_cancellation
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.framework import constant_op
from tensorflow.python.framework.op_def_registry import get as op_definition
from tensorflow.python.ops import gen_image_ops, gen_random_ops
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.ops.script_ops import EagerFunc, _py_funcs
from tensorflow.python.util.nest import flatten_with_tuple_paths

__all__ = [
    "AttrValue",
    "CancellationManager",
    "DatasetOptions",
    "EagerFunc",
    "FunctionDef",
    "GraphDef",
    "NodeDef",
    "ResourceVariable",
    "VariantDataset",
    "autograph",
    "flatten_with_tuple_paths",
    "function_context",
    "gen_image_ops",
    "gen_random_ops",
    "op_definition",
    "random_op",
    "remove_function",
]

autograph = tf.__internal__.autograph


def add_function(function: FunctionDef) -> None:
    context().add_function_def(function)


def execute(
    op: str,
    outputs: int,
    inputs: Sequence[tf.Tensor],
    attrs: tuple[object, ...],
    manager: CancellationManager,
) -> list[tf.Tensor]:
    """Runs an op or a function. `attrs` has each name followed by its value."""
    return execute_with_cancellation(op, outputs, inputs, attrs, context(), manager)


def register_callback(callback: EagerFunc) -> bytes:
    """Returns the token by which a graph calls it. TensorFlow holds it only weakly."""
    return _py_funcs.insert(callback).encode()


def function_names() -> set[str]:
    return context().list_function_names()


def to_tensor(array: Any, dtype: tf.DType) -> tf.Tensor:
    """What `tf.convert_to_tensor` comes down to, after checks that take twice as long."""
    return constant_op.convert_to_eager_tensor(array, context(), dtype)


def view_of(tensor: tf.Tensor) -> Any:
    """Unlike `numpy()`, this shares the tensor's memory."""
    return tensor._numpy()


def optimize(config: tf.compat.v1.ConfigProto, graph: tf.compat.v1.MetaGraphDef) -> GraphDef:
    """Returns the graph as TensorFlow's optimiser leaves it, for a CPU."""
    from tensorflow.core.protobuf.device_properties_pb2 import NamedDevice
    from tensorflow.python.grappler import cluster, tf_optimizer

    # Only described: the default starts a session.
    machine = cluster.Cluster(
        devices=[NamedDevice(name="/device:CPU:0", properties={"type": "CPU"})]
    )
    try:
        return tf_optimizer.OptimizeGraph(config, graph, verbose=False, cluster=machine)
    finally:
        machine.Shutdown()


def uses_onednn() -> bool:
    from tensorflow.python.util import _pywrap_util_port

    return _pywrap_util_port.IsMklEnabled()


def use_onednn_kernel(product: NodeDef) -> None:
    product.op = "_MklMatMul"
    product.attr["_kernel"].s = b"MklNameChangeOp"


def use_default_kernel(node: NodeDef) -> None:
    """Undoes `use_onednn_kernel`, if that was done."""
    if node.op == "_MklMatMul":
        node.op = "MatMul"
        del node.attr["_kernel"]


def call_wrapper_prefix(inputs: int, outputs: int) -> str:
    """How the function begins under which TensorFlow keeps the kernels of an op's calls."""
    return f"__wrapped__StatefulPartitionedCall_Tin_{inputs}_Tout_{outputs}_"


@functools.cache
def op_thread_setter() -> Callable[[int], None]:
    """The C++ function that caps the threads of the ops that this thread runs."""
    library = ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")))
    return library._ZN10tensorflow26SetPerThreadMaxParallelismEi
