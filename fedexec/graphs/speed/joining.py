"""Joins graphs into one function, which calls each in turn.

Between two runs of graphs lies Python, which takes longer than a small client's training. And
within one run TensorFlow can overwrite a tensor that nothing else needs.

Condition: every graph runs on the calling thread, and may run again. Each keeps the arithmetic
that it has alone, so the results are the same to the bit.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fedexec._tff import tf
from fedexec.graphs import site_calls
from fedexec.graphs.nodes import (
    AttrValue,
    FunctionDef,
    GraphDef,
    add_function,
    add_node,
    finish_function,
    functions_by_name,
    producer,
    turn_into,
    turn_into_call,
)
from fedexec.graphs.safety.bind import Callbacks
from fedexec.graphs.safety.extra_arguments import append_input, pass_to_functions
from fedexec.graphs.speed.speedups import Draft

INPUT = -1
_VARIANT = tf.variant.as_datatype_enum


class Wire(NamedTuple):
    """One result of a part or, if `part` is `INPUT`, one argument of the whole."""

    part: int
    position: int


class Joint:
    """The function that calls the parts. Their graphs stay apart until `merged`.

    Args:
        wiring: For each part, where its arguments come from.
    """

    def __init__(
        self,
        name: str,
        parts: Sequence[Draft],
        wiring: Sequence[Sequence[Wire]],
        results: Sequence[Wire],
    ) -> None:
        self.parts, self._graph = parts, GraphDef()
        dtypes = {
            wire.position: argument.type
            for part, wires in zip(parts, wiring)
            for argument, wire in zip(part.main.signature.input_arg, wires)
            if wire.part == INPUT
        }
        self.main, arguments = add_function(self._graph, name, [dtypes[i] for i in sorted(dtypes)])

        def tensor(wire: Wire) -> str:
            if wire.part == INPUT:
                return arguments[wire.position]
            return f"part{wire.part}:output:{wire.position}"

        after: list[str] = []
        for index, (part, wires) in enumerate(zip(parts, wiring)):
            call = self.main.node_def.add(name=f"part{index}", input=[*map(tensor, wires), *after])
            turn_into_call(call, part.main)
            after = [f"^{call.name}"]
        given = [parts[part].main.signature.output_arg[position].type for part, position in results]
        finish_function(self.main, list(map(tensor, results)), given, effect=call.name)

    def library(self) -> dict[str, FunctionDef]:
        graphs = [self._graph, *(part.graph for part in self.parts)]
        return {name: f for graph in graphs for name, f in functions_by_name(graph).items()}

    def private_name(self, hint: str) -> str:
        """No graph can guess it, and so take an argument that is meant for another."""
        return f"{self.main.signature.name}_{hint}"

    def add_argument(self, name: str, dtype: tf.DType) -> None:
        """Makes it the last argument of the whole, and hands it to the nodes that name it."""
        self.main.signature.input_arg.add(name=name, type=dtype.as_datatype_enum)
        for part, call in zip(self.parts, self.main.node_def):
            pass_to_functions(part.graph, name, dtype.as_datatype_enum)
            if len(part.main.signature.input_arg) > len(call.attr["Tin"].list.type):
                append_input(call, name)
                call.attr["Tin"].list.type.append(dtype.as_datatype_enum)

    def merged(self) -> GraphDef:
        for part in self.parts:
            _compute_every_result(part.main)
            self._graph.library.function.extend(part.graph.library.function)
        return self._graph


def _compute_every_result(function: FunctionDef) -> None:
    """A result that nobody uses may still fail."""
    nodes = {node.name for node in function.node_def}
    last = sorted(nodes.intersection(map(producer, function.ret.values())))
    done = add_node(function.node_def, "fedexec_done", "NoOp", [f"^{name}" for name in last])
    function.signature.control_output.append(done.name)
    function.control_ret[done.name] = done.name


class Read(NamedTuple):
    """A request whose answer is the argument `name`.

    Attributes:
        inputs: Each is a constant, or the position of an argument.
    """

    name: str
    service: Callable[..., Sequence[tf.Tensor]]
    inputs: Sequence[tf.Tensor | int]


def take_out_reads(joint: Joint, callbacks: Callbacks) -> list[Read]:
    """Asks the site for a client's examples before a joined graph runs, and not from within it.

    Condition: the request is made on every run, and its inputs are constants or arguments.
    """
    found: list[Read] = []
    positions = {argument.name: i for i, argument in enumerate(joint.main.signature.input_arg)}
    for part, call in zip(joint.parts, joint.main.node_def):
        names = [argument.name for argument in part.main.signature.input_arg]
        known = {name: positions[at] for name, at in zip(names, call.input) if at in positions}
        for node in part.main.node_def:
            if node.op != site_calls.OP or list(node.attr["Tout"].list.type) != [_VARIANT]:
                continue
            service = callbacks.service_with_token(node.attr["token"].s)
            inputs = [_source(tensor, part.main, known) for tensor in node.input]
            if service is not None and all(each is not None for each in inputs):
                found.append(Read(joint.private_name(f"read{len(found)}"), service[1], inputs))
                turn_into(node, "Identity", T=AttrValue(type=_VARIANT))
                node.input[:] = [found[-1].name]
                joint.add_argument(found[-1].name, tf.variant)
    return found


def _source(
    tensor: str, function: FunctionDef, arguments: Mapping[str, int]
) -> tf.Tensor | int | None:
    nodes = {node.name: node for node in function.node_def}
    # Taken out as they are passed, in case they form a cycle.
    while not tensor.startswith("^") and (node := nodes.pop(producer(tensor), None)) is not None:
        if node.op == "Const" and not node.input:
            value = node.attr["value"].tensor
            is_text = value.dtype == tf.string and not value.tensor_shape.dim
            return tf.constant(tf.make_ndarray(value), tf.string) if is_text else None
        if node.op != "Identity" or len(node.input) != 1:
            return None
        tensor = node.input[0]
    return arguments.get(tensor)
