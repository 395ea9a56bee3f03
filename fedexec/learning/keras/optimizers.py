"""A private copy of a user's Keras optimizer, and its schedule with the numbers taken out."""

from __future__ import annotations

import copy
import inspect
import numbers
from typing import Any

import numpy as np

from fedexec._tff import tf
from fedexec.errors import ArgumentError
from fedexec.learning.keras.adapters import PACKAGES, keras_of, version_of
from fedexec.learning.keras.tracing import noting_variables, with_python_control_flow

_SCALED = "fedexec scales the loss itself under mixed_float16"
_REFUSED_SETTINGS = {
    "use_ema": "fit puts the average in place after its last epoch, and a client has no last round",
    "gradient_accumulation_steps": "a round can end between two updates. A larger batch_size "
    "gives the same mean gradient",
    "loss_scale_factor": _SCALED,
}
_REFUSED_CLASSES = {
    "LossScaleOptimizer": f"{_SCALED}. Pass the optimizer that is inside it",
    "MultiOptimizer": "it has no single learning rate. Pass one optimizer for all the layers",
    "ScheduleFreeAdamW": "its state is a copy of the weights, which each round replaces. Use AdamW",
}


def check_optimizer(optimizer: Any) -> None:
    """Refuses one of Keras's that would not do at a client what it does in `fit`."""
    keras: Any = keras_of(optimizer)
    kind = type(optimizer)
    for name, reason in _REFUSED_CLASSES.items():
        if any(each.__name__.startswith(name) for each in kind.__mro__):
            raise ArgumentError(f"client_optimizer cannot be a {name}: {reason}.")
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise ArgumentError(
            f"client_optimizer is a legacy {kind.__name__}. Take it from keras.optimizers or "
            "tf.keras.optimizers, and not from their `legacy`."
        )
    if version_of(keras) == 2 and isinstance(optimizer, keras.optimizers.Nadam):
        raise ArgumentError(
            "client_optimizer cannot be Keras 2's Nadam, whose steps depend on how often it has "
            "been traced. Use Keras 3's keras.optimizers.Nadam, which trains either kind of model."
        )
    for name, reason in _REFUSED_SETTINGS.items():
        if getattr(optimizer, name, None):
            raise ArgumentError(f"Leave {name} out of client_optimizer: {reason}.")
    if not is_scheduled(optimizer) and callable(optimizer._learning_rate):
        raise ArgumentError(
            "client_optimizer's learning_rate is a function, which the sites cannot call. Pass a "
            "number, or a LearningRateSchedule."
        )


def is_scheduled(optimizer: Any) -> bool:
    keras: Any = keras_of(optimizer)
    return isinstance(optimizer._learning_rate, keras.optimizers.schedules.LearningRateSchedule)


def built_copy(optimizer: Any, weights: list[Any]) -> tuple[Any, list[tf.Variable]]:
    """An optimizer of the same settings for `weights`, and the variables of its state.

    Its rate is a variable that is no part of that state, and says nothing of the original's.
    """
    # An optimizer's own list of its variables lacks those that it did not make with add_variable.
    with noting_variables() as made:
        own = type(optimizer).from_config(_settings(optimizer))
        for name, value in vars(optimizer).items():
            if name.startswith("_exclude_from_weight_decay"):
                setattr(own, name, copy.copy(value))
        own.build(weights)
    if not set(getattr(own, "_exclude_from_weight_decay", ())) <= set(map(own._var_key, weights)):
        raise ArgumentError(
            "client_optimizer excludes variables from weight decay that are not the trainable "
            "weights of model_fn's new model. Pass exclude_from_weight_decay their var_names."
        )
    rate = own.learning_rate
    state = [variable for variable in made if variable.handle is not rate.handle]
    if any(np.any(value != value.flat[:1]) for value in (np.ravel(v) for v in state)):
        raise ArgumentError(
            f"The state of {type(own).__name__} begins from the weights or by chance, so it would "
            "not fit later rounds. Begin each variable at a constant, and fill it in update_step."
        )
    return own, state


def _settings(optimizer: Any) -> dict[str, Any]:
    # Saving a schedule needs its `get_config`, which `fit` does not.
    plain = object.__new__(type(optimizer))
    vars(plain).update(vars(optimizer), _learning_rate=1.0)
    config = {**plain.get_config(), "learning_rate": 1.0}
    parameters = inspect.signature(type(optimizer)).parameters.values()
    named = {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    # Keras 2's Adam forgets one of its own.
    config = {name: value for name, value in vars(optimizer).items() if name in named} | config
    if lacking := sorted(named - config.keys()):
        raise ArgumentError(
            f"Each client gets a copy of client_optimizer, but {type(optimizer).__name__}"
            f".get_config leaves out {lacking}. Add them to it."
        )
    # Keras 2 chooses this by whether the researcher's machine has a GPU.
    if "jit_compile" in config:
        config["jit_compile"] = False
    # Adafactor caps only a constant rate, and would take the copy's for one.
    if "relative_step" in config and is_scheduled(optimizer):
        config["relative_step"] = False
    return config


class Schedule:
    """The `numbers` of one of Keras's own schedules are an argument, so they can be tuned.

    Those of a user's class may steer Python code, and so stay constants of the graph.
    """

    def __init__(self, schedule: Any) -> None:
        self._schedule = schedule
        is_built_in = type(schedule).__module__.partition(".")[0] in PACKAGES
        self._fields = {
            name: np.asarray(value).tolist()
            for name, value in vars(schedule).items()
            if is_built_in and _holds_numbers(value)
        }
        self.numbers = np.array(tf.nest.flatten(self._fields), np.float64)

    def __call__(self, tuned: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        schedule = copy.copy(self._schedule)
        parts = tf.unstack(tf.cast(tuned, tf.float32), len(self.numbers))
        vars(schedule).update(tf.nest.pack_sequence_as(self._fields, parts))
        return with_python_control_flow(schedule.__call__)(step)


def _holds_numbers(value: Any) -> bool:
    parts = value if isinstance(value, (list, tuple)) else [value]
    return all(isinstance(part, numbers.Real) and not isinstance(part, bool) for part in parts)
