"""Multiplies a matrix product by a scalar before the product is taken, and not after.

Plain SGD scales each layer's gradient, which is as large as the layer. One of the gradient's two
factors is only as large as a batch. The results differ in their rounding.
"""

from __future__ import annotations

import collections
from collections.abc import Container, Mapping

from fedexec._tff import tf
from fedexec.graphs.nodes import FunctionDef, NodeDef, producer, rename_outputs

_FLOATS = (tf.float32.as_datatype_enum, tf.float64.as_datatype_enum)


def scale_before_products(function: FunctionDef, scalar_arguments: Container[str]) -> None:
    nodes = {node.name: node for node in function.node_def}
    tensors = [*(name for node in nodes.values() for name in node.input), *function.ret.values()]
    uses = collections.Counter(map(producer, tensors))
    for node in nodes.values():
        if node.op != "Mul" or node.attr["T"].type not in _FLOATS:
            continue
        for scale, other in (node.input[:2], node.input[1::-1]):
            product = nodes.get(producer(other))
            if (
                product is not None
                and _is_gradient(product)
                and uses[product.name] == 1
                and _is_scalar(scale, nodes, scalar_arguments)
            ):
                _swap(function, node, product, scale)
                break


def _is_gradient(node: NodeDef) -> bool:
    return node.op == "MatMul" and "transpose_a" in node.attr and node.attr["transpose_a"].b


def _is_scalar(tensor: str, nodes: Mapping[str, NodeDef], arguments: Container[str]) -> bool:
    node = nodes.get(producer(tensor))
    if node is None:
        return tensor in arguments
    if node.op == "Identity":
        return _is_scalar(node.input[0], nodes, arguments)
    return node.op == "Const" and not node.attr["value"].tensor.tensor_shape.dim


def _swap(function: FunctionDef, scaling: NodeDef, product: NodeDef, scale: str) -> None:
    """The nodes keep their names and places, so that whatever waited for them still does."""
    left, right = product.input[:2]
    rename_outputs(function, f"{scaling.name}:z:", f"{scaling.name}:product:")
    scaling.op, product.op = "MatMul", "Mul"
    scaling.input[:2], product.input[:2] = [left, f"{product.name}:z:0"], [scale, right]
    for key in {"transpose_a", "transpose_b"} & set(product.attr):
        scaling.attr[key].CopyFrom(product.attr[key])
        del product.attr[key]
    product.attr.pop("_output_shapes", None)
