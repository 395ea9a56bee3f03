"""What the executor layers have in common."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fedexec._tff import ExecutorValue, Struct, tff
from fedexec.errors import ArgumentError
from fedexec.language import syntax


class LayerValue(ExecutorValue):
    """A layer's handle on a value. Its type may be given as a function, to be called if asked for.

    Building one of TFF's struct types costs more than most operations on the struct do.
    """

    def __init__(self, executor: Any, content: Any, type_: tff.Type | Callable[[], tff.Type]):
        self._executor = executor
        self.content = content
        self._type = type_

    @property
    def type_signature(self) -> tff.Type:
        if not isinstance(self._type, tff.Type):
            self._type = self._type()
        return self._type

    @property
    def reference(self) -> Any:
        return self.content

    async def compute(self) -> Any:
        return await self._executor._compute(self)


def named_elements(elements: Any) -> tuple[Sequence[str | None], Sequence[Any]]:
    """Splits the argument of `create_struct` into names and values."""
    if type(elements) in (list, tuple):
        return (None,) * len(elements), elements
    if not isinstance(elements, (Struct, Mapping)):
        elements = tff.structure.from_container(elements)
    pairs = list(elements.items()) if isinstance(elements, Mapping) else elements._elements()
    return [name for name, _ in pairs], [value for _, value in pairs]


def struct_type(names: Sequence[str | None], values: Sequence[Any]) -> Callable[[], tff.Type]:
    return lambda: tff.StructType([(n, value.type_signature) for n, value in zip(names, values)])


def type_of(value: object, type_spec: Any) -> tff.Type:
    """The type for the arguments of `create_value`, of which only computations carry their own."""
    if isinstance(type_spec, tff.Type):
        return type_spec
    if type_spec is not None:
        return tff.types.tensorflow_to_type(type_spec)
    if isinstance(value, syntax.Proto):
        return tff.types.deserialize_type(value.type)
    if isinstance(value, tff.TypedObject):
        return value.type_signature
    raise ArgumentError(f"create_value needs a type_spec for a {type(value).__name__}.")


class Traits(NamedTuple):
    """What an executor tells the layer above it, through `traits_of`."""

    # It takes a closed lambda whole, so the lambda need not be interpreted for it.
    runs_lambdas: bool = False
    # Its `create_` operations return at once. Only `compute` waits, and it does so by blocking.
    only_queues: bool = False
    # Makes one function of several of its operations, as `EagerTFExecutor` can.
    fuse: Callable[..., Awaitable[Any]] | None = None


def traits_of(executor: object) -> Traits:
    """One of ours sets `_traits`. Other executors have none."""
    return getattr(executor, "_traits", Traits())
