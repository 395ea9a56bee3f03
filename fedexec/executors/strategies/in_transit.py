"""Lets a program say in what form a value travels between the coordinator and a group of clients.

To TFF, `restore(shrink(x))` is a function like any other. A plan puts the network between its
halves, where the function is

- mapped over a value at the server: each group that needs the result gets it shrunk, and restores
  it once;
- the `report` of an aggregate: each group shrinks its own total, which is restored before it is
  merged.
"""

from __future__ import annotations

from typing import Any

from fedexec._tff import tff
from fedexec.executors.strategies import plan
from fedexec.language import builders, syntax

# The name scope of the graph that shrinks. Without it, the function runs whole, where it is placed.
SHRINKS = "fedexec_shrinks_in_transit"


def there_and_back(shrink: tff.Computation, restore: tff.Computation) -> builders.Term:
    """Both are TensorFlow computations. TFF's own tracing would bind each call to a name."""
    first, second = (builders.existing(syntax.as_function(f)) for f in (shrink, restore))  # type: ignore[arg-type]
    value = builders.reference("fedexec_in_transit", first.type.parameter)
    return builders.function(value, builders.call(second, builders.call(first, value)))


def halves(function: plan.Node) -> tuple[plan.Node, plan.Node] | None:
    """`shrink` and `restore`, if `there_and_back` made the function."""
    whole: Any = function.value
    if not isinstance(whole, syntax.Lambda):
        return None
    match whole.body:
        case syntax.Call(
            syntax.Graph() as restore,
            syntax.Call(syntax.Graph() as shrink, syntax.Reference(whole.parameter)),
        ) if SHRINKS in shrink.marks:
            return (
                plan.Source(shrink, shrink.type_signature),
                plan.Source(restore, restore.type_signature),
            )
    return None
