"""Checks of the options that several of this package's functions take."""

from __future__ import annotations

import contextlib
import inspect
import math
import numbers
from collections.abc import Sequence
from typing import Any

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError
from fedexec.learning.keras.adapters import keras_of


def whole_number(value: Any, name: str, *, least: int | None = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentError(f"{name} must be an integer, but is {value!r}.")
    if least is not None and int(value) < least:
        raise ArgumentError(f"{name} must be at least {least}, but is {value}.")
    return int(value)


def non_negative(value: Any, name: str) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 <= float(value) < math.inf:
        raise ArgumentError(f"{name} must be a finite number of at least 0, but is {value!r}.")
    return float(value)


def optional_function(value: Any, name: str, parameters: Sequence[str], body: str) -> None:
    if value is None:
        return
    listed = ", ".join(parameters)
    example = f"`{f'lambda {listed}'.strip()}: {body}`"
    # A Keras metric or layer can be called too.
    if not callable(value) or isinstance(value, tf.Module) or keras_of(value):
        raise ArgumentError(f"{name} must be a function, such as {example}, but is {value!r}.")
    try:
        with contextlib.suppress(ValueError):  # Built-in functions may have no signature.
            inspect.signature(value).bind(*parameters)
    except TypeError:
        raise ArgumentError(
            f"{name} must take ({listed}), as {example} does, but takes {inspect.signature(value)}."
        ) from None


def optimizer_or_sgd(value: Any, name: str, *, rate: float) -> tff.learning.optimizers.Optimizer:
    if value is None:
        return tff.learning.optimizers.build_sgdm(rate)
    if isinstance(value, tff.learning.optimizers.Optimizer):
        return value
    kind = type(value)
    found = f"Keras's {kind.__name__}" if "keras" in kind.__module__ else repr(value)
    raise ArgumentError(
        f"{name} must be one of TFF's optimizers, but is {found}. Pass, for example, "
        f"tff.learning.optimizers.build_sgdm({rate}) or tff.learning.optimizers.build_adam(0.001)."
    )
