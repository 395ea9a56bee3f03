"""Skips the initial value of a variable that is assigned before anything reads it.

A client's graph builds its model, with random weights, and then overwrites them with the server's.
"""

from __future__ import annotations

from collections.abc import Mapping

from fedexec._tff import tf
from fedexec.graphs.nodes import (
    CALL_OPS,
    AttrValue,
    FunctionDef,
    GraphDef,
    NodeDef,
    add_constant,
    add_node,
    ancestors,
    functions_by_name,
    keep_only,
    producer,
)

_FLOATS = frozenset(dtype.as_datatype_enum for dtype in (tf.float16, tf.float32, tf.float64))
# Ops that initial values are drawn with, which can neither fail nor have an effect.
_HARMLESS = frozenset(
    {
        *("Const", "Fill", "Identity", "Add", "AddV2", "Sub", "Mul"),
        *("RandomUniform", "RandomStandardNormal", "TruncatedNormal"),
        *("StatelessRandomGetKeyCounter", "StatelessRandomGetAlg", "StatelessRandomUniformV2"),
        *("StatelessRandomNormalV2", "StatelessTruncatedNormalV2"),
    }
)


def drop_dead_initializers(graph: GraphDef, function: FunctionDef, initializer: str) -> None:
    library = functions_by_name(graph)
    nodes = {node.name: node for node in function.node_def}
    first = ancestors([initializer], nodes)
    for variable in [node for node in nodes.values() if node.op == "VarHandleOp"]:
        handle = f"{variable.name}:resource:0"
        users = [node for node in nodes.values() if handle in node.input]
        initial = [node for node in users if node.name in first]
        later = [node for node in users if node.name not in first]
        if (
            [node.op for node in initial] == ["AssignVariableOp"]
            and all(
                nodes[n].op in _HARMLESS for n in ancestors([producer(initial[0].input[1])], nodes)
            )
            and variable.attr["dtype"].type in _FLOATS
            and tf.TensorShape(variable.attr["shape"].shape).is_fully_defined()
            and handle not in function.ret.values()
            and _assigns_first(handle, later, nodes, library)
        ):
            initial[0].input[1] = _add_unwritten_memory(function, variable)
    nodes = {node.name: node for node in function.node_def}
    # TensorFlow would keep an unused random op, since it is stateful.
    roots = [*map(producer, function.ret.values()), *function.control_ret.values()]
    needed = ancestors(roots, nodes)
    keep_only(function.node_def, [name in needed for name in nodes])


def _add_unwritten_memory(function: FunctionDef, variable: NodeDef) -> str:
    """Costs nothing, and gives the variable the shape that an assignment is checked against."""
    name, nodes = f"{variable.name}/fedexec_empty", function.node_def
    shape = add_constant(nodes, f"{name}/shape", [d.size for d in variable.attr["shape"].shape.dim])
    add_node(nodes, name, "Empty", [shape], dtype=variable.attr["dtype"], init=AttrValue(b=False))
    return f"{name}:output:0"


def _assigns_first(
    handle: str,
    users: list[NodeDef],
    nodes: Mapping[str, NodeDef],
    library: Mapping[str, FunctionDef],
) -> bool:
    """Whether one of `users` surely assigns the variable, and the others all wait for it."""
    return any(
        all(user.name in ancestors([other.name], nodes) for other in users)
        for user in users
        if _assigns(handle, user, library)
    )


def _assigns(handle: str, node: NodeDef, library: Mapping[str, FunctionDef]) -> bool:
    if node.op == "AssignVariableOp":
        return node.input[0] == handle
    if node.op not in CALL_OPS or list(node.input).count(handle) != 1:
        return False
    callee = library[node.attr["f"].func.name]
    argument = callee.signature.input_arg[list(node.input).index(handle)].name
    nodes = {inner.name: inner for inner in callee.node_def}
    sure_to_run = ancestors(callee.control_ret.values(), nodes)
    users = [inner for inner in nodes.values() if argument in inner.input]
    return (
        argument not in callee.ret.values()
        and any(user.name in sure_to_run for user in users)
        and _assigns_first(argument, users, nodes, library)
    )
