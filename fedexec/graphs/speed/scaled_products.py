"""Multiplies a matrix product by a scalar before the product is taken, and not after.

Plain SGD scales each layer's gradient, which is as large as the layer. One of the gradient's two
factors is only as large as a batch. The results differ in their rounding. A large update in place
is then made in the gradient's memory, which spares each client a copy of the weights.

Condition: both factors, the scaled one included, have a norm below 2**29. Then nothing overflows,
and what underflows is below 1e-29 in each term. Only a run can tell, so the graph checks that, and
fails with `OUT_OF_RANGE` to be run again as it was written.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Container, Mapping, Sequence

from fedexec._tff import tf
from fedexec.graphs.nodes import (
    AttrValue,
    FunctionDef,
    GraphDef,
    NodeDef,
    add_node,
    add_op,
    add_value,
    all_nodes,
    data_inputs,
    producer,
    rename_outputs,
    turn_into,
)

OUT_OF_RANGE = "fedexec-factors-out-of-range"
_DESCENT = "ResourceApplyGradientDescent"
_LARGE = 2**16
_FLOAT = AttrValue(type=tf.float32.as_datatype_enum)


def has_large_variable(graph: GraphDef) -> bool:
    """Whether a copy of one costs more than the few ops that can spare it."""
    shapes = [node.attr["shape"].shape for node in all_nodes(graph) if node.op == "VarHandleOp"]
    return any(math.prod(dim.size for dim in shape.dim) > _LARGE for shape in shapes)


def scale_before_products(
    function: FunctionDef, scalar_arguments: Container[str], in_place_too: bool
) -> None:
    ops = ("Mul", _DESCENT) if in_place_too else ("Mul",)
    nodes = {node.name: node for node in function.node_def}
    tensors = [name for node in nodes.values() for name in data_inputs(node)]
    uses = collections.Counter(map(producer, [*tensors, *function.ret.values()]))
    factors = []
    for node in nodes.values():
        if node.op not in ops or node.attr["T"] != _FLOAT:
            continue
        pairs = [node.input[1:3]] if node.op == _DESCENT else [node.input[:2], node.input[1::-1]]
        for scale, other in pairs:
            product = nodes.get(producer(other))
            if (
                product is not None
                and _is_gradient(product)
                and uses[product.name] == 1
                and _is_scalar(scale, nodes, scalar_arguments)
            ):
                scaling = node
                if node.op == _DESCENT:
                    scaling = _spell_out(function, node)
                    scale = scaling.input[0]
                _swap(function, scaling, product, scale)
                factors += scaling.input[:2]
                break
    if factors:
        _check_range(function, factors)


def _is_gradient(node: NodeDef) -> bool:
    return node.op == "MatMul" and "transpose_a" in node.attr and node.attr["transpose_a"].b


def _is_scalar(tensor: str, nodes: Mapping[str, NodeDef], arguments: Container[str]) -> bool:
    node = nodes.get(producer(tensor))
    if node is None:
        return tensor in arguments
    if node.op == "Identity":
        return _is_scalar(node.input[0], nodes, arguments)
    return node.op == "Const" and not node.attr["value"].tensor.tensor_shape.dim


def _spell_out(function: FunctionDef, descent: NodeDef) -> NodeDef:
    """Writes it as a read, a sum and an assignment. Returns the node that scales the gradient."""
    nodes, name = function.node_def, f"{descent.name}/fedexec_"
    variable, rate, gradient, *waits = descent.input
    add_node(nodes, f"{name}read", "ReadVariableOp", [variable, *waits], dtype=_FLOAT)
    add_node(nodes, f"{name}rate", "Neg", [rate], T=_FLOAT)
    scaling = add_node(nodes, f"{name}step", "Mul", [f"{name}rate:y:0", gradient], T=_FLOAT)
    # Unlike a subtraction, this op still refuses two shapes that differ.
    terms = [f"{name}step:z:0", f"{name}read:value:0"]
    add_node(nodes, f"{name}new", "AddN", terms, T=_FLOAT, N=AttrValue(i=2))
    turn_into(descent, "AssignVariableOp", dtype=_FLOAT)
    descent.input[:] = [variable, f"{name}new:sum:0"]
    return scaling


def _swap(function: FunctionDef, scaling: NodeDef, product: NodeDef, scale: str) -> None:
    """The nodes keep their names and places, so that whatever waited for them still does."""
    left, right = product.input[:2]
    rename_outputs(function, f"{scaling.name}:z:", f"{scaling.name}:product:")
    scaling.op, product.op = "MatMul", "Mul"
    scaling.input[:2], product.input[:2] = [left, f"{product.name}:z:0"], [scale, right]
    for key in {"transpose_a", "transpose_b", "grad_a", "grad_b"} & set(product.attr):
        scaling.attr[key].CopyFrom(product.attr[key])
        del product.attr[key]
    product.attr.pop("_output_shapes", None)


def _check_range(function: FunctionDef, factors: Sequence[str]) -> None:
    add = functools.partial(add_op, function, T=_FLOAT)
    total = add("AddN", *(add("L2Loss", each) for each in factors), N=AttrValue(i=len(factors)))
    # Half a squared norm of 2**29, times this, is the first number that a float cannot hold.
    scaled = add("Mul", total, add_value(function, 2.0**71, tf.float32))
    check = add("CheckNumerics", scaled, message=AttrValue(s=OUT_OF_RANGE.encode()))
    function.signature.control_output.append("fedexec_range")
    function.control_ret["fedexec_range"] = producer(check)
