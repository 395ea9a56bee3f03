"""Turns a graph that was made for a session into a function."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from fedexec._tensorflow import op_definition
from fedexec.errors import ComputationError
from fedexec.graphs.nodes import (
    FunctionDef,
    GraphDef,
    NodeDef,
    ancestors,
    functions_by_name,
    producer,
    runs_any,
)
from fedexec.graphs.safety.check import PRINT_OPS


@dataclasses.dataclass(frozen=True)
class Signature:
    """Which tensors of a graph are fed and fetched, and the op to run before the rest.

    Attributes:
        in_dataset: Whether a dataset will call the function, where otherwise fedexec does.
    """

    inputs: Sequence[str]
    outputs: Sequence[str]
    output_dtypes: Sequence[int]
    initializer: str = ""
    in_dataset: bool = False


def move_into_function(graph: GraphDef, signature: Signature, name: str) -> FunctionDef:
    """Replaces the graph's own nodes by a function that initialises, computes and prints."""
    nodes = {node.name: node for node in graph.node}
    library = functions_by_name(graph)
    function = graph.library.function.add()
    function.signature.name = name
    function.signature.is_stateful = True

    arguments = {}
    for index, tensor in enumerate(signature.inputs):
        placeholder = nodes.pop(producer(tensor), None)
        if placeholder is None or placeholder.op != "Placeholder":
            raise ComputationError(f"A graph's parameter {tensor!r} is not a placeholder.")
        arguments[placeholder.name] = f"fedexec_argument_{index}"
        function.signature.input_arg.add(
            name=arguments[placeholder.name], type=placeholder.attr["dtype"].type
        )
        if "shape" in placeholder.attr:
            shapes = function.arg_attr[index].attr["_output_shapes"].list.shape
            shapes.append(placeholder.attr["shape"].shape)

    def rename(tensor: str) -> str:
        source = producer(tensor)
        if source not in arguments and source not in nodes:
            raise ComputationError(f"A graph refers to {tensor!r}, which it does not have.")
        if tensor.startswith("^"):
            return "^" + arguments.get(source, source)
        if source in arguments:
            return arguments[source]
        return _output_name(nodes[source], int(tensor.partition(":")[2] or 0), library)

    initializer = producer(signature.initializer)
    first = ancestors([initializer], nodes)
    printing = [node.name for node in nodes.values() if runs_any(node, PRINT_OPS, library)]
    needed = first | ancestors([*map(producer, signature.outputs), *printing], nodes)
    for node in nodes.values():
        if node.name in needed:
            copy = function.node_def.add()
            copy.CopyFrom(node)
            copy.input[:] = map(rename, node.input)
            if node.name not in first and any(producer(i) in first for i in node.input):
                copy.input.append(f"^{initializer}")

    for index, (tensor, dtype) in enumerate(zip(signature.outputs, signature.output_dtypes)):
        function.signature.output_arg.add(name=f"fedexec_result_{index}", type=dtype)
        function.ret[f"fedexec_result_{index}"] = rename(tensor)
    for index, target in enumerate([initializer, *printing] if first else printing):
        function.signature.control_output.append(f"fedexec_effect_{index}")
        function.control_ret[f"fedexec_effect_{index}"] = target
    graph.ClearField("node")
    return function


def _output_name(node: NodeDef, index: int, library: dict[str, FunctionDef]) -> str:
    """A graph numbers a node's outputs throughout; a function, within each named output."""
    op = library[node.op].signature if node.op in library else op_definition(node.op)
    for output in op.output_arg:
        count = 1
        if key := output.number_attr or output.type_list_attr:
            default = next(attr.default_value for attr in op.attr if attr.name == key)
            value = node.attr.get(key, default)
            count = value.i if output.number_attr else len(value.list.type)
        if index < count:
            return f"{node.name}:{output.name}:{index}"
        index -= count
    raise ComputationError(f"A graph uses an output that the node {node.name!r} does not have.")
