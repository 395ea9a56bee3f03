"""Writes a stage as one TFF computation, for a group of clients to run in one go.

The computation takes the stage's inputs, and returns `<<aggregates and gathers>, <kept values>>`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from fedexec._tff import tff
from fedexec.executors.strategies import plan, secure_sums
from fedexec.executors.strategies.strategy import Stage
from fedexec.language import builders, caches, syntax


class _Line(NamedTuple):
    """One step of the computation, free of values, so that every round gives the same lines."""

    kind: str
    detail: Any
    inputs: tuple[int, ...] = ()


class StageProgram:
    """A stage's computation.

    Attributes:
        parameters: The nodes whose values it takes: shared ones, lists to deal out, and
            per-client ones that an earlier stage kept.
    """

    def __init__(self, stage: Stage) -> None:
        self.parameters: list[plan.Node] = []
        self._lines: list[_Line] = []
        self._numbers: dict[plan.Node, int] = {}
        for step in stage.steps:
            self._number(step)
        results = tuple(map(self._sink, (*stage.aggregates, *stage.gathers)))
        kept = tuple(self._numbers[node] for node in stage.retained)
        lines = self._lines
        key = tuple(
            x._replace(detail=x.detail.digest) if x.kind == "function" else x for x in lines
        )
        self.function = caches.current().written(
            (key, results, kept), lambda: _write(lines, results, kept)
        )

    def _add(self, kind: str, detail: Any, inputs: Sequence[int] = ()) -> int:
        self._lines.append(_Line(kind, detail, tuple(inputs)))
        return len(self._lines) - 1

    def _sink(self, sink: plan.Sink) -> int:
        value = self._number(sink.inputs[0])
        if not isinstance(sink, plan.Aggregate):
            return self._add("gather", None, [value])
        zero = self._number(sink.inputs[1], unevaluated=_is_closed(sink.inputs[1]))
        functions = map(self._number, filter(None, (*sink.inputs[2:], sink.shrink)))
        part = self._add("aggregate", sink.type, [value, zero, *functions])
        if isinstance(sink, secure_sums.SecureSum):
            return self._add("mask", sink.type, [part, self._number(sink.offers)])
        return part

    def _number(self, node: plan.Node, unevaluated: bool = False) -> int:
        if unevaluated:  # Not remembered: another use of this node must get its one true value.
            return self._line_for(node, unevaluated)
        if node not in self._numbers:
            self._numbers[node] = self._line_for(node, unevaluated)
        return self._numbers[node]

    def _line_for(self, node: plan.Node, unevaluated: bool) -> int:
        if isinstance(node.value, syntax.Function):
            return self._add("function", node.value)
        at_group = node.per_client or unevaluated or _is_restored(node)
        spelled_out = at_group or node.functions or isinstance(node, plan.Pack)
        if node.done or isinstance(node, plan.Scatter) or not spelled_out:
            self.parameters.append(node)
            return self._add("parameter", (node.type, node.per_client))
        inputs = [self._number(source, unevaluated) for source in node.inputs]
        if isinstance(node, plan.Pack):
            return self._add("pack", node.names, inputs)
        if isinstance(node, plan.Pick):
            return self._add("pick", node.index, inputs)
        return self._add("map" if node.per_client else "call", None, inputs)


def _is_restored(node: plan.Node) -> bool:
    """Whether it is a value that travels shrunk, or a part of one."""
    while isinstance(node, plan.Pick) and not node.done:
        node = node.inputs[0]
    return isinstance(node, plan.Restore) and not node.done


def _is_closed(node: plan.Node) -> bool:
    """Whether a value is made from functions alone, as the zero of a sum is."""
    if node.done:
        return bool(node.functions)
    return isinstance(node, (plan.Pack, plan.Pick, plan.Call)) and all(map(_is_closed, node.inputs))


def _write(lines: Sequence[_Line], results: Sequence[int], kept: Sequence[int]) -> syntax.Lambda:
    types = [
        _at_clients(line.detail[0]) if line.detail[1] else line.detail[0]
        for line in lines
        if line.kind == "parameter"
    ]
    parameter = builders.reference("inputs", tff.StructType(types))
    arguments = (builders.selection(parameter, index) for index in range(len(types)))
    bindings = []
    references: list[builders.Term] = []
    for number, line in enumerate(lines):
        inputs = [references[source] for source in line.inputs]
        term = next(arguments) if line.kind == "parameter" else _term(line, inputs)
        if line.kind == "call" and isinstance(term.type, tff.FunctionType):
            term = _as_closed_lambda(lines, number) or term
        bindings.append((f"v{number}", term))
        references.append(builders.reference(f"v{number}", term.type))
    result = builders.struct(
        [builders.struct([references[n] for n in part]) for part in (results, kept)]
    )
    return syntax.Lambda(builders.function(parameter, builders.block(bindings, result)).proto)


def _as_closed_lambda(lines: Sequence[_Line], number: int) -> builders.Term | None:
    """A lambda that captures only functions, with those written into it.

    TFF's own worker cannot map a lambda that captures, and TFF's compiler spares it these.
    """

    def inlined(line: _Line) -> builders.Term | None:
        parts = [inlined(lines[source]) for source in line.inputs]
        if line.kind == "parameter" or not all(parts):
            return None
        return _term(line, list(filter(None, parts)))

    if (function := inlined(lines[number])) is None:
        return None
    type_ = function.type.parameter
    parameter = None if type_ is None else builders.reference("fedexec_argument", type_)
    return builders.function(parameter, builders.call(function, parameter))


def _term(line: _Line, inputs: list[builders.Term]) -> builders.Term:
    if line.kind == "function":
        return builders.existing(line.detail)
    if line.kind == "call":
        return builders.call(*inputs)
    if line.kind == "map":
        return _map(*inputs)
    if line.kind == "gather":
        value = _placed(inputs[0])
        return _map(builders.identity(value.type.member), value) if value.type.all_equal else value
    if line.kind == "aggregate":
        report = inputs[4] if inputs[4:] else builders.identity(line.detail)
        argument = builders.struct([_placed(inputs[0]), *inputs[1:4], report])
        return builders.intrinsic("federated_aggregate", argument, _at_server(report.type.result))
    if line.kind == "mask":
        return _masked(*inputs)
    placed = any(isinstance(term.type, tff.FederatedType) for term in inputs)
    if line.kind == "pick":
        if not placed:
            return builders.selection(inputs[0], line.detail)
        member = builders.reference("x", inputs[0].type.member)
        return _map(builders.function(member, builders.selection(member, line.detail)), inputs[0])
    if not placed:
        return builders.struct(inputs, line.detail)
    parts = [_placed(term) for term in inputs]
    members = tff.StructType([(name, part.type.member) for name, part in zip(line.detail, parts)])
    zipped = builders.struct(parts, line.detail)
    return builders.intrinsic("federated_zip_at_clients", zipped, _at_clients(members))


def _map(function: builders.Term, argument: builders.Term | None = None) -> builders.Term:
    result = _at_clients(function.type.result)
    if argument is None:
        return builders.intrinsic("federated_eval_at_clients", function, result)
    return builders.intrinsic(
        "federated_map", builders.struct([function, _placed(argument)]), result
    )


def _masked(part: builders.Term, offers: builders.Term) -> builders.Term:
    pair = tff.StructType([part.type.member, offers.type])
    offers = builders.intrinsic("federated_value_at_server", offers, _at_server(offers.type))
    both = builders.intrinsic(
        "federated_zip_at_server", builders.struct([part, offers]), _at_server(pair)
    )
    mask = builders.named(secure_sums.MASK, tff.FunctionType(pair, part.type.member))
    return builders.intrinsic("federated_apply", builders.struct([mask, both]), part.type)


def _at_server(member: tff.Type) -> tff.FederatedType:
    return tff.FederatedType(member, tff.SERVER)


def _placed(term: builders.Term) -> builders.Term:
    if isinstance(term.type, tff.FederatedType):
        return term
    type_ = tff.FederatedType(term.type, tff.CLIENTS, all_equal=True)
    return builders.intrinsic("federated_value_at_clients", term, type_)


def _at_clients(member: tff.Type) -> tff.FederatedType:
    return tff.FederatedType(member, tff.CLIENTS, all_equal=False)
