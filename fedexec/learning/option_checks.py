"""The types of the options that several of this package's functions take."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, Field

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError
from fedexec.learning.keras.adapters import keras_of
from fedexec.validation import Count, Model, Number, Whole, must_be

Natural = Annotated[Whole, Field(ge=0), must_be("a whole number from 0")]
Factor = Annotated[
    Number, Field(ge=0, allow_inf_nan=False), must_be("a finite number of at least 0")
]
_Flag = Annotated[Any, must_be("True or False", lambda value: value in (True, False))]
_FACTOR = pydantic.TypeAdapter(Factor)


def check_function(value: Any, name: str, parameters: Sequence[str], body: str) -> Any:
    """Returns `value`, which may be None. `body` is that of an example."""
    if value is None:
        return None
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
    return value


def function_like(parameters: Sequence[str], body: str) -> AfterValidator:
    return AfterValidator(
        lambda value, info: check_function(value, info.field_name, parameters, body)
    )


def optimizer_kind(*, or_keras: bool) -> AfterValidator:
    def check(value: Any, info: pydantic.ValidationInfo) -> Any:
        is_of_keras = keras_of(value) and hasattr(value, "apply_gradients")
        if isinstance(value, tff.learning.optimizers.Optimizer | None) or (
            or_keras and is_of_keras
        ):
            return value
        found = f"Keras's {type(value).__name__}" if keras_of(value) else repr(value)
        kinds = "a Keras optimizer, such as keras.optimizers.Adam(), or " * or_keras
        raise ArgumentError(
            f"{info.field_name} must be {kinds}one of TFF's, such as "
            f"tff.learning.optimizers.build_adam(0.001), but is {found}."
        )

    return AfterValidator(check)


class ModelOptions(Model):
    """What training and evaluation share. One of type `Any` is checked where it gets a meaning."""

    model_config = pydantic.ConfigDict(protected_namespaces=())

    model_fn: Any
    data: Any
    loss: Any
    metrics_fn: Annotated[Any, function_like((), "[keras.metrics.AUC()]")]
    metadata_spec: Any
    preprocess: Annotated[Any, function_like(("examples", "metadata"), "examples")]
    batch_size: Count
    local_layers: Any
    loss_weights: Annotated[
        Any,
        AfterValidator(
            lambda nest: (
                None if nest is None else tf.nest.map_structure(_FACTOR.validate_python, nest)
            )
        ),
        must_be("a finite number of at least 0 for each output"),
    ]
    privacy: Any = None


class TrainingOptions(ModelOptions):
    epochs: Count
    steps_per_round: Count | None
    shuffle: _Flag
    seed: Whole
    client_optimizer: Annotated[Any, optimizer_kind(or_keras=True)]
    keep_optimizer_state: _Flag
    server_optimizer: Annotated[Any, optimizer_kind(or_keras=False)]
    class_weight: (
        Annotated[
            Mapping[Natural, Factor],
            must_be(
                "a mapping from classes' numbers to finite weights, as {0: 1.0, 1: 9.0} is", len
            ),
        ]
        | None
    )
    local_step: Annotated[Any, function_like(("model", "batch"), "(loss, gradients)")]
    compress: Annotated[Literal["float16", "int8"] | None, must_be('None, "float16" or "int8"')]
    aggregator: Any
    proximal_strength: Factor = 0.0
