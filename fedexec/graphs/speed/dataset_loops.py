"""Makes loops over datasets cheap to start."""

from __future__ import annotations

from collections.abc import Mapping

from fedexec._tensorflow import DatasetOptions
from fedexec._tff import tf
from fedexec.graphs.nodes import (
    AttrValue,
    FunctionDef,
    GraphDef,
    NodeDef,
    add_function,
    add_loop,
    add_node,
    argument_types,
    finish_function,
    functions_by_name,
    rename_outputs,
    turn_into_call,
    types_attr,
    unknown_shapes_attr,
)
from fedexec.graphs.speed.speedups import Draft

_RESOURCE = tf.resource.as_datatype_enum
_VARIANT = tf.variant.as_datatype_enum
BODY = "_reduction_body"
_OPTIONS = DatasetOptions(
    autotune_options={"enabled": False},
    optimization_options={"apply_default_optimizations": False},
).SerializeToString()
_ANY_TYPES = types_attr([tf.int64.as_datatype_enum])


def rewrite_reductions(draft: Draft) -> None:
    """Rewrites `ReduceDataset` as an iterator and a `While` loop.

    The op instantiates its function anew on every run, which can take longer than a client's
    training. A loop is instantiated once, with the graph around it.

    Condition: none. The loop takes each element after the step before it, as the op does.
    """
    library = functions_by_name(draft.graph)
    for function in library.values():
        reductions = [node for node in function.node_def if node.op == "ReduceDataset"]
        for index, node in enumerate(reductions):
            step = library[node.attr["f"].func.name]
            name = f"{function.signature.name}_reduce{index}"
            turn_into_call(node, _Loop(draft.graph, name, node, step).whole())
            rename_outputs(function, f"{node.name}:components:", f"{node.name}:output:")


def step_of(node: NodeDef, library: Mapping[str, FunctionDef]) -> NodeDef | None:
    """If a node is one of these loops, the node in its body that calls the reduction's function."""
    if node.op != "While" or not (body := node.attr["body"].func.name).endswith(BODY):
        return None
    return next(inner for inner in library[body].node_def if inner.name == "step")


def element_types(reduction: NodeDef, step: FunctionDef) -> list[int]:
    parameters = argument_types(step)
    state, captured = (len(reduction.attr[key].list.type) for key in ("Tstate", "Targuments"))
    return parameters[state : len(parameters) - captured]


class _Loop:
    """The three functions that stand in for one reduction."""

    def __init__(self, graph: GraphDef, name: str, node: NodeDef, step: FunctionDef) -> None:
        self._graph, self._name, self._step = graph, name, step
        self._state = list(node.attr["Tstate"].list.type)
        self._captured = list(node.attr["Targuments"].list.type)
        self._element = element_types(node, step)
        self._element_attrs = {
            "output_types": types_attr(self._element),
            "output_shapes": unknown_shapes_attr(len(self._element)),
        }
        # The loop carries the iterator, the next element if any, the state and the captures.
        self._carried = [_RESOURCE, _VARIANT, *self._state, *self._captured]

    def whole(self) -> FunctionDef:
        function, (dataset, *rest) = add_function(
            self._graph, self._name, [_VARIANT, *self._carried[2:]]
        )
        nodes, iterator = function.node_def, "iterator:handle:0"
        add_node(nodes, "iterator", "AnonymousIteratorV3", [], **self._element_attrs)
        add_node(nodes, "start", "MakeIterator", [dataset, iterator])
        add_node(
            nodes, "first", "IteratorGetNextAsOptional", [iterator, "^start"], **self._element_attrs
        )
        inputs = [iterator, "first:optional:0", *rest]
        results = add_loop(function, "loop", "While", inputs, self._condition(), self._body())
        return finish_function(function, results[2:], self._state, effect="loop")

    def _condition(self) -> FunctionDef:
        function, arguments = add_function(self._graph, f"{self._name}_condition", self._carried)
        add_node(function.node_def, "more", "OptionalHasValue", [arguments[1]])
        return finish_function(function, ["more:has_value:0"], [tf.bool.as_datatype_enum])

    def _body(self) -> FunctionDef:
        function, (iterator, optional, *rest) = add_function(
            self._graph, self._name + BODY, self._carried
        )
        nodes = function.node_def
        state, captured = rest[: len(self._state)], rest[len(self._state) :]
        add_node(nodes, "element", "OptionalGetValue", [optional], **self._element_attrs)
        element = [f"element:components:{index}" for index in range(len(self._element))]
        turn_into_call(nodes.add(name="step", input=[*state, *element, *captured]), self._step)
        # After the step, since the dataset may read what the step writes.
        add_node(
            nodes, "next", "IteratorGetNextAsOptional", [iterator, "^step"], **self._element_attrs
        )
        new_state = [f"step:output:{index}" for index in range(len(state))]
        results = [iterator, "next:optional:0", *new_state, *captured]
        return finish_function(function, results, self._carried, effect="step")


def skip_dataset_tuning(draft: Draft) -> None:
    """Iterates over datasets as they were written.

    By default tf.data rewrites a pipeline and starts a tuning thread for every iterator. On one
    client's examples that costs more than it saves.

    Condition: none. The options that it sets choose how elements are made, and not which.
    """
    for function in draft.graph.library.function:
        declared = {
            n.name: n.attr["output_types"] for n in function.node_def if "output_types" in n.attr
        }
        for node in [node for node in function.node_def if node.op == "MakeIterator"]:
            name = f"{node.name}/fedexec_options"
            # The op takes the real types from its input, but TensorFlow warns if these differ.
            types = declared.get(node.input[1].partition(":")[0], _ANY_TYPES)
            add_node(
                function.node_def,
                name,
                "OptionsDataset",
                node.input[:1],
                serialized_options=AttrValue(s=_OPTIONS),
                output_types=types,
                output_shapes=unknown_shapes_attr(len(types.list.type)),
            )
            node.input[0] = f"{name}:handle:0"
