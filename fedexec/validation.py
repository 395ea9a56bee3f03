"""Checks options, requests and operators' files with pydantic, and words what is wrong."""

from __future__ import annotations

import difflib
import json
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

import pydantic
from pydantic import BeforeValidator, Field, ValidationError, WrapValidator
from pydantic_core import PydanticCustomError

from fedexec.display import printable
from fedexec.errors import ArgumentError

T = TypeVar("T")

# What a value must be, for each of pydantic's kinds of error that our models can give.
_NEEDED = {
    "must_be": "{needed}",
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a number",
    "string_type": "text",
    "string_unicode": "text",
    "literal_error": "{expected}",
    "greater_than": "above {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than": "below {lt}",
    "less_than_equal": "at most {le}",
    "too_short": "of length {min_length} at least",
    "too_long": "of length {max_length} at most",
    **dict.fromkeys(("list_type", "tuple_type"), "a list"),
    **dict.fromkeys(("dict_type", "model_type"), "a mapping of names to values"),
}
_LONGEST_VALUE = 100


class Model(pydantic.BaseModel):
    """Is frozen, converts nothing, and has no keys but its fields.

    The constructor and `of` raise `ArgumentError`. A validator raises `ValueError` with a clause,
    which gets its place put in front, or `ArgumentError` with sentences, which stay as they are.
    """

    model_config = pydantic.ConfigDict(
        strict=True, frozen=True, extra="forbid", allow_inf_nan=False
    )
    # What a user calls one of the keys.
    noun: ClassVar[str] = "key"

    def __init__(self, /, **given: Any) -> None:
        try:
            super().__init__(**given)
        except ValidationError as error:
            raise _refusal(error, self.spell) from None

    # Or pydantic would build nested models through it, and each would word its own error.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @classmethod
    def of(cls, given: Any) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _refusal(error, cls.spell) from None

    @classmethod
    def received(cls, text: bytes, what: str, maker: str) -> Self:
        """Checks JSON that came from the network, which `maker` should have written."""
        try:
            return cls.model_validate(json.loads(text))
        except (ValueError, RecursionError) as error:
            cause = explain(error) if isinstance(error, ValidationError) else "it is not JSON"
            raise ArgumentError(
                f"The worker does not understand {what}: {cause.rstrip('.')}. Make it with "
                f"{maker}, from the worker's version of fedexec."
            ) from None

    def replace(self, **changes: Any) -> Self:
        return self.of({**vars(self), **changes})

    @staticmethod
    def spell(key: str) -> str:
        """How a user writes the key."""
        return key

    @classmethod
    def known_keys(cls, given: Mapping[Any, Any]) -> Sequence[str]:
        """A model may allow only some of its fields, here or beside the others that are given."""
        return [field.alias or name for name, field in cls.model_fields.items()]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        """Comes before the fields' checks: a misspelt key is also a missing one."""
        if not isinstance(given, Mapping):
            return given
        known = cls.known_keys(given)
        for key in given:
            if key not in known:
                near = difflib.get_close_matches(str(key), known, n=1)
                hint = f"write {near[0]}, or " if near else ""
                raise ValueError(
                    f"there is no {cls.noun} {key!r}: {hint}choose from {', '.join(known)}"
                )
        return dict(given)


class Flags(Model):
    """Options of a command. `cli.flags` makes a flag and a variable of each `option`."""

    noun = "option"

    @staticmethod
    def spell(key: str) -> str:
        return f"--{key.replace('_', '-')}"

    @classmethod
    def kind(cls, key: str) -> type:
        """`bool`, `int`, `str`, or `tuple` for a flag that may be repeated."""
        field = cls.model_fields[key]
        if isinstance(field.default, (bool, tuple)):
            return type(field.default)
        return int if _has_int(field.annotation) else str


def option(default: Any, text: str, metavar: str | None = None) -> Any:
    return Field(default, description=text, title=metavar)


def _has_int(annotation: Any) -> bool:
    return annotation is int or any(map(_has_int, get_args(annotation)))


def explain(
    error: ValidationError, show: Callable[[Any], str] = repr, spell: Callable[[str], str] = str
) -> str:
    """Returns the first mistake as a clause, such as `seed must be a whole number, not 0.5`.

    Args:
        show: Writes a value as the user did: `json.dumps` for a file.
        spell: Writes the outermost key as the user did.
    """
    first = error.errors()[0]
    kind, context = first["type"], first.get("ctx", {})
    keys = [key for key in first["loc"] if isinstance(key, str)]
    place = ".".join([*map(spell, keys[:1]), *keys[1:]])
    if kind == "value_error":
        text = f"in {place}, {context['error']}" if place else str(context["error"])
    elif kind == "missing":
        text = f"{place} is missing"
    else:
        is_item = first["loc"] and isinstance(first["loc"][-1], int)
        needed = _NEEDED.get(kind, "another kind of value").format(**context)
        given = show(first["input"])
        given = given if len(given) <= _LONGEST_VALUE else f"{given[:_LONGEST_VALUE]}..."
        text = f"{'each of ' if is_item else ''}{place or 'it'} must be {needed}, not {given}"
    return printable(text, keep="")


def _refusal(error: ValidationError, spell: Callable[[str], str]) -> ArgumentError:
    cause = error.errors()[0].get("ctx", {}).get("error")
    if isinstance(cause, ArgumentError):
        return cause
    text = explain(error, spell=spell)
    # A message that begins with a key keeps the key's case.
    return ArgumentError(f"{text[0].upper() + text[1:] if cause else text}.")


def must_be(needed: str, test: Callable[[Any], object] = lambda value: True) -> WrapValidator:
    """Ends an `Annotated` type: says what is needed, whichever check before it or `test` fails."""

    def check(value: Any, checks_before: Callable[[Any], Any]) -> Any:
        try:
            if test(checked := checks_before(value)):
                return checked
        except (ValueError, OverflowError):
            pass
        raise PydanticCustomError("must_be", "must be {needed}", {"needed": needed})

    return WrapValidator(check)


def _converts(kind: Any, convert: Callable[[Any], Any]) -> BeforeValidator:
    return BeforeValidator(lambda value: convert(value) if isinstance(value, kind) else value)


def _number(kind: type, convert: Callable[[Any], Any]) -> BeforeValidator:
    """pydantic refuses NumPy's integers, and takes whatever has `__float__` for a float."""
    return BeforeValidator(
        lambda value: (
            convert(value) if isinstance(value, kind) and type(value) is not bool else None
        )
    )


Whole = Annotated[int, _number(numbers.Integral, int), must_be("a whole number")]
Count = Annotated[Whole, Field(ge=1), must_be("a whole number from 1")]
Port = Annotated[Whole, must_be("from 0 to 65535", lambda port: 0 <= port < 2**16)]
MetricsPort = Annotated[
    str, must_be("[HOST:]PORT", lambda text: 0 <= int(text.rpartition(":")[2]) < 2**16)
]
Number = Annotated[float, _number(numbers.Real, float), must_be("a number")]
PathText = Annotated[str, _converts(os.PathLike, os.fspath), must_be("a path")]
# Given as a list.
Items = Annotated[tuple[T, ...], _converts(list, tuple)]
