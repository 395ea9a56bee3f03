"""Keras models, and their weights as TFF values."""

from __future__ import annotations

import contextlib
import gc
import random
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fedexec._tensorflow import view_of
from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError
from fedexec.language import read_only
from fedexec.learning.keras.adapters import (
    PACKAGES,
    KerasAdapter,
    adapter_class,
    keras_of,
    version_of,
)
from fedexec.learning.keras.tracing import noting_variables

ModelFn = Callable[[], Any]

# A model is a cycle, which Python frees only now and then. One of this size is worth a search.
_WORTH_FREEING_BYTES = 2**24
_large_models: weakref.WeakSet[Any] = weakref.WeakSet()


def to_keras(model_fn: ModelFn, weights: Any) -> Any:
    """Returns `model_fn`'s model, holding trained weights. It needs no execution context.

    Args:
        model_fn: The function that the process was built from.
        weights: `History.weights`, or the result of a process's `get_model_weights`.

    Raises:
        ArgumentError: If the weights do not fit the model, or were trained with `local_layers`.
    """
    if are_personal(weights):
        raise ArgumentError(
            "These weights were trained with local_layers, which stay at the sites, so they make "
            "no whole model here. To measure each client's whole model, use build_evaluation with "
            "the same local_layers, and to leave it at its site, deliver. "
            "For one model that you can keep, train without local_layers. "
            "For the shared layers alone, with the others untrained, pass "
            "tff.learning.models.ModelWeights(weights.trainable, weights.non_trainable)."
        )
    return model_with(model_fn, weights).model


def from_keras(model: Any) -> tff.learning.models.ModelWeights:
    """Returns a copy of a Keras model's weights. It needs no execution context.

    They serve for an evaluation, for `deliver`, and for a process's `set_model_weights`.
    """
    if keras_of(model) is None:
        raise ArgumentError(
            f"from_keras needs a Keras model, but got a {type(model).__name__}. Pass the model, "
            "and not the function that makes it."
        )
    return tf.nest.map_structure(np.array, model_of(lambda: model).variables())


def model_with(model_fn: ModelFn, weights: Any) -> KerasAdapter:
    model = model_of(model_fn)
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
    return model


def flat_weights(weights: Any) -> list[Any]:
    """Unlike `tf.nest.flatten`, this keeps the empty tuple that stands for a fixed weight."""
    return [*weights.trainable, *weights.non_trainable]


def are_personal(weights: Any) -> bool:
    return "attempts" in weights if isinstance(weights, Mapping) else hasattr(weights, "attempts")


def build_model(model_fn: ModelFn, seed: int = 0) -> KerasAdapter:
    """Calls `model_fn` eagerly, so that it may load weights, and checks what it returns."""
    # An initializer that has no seed takes one from Python's generator.
    before = random.getstate()
    random.seed(seed)
    try:
        with noting_variables() as made:
            model = model_of(model_fn)
    finally:
        random.setstate(before)
    model.made_by_model_fn = made
    for variable in tf.nest.flatten(model.variables()):
        # Or every read would copy a variable from which rows have once been taken.
        tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
    if model.is_compiled:
        raise ArgumentError(
            "model_fn returned a compiled model, whose optimizer, loss and metrics would be "
            "ignored. Leave out model.compile(), or load the model with compile=False, and pass "
            "loss=, metrics_fn= and client_optimizer= instead."
        )
    if any(getattr(w, "overwrite_with_gradient", False) for w in model.model.trainable_weights):
        raise ArgumentError(
            "The model has weights with overwrite_with_gradient, as float8 layers do, and those "
            "cannot be averaged. Use another dtype policy."
        )
    for layer in model.caching_layers():
        if layer.finalize_state.__module__.partition(".")[0] not in PACKAGES:
            raise ArgumentError(
                f"The layer {layer.name!r} keeps a copy of its weights in finalize_state, which "
                "is not called at the sites, so it would ignore the weights that it is given. "
                "Read the weights in its call, and leave out finalize_state."
            )
    return model


def starts_by_chance(model_fn: ModelFn, seed: int) -> bool:
    """Whether `model_fn` draws its weights from a generator that `seed` does not reach."""

    def digests() -> list[bytes]:
        return [read_only.digest(value) for value in values_of(build_model(model_fn, seed))]

    with freeing_models():
        return digests() != digests()


def values_of(model: KerasAdapter) -> list[np.ndarray]:
    """The flat weights, without a copy: TensorFlow makes one before it changes shared memory."""
    return [
        np.asarray(view_of(tf.raw_ops.ReadVariableOp(resource=v.handle, dtype=v.dtype)))
        for v in tf.nest.flatten(model.variables())
    ]


@contextlib.contextmanager
def freeing_models() -> Iterator[None]:
    """Frees the large models that are no longer used when it ends."""
    yield
    _free_models()


def _free_models() -> None:
    if _large_models:
        gc.collect()


def weights_type(model: KerasAdapter) -> tff.Type:
    specs = tf.nest.map_structure(lambda v: tf.TensorSpec(v.shape, v.dtype), model.variables())
    return tff.types.tensorflow_to_type(specs)


def refuse_own(model: KerasAdapter, *methods: str) -> None:
    for method in filter(model.overrides, methods):
        instead = {
            "train_step": "Write that step as local_step=, or move its loss into compute_loss.",
            "test_step": "Move its loss into compute_loss, or evaluate a class without it.",
            "compute_metrics": "Pass its metrics as metrics_fn=, or update them in compute_loss.",
        }
        raise ArgumentError(
            f"{type(model.model).__name__}.{method} cannot run at the sites, and would be "
            f"ignored. {instead[method]}"
        )


def model_of(model_fn: ModelFn) -> KerasAdapter:
    if keras_of(model_fn) or not callable(model_fn):
        raise ArgumentError(
            "model_fn must be a function that returns a Keras model, but is a "
            f"{type(model_fn).__name__}. Pass the function without calling it: `make_model`, not "
            "`make_model()`."
        )
    _free_models()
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
    variables = tf.nest.flatten(adapter.variables())
    if sum(v.shape.num_elements() * v.dtype.size for v in variables) > _WORTH_FREEING_BYTES:
        _large_models.add(model)
    return adapter
