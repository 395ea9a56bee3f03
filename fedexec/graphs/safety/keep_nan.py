"""Keeps a NaN from turning into a plausible number."""

from __future__ import annotations

from typing import Any

from fedexec._tff import tf
from fedexec.graphs.nodes import (
    GraphDef,
    NodeDef,
    add_constant,
    add_node,
    first_result,
    rename_outputs,
)

_FUSED_TYPES = {dtype.as_datatype_enum for dtype in (tf.float32, tf.bfloat16, tf.float16)}


def keep_nan(graph: GraphDef, prefix: str) -> None:
    """Writes ReLU as a maximum. oneDNN would fuse it with its layer, and then give 0 for a NaN."""
    for node in _relus(graph.node):
        _as_maximum(graph.node, node, f"{node.name}/{prefix}", in_function=False)
    for function in graph.library.function:
        for node in _relus(function.node_def):
            _as_maximum(function.node_def, node, f"{node.name}/{prefix}", in_function=True)
            rename_outputs(function, f"{node.name}:activations:", f"{node.name}:z:")


def _relus(nodes: Any) -> list[NodeDef]:
    found = [node for node in nodes if node.op in ("Relu", "Relu6") and node.input]
    return [node for node in found if node.attr["T"].type in _FUSED_TYPES]


def _as_maximum(nodes: Any, node: NodeDef, name: str, *, in_function: bool) -> None:
    dtype = node.attr["T"]

    def bound(number: int) -> str:
        return add_constant(nodes, f"{name}_{number}", number, tf.as_dtype(dtype.type), in_function)

    if node.op == "Relu6":
        capped = add_node(nodes, name, "Minimum", [node.input[0], bound(6)], T=dtype)
        node.input[0] = first_result(capped, in_function)
    node.op = "Maximum"
    node.input.insert(1, bound(0))
