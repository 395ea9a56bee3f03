"""Prepares the user's losses and metrics: their weights, and those of another Keras."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from fedexec._tff import tf
from fedexec.errors import ArgumentError
from fedexec.learning.keras.adapters import PACKAGES, KerasAdapter, Weigh, keras_of, version_of
from fedexec.learning.keras.batches import Batch


def by_class(class_weight: Mapping[int, float] | None, loss: Any) -> Weigh:
    """A class that is not listed weighs 1. An example's own sample weight is a further factor."""
    if class_weight is None:
        return lambda batch, predicted: batch.sample_weight
    _require_loss("class_weight", loss)
    classes, factors = list(class_weight), list(class_weight.values())

    def weigh(batch: Batch, predicted: Any) -> tf.Tensor:
        labels, outputs = tf.nest.flatten(batch.y), tf.nest.flatten(predicted)
        if len(labels) > 1 or len(outputs) > 1:
            raise ArgumentError(
                "class_weight is for a model with one output. For several, give each example a "
                "sample_weight for each output in preprocess."
            )
        if (count := outputs[0].shape[-1]) and max(classes) >= max(count, 2):
            raise ArgumentError(
                f"class_weight has the class {max(classes)}, but the model's output has only the "
                f"classes 0 to {max(count, 2) - 1}."
            )
        listed = tf.equal(_classes(labels[0], outputs[0])[..., None], np.array(classes, np.int64))
        weight = tf.reduce_prod(tf.where(listed, factors, 1.0), axis=-1)
        if batch.sample_weight is None:
            return weight
        return _times(weight, tf.cast(tf.nest.flatten(batch.sample_weight)[0], weight.dtype))

    return weigh


def by_output(loss_weights: Any, loss: Any, model: KerasAdapter) -> tuple[Any, Any]:
    """Returns the loss and its weights in one structure: Keras 3 pairs others by sorted key."""
    if loss_weights is None:
        return loss, None
    _require_loss("loss_weights", loss)
    if not isinstance(loss_weights, Mapping):
        outputs = getattr(model.model, "outputs", None) or tf.nest.flatten(loss_weights)
        count = len(tf.nest.flatten(loss if tf.nest.is_nested(loss) else outputs))
        if isinstance(loss, Mapping) or len(tf.nest.flatten(loss_weights)) != count:
            raise ArgumentError(
                f"loss_weights must have a weight for each of the model's {count} losses, by name "
                f"if loss has names, but is {loss_weights!r}."
            )
        if tf.nest.is_nested(loss) or count == 1:
            return loss, loss_weights
        return [loss] * count, loss_weights
    if not isinstance(loss, Mapping) or not set(loss_weights) <= set(loss):
        raise ArgumentError(
            f"loss_weights names the outputs {list(loss_weights)}, so loss must be a dict with "
            f"those keys, but is {loss!r}."
        )
    return dict(loss), {name: loss_weights.get(name, 1.0) for name in loss}


def _require_loss(name: str, loss: Any) -> None:
    if loss is None:
        raise ArgumentError(f"{name} weighs loss, which is None. Pass a loss, or leave {name} out.")


def _classes(labels: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    if labels.shape.rank == output.shape.rank and labels.shape.rank > 1:
        if labels.shape[-1] != 1 and output.shape[-1] != 1:
            return tf.argmax(labels, axis=-1)
        labels = labels[..., 0]
    return tf.cast(tf.round(labels) if labels.dtype.is_floating else labels, tf.int64)


def _times(one: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    """Both begin with the batch's dimension, where broadcasting would align their ends."""
    shorter, longer = sorted((one, other), key=lambda tensor: tensor.shape.rank)
    return shorter[(..., *[None] * (longer.shape.rank - shorter.shape.rank))] * longer


def in_keras(keras: ModuleType, kind: str, given: Any) -> Any:
    """Replaces the other Keras's built-in "losses" or "metrics", in a nest, by their namesakes."""

    def replace(value: Any) -> Any:
        package = (getattr(value, "__module__", None) or "").partition(".")[0]
        built_in = package in PACKAGES
        origin = sys.modules[package] if built_in else keras_of(value)
        if origin is None or origin is keras:
            return value
        name = value.__name__ if inspect.isfunction(value) else type(value).__name__
        refusal = ArgumentError(
            f"{name} is from Keras {version_of(origin)}, but the model is from Keras "
            f"{version_of(keras)}. Take the model and its {kind} from the same one: `keras` is "
            "Keras 3, and `tf.keras` is Keras 2."
        )
        if not built_in:
            raise refusal
        try:
            if inspect.isfunction(value):
                return getattr(keras, kind).get(name)
            namesake = getattr(getattr(keras, kind), name)
            return namesake(**_settings(value, namesake))
        except (AttributeError, TypeError, ValueError) as error:
            raise refusal from error

    return tf.nest.map_structure(replace, given)


def _settings(value: Any, namesake: type) -> dict[str, Any]:
    own, taken = (inspect.signature(kind).parameters for kind in (type(value), namesake))
    return {
        key: setting
        for key, setting in value.get_config().items()
        if key in own
        and (key, setting) != ("reduction", "auto")
        # One that the namesake lacks is passed on, and so refused, only if it matters.
        and (key in taken or (key != "dtype" and setting != own[key].default))
    }
