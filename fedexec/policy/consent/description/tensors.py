"""Follows a tensor of a graph back to where it came from, through the graph's functions."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fedexec.graphs import nodes
from fedexec.graphs.safety import check
from fedexec.language import syntax

# Past this many steps a tensor counts as computed, so that the time stays linear.
_MOST_STEPS = 200
_UNCHANGED = frozenset({"Identity", "EnsureShape"})
_SAME_STRINGS = _UNCHANGED | {"Reshape", "Squeeze", "ExpandDims"}
_COLLECTING = frozenset({"Pack", "TensorDataset", "TensorSliceDataset"})
_ADDING = frozenset({"Add", "AddV2", "AddN"})
_BRANCHING = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
_OVER_ELEMENTS = frozenset(
    {
        *("MapDataset", "ParallelMapDatasetV2", "FlatMapDataset"),
        *("InterleaveDataset", "ParallelInterleaveDatasetV4"),
    }
)
# A function, or None for the graph itself, and the name of a node or an argument in it.
_Key = tuple[str | None, str]


class Place(NamedTuple):
    """A node, with its inputs that are data, and its function or None for the graph itself."""

    function: str | None
    node: nodes.NodeDef
    inputs: list[str]


class Tensors:
    """`fed` names the tensors that the graph's argument replaces."""

    def __init__(self, graph: nodes.GraphDef, fed: Sequence[str] = ()) -> None:
        self._library = nodes.functions_by_name(graph)
        self._arguments: dict[_Key, int] = {(None, nodes.producer(t)): i for i, t in enumerate(fed)}
        self._places: dict[_Key, Place] = {}
        self._callers: dict[str, list[Place]] = collections.defaultdict(list)
        self._strings: dict[_Key, tuple[bytes, ...] | None] = {}
        self._add(None, graph.node)
        for name, function in self._library.items():
            self._add(name, function.node_def)
            for index, argument in enumerate(function.signature.input_arg):
                self._arguments[name, argument.name] = index

    @classmethod
    def of(cls, graph: syntax.Graph) -> Tensors:
        return cls(check.parse(graph.serialized), graph.input_names)

    def _add(self, function: str | None, body: Sequence[nodes.NodeDef]) -> None:
        for node in body:
            place = Place(function, node, [tensor for tensor in node.input if tensor[:1] != "^"])
            self._places[function, node.name] = place
            for callee in self._library.keys() & nodes.callees(node):
                self._callers[callee].append(place)

    def __iter__(self) -> Iterator[Place]:
        return iter(self._places.values())

    def constants(self, place: Place, position: int) -> tuple[list[tuple[bytes, ...]], bool]:
        """The constant strings that can reach one of a node's inputs, and whether others can."""
        found, computed, steps = [], False, 0
        pending = [(place, position)]
        while pending:
            user, position = pending.pop()
            if not 0 <= position < len(user.inputs):
                computed = True
                continue
            key = user.function, nodes.producer(user.inputs[position])
            source = self._places.get(key)
            if key in self._arguments and user.function is not None:
                callers = self._callers[user.function]
                count = len(self._library[user.function].signature.input_arg)
                index = self._arguments[key]
                more = [(c, self._passed_at(c, index, count)) for c in callers[: _MOST_STEPS + 1]]
            elif source is None or key in self._arguments:
                more, computed = [], True
            elif source.node.op in _SAME_STRINGS:
                more = [(source, 0)]
            elif source.node.op in _COLLECTING:
                more = [(source, i) for i in range(len(source.inputs))[: _MOST_STEPS + 1]]
            elif (strings := self._constant(key)) is not None:
                more = []
                found.append(strings)
            else:
                more, computed = [], True
            if (steps := steps + len(more)) > _MOST_STEPS:
                return [], True
            pending += more
        return found, computed

    def _constant(self, key: _Key) -> tuple[bytes, ...] | None:
        if key not in self._strings:
            node = self._places[key].node
            self._strings[key] = None
            if node.op == "Const" and "value" in node.attr:
                tensor = node.attr["value"].tensor
                if tensor.string_val and not tensor.tensor_content:
                    self._strings[key] = tuple(tensor.string_val)
        return self._strings[key]

    def _passed_at(self, caller: Place, index: int, count: int) -> int:
        """Which of a node's inputs becomes an argument of its function, or -1."""
        node = caller.node
        if node.op in self._library or node.op in nodes.CALL_OPS:
            return index
        if node.op in _BRANCHING:
            return index + 1
        if node.op in _OVER_ELEMENTS and "Targuments" in node.attr:
            parts = count - len(node.attr["Targuments"].list.type)
            return 1 + index - parts if index >= parts else 0 if parts == 1 else -1
        return -1

    def terms(self, output: str) -> tuple[int, ...]:
        """The one argument that an output is, or the two whose sum it is. Otherwise none."""
        source, calls = self._origin(output, ())
        if isinstance(source, int):
            return (source,)
        if source is None or source.node.op not in _ADDING or len(source.inputs) != 2:
            return ()
        one, other = (self._origin(tensor, calls)[0] for tensor in source.inputs)
        return (one, other) if isinstance(one, int) and isinstance(other, int) else ()

    def _origin(
        self, tensor: str, calls: tuple[tuple[Place, str], ...]
    ) -> tuple[int | Place | None, tuple[tuple[Place, str], ...]]:
        """The graph's argument or the node that a tensor copies, and the calls that lead there."""
        try:
            for _ in range(_MOST_STEPS):
                key = calls[-1][1] if calls else None, nodes.producer(tensor)
                if (argument := self._arguments.get(key)) is not None:
                    if not calls:
                        return argument, calls
                    tensor, calls = calls[-1][0].inputs[argument], calls[:-1]
                    continue
                place = self._places[key]
                op, index = place.node.op, int(tensor.rpartition(":")[2]) if ":" in tensor else 0
                if op in nodes.CALL_OPS:
                    (callee,) = nodes.function_attrs(place.node)
                    function = self._library[callee.name]
                    tensor = function.ret.get(function.signature.output_arg[index].name, "")
                    calls = (*calls, (place, callee.name))
                elif op in _UNCHANGED or op == "IdentityN":
                    tensor = place.inputs[index]
                else:
                    return place, calls
        except (LookupError, ValueError):  # Such a graph does not load.
            pass
        return None, calls
