"""What is known of a value without computing it.

A struct is a tuple, a function is one of Python, and anything else is a `Leaf`.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from fedexec._tff import tff
from fedexec.errors import ComputationError
from fedexec.privacy.settings import Privacy

_MOST_STEPS = 2_000_000
_MOST_DEPTH = 120


class How(enum.IntEnum):
    """How a value stands to the site's data. A later one shows more of it."""

    NO_DATA = enum.auto()
    PRIVATE_SUM = enum.auto()
    SECURE_SUM = enum.auto()
    SUM = enum.auto()
    OTHER_AGGREGATE = enum.auto()
    EACH_CLIENT = enum.auto()
    NOT_AGGREGATED = enum.auto()


class Leaf(NamedTuple):
    """A tensor or a dataset.

    Attributes:
        term: Inside an aggregate's `accumulate`: `("total", i)` for a part of the running total,
            `("plus", i)` once something else is added to that, or `("mixed",)`.
        is_modulus: It travels beside a secure sum, without a mask.
        privacy: The settings of a private sum.
    """

    name: str
    type: tff.Type
    how: How
    term: tuple[Any, ...] = ()
    is_modulus: bool = False
    privacy: Privacy | None = None

    def of_any_size(self) -> Leaf:
        is_tensor = isinstance(self.type, tff.TensorType)
        return self._replace(type=tff.TensorType(self.type.dtype, None)) if is_tensor else self


class TooIntricate(ComputationError):
    """Functions that call functions can take exponential time to follow."""

    def __init__(self) -> None:
        super().__init__("The program is too intricate to describe. Give it fewer parts.")


class Walker:
    """Takes values apart and builds them, within a fixed amount of work."""

    def __init__(self) -> None:
        self._steps = 0

    def spend(self, depth: int = 0) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS or depth > _MOST_DEPTH:
            raise TooIntricate

    def changed(self, held: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
        self.spend(depth)
        if type(held) is tuple:
            return tuple([self.changed(part, change, depth + 1) for part in held])
        return change(held)

    def leaves(self, held: Any) -> list[Leaf]:
        found: list[Leaf] = []
        self.changed(held, found.append)
        return found

    def of_type(self, type_: tff.Type, how: How, name: str = "") -> Any:
        self.spend()
        if isinstance(type_, tff.FederatedType):
            return self.of_type(type_.member, how, name)
        if not isinstance(type_, tff.StructType):
            return Leaf(name, type_, how)
        return tuple([self.of_type(part, how, path) for path, part in _named_parts(type_, name)])


def _named_parts(type_: tff.StructType, name: str) -> Iterator[tuple[str, tff.Type]]:
    for field, part in tff.structure.iter_elements(type_):
        yield ".".join(filter(None, (name[-200:], field))), part


def worst(leaves: Iterable[Leaf]) -> How:
    return max((leaf.how for leaf in leaves), default=How.NO_DATA)


def computed_from(leaves: Iterable[Leaf]) -> How:
    """What is computed from a sum is no longer known to be one."""
    how = worst(leaves)
    return how if how is How.NO_DATA else max(how, How.OTHER_AGGREGATE)
