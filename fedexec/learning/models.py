"""Keras models, and their weights as TFF values."""

from __future__ import annotations

import random
import warnings
from collections.abc import Mapping
from typing import Any, Callable

import numpy as np

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError

ModelFn = Callable[[], tf.keras.Model]


def to_keras(model_fn: ModelFn, weights: Any) -> tf.keras.Model:
    """Returns `model_fn`'s model, holding trained weights. It needs no execution context.

    Args:
        model_fn: The function that the process was built from.
        weights: `History.weights`, or the result of a process's `get_model_weights`.

    Raises:
        ArgumentError: If the weights do not fit the model.
    """
    model = _call(model_fn)
    for group, variables in variables_of(model)._asdict().items():
        given = (
            weights.get(group) if isinstance(weights, Mapping) else getattr(weights, group, None)
        )
        if given is None:
            raise ArgumentError(
                "weights must have the fields `trainable` and `non_trainable`, but is a "
                f"{type(weights).__name__}. Pass history.weights or "
                "process.get_model_weights(state)."
            )
        expected, found = [tuple(v.shape) for v in variables], [np.shape(w) for w in given]
        if expected != found:
            raise ArgumentError(
                f"The model's {group} weights have the shapes {expected}, but weights.{group} has "
                f"{found}. Pass the model_fn that was trained."
            )
        for variable, value in zip(variables, given):
            variable.assign(value)
    return model


def build_model(model_fn: ModelFn, seed: int = 0) -> tf.keras.Model:
    """Calls `model_fn` eagerly, so that it may load weights, and checks what it returns."""
    # An initializer that has no seed takes one from Python's generator.
    before = random.getstate()
    random.seed(seed)
    try:
        model = _call(model_fn)
    finally:
        random.setstate(before)
    if model.compiled_loss is not None:
        raise ArgumentError(
            "model_fn returned a compiled model, whose optimizer, loss and metrics would be "
            "ignored. Leave out model.compile(), or load the model with compile=False, and pass "
            "loss=, metrics_fn= and client_optimizer= instead."
        )
    for method in ("train_step", "test_step", "compute_loss"):
        if getattr(type(model), method) is not getattr(tf.keras.Model, method):
            warnings.warn(
                f"{type(model).__name__}.{method} is not used: the model is called on each batch, "
                "and measured with loss=. Move further terms into model.add_loss.",
                stacklevel=4,
            )
    return model


def variables_of(model: tf.keras.Model) -> tff.learning.models.ModelWeights:
    """The model's variables, in the order of TFF's own processes."""
    # An adapted vocabulary poses as a weight, but is a lookup table.
    fixed = [weight for weight in model.non_trainable_weights if isinstance(weight, tf.Variable)]
    return tff.learning.models.ModelWeights(tuple(model.trainable_weights), tuple(fixed))


def layers_of(model: tf.keras.Model) -> list[tf.keras.layers.Layer]:
    """The model and its layers, at any depth."""
    # The public `submodules` fails on a recurrent layer that has been called.
    return list(model._flatten_layers())


def weights_type(model: tf.keras.Model) -> tff.Type:
    specs = tf.nest.map_structure(lambda v: tf.TensorSpec(v.shape, v.dtype), variables_of(model))
    return tff.types.tensorflow_to_type(specs)


def _call(model_fn: ModelFn) -> tf.keras.Model:
    if isinstance(model_fn, tf.keras.layers.Layer) or not callable(model_fn):
        raise ArgumentError(
            "model_fn must be a function that returns a Keras model, but is a "
            f"{type(model_fn).__name__}. Pass the function without calling it: `make_model`, not "
            "`make_model()`."
        )
    model = model_fn()
    if isinstance(model, tff.learning.models.VariableModel):
        raise ArgumentError(
            "model_fn must return a tf.keras.Model, but returned one of TFF's. Leave out "
            "from_keras_model, and pass its loss and metrics as loss= and metrics_fn=."
        )
    if not isinstance(model, tf.keras.Model):
        raise ArgumentError(
            f"model_fn must return a tf.keras.Model, but returned a {type(model).__name__}."
        )
    if not model.built:
        raise ArgumentError(
            "model_fn returned a model that has no weights yet. Begin it with "
            "tf.keras.Input(shape), or call it once on a batch before returning it."
        )
    return model
