"""Skips the initial value of a variable that is assigned before anything reads it.

A client's graph builds its model, with random weights, and then overwrites them with the server's.

Condition: the initial value has no effects, and one assignment is sure to run before any other use.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping

from fedexec._tff import tf
from fedexec.graphs.nodes import (
    CALL_OPS,
    FunctionDef,
    GraphDef,
    NodeDef,
    add_node,
    all_nodes,
    ancestors,
    callees,
    drop_unneeded,
    functions_by_name,
    producer,
    turn_into,
)
from fedexec.graphs.speed.speedups import Draft

# Ops that initial values are drawn with, which can neither fail nor have an effect.
_HARMLESS = frozenset(
    {
        *("Const", "Fill", "Identity", "Add", "AddV2", "Sub", "Mul"),
        *("RandomUniform", "RandomStandardNormal", "TruncatedNormal"),
        *("StatelessRandomGetKeyCounter", "StatelessRandomGetAlg", "StatelessRandomUniformV2"),
        *("StatelessRandomNormalV2", "StatelessTruncatedNormalV2"),
    }
)


def drop_dead_initializers(draft: Draft) -> None:
    graph, function = draft.graph, draft.main
    # After a merge, a use would not wait for an assignment in a branch that is not taken.
    if any(node.op == "Merge" for node in all_nodes(graph)):
        return
    # Only these can be edited for the sake of one variable.
    library = _called_once(graph)
    nodes = {node.name: node for node in function.node_def}
    first = ancestors([draft.initializer], nodes)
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
            and tf.TensorShape(variable.attr["shape"].shape).is_fully_defined()
            and (found := _first_assignment(handle, later, function, library))
        ):
            _keep_shape_check(*found, variable)
            turn_into(initial[0], "NoOp")
            del initial[0].input[:2]
    drop_unneeded(function)  # TensorFlow would keep an unused random op, since it is stateful.


def _called_once(graph: GraphDef) -> dict[str, FunctionDef]:
    calls = collections.Counter(name for node in all_nodes(graph) for name in callees(node))
    return {name: f for name, f in functions_by_name(graph).items() if calls[name] == 1}


def _first_assignment(
    handle: str, users: list[NodeDef], function: FunctionDef, library: Mapping[str, FunctionDef]
) -> tuple[FunctionDef, NodeDef] | None:
    """The assignment that is sure to run, and that every other use of the variable waits for."""
    nodes = {node.name: node for node in function.node_def}
    earliest = set.intersection(*(ancestors([user.name], nodes) for user in users)) if users else ()
    node = next((user for user in users if user.name in earliest), None)
    if node is None or handle in function.ret.values() or list(node.input).count(handle) != 1:
        return None
    if node.op == "AssignVariableOp":
        return (function, node) if node.input[0] == handle else None
    if node.op not in CALL_OPS or (callee := library.get(node.attr["f"].func.name)) is None:
        return None
    argument = callee.signature.input_arg[list(node.input).index(handle)].name
    inner = {each.name: each for each in callee.node_def}
    inner_users = [each for each in inner.values() if argument in each.input]
    sure_to_run = ancestors(callee.control_ret.values(), inner)
    if not any(user.name in sure_to_run for user in inner_users):
        return None
    return _first_assignment(argument, inner_users, callee, library)


def _keep_shape_check(function: FunctionDef, assignment: NodeDef, variable: NodeDef) -> None:
    """An assignment compares its value's shape with that of the value before, and now has none."""
    if "validate_shape" in assignment.attr and assignment.attr["validate_shape"].b:
        name, attrs = f"{assignment.name}/fedexec_shape", variable.attr
        value = [assignment.input[1]]
        add_node(
            function.node_def, name, "EnsureShape", value, T=attrs["dtype"], shape=attrs["shape"]
        )
        assignment.input[1] = f"{name}:output:0"
