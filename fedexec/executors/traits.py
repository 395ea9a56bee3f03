"""What an executor can do beyond TFF's four operations."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple


class Traits(NamedTuple):
    """What an executor tells the layer above it, through `traits_of`."""

    # It takes a closed lambda whole, so the lambda need not be interpreted for it.
    runs_lambdas: bool = False
    # Its `create_` operations return at once, and only `compute` waits for anything.
    only_queues: bool = False
    # Makes one function of several of its operations, as `EagerTFExecutor` can.
    fuse: Callable[..., Awaitable[Any]] | None = None


def traits_of(executor: object) -> Traits:
    """One of ours sets `_traits`. Other executors have none."""
    return getattr(executor, "_traits", Traits())
