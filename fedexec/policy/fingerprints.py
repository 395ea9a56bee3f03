"""Names all that a worker is about to run, but not the values that it is given.

Policies store fingerprints, so a later version must go on computing these as they are.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedexec._tff import tff
from fedexec.errors import ComputationError
from fedexec.executors.strategies import plan, secure_sums
from fedexec.graphs.nodes import all_nodes
from fedexec.graphs.safety import check
from fedexec.language import datasets, syntax, values
from fedexec.policy.graph_digest import digest, graph_digest

_PREFIX = "v1-"
_known: weakref.WeakKeyDictionary[syntax.Function, str] = weakref.WeakKeyDictionary()


class Fingerprints:
    """Of the runs on one executor. What an earlier run left behind is known by that run."""

    def __init__(self) -> None:
        self._origins: weakref.WeakKeyDictionary[plan.Node, Any] = weakref.WeakKeyDictionary()

    def of(self, roots: Sequence[plan.Node]) -> str:
        numbers: dict[plan.Node, int] = {}
        lines: list[Any] = []

        def number(node: plan.Node) -> int:
            if node not in numbers:
                lines.append(_source(node) if isinstance(node, plan.Source) else origin(node))
                numbers[node] = len(lines) - 1
            return numbers[node]

        def origin(node: plan.Node) -> Any:
            return self._origins.get(node, "unknown origin")

        pending = plan.pending(roots)
        for node in pending:
            inputs = [number(source) for source in node.inputs]
            lines.append((*_operation(node), inputs))
            numbers[node] = len(lines) - 1
        fingerprint = _PREFIX + digest([number(root) for root in roots], lines)
        for node in pending:
            self._origins[node] = (fingerprint, numbers[node])
        return fingerprint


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
        return digest("graph", str(part.type_signature), graph_digest(proto.graph_def.value, names))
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
