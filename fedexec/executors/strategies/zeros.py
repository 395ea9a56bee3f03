"""Refuses an aggregate whose zero would count once for each group of clients.

TFF starts from the zero once. Here every group does, and no function says how to undo that.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fedexec._tff import Executor
from fedexec.cache import Cache
from fedexec.errors import ComputationError
from fedexec.executors.strategies import plan, secure_sums
from fedexec.language import syntax, values

# A name scope, for a `merge` that is meant to keep each group's total apart.
KEEPS_GROUPS_APART = "fedexec_keeps_groups_apart"
_ROUNDING = 1e-6
_neutral: Cache[bool] = Cache(4096)


async def check_neutral(server: Executor, aggregate: plan.Aggregate, total: Any) -> None:
    """Raises `ComputationError` if one more zero would change the result that `total` gives."""
    _, start, _, merge = aggregate.inputs
    keeps_apart = any(KEEPS_GROUPS_APART in function.marks for function in merge.functions)
    key = _key(plan.Pack([None, None], [start, merge]))
    if keeps_apart or isinstance(aggregate, secure_sums.SecureSum) or _neutral.get(key):
        return

    async def run(function: plan.Node, *given: Any) -> Any:
        arguments = [plan.Source(value, aggregate.type) for value in given]
        return await plan.compute_call(server, function, *arguments)

    async def changes(pair: tuple[Any, Any], expected: Any) -> bool:
        nonlocal key
        try:
            if _same(merged := await run(merge, *pair), expected):
                return False
            key = None  # What `report` makes of the difference may depend on the clients' values.
            if (report := aggregate.report) is None or not report.done:
                return True
            return not _same(await run(report, merged), await run(report, expected))
        except ComputationError:  # A zero that only `accumulate` can take is gone once that has.
            return False

    zero = await plan.compute(server, start)
    for pair, expected in (((zero, zero), zero), ((total, zero), total), ((zero, total), total)):
        if await changes(pair, expected):
            raise ComputationError(
                "Merging with the zero of this federated_aggregate changes its result. Every "
                "worker starts from the zero, so it would count once for each. Start from a value "
                "that merge leaves alone, such as 0 for a sum, and add the rest in report."
            )
    if key is not None:
        _neutral.put(key, True)


def _key(node: plan.Node) -> Any:
    """None unless it is made from functions alone, and so is the same in every call."""
    if node.done:
        return node.value.digest if isinstance(node.value, syntax.Function) else None
    parts = tuple(map(_key, node.inputs))
    return None if None in parts else (type(node), getattr(node, "index", None), parts)


def _same(found: Any, expected: Any) -> bool:
    """A NaN says nothing: two zeros of a mean make 0 / 0, though no group's total is a zero."""
    for one, other in zip(values.flatten(found), values.flatten(expected)):
        if not isinstance(one, (np.ndarray, np.generic, bytes, str)) or np.array_equal(one, other):
            continue
        if np.shape(one) != np.shape(other) or np.asarray(one).dtype.kind not in "fc":
            return False
        rounding = max(_ROUNDING, 4 * float(np.finfo(np.asarray(one).dtype).eps))
        if not (np.isnan(one) | np.isnan(other) | np.isclose(one, other, rounding, 0)).all():
            return False
    return True
