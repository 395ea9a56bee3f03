"""Looks at a computation's arguments and result, and warns of what is only a count there."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fedexec._tff import tff
from fedexec.coordinator.reports import CallReport, call_reports

# From a call's arguments, by name, and its result to warnings.
Finder = Callable[[Mapping[str, Any], Any], Iterator[str]]
# From those, and the call's reports, to the result that the caller gets.
Finisher = Callable[[Mapping[str, Any], Any, list[CallReport]], Any]

_TO_FIND = "To find them, evaluate with per_client=True."
_GLANCE = 1024


class Watched(tff.framework.ConcreteComputation):
    """The same computation, with Python around each call that is not inside another computation.

    Args:
        prepare: Checks the arguments, by name, and may replace some.
    """

    def __init__(
        self,
        computation: tff.Computation,
        *,
        prepare: Callable[[dict[str, Any]], None] = lambda arguments: None,
        finish: Finisher = lambda arguments, result, calls: result,
        find: Finder = lambda arguments, result: iter(()),
    ) -> None:
        super().__init__(
            computation_proto=tff.framework.ConcreteComputation.get_proto(computation),
            context_stack=tff.framework.get_context_stack(),
            annotated_type=computation.type_signature,
        )
        self._prepare, self._finish, self._find = prepare, finish, find

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True  # Notebooks then leave this frame out.
        parameter = self.type_signature.parameter
        names = [] if parameter is None else tff.structure.name_list(parameter)
        arguments = {**dict(zip(names, args)), **kwargs}
        if arguments.keys() == set(names) and len(args) + len(kwargs) == len(names):
            self._prepare(arguments)
            args, kwargs = tuple(arguments[name] for name in names), {}
        with call_reports() as calls:
            result = super().__call__(*args, **kwargs)
        if inspect.iscoroutine(result):
            return self._later(arguments, result)
        # Inside another computation, there is no result yet.
        return result if isinstance(result, tff.Value) else self._done(arguments, result, calls)

    async def _later(self, arguments: Mapping[str, Any], pending: Any) -> Any:
        with call_reports() as calls:
            result = await pending
        return self._done(arguments, result, calls)

    def _done(self, arguments: Mapping[str, Any], result: Any, calls: list[CallReport]) -> Any:
        result = self._finish(arguments, result, calls)
        for message in self._find(arguments, result):
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return result


def in_round(arguments: Mapping[str, Any], output: Any) -> Iterator[str]:
    metrics = output.metrics
    if count := metrics["non_finite_clients"]:
        yield (
            f"{_clients(count)} for nothing in this round, because training gave NaN or infinity. "
            "Look for infinite or missing values in their data, or lower the learning rate. "
            + _TO_FIND
        )
    if count := metrics["empty_clients"]:
        yield (
            f"{_clients(count)} for nothing in this round, for lack of examples. Check the split, "
            f"the holdout, missing=, any filter in preprocess, and epochs. {_TO_FIND}"
        )
    before = getattr(arguments.get("state"), "global_model_weights", None)
    if not metrics["num_examples"]:
        yield "This round learnt nothing: no client counted, so the model is as it was."
    elif hasattr(before, "trainable") and _same(before, output.state.global_model_weights):
        yield (
            "This round learnt nothing: no shared weight changed. Check that the learning rates, "
            "the clients' weights, the sample weights and the gradients are not all zero."
        )


def in_evaluation(metrics: Any) -> Iterator[str]:
    if not metrics["num_examples"]:
        yield (
            "The evaluation found no examples, so its metrics are NaN. Check the split, the "
            "holdout, missing= and any filter in preprocess."
        )
    elif not np.isfinite(metrics["loss"]):
        yield (
            "The evaluation's loss is not finite. Look for infinite or missing values in the "
            f"clients' data, or in the weights. {_TO_FIND}"
        )


def _clients(count: int) -> str:
    return "1 client counts" if count == 1 else f"{count} clients count"


def _same(before: Any, after: Any) -> bool:
    pairs = [(np.ravel(old), np.ravel(new)) for old, new in zip(before.trainable, after.trainable)]
    # A glance nearly always settles it, without reading a large model.
    return bool(pairs) and all(
        np.array_equal(old[:end], new[:end]) for end in (_GLANCE, None) for old, new in pairs
    )
