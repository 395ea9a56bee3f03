"""Makes flags and FEDEXEC_* variables from the fields of an options class."""

from __future__ import annotations

import argparse
import os
from collections.abc import Container
from pathlib import Path
from typing import Any, TypeVar

from fedexec.errors import ArgumentError
from fedexec.validation import Flags

Options = TypeVar("Options", bound=Flags)
_BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_ACTIONS: dict[type, dict[str, Any]] = {
    bool: {"action": "store_true"},
    tuple: {"action": "append"},
    int: {"type": int},
    str: {},
}


def add_flags(
    parser: argparse.ArgumentParser, options: type[Flags], skip: Container[str] = ()
) -> None:
    for name, field in options.model_fields.items():
        if name not in skip:
            metavar = {"metavar": field.title} if field.title else {}
            settings: dict[str, Any] = _ACTIONS[options.kind(name)] | metavar
            default = f" (default: {field.default})" if field.default else ""
            text = f"{field.description}{default}"
            parser.add_argument(options.spell(name), default=None, help=text, **settings)


def read_flags(namespace: argparse.Namespace, options: type[Options]) -> Options:
    """A flag wins over its variable, and that over the default. Lists add up."""
    given = {}
    for name in options.model_fields:
        value, variable = getattr(namespace, name, None), f"FEDEXEC_{name.upper()}"
        if value is None and variable in os.environ:
            value = _from_variable(variable, options.kind(name))
        elif options.kind(name) is tuple and variable in os.environ:
            named = {item.partition("=")[0] for item in value or ()}
            kept = [i for i in _from_variable(variable, tuple) if i.partition("=")[0] not in named]
            value = [*kept, *(value or ())]
        if value is not None:
            given[name] = value
    return options(**given)


def user_path(text: str) -> Path:
    """The `type` of another flag that takes a path. No shell expands `~` in `--out=~/certs`."""
    return Path(os.path.expanduser(text))


def _from_variable(variable: str, kind: type) -> Any:
    text = os.environ[variable]
    if not text:  # As from a shell's variable that is not set. It may be a safeguard.
        raise ArgumentError(f"{variable} is empty. Give it a value, or unset it.")
    if kind is tuple:
        return text.split(",")
    try:
        return _BOOLEANS[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        wanted = "true or false" if kind is bool else "a whole number"
        raise ArgumentError(f"{variable} must be {wanted}, not {text!r}.") from None
