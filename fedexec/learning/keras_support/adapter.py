"""All that this package asks of Keras. `keras_2.py` and `keras_3.py` implement it."""

from __future__ import annotations

import abc
import contextlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError
from fedexec.learning.batches import Batch

PACKAGES = ("keras", "tf_keras")
# From one of Keras's random generators, and the seed that its user chose, to its next seed.
NextSeed = Callable[[Any, Any], tf.Tensor]
# From a batch, and the model's predictions for it, to the sample weights of its loss.
Weigh = Callable[[Batch, Any], Any]


def keras_of(value: Any) -> ModuleType | None:
    """The Keras that an object's class comes from. This imports none."""
    packages = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return next((sys.modules[name] for name in packages if name in PACKAGES), None)


def version_of(keras: ModuleType) -> int:
    return int(keras.__version__.partition(".")[0])


class KerasAdapter(abc.ABC):
    """A model, seen as TensorFlow variables and a function from a batch to its loss."""

    def __init__(self, keras: ModuleType, model: Any) -> None:
        self.keras, self.model = keras, model
        self._mean_loss: Any = None

    @staticmethod
    @abc.abstractmethod
    def drawing_from(keras: ModuleType, next_seed: NextSeed) -> contextlib.AbstractContextManager:
        """Makes every random layer that this thread calls take its seeds from `next_seed`."""

    @property
    @abc.abstractmethod
    def is_compiled(self) -> bool:
        """Whether the user has compiled the model."""

    @abc.abstractmethod
    def variables_of(self, weights: Any) -> list[tf.Variable]:
        """The variables behind a list of Keras's weights."""

    @abc.abstractmethod
    def compile(self, loss: Any, loss_weights: Any, metrics: Any) -> None:
        """Prepares `measure`, and leaves the user's model as it was."""

    @abc.abstractmethod
    def measure(self, batch: Batch, weigh: Weigh, *, training: bool) -> tf.Tensor:
        """The forward half of Keras's step: updates the metrics, and returns the loss."""

    @abc.abstractmethod
    def compiled_metrics(self) -> list[tuple[str, Any]]:
        """Once `measure` is traced: the metrics by Keras's names for them, the loss first."""

    @abc.abstractmethod
    def metric_variables(self, metric: Any) -> list[tf.Variable]:
        """The variables in which a metric keeps its state."""

    def record_loss(self, loss: tf.Tensor, batch: Batch) -> None:
        """Adds to the mean loss one that Keras's compiled loss has not seen."""
        self._mean_loss.update_state(loss, sample_weight=batch.size)

    def own_loss(self) -> tf.Tensor:
        """After a call: the sum of the model's regularizers and of what it gave to `add_loss`."""
        if not (terms := self.model.losses):
            raise ArgumentError(
                "loss is None, and the model has no loss of its own. Pass a Keras loss, such as "
                "keras.losses.MeanSquaredError(), or call add_loss in the model."
            )
        return tf.add_n([tf.reduce_sum(tf.cast(t, self._mean_loss.dtype)) for t in terms])

    def variables(self) -> tff.learning.models.ModelWeights:
        """The model's variables, in the order of TFF's own processes."""
        groups = (self.model.trainable_weights, self.model.non_trainable_weights)
        return tff.learning.models.ModelWeights(*(tuple(self.variables_of(g)) for g in groups))

    def layers(self) -> list[Any]:
        """The model and its layers, at any depth."""
        # The public `submodules` of Keras 2 fails on a recurrent layer that has been called.
        return list(self.model._flatten_layers())

    def recurrent_states(self) -> list[tf.Variable]:
        """What stateful recurrent layers carry from one batch to the next."""
        recurrent = [layer for layer in self.layers() if isinstance(layer, self.keras.layers.RNN)]
        states = [layer.states for layer in recurrent if layer.stateful]
        return self.variables_of([state for state in tf.nest.flatten(states) if state is not None])

    def caching_layers(self) -> list[Any]:
        """The layers that compute something from their weights ahead of their calls."""
        idle = ("Layer.finalize_state", "PreprocessingLayer.finalize_state")
        return [
            layer
            for layer in self.layers()
            if hasattr(layer, "finalize_state")
            and layer.finalize_state.__qualname__ not in idle
            and self.variables_of(layer.weights)
        ]

    @contextlib.contextmanager
    def normalizing_by_variables(self) -> Iterator[None]:
        """While tracing, `Normalization` reads its weights, and not the copy that it has cached."""
        kind = self.keras.layers.Normalization
        layers = [layer for layer in self.caching_layers() if isinstance(layer, kind)]
        try:
            for layer in layers:
                layer.finalize_state()
            yield
        finally:
            with tf.init_scope():
                for layer in layers:
                    layer.finalize_state()
