"""Checks options, requests and operators' files with pydantic, and words what is wrong."""

from __future__ import annotations

import difflib
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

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

    @staticmethod
    def spell(key: str) -> str:
        """How a user writes the key."""
        return key

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        """Comes before the fields' checks: a misspelt key is also a missing one."""
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given if isinstance(given, Mapping) else ():
            if key not in known:
                near = difflib.get_close_matches(str(key), known, n=1)
                hint = f"write {near[0]}, or " if near else ""
                raise ValueError(
                    f"there is no {cls.noun} {key!r}: {hint}choose from {', '.join(known)}"
                )
        return given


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
        except (ValidationError, OverflowError):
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
Number = Annotated[float, _number(numbers.Real, float), must_be("a number")]
Text = Annotated[str, must_be("text that is not empty", str.strip)]
PathText = Annotated[str, _converts(os.PathLike, os.fspath), must_be("a path")]
# Given as a list.
Items = Annotated[tuple[T, ...], _converts(list, tuple)]
