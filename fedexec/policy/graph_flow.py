"""Tells an aggregate that combines clients' values from one that lists or picks them.

It follows a client's value through the aggregate's `accumulate`. If some of that reaches the new
total without having been added to the old one, or the like, the total holds the value itself.
This catches honest programs. Arithmetic can hide a list, and nothing here would see that.
"""

from __future__ import annotations

import functools
import graphlib
import operator
import re
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fedexec._tff import tf, tff
from fedexec.executors.strategies import plan, secure_sums
from fedexec.graphs import nodes
from fedexec.graphs.safety import check
from fedexec.language import datasets, syntax, values
from fedexec.policy.rules import refusal

# What a tensor holds, as bits. A struct is a tuple of them, or one number for all its tensors.
_TOTAL, _CLIENT = 1, 2

_PAIRWISE = frozenset(
    {
        *("Add", "AddV2", "AddN", "AccumulateNV2", "BiasAdd", "Sub", "Mul", "Maximum", "Minimum"),
        *("LogicalAnd", "LogicalOr", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "MatMul"),
        *("TensorScatterAdd", "TensorScatterSub", "TensorScatterMax", "TensorScatterMin"),
        "SparseTensorDenseAdd",
    }
)
_REDUCING = frozenset(
    {"Sum", "Mean", "Prod", "Max", "Min", "All", "Any", "EuclideanNorm", "UnsortedSegmentSum"}
)
_SHAPE_ONLY = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
_BRANCHING = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
_LOOPS = frozenset({"While", "StatelessWhile"})
# What these put into a variable, a table, an iterator or a queue comes out through its handle.
_STORING = frozenset(
    {
        *("AssignVariableOp", "ResourceStridedSliceAssign"),
        *("ResourceScatterUpdate", "ResourceScatterNdUpdate"),
        *("LookupTableInsertV2", "LookupTableImportV2"),
        *("InitializeTableV2", "InitializeTableFromDataset"),
        *("MakeIterator", "QueueEnqueueV2", "QueueEnqueueManyV2"),
    }
)
_HANDLE = re.compile(r"VarHandleOp|.*HashTable.*|AnonymousIterator.*|.*QueueV2")
# Functions that call functions can take exponential time to follow.
_MOST_VISITS_OF_A_NODE = 100

_known: weakref.WeakKeyDictionary[syntax.Graph, dict[tuple[int, ...], list[int]]]
_known = weakref.WeakKeyDictionary()


def lists_values(aggregate: plan.Aggregate) -> bool:
    value, _, accumulate, _ = aggregate.inputs
    return value.per_client and bool(_union(_of_node(accumulate)((_TOTAL, _CLIENT))) & _CLIENT)


def _union(held: Any) -> int:
    if isinstance(held, (tuple, list)):
        return functools.reduce(operator.or_, map(_union, held), 0)
    return held if isinstance(held, int) else 0


def _select(held: Any, index: int) -> Any:
    return held[index] if isinstance(held, (tuple, list)) else held


def _of_node(node: plan.Node) -> Any:
    if not node.functions:
        return 0
    if node.done:
        return _of_expression(node.value, {})
    parts = tuple(map(_of_node, node.inputs))
    return parts if isinstance(node, plan.Pack) else parts[0](parts[1] if parts[1:] else 0)


def _of_expression(part: Any, scope: Mapping[str, Any]) -> Any:
    """What a TFF expression holds. A function becomes one of Python."""
    if isinstance(part, syntax.Graph):
        return functools.partial(_through_graph, part)
    if isinstance(part, syntax.Intrinsic):
        return functools.partial(_through_intrinsic, part.uri)
    if isinstance(part, syntax.Lambda):
        return lambda argument: _of_expression(part.body, {**scope, part.parameter: argument})
    if isinstance(part, syntax.Reference):
        return scope.get(part.name, 0)
    if isinstance(part, syntax.Selection):
        return _select(_of_expression(part.source, scope), part.index)
    if isinstance(part, syntax.Struct):
        return tuple(_of_expression(element, scope) for element in part.elements)
    if isinstance(part, syntax.Call):
        return _of_expression(part.function, scope)(_of_expression(part.argument, scope))
    if isinstance(part, syntax.Block):
        inner = dict(scope)
        for name, value in part.bindings:
            inner[name] = _of_expression(value, dict(inner))
        return _of_expression(part.result, inner)
    return 0


def _through_intrinsic(uri: str, argument: Any) -> Any:
    if uri == "sequence_reduce":
        sequence, zero, step = argument
        return step((step((zero, sequence)), sequence))
    return _TOTAL if uri == secure_sums.PREFIX + "accumulate" else _union(argument)


def _through_graph(function: syntax.Graph, argument: Any) -> Any:
    type_, known = function.type_signature, _known.setdefault(function, {})
    given = () if type_.parameter is None else tuple(_leaves(argument, type_.parameter))
    if given not in known:
        graph = check.parse(function.proto.tensorflow.graph_def.value)
        fed = dict(zip(map(nodes.producer, function.input_names), given))
        known[given] = _Flow(graph).results(fed, function.output_names)
    return values.unflatten(iter(known[given]), type_.result)


def _leaves(held: Any, type_: tff.Type) -> list[int]:
    if not isinstance(held, tuple):
        return [_union(held)] * len(datasets.leaf_types(type_))
    return [leaf for part, field in zip(held, type_) for leaf in _leaves(part, field)]


class _Flow:
    """What the tensors of one graph hold."""

    def __init__(self, graph: nodes.GraphDef) -> None:
        self._library = nodes.functions_by_name(graph)
        self._call: Callable[..., list[int]] = functools.cache(self._through_function)
        self._body, self._stored = graph.node, 0
        self._visits_left = _MOST_VISITS_OF_A_NODE * sum(1 for _ in nodes.all_nodes(graph))

    def results(self, fed: Mapping[str, int], names: Sequence[str]) -> list[int]:
        """Any handle may give what was stored through any other."""
        while True:
            stored, found = self._stored, self._through(self._body, fed, names)
            if self._stored == stored:
                return found
            self._call = functools.cache(self._through_function)

    def _through(
        self, body: Sequence[nodes.NodeDef], fed: Mapping[str, int], results: Iterable[str]
    ) -> list[int]:
        held: dict[str, Any] = dict(fed)
        self._visits_left -= max(1, len(body))
        if self._visits_left < 0:
            raise refusal("aggregates_only", "its aggregate is too intricate to follow")

        def of(tensor: str) -> int:
            index = tensor.rpartition(":")[2] if ":" in tensor else "0"
            return _select(held.get(nodes.producer(tensor), 0), int(index))

        by_name = {node.name: node for node in body if node.name not in fed}
        sources = {
            name: [] if node.op == "NextIteration" else map(nodes.producer, node.input)
            for name, node in by_name.items()
        }
        for name in graphlib.TopologicalSorter(sources).static_order():
            if (node := by_name.get(name)) is not None:
                held[name] = self._output(node, [of(t) for t in node.input if t[:1] != "^"])
        return list(map(of, results))

    def _through_function(self, name: str, *given: int) -> list[int]:
        function = self._library[name]
        fed = {argument.name: held for argument, held in zip(function.signature.input_arg, given)}
        results = [function.ret[result.name] for result in function.signature.output_arg]
        return self._through(function.node_def, fed, results)

    def _output(self, node: nodes.NodeDef, inputs: list[int]) -> Any:
        op, callees = node.op, [reference.name for reference in nodes.function_attrs(node)]
        if op in self._library or op in nodes.CALL_OPS:
            return self._call(*callees or [op], *inputs)
        if op in _BRANCHING:
            return list(map(_union, zip(*(self._call(name, *inputs[1:]) for name in callees))))
        if op in _LOOPS:
            return _repeated(lambda state: self._call(node.attr["body"].func.name, *state), inputs)
        if op == "ReduceDataset":
            count = len(node.attr["Tstate"].list.type)
            state, captured = inputs[1 : 1 + count], inputs[1 + count :]
            width = len(self._library[callees[0]].signature.input_arg) - count - len(captured)
            element = [inputs[0]] * width
            return _repeated(lambda now: self._call(callees[0], *now, *element, *captured), state)
        if op in _STORING:
            self._stored |= _union(inputs)
        if _HANDLE.fullmatch(op):
            return self._stored
        if op == "IdentityN":
            return inputs
        if op in _SHAPE_ONLY:
            return 0
        if op in ("Select", "SelectV2"):
            return _union(inputs[1:])
        # Adding strings joins them.
        on_text = "T" in node.attr and node.attr["T"].type == tf.string.as_datatype_enum
        combines = op in _REDUCING or (op in _PAIRWISE and not on_text and _TOTAL in inputs)
        return _TOTAL if combines and _union(inputs) & _TOTAL else _union(inputs)


def _repeated(step: Callable[[list[int]], list[int]], state: list[int]) -> list[int]:
    """All that a loop's state can come to hold."""
    while (more := list(map(_union, zip(state, step(state))))) != state:
        state = more
    return state
