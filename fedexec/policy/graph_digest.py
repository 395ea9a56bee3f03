"""A digest of what a TensorFlow graph does, whatever its parts happen to be called.

Names in a graph depend on what else its process has built. Policies store these digests, so what
goes into them may change only together with the version in `fingerprints`.
"""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Sequence
from typing import Any

from fedexec.errors import ComputationError
from fedexec.graphs.nodes import AttrValue, NodeDef
from fedexec.graphs.safety import check

# The worker overrides or never reads these, and every private attribute that is not listed below.
_NAMES = frozenset({"container", "debug_name", "metadata", "shared_name"})
_PRIVATE_WITH_EFFECT = frozenset(
    {"_XlaMustCompile", "_input_shapes", "_output_shapes", "_read_only_resource_inputs"}
)


def digest(*parts: Any) -> str:
    """Of nested lists, strings, bytes and numbers."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def graph_digest(serialized: bytes, entry_points: Sequence[str] = ()) -> str:
    """`entry_points` are the names by which the graph is fed, initialised and read."""
    graph = check.parse(serialized)
    library = _Library({function.signature.name: function for function in graph.library.function})
    nodes, references = library.body(graph.node, (), entry_points)
    return digest(nodes, references)


class _Library:
    def __init__(self, functions: dict[str, Any]) -> None:
        self._functions = functions
        self._digests: dict[str, str | None] = {}

    def body(
        self, nodes: Sequence[NodeDef], arguments: Sequence[str], entry_points: Sequence[str]
    ) -> tuple[list[Any], list[Any]]:
        """The nodes and the entry points, with each name replaced by its position."""
        numbers = {name: i for i, name in enumerate([*arguments, *(node.name for node in nodes)])}
        if len(numbers) != len(arguments) + len(nodes):
            raise ComputationError("A TensorFlow graph uses one name twice.")

        def numbered(tensor: str) -> tuple[int, str]:
            name, _, output = tensor.lstrip("^").partition(":")
            return numbers.get(name, -1), output

        incidental = _incidental_constants(nodes, entry_points)
        described = [
            (
                self._function(node.op),
                [numbered(tensor) for tensor in node.input if tensor[:1] != "^"],
                sorted(numbered(tensor) for tensor in node.input if tensor[:1] == "^"),
                [] if node.name in incidental else self._attrs(node.attr),
            )
            for node in nodes
        ]
        return described, [numbered(tensor) for tensor in entry_points]

    def _function(self, name: str) -> str:
        if name not in self._functions:
            return name
        if name not in self._digests:
            self._digests[name] = None
            function = self._functions[name]
            signature = function.signature
            results = [function.ret.get(output.name, "") for output in signature.output_arg]
            nodes, references = self.body(
                function.node_def,
                [argument.name for argument in signature.input_arg],
                [*results, *function.control_ret.values()],
            )
            self._digests[name] = digest(
                [[a.type for a in each] for each in (signature.input_arg, signature.output_arg)],
                signature.is_stateful,
                nodes,
                references[: len(results)],
                sorted(references[len(results) :]),
                self._attrs(function.attr),
                [(i, self._attrs(function.arg_attr[i].attr)) for i in sorted(function.arg_attr)],
            )
        if (result := self._digests[name]) is None:
            raise ComputationError("A TensorFlow function that calls itself has no fingerprint.")
        return result

    def _attrs(self, attrs: Any) -> list[Any]:
        return [(key, self._attr(attrs[key])) for key in sorted(attrs) if _has_effect(key)]

    def _attr(self, value: AttrValue) -> Any:
        functions = [value.func] if value.HasField("func") else value.list.func
        if functions:
            return [(self._function(each.name), self._attrs(each.attr)) for each in functions]
        return hashlib.sha256(value.SerializeToString(deterministic=True)).hexdigest()


def _has_effect(key: str) -> bool:
    if key.startswith(("_", "api_")):
        return key in _PRIVATE_WITH_EFFECT
    return key not in _NAMES and not key.endswith("ward_function_name")


def _incidental_constants(nodes: Sequence[NodeDef], entry_points: Sequence[str]) -> set[str]:
    """The seeds that Keras draws for its initialisers, and assertions' texts, which quote names."""
    only_incidental: dict[str, bool] = collections.defaultdict(lambda: True)
    for tensor in entry_points:
        only_incidental[tensor.partition(":")[0]] = False
    for node in nodes:
        for position, tensor in enumerate(node.input):
            only_incidental[tensor.lstrip("^").partition(":")[0]] &= (
                (node.op == "Assert" and position > 0)
                or node.op == "StatelessRandomGetKeyCounter"
                or tensor[:1] == "^"
            )
    return {node.name for node in nodes if node.op == "Const" and only_incidental[node.name]}
