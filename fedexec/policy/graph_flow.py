"""Follows the running total and a client's value through one graph of an aggregate's `accumulate`.

If some of the client's value reaches the new total without having been added to the old one, or
the like, the total holds the value itself. This catches honest programs. Arithmetic can hide a
list, and nothing here would see that.
"""

from __future__ import annotations

import functools
import graphlib
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from fedexec._tff import tf
from fedexec.errors import ComputationError
from fedexec.graphs import nodes
from fedexec.graphs.safety import check
from fedexec.language import syntax

# What a tensor can hold, as bits.
TOTAL, CLIENT = 1, 2

UNCHANGED = frozenset({"Identity", "EnsureShape"})
_ADDING = frozenset({"Add", "AddV2", "AddN"})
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
BRANCHING = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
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
_MOST_VISITS_OF_A_NODE = 100


class TooIntricate(ComputationError):
    """Functions that call functions can take exponential time to follow."""

    def __init__(self) -> None:
        super().__init__("The program is too intricate to describe. Give it fewer parts.")


class Flow(NamedTuple):
    """What is known of a tensor.

    Attributes:
        holds: `TOTAL`, and `CLIENT` for a client's value that is not yet combined with that.
        terms: The one argument that it is, or the two whose sum it is. Otherwise none.
    """

    holds: int
    terms: tuple[int, ...] = ()


def follow(function: syntax.Graph, given: Sequence[int]) -> list[Flow]:
    """The results of a graph, from what each of its arguments holds."""
    graph = _Graph(check.parse(function.serialized))
    return graph.results(_arguments(function.input_names, given), function.output_names)


def union(holds: Iterable[int]) -> int:
    return functools.reduce(operator.or_, holds, 0)


def combined(*holds: int) -> int:
    """What an operation such as adding makes of its operands."""
    return TOTAL if TOTAL in holds else union(holds)


def _arguments(names: Iterable[str], given: Sequence[int]) -> dict[str, Flow]:
    pairs = enumerate(zip(names, given))
    return {nodes.producer(name): Flow(holds, (index,)) for index, (name, holds) in pairs}


def _sum_of(operands: Sequence[Flow]) -> tuple[int, ...]:
    if len(operands) == 1:
        return operands[0].terms
    is_pair = [len(each.terms) for each in operands] == [1, 1]
    return operands[0].terms + operands[1].terms if is_pair else ()


class _Graph:
    def __init__(self, graph: nodes.GraphDef) -> None:
        self._library = nodes.functions_by_name(graph)
        self._call: Callable[..., list[Flow]] = functools.cache(self._through_function)
        self._body, self._stored = graph.node, 0
        self._visits_left = _MOST_VISITS_OF_A_NODE * sum(1 for _ in nodes.all_nodes(graph))

    def results(self, fed: Mapping[str, Flow], names: Sequence[str]) -> list[Flow]:
        """Any handle may give what was stored through any other."""
        while True:
            stored, found = self._stored, self._through(self._body, fed, names)
            if self._stored == stored:
                return found
            self._call = functools.cache(self._through_function)

    def _through(
        self, body: Sequence[nodes.NodeDef], fed: Mapping[str, Flow], results: Iterable[str]
    ) -> list[Flow]:
        known: dict[str, Flow | list[Flow]] = dict(fed)
        self._visits_left -= max(1, len(body))
        if self._visits_left < 0:
            raise TooIntricate

        def of(tensor: str) -> Flow:
            index = tensor.rpartition(":")[2] if ":" in tensor else "0"
            found = known.get(nodes.producer(tensor), Flow(0))
            return found[int(index)] if isinstance(found, list) else found

        by_name = {node.name: node for node in body if node.name not in fed}
        sources = {
            name: [] if node.op == "NextIteration" else map(nodes.producer, node.input)
            for name, node in by_name.items()
        }
        for name in graphlib.TopologicalSorter(sources).static_order():
            if (node := by_name.get(name)) is not None:
                known[name] = self._output(node, [of(t) for t in node.input if t[:1] != "^"])
        return list(map(of, results))

    def _through_function(self, name: str, *given: int) -> list[Flow]:
        """The results' terms are the function's own arguments."""
        function = self._library[name]
        fed = _arguments([argument.name for argument in function.signature.input_arg], given)
        results = [function.ret[result.name] for result in function.signature.output_arg]
        return self._through(function.node_def, fed, results)

    def _output(self, node: nodes.NodeDef, inputs: list[Flow]) -> Flow | list[Flow]:
        op, callees = node.op, [reference.name for reference in nodes.function_attrs(node)]
        given = [each.holds for each in inputs]
        if op in self._library or op in nodes.CALL_OPS:
            (callee,) = callees or [op]
            results = self._call(callee, *given)
            return [Flow(holds, _sum_of([inputs[i] for i in terms])) for holds, terms in results]
        if op == "IdentityN":
            return inputs
        if op in BRANCHING:
            branches = [self._call(name, *given[1:]) for name in callees]
            return [Flow(union(each.holds for each in results)) for results in zip(*branches)]
        if op in _LOOPS:
            return _repeated(lambda state: self._call(node.attr["body"].func.name, *state), given)
        if op == "ReduceDataset":
            count = len(node.attr["Tstate"].list.type)
            state, captured = given[1 : 1 + count], given[1 + count :]
            width = len(self._library[callees[0]].signature.input_arg) - count - len(captured)
            element = [given[0]] * width
            return _repeated(lambda now: self._call(callees[0], *now, *element, *captured), state)
        is_exact = op in UNCHANGED or (op in _ADDING and len(inputs) == 2)
        return Flow(self._holds(node, given), _sum_of(inputs) if is_exact else ())

    def _holds(self, node: nodes.NodeDef, given: list[int]) -> int:
        op = node.op
        if op in _STORING:
            self._stored |= union(given)
        if _HANDLE.fullmatch(op):
            return self._stored
        if op in _SHAPE_ONLY:
            return 0
        if op in ("Select", "SelectV2"):
            return union(given[1:])
        if op in _REDUCING and union(given) & TOTAL:
            return TOTAL
        # Adding strings joins them.
        on_text = "T" in node.attr and node.attr["T"].type == tf.string.as_datatype_enum
        return combined(*given) if op in _PAIRWISE and not on_text else union(given)


def _repeated(step: Callable[[list[int]], list[Flow]], state: list[int]) -> list[Flow]:
    """All that a loop's state can come to hold."""
    while (more := [old | new.holds for old, new in zip(state, step(state))]) != state:
        state = more
    return list(map(Flow, state))
