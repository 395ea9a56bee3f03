"""Makes flags and FEDEXEC_* variables from the fields of an options class."""

from __future__ import annotations

import argparse
import dataclasses
import os
from collections.abc import Container
from typing import Any, TypeVar

from fedexec.errors import ArgumentError

Options = TypeVar("Options")
_BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def add_flags(parser: argparse.ArgumentParser, options: Any, skip: Container[str] = ()) -> None:
    for field in dataclasses.fields(options):
        if field.name in skip:
            continue
        settings: dict[str, Any] = {"action": "store_true"}
        if not isinstance(field.default, bool):
            settings = {
                "action": "append" if isinstance(field.default, tuple) else "store",
                "type": field.metadata.get("type", str),
                "metavar": field.metadata["metavar"],
            }
        text = field.metadata["help"] + (f" (default: {field.default})" if field.default else "")
        parser.add_argument(
            f"--{field.name.replace('_', '-')}", default=None, help=text, **settings
        )


def read_flags(namespace: argparse.Namespace, options: type[Options]) -> Options:
    """A flag wins over its variable, and that over the default."""
    given = {}
    for field in dataclasses.fields(options):  # type: ignore[arg-type]
        value = getattr(namespace, field.name, None)
        variable = f"FEDEXEC_{field.name.upper()}"
        if value is None and os.environ.get(variable):
            value = _from_variable(variable, field)
        if value is not None:
            given[field.name] = value
    return options(**given)


def _from_variable(variable: str, field: dataclasses.Field) -> Any:
    text = os.environ[variable]
    if isinstance(field.default, tuple):
        return text.split(",")
    try:
        if isinstance(field.default, bool):
            return _BOOLEANS[text.lower()]
        return field.metadata.get("type", str)(text)
    except (KeyError, ValueError):
        wanted = "true or false" if isinstance(field.default, bool) else "a whole number"
        raise ArgumentError(f"{variable} must be {wanted}, not {text!r}.") from None
