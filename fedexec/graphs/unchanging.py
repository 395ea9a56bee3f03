"""Tells which datasets may be built once and used again."""

from __future__ import annotations

from tensorflow.core.framework.types_pb2 import DT_RESOURCE, DT_VARIANT
from tensorflow.python.framework import op_def_registry

from fedexec.graphs import files
from fedexec.graphs.nodes import CALL_OPS, GraphDef, NodeDef, all_nodes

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


def is_unchanging(dataset: GraphDef) -> bool:
    """Whether a dataset yields the same elements on every pass, whatever happens meanwhile."""
    return all(map(_is_pure, all_nodes(dataset)))


def _is_pure(node: NodeDef) -> bool:
    if node.op in _FORGETFUL or node.op in CALL_OPS or node.op == "_Retval":
        return True
    if node.op == "Const":
        return "dtype" in node.attr and node.attr["dtype"].type not in (DT_RESOURCE, DT_VARIANT)
    definition = op_def_registry.get(node.op)
    outside = node.op in files.READS or "Dataset" in node.op or "PyFunc" in node.op
    return definition is not None and not definition.is_stateful and not outside
