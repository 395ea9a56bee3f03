"""Sums that stay apart by site. Each is an aggregate, as a site's policy sees it."""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Callable
from typing import Any

from fedexec._tff import tf, tff
from fedexec.coordinator.contexts import AsyncExecutionContext, ExecutionContext
from fedexec.coordinator.remote_factory import RemoteExecutorFactory
from fedexec.errors import ArgumentError, ComputationError
from fedexec.learning import call_reports, trouble
from fedexec.learning.stacking import Rows


def sum_at_each_site(value: Any) -> Any:
    """Like `tff.federated_sum`, with a row for each worker along a new first axis.

    A worker only ever accumulates, and only the coordinator merges.
    """
    member = value.type_signature.member
    rows = Rows(member)

    @tff.tensorflow.computation(rows.type, member)
    def accumulate(total: Any, own: Any) -> Any:
        return tf.nest.map_structure(tf.add, total, own)

    report = tff.federated_computation(lambda totals: totals, rows.type)
    return tff.federated_aggregate(value, rows.zeros(1), accumulate, rows.join, report)


def map_sites(function: Callable[..., Any], totals: Any, like: Any) -> Any:
    """Applies a function, whose results are `like` those, to each row. For use in a graph."""
    specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, like)
    return tf.map_fn(lambda row: function(*row), totals, fn_output_signature=specs)


class NamedBySite(trouble.Watched):
    """An evaluation whose result has the rows under `sites` turned into a mapping by worker."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stack, factory = tff.framework.get_context_stack(), call_reports.current_factory()
        if not isinstance(factory, RemoteExecutorFactory):
            raise ArgumentError(
                "An evaluation with per_site=True needs the workers' names, so it runs only when "
                "it is called directly on a federation, as from fedexec.connect."
            )
        # A copy has a last_call of its own, which no call from elsewhere can replace.
        own: Any = copy.copy(factory)
        is_async = isinstance(stack.current, tff.framework.AsyncContext)
        with stack.install((AsyncExecutionContext if is_async else ExecutionContext)(own)):
            result = super().__call__(*args, **kwargs)

        def named(metrics: Any) -> Any:
            factory.last_call = own.last_call
            call_reports.note(own.last_call)
            names = [name for name, worker in own.last_call.workers.items() if worker.clients]
            return collections.OrderedDict(metrics, sites=_by_name(metrics["sites"], names))

        async def later() -> Any:
            return named(await result)

        return later() if is_async else named(result)


def _by_name(rows: Any, names: list[str]) -> dict[str, Any]:
    """Workers are merged in the order in which a call's report lists them."""
    if names and len(rows["loss"]) != len(names):
        raise ComputationError("The workers did not each answer with one total.")
    return {
        name: tf.nest.map_structure(functools.partial(_row, index), rows)
        for index, name in enumerate(names)
    }


def _row(index: int, column: Any) -> Any:
    return column[index]
