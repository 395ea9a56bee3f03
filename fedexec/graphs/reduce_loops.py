"""Rewrites `ReduceDataset` as an iterator and a `While` loop.

The op instantiates its function anew on every run, which can take longer than a client's training.
A loop is instantiated once, with the graph around it.
"""

from __future__ import annotations

from collections.abc import Sequence

from fedexec._tff import tf
from fedexec.graphs.nodes import (
    AttrValue,
    FunctionDef,
    GraphDef,
    NodeDef,
    add_node,
    functions_by_name,
    types_attr,
    unknown_shapes_attr,
)

_RESOURCE = tf.resource.as_datatype_enum
_VARIANT = tf.variant.as_datatype_enum


def rewrite_reductions(graph: GraphDef) -> None:
    library = functions_by_name(graph)
    for function in library.values():
        reductions = [node for node in function.node_def if node.op == "ReduceDataset"]
        for index, node in enumerate(reductions):
            step = library[node.attr["f"].func.name]
            name = f"{function.signature.name}_reduce{index}"
            _Loop(graph, name, node, step).replace(node)
            _rename_outputs(function, f"{node.name}:components:", f"{node.name}:output:")


class _Loop:
    """The three functions that stand in for one reduction."""

    def __init__(self, graph: GraphDef, name: str, node: NodeDef, step: FunctionDef) -> None:
        self._graph, self._name, self._step = graph, name, step
        self._state = list(node.attr["Tstate"].list.type)
        self._captured = list(node.attr["Targuments"].list.type)
        parameters = [argument.type for argument in step.signature.input_arg]
        self._element = parameters[len(self._state) : len(parameters) - len(self._captured)]
        self._element_attrs = {
            "output_types": types_attr(self._element),
            "output_shapes": unknown_shapes_attr(len(self._element)),
        }
        # The loop carries the iterator, the next element if any, the state and the captures.
        self._carried = [_RESOURCE, _VARIANT, *self._state, *self._captured]

    def replace(self, node: NodeDef) -> None:
        node.op = "StatefulPartitionedCall"
        node.ClearField("attr")
        node.ClearField("experimental_type")
        node.attr["f"].CopyFrom(self._whole())
        node.attr["Tin"].CopyFrom(types_attr([_VARIANT, *self._state, *self._captured]))
        node.attr["Tout"].CopyFrom(types_attr(self._state))

    def _whole(self) -> AttrValue:
        function, (dataset, *rest) = self._function("", [_VARIANT, *self._carried[2:]])
        nodes, iterator = function.node_def, "iterator:handle:0"
        add_node(nodes, "iterator", "AnonymousIteratorV3", [], **self._element_attrs)
        add_node(nodes, "start", "MakeIterator", [dataset, iterator])
        add_node(
            nodes, "first", "IteratorGetNextAsOptional", [iterator, "^start"], **self._element_attrs
        )
        add_node(
            nodes,
            "loop",
            "While",
            [iterator, "first:optional:0", *rest],
            T=types_attr(self._carried),
            cond=self._condition(),
            body=self._body(),
            parallel_iterations=AttrValue(i=1),
        )
        results = [f"loop:output:{2 + index}" for index in range(len(self._state))]
        return _finish(function, results, self._state, effect="loop")

    def _condition(self) -> AttrValue:
        function, arguments = self._function("_condition", self._carried)
        add_node(function.node_def, "more", "OptionalHasValue", [arguments[1]])
        return _finish(function, ["more:has_value:0"], [tf.bool.as_datatype_enum])

    def _body(self) -> AttrValue:
        function, (iterator, optional, *rest) = self._function("_body", self._carried)
        nodes, state, captured = (
            function.node_def,
            rest[: len(self._state)],
            rest[len(self._state) :],
        )
        add_node(nodes, "element", "OptionalGetValue", [optional], **self._element_attrs)
        element = [f"element:components:{index}" for index in range(len(self._element))]
        add_node(
            nodes,
            "step",
            "StatefulPartitionedCall",
            [*state, *element, *captured],
            f=AttrValue(func={"name": self._step.signature.name}),
            Tin=types_attr([*self._state, *self._element, *self._captured]),
            Tout=types_attr(self._state),
        )
        # After the step, since the dataset may read what the step writes.
        add_node(
            nodes, "next", "IteratorGetNextAsOptional", [iterator, "^step"], **self._element_attrs
        )
        new_state = [f"step:output:{index}" for index in range(len(state))]
        results = [iterator, "next:optional:0", *new_state, *captured]
        return _finish(function, results, self._carried, effect="step")

    def _function(self, suffix: str, dtypes: Sequence[int]) -> tuple[FunctionDef, list[str]]:
        function = self._graph.library.function.add()
        function.signature.name = self._name + suffix
        for index, dtype in enumerate(dtypes):
            function.signature.input_arg.add(name=f"argument_{index}", type=dtype)
        return function, [argument.name for argument in function.signature.input_arg]


def _finish(
    function: FunctionDef, results: Sequence[str], dtypes: Sequence[int], effect: str | None = None
) -> AttrValue:
    for index, (tensor, dtype) in enumerate(zip(results, dtypes)):
        function.signature.output_arg.add(name=f"result_{index}", type=dtype)
        function.ret[f"result_{index}"] = tensor
    if effect is not None:
        function.signature.is_stateful = True
        function.signature.control_output.append(effect)
        function.control_ret[effect] = effect
    return AttrValue(func={"name": function.signature.name})


def _rename_outputs(function: FunctionDef, old: str, new: str) -> None:
    def rename(tensor: str) -> str:
        return new + tensor[len(old) :] if tensor.startswith(old) else tensor

    for node in function.node_def:
        node.input[:] = [rename(tensor) for tensor in node.input]
    for key, tensor in list(function.ret.items()):
        function.ret[key] = rename(tensor)
