"""A computation whose large constants lie beside it, and not in a graph.

A graph is copied many times on its way to being run, and ends at 2 GiB.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from fedexec._tff import ComputationProto, FederatedComputationContext, tff


class Bound(tff.framework.ConcreteComputation):
    """Takes no argument, and returns `function(argument)`.

    `whole` traces the same with the argument as constants. That is done only for those who take it
    apart, serialise it, or call it inside another computation.
    """

    def __init__(
        self,
        function: tff.Computation,
        argument: Any,
        whole: Callable[[], tff.Computation],
    ) -> None:
        # TFF's constructor would ask for the proto.
        self._type_signature = tff.FunctionType(None, function.type_signature.result)
        self._context_stack = tff.framework.get_context_stack()
        self.function, self.argument, self.whole = function, argument, whole

    @functools.cached_property
    def _computation_proto(self) -> ComputationProto:
        return tff.framework.ConcreteComputation.get_proto(self.whole())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        is_nested = isinstance(self._context_stack.current, FederatedComputationContext)
        if is_nested or args or kwargs:
            return super().__call__(*args, **kwargs)
        return self.function(self.argument)
