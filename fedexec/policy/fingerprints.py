"""Names all that a worker is about to run, but not the values that it is given.

Policies store fingerprints, so a later version must go on computing these as they are.
A graph counts by what it does: the names in it depend on what else its process has built.
"""

from __future__ import annotations

import collections
import hashlib
import json
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedexec._tff import tff
from fedexec.errors import ComputationError
from fedexec.executors.strategies import plan, secure_sums
from fedexec.graphs import site_calls
from fedexec.graphs.nodes import AttrValue, NodeDef, all_nodes, functions_by_name, producer
from fedexec.graphs.safety import check
from fedexec.language import datasets, syntax, values
from fedexec.site_stats.request import FEATURES_SERVICE

_PREFIX = "v1-"
_known: weakref.WeakKeyDictionary[syntax.Function, str] = weakref.WeakKeyDictionary()
# The worker overrides or never reads these, and every private attribute that is not listed below.
_NAMES = frozenset({"container", "debug_name", "metadata", "shared_name"})
_PRIVATE_WITH_EFFECT = frozenset(
    {"_XlaMustCompile", "_input_shapes", "_output_shapes", "_read_only_resource_inputs"}
)


class Fingerprints:
    """Of the runs on one executor. What an earlier run left behind is known by that run."""

    def __init__(self) -> None:
        self._origins: weakref.WeakKeyDictionary[plan.Node, Any] = weakref.WeakKeyDictionary()

    def of(self, roots: Sequence[plan.Node]) -> str:
        numbers: dict[plan.Node, int] = {}
        lines: list[Any] = []

        def number(node: plan.Node) -> int:
            if node not in numbers:
                origin = self._origins.get(node, "unknown origin")
                lines.append(_source(node) if isinstance(node, plan.Source) else origin)
                numbers[node] = len(lines) - 1
            return numbers[node]

        pending = plan.pending(roots)
        for node in pending:
            inputs = [number(source) for source in node.inputs]
            lines.append((*_operation(node), inputs))
            numbers[node] = len(lines) - 1
        fingerprint = _PREFIX + digest([number(root) for root in roots], lines)
        for node in pending:
            self._origins[node] = (fingerprint, numbers[node])
        return fingerprint


def with_tables(fingerprint: str, tables: Sequence[str]) -> str:
    return _PREFIX + digest(fingerprint, list(tables))


def _operation(node: plan.Node) -> tuple[str, Any]:
    """Spelled out, so that renaming a class changes no fingerprint."""
    if isinstance(node, plan.Call):
        return "call", node.per_client
    if isinstance(node, plan.Pick):
        return "pick", node.index
    kinds = {
        plan.Pack: "pack",
        plan.Scatter: "scatter",
        plan.Slices: "slices",
        plan.Aggregate: "aggregate",
        plan.Gather: "gather",
        plan.Drain: "drain",
        secure_sums.SecureSum: "other",
    }
    if type(node) not in kinds:
        raise _unknown(node)
    return kinds[type(node)], None


def _source(node: plan.Source) -> Any:
    if isinstance(node.value, syntax.Function):
        return _function(node.value)
    return str(node.type), sorted({_dataset(graph) for graph in dataset_graphs(node)})


def dataset_graphs(node: plan.Source) -> list[bytes]:
    """The datasets among a value's parts. Each is a graph that the worker would run."""
    found: list[Any] = []
    values.map_parts(node.value, node.type, tff.SequenceType, lambda part, _: found.append(part))
    return [datasets.serialize(dataset).graph for dataset in found]


def _dataset(serialized: bytes) -> str:
    graph = check.parse(serialized)
    if check.reads_site(graph):
        return graph_digest(serialized)
    # Its constants are the examples, which are values like any other.
    return digest(sorted({node.op for node in all_nodes(graph) if not node.op.startswith("_")}))


def _function(function: syntax.Function) -> str:
    if (known := _known.get(function)) is None:
        known = _known[function] = _expression(function, {})
    return known


def _expression(part: syntax.Expression | None, scope: dict[str, int]) -> str:
    """`scope` numbers the names in the order in which they were bound."""
    if isinstance(part, syntax.Graph):
        proto = part.proto.tensorflow
        names = [proto.initialize_op, *part.input_names, *part.output_names]
        graph = graph_digest(proto.graph_def.value, names, any_fold=True)
        return digest("graph", str(part.type_signature), graph)
    if isinstance(part, syntax.Intrinsic):
        return digest("intrinsic", str(part.type_signature), part.uri)
    if isinstance(part, syntax.Lambda):
        return digest("lambda", _expression(part.body, _with(scope, part.parameter)))
    if isinstance(part, syntax.Reference):
        return digest("reference", scope.get(part.name, part.name))
    if isinstance(part, syntax.Selection):
        return digest("selection", part.index, _expression(part.source, scope))
    if isinstance(part, syntax.Struct):
        return digest("struct", [_expression(element, scope) for element in part.elements])
    if isinstance(part, syntax.Call):
        return digest("call", _expression(part.function, scope), _expression(part.argument, scope))
    if isinstance(part, syntax.Block):
        bound = []
        for name, value in part.bindings:
            bound.append(_expression(value, scope))
            scope = _with(scope, name)
        return digest("block", bound, _expression(part.result, scope))
    if isinstance(part, syntax.Literal):
        return digest("literal", str(part.type), np.asarray(part.value).tolist())
    if part is None:
        return "nothing"
    raise _unknown(part)


def _unknown(part: object) -> ComputationError:
    return ComputationError(f"A {type(part).__name__} has no fingerprint, so it cannot run here.")


def _with(scope: dict[str, int], name: str) -> dict[str, int]:
    return {**scope, name: 1 + max(scope.values(), default=0)}


def digest(*parts: Any) -> str:
    """Of nested lists, strings, bytes and numbers."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def graph_digest(
    serialized: bytes, entry_points: Sequence[str] = (), *, any_fold: bool = False
) -> str:
    """`entry_points` are the names by which the graph is fed, initialised and read.

    Args:
        any_fold: Leaves out who is held out of a cohort's features, and their means and scales.
    """
    graph = check.parse(serialized)
    library = _Library(functions_by_name(graph), any_fold)
    return digest(*library.body(graph.node, (), entry_points))


class _Library:
    def __init__(self, functions: dict[str, Any], any_fold: bool) -> None:
        self._functions, self._any_fold = functions, any_fold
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

        instead: dict[str, Any] = {name: [] for name in _incidental_constants(nodes, entry_points)}
        if self._any_fold:
            instead.update(_of_any_fold(nodes, entry_points))
        described = [
            (
                self._function(node.op),
                [numbered(tensor) for tensor in node.input if tensor[:1] != "^"],
                sorted(numbered(tensor) for tensor in node.input if tensor[:1] == "^"),
                instead[node.name] if node.name in instead else self._attrs(node.attr),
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


def _of_any_fold(nodes: Sequence[NodeDef], entry_points: Sequence[str]) -> dict[str, Any]:
    """What stands for each constant that a read of features is given, and nothing else is."""
    reads = [node for node in nodes if site_calls.service_of(node) == FEATURES_SERVICE]
    if not reads:
        return {}
    tensors = [*entry_points, *(t for node in nodes for t in node.input if t[:1] != "^")]
    uses = collections.Counter(map(producer, tensors))
    own = {node.name: node for node in nodes if node.op == "Const" and uses[node.name] == 1}
    instead: dict[str, Any] = {}
    for read in reads:
        request, scaling, *_ = (*(producer(t) for t in read.input if t[:1] != "^"), "", "")
        if scaling in own:
            instead[scaling] = "any means and scales"
        if request in own and not (tensor := own[request].attr["value"].tensor).tensor_content:
            instead[request] = list(map(_without_fold, tensor.string_val))
    return instead


def _without_fold(request: bytes) -> str | bytes:
    try:
        fields = json.loads(request)
        return json.dumps(fields | {"holdout": "holdout" in fields, "seed": None}, sort_keys=True)
    except (ValueError, TypeError, RecursionError):
        return request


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
