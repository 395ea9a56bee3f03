"""Keras models, and their weights as TFF values."""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError
from fedexec.learning.keras.adapters import KerasAdapter, adapter_class, keras_of, version_of

ModelFn = Callable[[], Any]


def to_keras(model_fn: ModelFn, weights: Any) -> Any:
    """Returns `model_fn`'s model, holding trained weights. It needs no execution context.

    Args:
        model_fn: The function that the process was built from.
        weights: `History.weights`, or the result of a process's `get_model_weights`.

    Raises:
        ArgumentError: If the weights do not fit the model.
    """
    model = _call(model_fn)
    for group, variables in model.variables()._asdict().items():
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
    for layer in model.caching_layers():
        layer.finalize_state()
    return model.model


def build_model(model_fn: ModelFn, seed: int = 0, depth: int = 0) -> KerasAdapter:
    """Calls `model_fn` eagerly, so that it may load weights, and checks what it returns.

    `depth` counts the calls between the public builder and this one, for warnings.
    """
    # An initializer that has no seed takes one from Python's generator.
    before = random.getstate()
    random.seed(seed)
    try:
        model = _call(model_fn)
    finally:
        random.setstate(before)
    if model.is_compiled:
        raise ArgumentError(
            "model_fn returned a compiled model, whose optimizer, loss and metrics would be "
            "ignored. Leave out model.compile(), or load the model with compile=False, and pass "
            "loss=, metrics_fn= and client_optimizer= instead."
        )
    if any(getattr(w, "overwrite_with_gradient", False) for w in model.model.trainable_weights):
        raise ArgumentError(
            "The model has weights with overwrite_with_gradient, as float8 layers do, and TFF's "
            "optimizers cannot train those. Use another dtype policy."
        )
    _warn_of_unused_parts(model, stacklevel=5 + depth)
    return model


def weights_type(model: KerasAdapter) -> tff.Type:
    specs = tf.nest.map_structure(lambda v: tf.TensorSpec(v.shape, v.dtype), model.variables())
    return tff.types.tensorflow_to_type(specs)


def _warn_of_unused_parts(model: KerasAdapter, stacklevel: int) -> None:
    kind = type(model.model)
    for method in ("train_step", "test_step", "compute_loss", "compute_metrics"):
        if getattr(kind, method) is not getattr(model.keras.Model, method):
            warnings.warn(
                f"{kind.__name__}.{method} is not used: the model is called on each batch, and "
                "measured with loss= and metrics_fn=. Move further terms into model.add_loss, "
                "or write a local_step.",
                stacklevel=stacklevel,
            )
    for layer in model.caching_layers():
        if not isinstance(layer, model.keras.layers.Normalization):
            warnings.warn(
                f"{type(layer).__name__}.finalize_state is not called at the sites, so the layer "
                f"{layer.name!r} stays as model_fn adapted it, whatever weights it is given.",
                stacklevel=stacklevel,
            )


def _call(model_fn: ModelFn) -> KerasAdapter:
    if keras_of(model_fn) or not callable(model_fn):
        raise ArgumentError(
            "model_fn must be a function that returns a Keras model, but is a "
            f"{type(model_fn).__name__}. Pass the function without calling it: `make_model`, not "
            "`make_model()`."
        )
    model = model_fn()
    if isinstance(model, tff.learning.models.VariableModel):
        raise ArgumentError(
            "model_fn must return a Keras model, but returned one of TFF's. Leave out "
            "from_keras_model, and pass its loss and metrics as loss= and metrics_fn=."
        )
    keras = keras_of(model)
    if keras is None or not isinstance(model, keras.Model):
        raise ArgumentError(
            f"model_fn must return a Keras model, but returned a {type(model).__name__}."
        )
    adapter = adapter_class(keras)(keras, model)
    if not model.built:
        raise ArgumentError(
            "model_fn returned a model that has no weights yet. Begin it with "
            f"{'tf.' * (version_of(keras) == 2)}keras.Input(shape), or call it once on a batch "
            "before returning it."
        )
    return adapter
