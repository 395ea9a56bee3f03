"""Builds a dataset that came as an argument once, with its batches ready."""

from __future__ import annotations

from collections.abc import Mapping

from fedexec._tensorflow import op_definition
from fedexec._tff import tf
from fedexec.graphs.nodes import (
    CALL_OPS,
    AttrValue,
    GraphDef,
    NodeDef,
    add_node,
    all_nodes,
    producer,
    types_attr,
)
from fedexec.graphs.safety import files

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
# Each is a tensor of its own, so the gain has a price in memory and in time to build.
_MOST_BATCHES = 4096
_INT64 = AttrValue(type=tf.int64.as_datatype_enum)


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


def cut_batches(dataset: GraphDef) -> None:
    """Cuts the batches of `from_tensor_slices(...).batch(n)` when the dataset is built.

    On every pass, tf.data would copy each example out of its tensor and then into its batch.

    Condition: the tensors, the size and `drop_remainder` are constants, and the lengths are equal.
    """
    if any(node.op == "GlobalShuffleDataset" for node in dataset.node):  # It indexes the examples.
        return
    nodes = {node.name: node for node in dataset.node}
    for node in [node for node in dataset.node if node.op == "BatchDatasetV2"]:
        slices = nodes.get(producer(node.input[0])) if len(node.input) == 3 else None
        if slices is None or slices.op != "TensorSliceDataset":
            continue
        columns = [_constant(nodes, name) for name in slices.input]
        settings = [_constant(nodes, name) for name in node.input[1:]]
        if (sizes := _sizes(columns, *settings)) is not None:
            _replace(dataset, node, [nodes[producer(name)] for name in slices.input], *sizes)


def _constant(nodes: Mapping[str, NodeDef], tensor: str) -> AttrValue | None:
    node = nodes.get(tensor.removesuffix(":0"))
    return node.attr.get("value") if node is not None and node.op == "Const" else None


def _sizes(
    columns: list[AttrValue | None], size: AttrValue | None, drop: AttrValue | None
) -> tuple[list[int], int] | None:
    """The sizes of the pieces, and how many are batches. None leaves the work to tf.data."""
    lengths = {c.tensor.tensor_shape.dim[0].size if c and _is_plain(c) else 0 for c in columns}
    if len(lengths) != 1 or size is None or drop is None:
        return None
    if len(size.tensor.int64_val) != 1 or len(drop.tensor.bool_val) != 1:
        return None
    (length,), (step,) = lengths, size.tensor.int64_val
    if not 0 < step <= length <= step * _MOST_BATCHES:
        return None
    whole, rest = divmod(length, step)
    pieces = [step] * whole + [rest] * bool(rest)
    return pieces, whole if drop.tensor.bool_val[0] else len(pieces)


def _is_plain(column: AttrValue) -> bool:
    plain = (tf.float32, tf.float64, tf.uint8, tf.int32, tf.int64, tf.bool, tf.string)
    is_known = column.tensor.dtype in [dtype.as_datatype_enum for dtype in plain]
    return is_known and bool(column.tensor.tensor_shape.dim)


def _replace(
    dataset: GraphDef, batch: NodeDef, columns: list[NodeDef], pieces: list[int], batches: int
) -> None:
    def constant(name: str, value: object, dtype: tf.DType) -> str:
        tensor = AttrValue(tensor=tf.make_tensor_proto(value, dtype))
        kind = AttrValue(type=dtype.as_datatype_enum)
        return add_node(dataset.node, f"{prefix}{name}", "Const", [], value=tensor, dtype=kind).name

    prefix = f"{batch.name}/fedexec_"
    where = [constant("sizes", pieces, tf.int64), constant("axis", 0, tf.int32)]
    dtypes = [column.attr["value"].tensor.dtype for column in columns]
    for index, (column, dtype) in enumerate(zip(columns, dtypes)):
        attrs = {"T": AttrValue(type=dtype), "Tlen": _INT64, "num_split": AttrValue(i=len(pieces))}
        add_node(dataset.node, f"{prefix}{index}", "SplitV", [column.name, *where], **attrs)
    batch.op = "ListDataset"
    batch.input[:] = [f"{prefix}{c}:{b}" for b in range(batches) for c in range(len(columns))]
    batch.attr["Tinput_types"].CopyFrom(types_attr(dtypes * batches))
    batch.attr.pop("parallel_copy", None)
