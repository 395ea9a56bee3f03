"""Rewrites a reduction over batches of examples as a loop that slices their columns.

An iterator starts a thread, and copies each example twice. For a small client that takes about as
long as its training.

Condition: the pipeline is one that `find_pipelines` finds, and its settings are at hand where the
reduction is. The dataset is still built: it checks the settings, and counts the batches. A shuffle
is still done by tf.data, on the rows' numbers, so the order is the same. If the loop would be
endless, or the order too long to hold, the graph fails with `NOT_SLICED` before its first step.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from fedexec._tff import tf
from fedexec.graphs.nodes import (
    CALL_OPS,
    AttrValue,
    FunctionDef,
    GraphDef,
    NodeDef,
    add_function,
    add_loop,
    add_node,
    add_op,
    add_value,
    ancestors,
    callees,
    finish_function,
    producer,
    rename_outputs,
    turn_into_call,
    types_attr,
    unknown_shapes_attr,
)
from fedexec.graphs.safety.extra_arguments import append_input
from fedexec.graphs.speed.dataset_loops import BODY, element_types
from fedexec.graphs.speed.joining import Joint

NOT_SLICED = "fedexec-not-sliced"
_LONGEST_ORDER = 2**22
_INT64 = tf.int64.as_datatype_enum
_BOOL = tf.bool.as_datatype_enum
# What tf.data's Python makes of constant settings.
_ON_CONSTANTS = frozenset(
    {"Const", "Cast", "Equal", "FloorMod", "Identity", "LogicalAnd", "SelectV2"}
)
_FROM_THE_END = {
    "repeat": ("RepeatDataset",),
    "batch": ("BatchDatasetV2",),
    "shuffle": ("ShuffleDataset", "ShuffleDatasetV3"),
}


class Sliced(NamedTuple):
    """A source whose `Columns` the whole takes as well, and what they have to be."""

    source: str
    dtypes: list[int]
    are_batched: bool


def slice_reductions(
    joint: Joint,
    sources: Sequence[str],
    only_row: Sequence[tf.TensorShape] = (),
    batched: Container[str] = (),
) -> list[Sliced]:
    """`sources` are the arguments of the whole that may have examples.

    Args:
        batched: The sources that may come in batches already.
        only_row: The columns' shapes, if they will have just one row. That needs no shuffle, and
            is every batch, so whatever a step makes of its shape is a constant.
    """
    library, taken = joint.library(), []
    for index, found in enumerate(list(find_pipelines(library, joint.main, sources))):
        pipeline = found._replace(shuffle=None) if only_row else found
        function, node = pipeline.reduction
        if pipeline.batch is None and pipeline.source not in batched:
            continue
        if (settings := _settings(pipeline, joint.private_name(f"setting{index}"))) is None:
            continue
        graph = next(p.graph for p in joint.parts if function in p.graph.library.function)
        step = library[node.attr["f"].func.name]
        loop = _Loop(graph, f"{function.signature.name}_slices{index}", pipeline, step, only_row)
        dtypes = [*loop.element, *[_INT64] * (pipeline.batch is None)]
        columns = [joint.private_name(f"column{index}_{i}") for i in range(len(dtypes))]
        for tensor in (*columns, *settings):
            append_input(node, tensor)
        turn_into_call(node, loop.whole())
        rename_outputs(function, f"{node.name}:components:", f"{node.name}:output:")
        taken.append(Sliced(pipeline.source, loop.element, pipeline.batch is None))
        for column, dtype in zip(columns, dtypes):
            joint.add_argument(column, tf.as_dtype(dtype))
    return taken


def _settings(pipeline: Pipeline, prefix: str) -> list[str] | None:
    """The batch's size, the number of passes, and a shuffle's buffer size and two seeds."""
    function = pipeline.reduction.function
    wanted = [
        (pipeline.batch, 1),
        (pipeline.repeat, 1),
        *((pipeline.shuffle, i) for i in (1, 2, 3)),
    ]
    found = [
        _brought(step, step.node.input[position], function, f"{prefix}_{index}/")
        for index, (step, position) in enumerate(wanted)
        if step is not None
    ]
    return list(filter(None, found)) if all(found) else None


def _brought(step: Step, tensor: str, into: FunctionDef, prefix: str) -> str | None:
    """A tensor of another function is computed again, if it comes from constants alone."""
    if step.function is into:
        return tensor
    nodes = {node.name: node for node in step.function.node_def}
    needed = [nodes[name] for name in sorted(ancestors([producer(tensor)], nodes))]
    inputs = [tensor, *(name for node in needed for name in node.input)]
    if any(node.op not in _ON_CONSTANTS for node in needed) or not all(":" in i for i in inputs):
        return None
    for node in needed:
        renamed = [prefix + name for name in node.input]
        add_node(into.node_def, prefix + node.name, node.op, renamed, **node.attr)
    return prefix + tensor


class _Loop:
    """The three functions that stand in for one reduction."""

    def __init__(
        self,
        graph: GraphDef,
        name: str,
        pipeline: Pipeline,
        step: FunctionDef,
        only_row: Sequence[tf.TensorShape],
    ) -> None:
        self._graph, self._name, self._step = graph, name, step
        self._only_row = [AttrValue(shape=shape.as_proto()) for shape in only_row]
        self._shuffle, self._repeats = pipeline.shuffle, pipeline.repeat is not None
        node = pipeline.reduction.node
        self._state = list(node.attr["Tstate"].list.type)
        self._captured = list(node.attr["Targuments"].list.type)
        self.element = element_types(node, step)
        self._given = [*self._state, *self._captured, *self.element]
        # After those the loop carries the step's number, the number of steps in all and in a pass,
        # the batch's size and a shuffle's order. The numbers are vectors of one, as slices need.
        self._carried = [*self._given, *[_INT64] * (4 if self._shuffle is None else 6)]

    def whole(self) -> FunctionDef:
        settings = [_INT64] * (1 + self._repeats + 3 * (self._shuffle is not None))
        dtypes = [tf.variant.as_datatype_enum, *self._given, *settings]
        function, (dataset, *rest) = add_function(self._graph, self._name, dtypes)
        given, (size, *others) = rest[: len(self._given)], rest[len(self._given) :]
        add, number = functools.partial(add_op, function), functools.partial(add_value, function)
        steps = in_a_pass = add("DatasetCardinality", dataset)
        passes = number(1)
        if self._repeats:
            steps = _checked(function, steps, add("GreaterEqual", steps, number(0), T=_INT64))
            passes = add("Maximum", others.pop(0), passes, T=_INT64)
            in_a_pass = add("FloorDiv", steps, passes, T=_INT64)
        shuffled = []
        if self._shuffle is not None:
            shape = add("Shape", given[-1], T=self.element[-1], out_type=_INT64)
            rows = _rows_of(function, shape, _INT64, number(0))
            rows = add("Maximum", rows, number(1), T=_INT64)
            size = add("Minimum", size, rows, T=_INT64)
            shuffled = [rows, _order(function, self._shuffle.node, rows, passes, others)]
        inputs = [*given, number([0]), steps, in_a_pass, size, *shuffled]
        shapes = unknown_shapes_attr(len(inputs))
        results = add_loop(
            function, "loop", "While", inputs, self._condition(), self._body(), output_shapes=shapes
        )
        return finish_function(function, results, self._state, effect="loop")

    def _condition(self) -> FunctionDef:
        function, arguments = add_function(self._graph, f"{self._name}_condition", self._carried)
        index, steps, *_ = arguments[len(self._given) :]
        more = add_op(function, "Less", index, steps, T=_INT64)
        # Not the vector itself, which is true if it is not empty.
        return finish_function(function, [add_op(function, "Squeeze", more, T=_BOOL)], [_BOOL])

    def _body(self) -> FunctionDef:
        function, arguments = add_function(self._graph, self._name + BODY, self._carried)
        add = functools.partial(add_op, function, T=_INT64)
        state, captured = len(self._state), len(self._state) + len(self._captured)
        columns = list(zip(arguments[captured:], self.element))
        index, *fixed = arguments[len(self._given) :]
        _, in_a_pass, size, *shuffled = fixed
        start = add("Mul", add("FloorMod", index, in_a_pass) if self._repeats else index, size)
        stop = add("AddV2", start, size)
        if self._only_row:
            element = [
                add("EnsureShape", column, T=dtype, shape=shape)
                for (column, dtype), shape in zip(columns, self._only_row)
            ]
        elif shuffled:
            rows, order = shuffled
            passed = add("Mul", add("FloorDiv", index, in_a_pass), rows)
            ends = [add("AddV2", passed, end) for end in (start, add("Minimum", stop, rows))]
            chosen = _slice(function, order, _INT64, *ends)
            element = [_rows_of(function, column, dtype, chosen) for column, dtype in columns]
        else:
            element = [_slice(function, column, dtype, start, stop) for column, dtype in columns]
        inputs = [*arguments[:state], *element, *arguments[state:captured]]
        turn_into_call(function.node_def.add(name="step", input=inputs), self._step)
        results = [f"step:output:{position}" for position in range(state)]
        # The optimiser inlines a step only if something waits for it.
        following = add("AddV2", index, add_value(function, 1), "^step")
        results += [*arguments[state : len(self._given)], following]
        return finish_function(function, [*results, *fixed], self._carried, effect="step")


def _order(
    function: FunctionDef, shuffle: NodeDef, rows: str, passes: str, settings: Sequence[str]
) -> str:
    """The numbers of the rows, for one pass after another."""
    add, number = functools.partial(add_op, function), functools.partial(add_value, function)
    made = {"output_types": types_attr([_INT64]), "output_shapes": unknown_shapes_attr(1)}
    most = add("FloorDiv", number(_LONGEST_ORDER), rows, T=_INT64)
    passes = _checked(function, passes, add("LessEqual", passes, most, T=_INT64))
    order = add("RangeDataset", number(0), rows, number(1), **made)
    again = {key: value for key, value in shuffle.attr.items() if key == "reshuffle_each_iteration"}
    seeds = [] if shuffle.op == "ShuffleDataset" else [add("DummySeedGenerator")]
    order = add(shuffle.op, order, *settings, *seeds, **made, **again)
    order = add("RepeatDataset", order, passes, **made)
    order = add("BatchDataset", order, add("Mul", rows, passes, T=_INT64), **made)
    return add("DatasetToSingleElement", order, **made)


def _checked(function: FunctionDef, number: str, holds: str) -> str:
    sign = add_value(function, NOT_SLICED, tf.string)
    strings = types_attr([tf.string.as_datatype_enum])
    check = add_node(
        function.node_def, f"check{len(function.node_def)}", "Assert", [holds, sign], T=strings
    )
    return add_op(function, "Identity", number, f"^{check.name}", T=_INT64)


def _slice(function: FunctionDef, tensor: str, dtype: int, start: str, stop: str) -> str:
    """It ends with the tensor, if `stop` lies beyond."""
    inputs = [tensor, start, stop, add_value(function, [1])]
    return add_op(function, "StridedSlice", *inputs, T=dtype, Index=_INT64)


def _rows_of(function: FunctionDef, tensor: str, dtype: int, rows: str) -> str:
    return add_op(function, "Gather", tensor, rows, Tparams=dtype, Tindices=_INT64)


class Step(NamedTuple):
    function: FunctionDef
    node: NodeDef


class Pipeline(NamedTuple):
    """`source` is the argument of the outermost function that has the examples."""

    source: str
    shuffle: Step | None
    batch: Step | None
    repeat: Step | None
    reduction: Step


def find_pipelines(
    library: Mapping[str, FunctionDef], outermost: FunctionDef, sources: Container[str]
) -> Iterator[Pipeline]:
    """Finds the reductions whose batches are just runs of rows.

    Condition: from the read to the reduction there is perhaps a shuffle, then a batch, and perhaps
    a repeat. Without a shuffle, the batch may be the source's own. Nothing else iterates over a
    shuffle, since each pass over it changes the next.
    """
    flow = _Flow(library, outermost)
    for function in library.values():
        for node in [node for node in function.node_def if node.op == "ReduceDataset"]:
            reduction = latest = Step(function, node)
            steps: dict[str, Step] = {}
            is_shared = False
            made, shared_here = flow.origin(function, node.input[0])
            for kind, ops in _FROM_THE_END.items():
                if isinstance(made, Step) and made.node.op in ops:
                    steps[kind] = latest = made
                    is_shared |= shared_here
                    made, shared_here = flow.origin(latest.function, latest.node.input[0])
            shuffle = steps.get("shuffle")
            if shuffle is not None and (is_shared or not _has_own_seeds(shuffle)):
                continue
            if isinstance(made, str) and made in sources and ("batch" in steps or not shuffle):
                yield Pipeline(made, shuffle, steps.get("batch"), steps.get("repeat"), reduction)


def _has_own_seeds(shuffle: Step) -> bool:
    makers = {node.name for node in shuffle.function.node_def if node.op == "DummySeedGenerator"}
    return shuffle.node.op == "ShuffleDataset" or producer(shuffle.node.input[4]) in makers


class _Flow:
    """Follows a tensor back through calls, of functions that are called in one place only."""

    def __init__(self, library: Mapping[str, FunctionDef], outermost: FunctionDef) -> None:
        self._library, self._outermost = library, outermost
        self._callers: dict[str, list[Step]] = collections.defaultdict(list)
        for function in library.values():
            for node in function.node_def:
                for name in filter(library.__contains__, callees(node)):
                    self._callers[name].append(Step(function, node))

    def origin(self, function: FunctionDef, tensor: str) -> tuple[Step | str | None, bool]:
        """The node or outermost argument that made a dataset, and whether it has other uses."""
        is_shared, seen = False, set()
        while (place := (function.signature.name, tensor)) not in seen:
            seen.add(place)
            is_shared |= _uses(function, tensor) > 1
            arguments = [argument.name for argument in function.signature.input_arg]
            node = next((n for n in function.node_def if n.name == producer(tensor)), None)
            if tensor in arguments:
                if function is self._outermost:
                    return tensor, is_shared
                if (call := self._only_call(function.signature.name)) is None:
                    break
                function, tensor = call.function, call.node.input[arguments.index(tensor)]
            elif node is None:
                break
            elif node.op == "Identity":
                tensor = node.input[0]
            elif node.op in CALL_OPS and self._only_call(node.attr["f"].func.name):
                function = self._library[node.attr["f"].func.name]
                result = function.signature.output_arg[int(tensor.rpartition(":")[2])]
                tensor = function.ret[result.name]
            else:
                return Step(function, node), is_shared
        return None, is_shared

    def _only_call(self, name: str) -> Step | None:
        calls = self._callers[name]
        return calls[0] if len(calls) == 1 and calls[0].node.op in CALL_OPS else None


def _uses(function: FunctionDef, tensor: str) -> int:
    readers = [node for node in function.node_def if node.op != "DatasetCardinality"]
    read = [name for node in readers for name in node.input]
    return [*read, *function.ret.values()].count(tensor)
