"""Asks the site for a client's examples before a joined graph runs, and not from within it.

Condition: the request is made on every run, and its inputs are constants or arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fedexec._tff import tf
from fedexec.graphs import site_calls
from fedexec.graphs.nodes import AttrValue, FunctionDef, NodeDef, producer
from fedexec.graphs.safety.bind import Callbacks
from fedexec.graphs.speed.joining import Joint

_VARIANT = tf.variant.as_datatype_enum


class Read(NamedTuple):
    """A request whose answer is the argument `name`.

    Attributes:
        inputs: Each is a constant, or the position of an argument.
    """

    name: str
    service: Callable[..., Sequence[tf.Tensor]]
    inputs: Sequence[tf.Tensor | int]


def take_out_reads(joint: Joint, callbacks: Callbacks) -> list[Read]:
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
                _replace(node, found[-1].name)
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


def _replace(request: NodeDef, argument: str) -> None:
    request.op = "Identity"
    request.input[:] = [argument]
    request.ClearField("attr")
    request.ClearField("experimental_type")
    request.attr["T"].CopyFrom(AttrValue(type=_VARIANT))
