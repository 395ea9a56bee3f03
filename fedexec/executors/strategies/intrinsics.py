"""What each federated intrinsic adds to a plan."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fedexec._tff import tff
from fedexec.errors import ComputationError
from fedexec.executors.strategies import in_transit, plan, secure_sums
from fedexec.language import syntax


def _parts(argument: plan.Node, count: int) -> list[plan.Node]:
    return [plan.pick(argument, index) for index in range(count)]


def _shared(node: plan.Node) -> plan.Node:
    """Only a sink may bring the clients' values together, whatever a computation's types claim."""
    if node.per_client:
        raise ComputationError("A value that differs between clients was used as a single one.")
    return node


def _call(function: plan.Node, argument: plan.Node | None, placement: Any) -> plan.Node:
    if argument is not None and placement is not tff.CLIENTS:
        _shared(argument)
    if argument and isinstance(function.value, syntax.Lambda) and function.value.only_rearranges:
        return _rearranged(function.value.body, argument)
    if placement is tff.SERVER and (halves := in_transit.halves(function)):
        return plan.Restore(halves[1], plan.Call(halves[0], argument, placement), placement)
    return plan.Call(_shared(function), argument, placement)


def _rearranged(expression: syntax.Expression, argument: plan.Node) -> plan.Node:
    if isinstance(expression, syntax.Selection):
        return plan.pick(_rearranged(expression.source, argument), expression.index)
    if isinstance(expression, syntax.Struct):
        return plan.Pack(expression.names, [_rearranged(e, argument) for e in expression.elements])
    return argument


def _map(placement: Any) -> Callable[[plan.Node], plan.Node]:
    return lambda argument: _call(plan.pick(argument, 0), plan.pick(argument, 1), placement)


def _aggregate(argument: plan.Node) -> plan.Node:
    value, *rest = _parts(argument, 5)
    zero, accumulate, merge, report = map(_shared, rest)
    if isinstance(report.value, syntax.Intrinsic) and report.value.uri == secure_sums.FLOATS:
        return secure_sums.of_floats(secure_sums.SecureSum(value, zero, accumulate, merge))
    total = plan.Aggregate(value, zero, accumulate, merge)
    if halves := in_transit.halves(report):
        total.shrink, total.restore = halves
        return total
    total.report = report
    return _call(report, total, tff.SERVER)


def _select(argument: plan.Node, result: tff.Type) -> plan.Node:
    keys, _, value, function = _parts(argument, 4)
    slices = plan.Slices(plan.Gather(keys), _shared(value), _shared(function), result)
    return plan.Scatter(slices, slices.type.member)


_PLACED: dict[str, Callable[[Any], plan.Node]] = {
    "federated_aggregate": _aggregate,
    "federated_apply": _map(tff.SERVER),
    "federated_broadcast": _shared,
    "federated_eval_at_clients": lambda function: _call(function, None, tff.CLIENTS),
    "federated_eval_at_server": lambda function: _call(function, None, tff.SERVER),
    "federated_map": _map(tff.CLIENTS),
    "federated_map_all_equal": _map(None),
    "federated_value_at_clients": _shared,
    "federated_value_at_server": _shared,
    "federated_zip_at_clients": lambda argument: argument,
    "federated_zip_at_server": _shared,
    **{uri: secure_sums.planner(uri) for uri in secure_sums.BOUNDS},
}
_UNPLACED = frozenset({"sequence_map", "sequence_reduce", *secure_sums.OPERATIONS})


def is_placed(uri: str) -> bool:
    return uri in _PLACED or uri == "federated_select"


def placed_call(uri: str, argument: Any, result: tff.Type) -> plan.Node:
    return _select(argument, result) if uri == "federated_select" else _PLACED[uri](argument)


def unplaced_call(function: plan.Node, argument: plan.Node | None) -> plan.Node:
    return plan.Call(_shared(function), argument and _shared(argument))


def is_supported(part: syntax.Expression) -> bool:
    return not isinstance(part, syntax.Intrinsic) or is_placed(part.uri) or part.uri in _UNPLACED


def check_supported(expression: Any) -> None:
    """Raises `ComputationError` if a computation uses an intrinsic that cannot run."""
    for part in syntax.walk(expression):
        if isinstance(part, syntax.Intrinsic) and not is_supported(part):
            if "secure" in part.uri:
                raise ComputationError(
                    f"{part.uri} cannot run: fedexec has no secure protocol for it, and never "
                    "imitates one in the clear. Use the plain intrinsic if that is acceptable."
                )
            raise ComputationError(
                f"{part.uri} cannot run by itself. Call it inside a tff.federated_computation, "
                "on a stack whose top is a ReferenceResolvingExecutor."
            )
