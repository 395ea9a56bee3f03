"""What one end keeps between calls, within that end's limits."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable, Iterator

from fedexec.cache import Cache
from fedexec.graphs.running.loader import GraphLoader
from fedexec.language import sql_clients, syntax
from fedexec.limits import Limits

# What the parsed form of each part of a computation takes, with its type.
_BYTES_PER_PART = 2048


class Caches:
    """A federation's or a worker's. Stacks that are built by hand share one with the defaults."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._written: Cache[syntax.Lambda] = Cache(limits.graph_cache_bytes)

    @functools.cached_property
    def loader(self) -> GraphLoader:
        """For the graphs that run in the user's own process."""
        return GraphLoader(self.limits, services=sql_clients.services(None))

    def written(self, key: Hashable, write: Callable[[], syntax.Lambda]) -> syntax.Lambda:
        """A computation that is made from others. The key must not keep those alive."""
        if (function := self._written.get(key)) is None:
            function = write()
            self._written.put(key, function, bytes_held(function))
        return function

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


def bytes_held(function: syntax.Function) -> int:
    return function.size + _BYTES_PER_PART * sum(1 for _ in syntax.walk(function))


DEFAULT = Caches(Limits())
_current = contextvars.ContextVar("fedexec_caches", default=DEFAULT)


def current() -> Caches:
    return _current.get()
