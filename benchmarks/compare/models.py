"""A workload's network in either Keras."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from benchmarks.compare.workloads import CLASSES, SIDE, VOCABULARY, Workload

_KERNEL, _HEADS = 5, 4


def keras_model(workload: Workload, keras: ModuleType) -> Any:
    shape, dtype = workload.input
    given = keras.Input(shape, dtype=dtype)
    features = _NETWORKS[workload.network](workload, keras.layers, given)
    return keras.Model(given, keras.layers.Dense(CLASSES)(features))


def loss(keras: ModuleType) -> Any:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def _plain(workload: Workload, layers: ModuleType, x: Any) -> Any:
    """A convolution and a pooling for each of `filters`, then a dense layer for each of `units`."""
    if workload.filters:
        x = layers.Reshape([SIDE, SIDE, 1])(x)
        for filters in workload.filters:
            x = layers.Conv2D(filters, _KERNEL, padding="same", activation="relu")(x)
            x = layers.MaxPool2D()(x)
        x = layers.Flatten()(x)
    for units in workload.units:
        x = layers.Dense(units, "relu")(x)
    return x


def _resnet(workload: Workload, layers: ModuleType, x: Any) -> Any:
    """A residual block for each of `filters`. Each but the first halves the image."""

    def normalized(x: Any, filters: int, size: int, stride: int = 1) -> Any:
        x = layers.Conv2D(filters, size, stride, padding="same", use_bias=False)(x)
        return layers.BatchNormalization()(x)

    x = layers.ReLU()(normalized(layers.Reshape([SIDE, SIDE, 1])(x), workload.filters[0], 3))
    for index, filters in enumerate(workload.filters):
        shortcut = normalized(x, filters, 1, 2) if index else x
        x = layers.ReLU()(normalized(x, filters, 3, 2 if index else 1))
        x = layers.ReLU()(layers.Add()([normalized(x, filters, 3), shortcut]))
    return layers.GlobalAveragePooling2D()(x)


def _lstm(workload: Workload, layers: ModuleType, x: Any) -> Any:
    width, units = workload.units
    return layers.LSTM(units)(layers.Embedding(VOCABULARY, width)(x))


def _transformer(workload: Workload, layers: ModuleType, x: Any) -> Any:
    """An encoder's block for each of `units`. Tokens tell their own positions."""
    x = layers.Embedding(VOCABULARY, workload.units[0])(x)
    for width in workload.units:
        attended = layers.MultiHeadAttention(_HEADS, width // _HEADS)(x, x)
        x = layers.LayerNormalization()(layers.Add()([x, attended]))
        widened = layers.Dense(2 * width, "relu")(x)
        x = layers.LayerNormalization()(layers.Add()([x, layers.Dense(width)(widened)]))
    return layers.GlobalAveragePooling1D()(x)


_NETWORKS = {"plain": _plain, "resnet": _resnet, "lstm": _lstm, "transformer": _transformer}
