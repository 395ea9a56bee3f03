"""Builds a dataset that came as an argument once, and so that a loop can slice it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from fedexec._tensorflow import op_definition
from fedexec._tff import tf
from fedexec.graphs.nodes import CALL_OPS, GraphDef, NodeDef, all_nodes, producer
from fedexec.graphs.safety import files
from fedexec.graphs.speed.columns import remember_columns

# Not shuffle or cache: their datasets remember earlier passes.
_FORGETFUL = frozenset(
    f"{name}Dataset{version}"
    for name in (
        *("Tensor", "TensorSlice", "List", "Range", "Batch", "PaddedBatch", "Unbatch", "Map"),
        *("ParallelMap", "FlatMap", "Filter", "Take", "Skip", "Repeat", "Zip", "Concatenate"),
        *("Prefetch", "Options"),
    )
    for version in ("", "V2")
)
_HANDLES = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)
_PLAIN = {
    dtype.as_datatype_enum
    for dtype in (tf.float32, tf.float64, tf.uint8, tf.int32, tf.int64, tf.bool, tf.string)
}
_ROWS = ["TensorSliceDataset", "_Retval"]
_BATCHES = ["TensorSliceDataset", "BatchDatasetV2", "_Retval"]


def is_unchanging(dataset: GraphDef) -> bool:
    """Whether a dataset yields the same elements on every pass, whatever happens meanwhile."""
    return all(map(_is_pure, all_nodes(dataset)))


def _is_pure(node: NodeDef) -> bool:
    if node.op in _FORGETFUL or node.op in CALL_OPS or node.op == "_Retval":
        return True
    if node.op == "Const":
        return "dtype" in node.attr and node.attr["dtype"].type not in _HANDLES
    definition = op_definition(node.op)
    outside = node.op in files.READS or "Dataset" in node.op or "PyFunc" in node.op
    return definition is not None and not definition.is_stateful and not outside


def from_columns(dataset: GraphDef) -> tf.Tensor | None:
    """Builds `from_tensor_slices(...)`, or its `batch(n)`, around tensors that it remembers.

    Condition: the graph is just that, on constants. Otherwise this returns None.
    """
    nodes = {node.name: node for node in dataset.node}
    steps = [node for node in dataset.node if node.op != "Const"]
    if [node.op for node in steps] not in (_ROWS, _BATCHES) or any(
        [producer(tensor) for tensor in later.input[:1]] != [earlier.name]
        for earlier, later in itertools.pairwise(steps)
    ):
        return None
    slices, *batch, _ = steps
    given = [*slices.input, *(tensor for node in batch for tensor in node.input[1:])]
    values = [_constant(nodes, tensor) for tensor in given]
    tensors = [tensor for tensor in values if tensor is not None]
    columns, settings = tensors[: len(slices.input)], tensors[len(slices.input) :]
    wanted = [tf.int64, tf.bool] * len(batch)
    is_sound = [each.dtype for each in settings] == wanted and all(c.shape.rank for c in columns)
    if len(tensors) < len(values) or not columns or not is_sound:
        return None
    shapes = [column.shape[1:] for column in columns]
    variant = tf.raw_ops.TensorSliceDataset(components=columns, output_shapes=shapes)
    if batch:
        variant = tf.raw_ops.BatchDatasetV2(
            input_dataset=variant,
            batch_size=settings[0],
            drop_remainder=settings[1],
            output_types=[column.dtype for column in columns],
            output_shapes=[[None, *shape] for shape in shapes],
        )
    remember_columns(variant, columns, dataset.ByteSize(), *settings[:1])
    return variant


def _constant(nodes: Mapping[str, NodeDef], tensor: str) -> tf.Tensor | None:
    node = nodes.get(tensor.removesuffix(":0"))
    if node is None or node.op != "Const" or node.attr["value"].tensor.dtype not in _PLAIN:
        return None
    value = node.attr["value"].tensor
    return tf.io.parse_tensor(value.SerializeToString(), value.dtype)
