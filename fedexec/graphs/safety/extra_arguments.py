"""Hands a tensor from the top of a graph to the functions that use it, through all between."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from fedexec._tensorflow import op_definition
from fedexec.errors import PolicyError
from fedexec.graphs.nodes import (
    FunctionDef,
    GraphDef,
    NodeDef,
    all_nodes,
    callees,
    data_inputs,
    functions_by_name,
)

_LOOPS = frozenset({"While", "StatelessWhile", "For"})


def pass_to_functions(graph: GraphDef, tensor: str, dtype: int) -> None:
    """`tensor` names a node of the graph, and becomes the last argument of those functions."""
    library = functions_by_name(graph)
    takers = _takers(graph, library, tensor)
    for name in takers:
        library[name].signature.input_arg.add(name=tensor, type=dtype)
        _add_shape(library[name], "_input_shapes")
    bodies = set()
    for node in all_nodes(graph):
        if not takers.isdisjoint(callees(node)):
            _pass(node, library, tensor, dtype)
            if node.op in _LOOPS:
                bodies.add(node.attr["body"].func.name)
    for name in bodies:  # A loop gives its body only what the previous pass returned.
        library[name].signature.output_arg.add(name=f"{tensor}_again", type=dtype)
        library[name].ret[f"{tensor}_again"] = tensor


def _takers(graph: GraphDef, library: Mapping[str, FunctionDef], tensor: str) -> set[str]:
    """The functions that take it, their callers, and the other branches of the same nodes."""
    found = {
        name
        for name, function in library.items()
        if any(tensor in node.input for node in function.node_def)
    }
    owners = [(set(), graph.node), *(({name}, f.node_def) for name, f in library.items())]
    calls = [
        (owner, called)
        for owner, nodes in owners
        for node in nodes
        if (called := library.keys() & callees(node))
    ]
    while more := {n for owner, called in calls if called & found for n in owner | called} - found:
        found |= more
    return found


def append_input(node: NodeDef, tensor: str) -> None:
    node.input.insert(len(data_inputs(node)), tensor)


def _pass(node: NodeDef, library: Mapping[str, FunctionDef], tensor: str, dtype: int) -> None:
    if node.op in library:
        append_input(node, tensor)
        return
    arguments = op_definition(node.op).input_arg
    keys = [key for key, value in node.attr.items() if value.HasField("func") or value.list.func]
    for types in {_captures(node, key, arguments) for key in keys}:
        end = 0
        for argument in arguments:
            if argument.type_list_attr:
                end += len(node.attr[argument.type_list_attr].list.type)
            else:
                end += node.attr[argument.number_attr].i if argument.number_attr else 1
            if argument.type_list_attr == types:
                break
        node.input.insert(end, tensor)
        node.attr[types].list.type.append(dtype)
    if node.op in _LOOPS:
        node.ClearField("experimental_type")
        _add_shape(node, "output_shapes")
        _add_shape(node, "_output_shapes")


def _captures(node: NodeDef, key: str, arguments: Sequence[Any]) -> str:
    """The attribute with the types of the inputs that end the arguments of the function `key`."""
    present = {argument.type_list_attr for argument in arguments}
    for name in (f"T{key}_other_arguments", f"T{key}_args", "Tcaptured", "Targuments", "Tin", "T"):
        if name in present:
            return name
    raise PolicyError(f"The op {node.op} may not read data or make state. Do that outside it.")


def _add_shape(holder: Any, key: str) -> None:
    if key in holder.attr and holder.attr[key].list.shape:
        holder.attr[key].list.shape.add(unknown_rank=True)
