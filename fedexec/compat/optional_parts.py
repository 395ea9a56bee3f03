"""Lets TFF load without JAX and Vizier, which it imports for one function each."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NoReturn

from fedexec.compat.stand_ins import standing_in

_JAX = "tensorflow_federated.python.core.environments.jax_frontend.jax_computation"
_VIZIER = "tensorflow_federated.python.learning.programs.vizier_program_logic"


@contextlib.contextmanager
def without_jax_and_vizier(module: ModuleType) -> Iterator[None]:
    """TFF imports them for one function each."""
    # TensorFlow looks for `jax` too, so the stand-ins are for TFF's modules and not for that.
    stand_ins = {
        _JAX: _module(_JAX, jax_computation=_refuse_jax),
        _VIZIER: _module(_VIZIER, train_model_with_vizier=_train_model_with_vizier),
    }
    with standing_in({name: each for name, each in stand_ins.items() if name not in sys.modules}):
        yield


def _refuse_jax(*args: Any, **kwargs: Any) -> NoReturn:
    raise ModuleNotFoundError(
        "tff.jax.computation needs a JAX too old for TensorFlow 2.21, and fedexec's workers do not "
        "run JAX. Write it with tff.tensorflow.computation."
    )


def _train_model_with_vizier(*args: Any, **kwargs: Any) -> Any:
    try:
        real = importlib.import_module(_VIZIER)
    except ImportError as error:
        advice = "train_model_with_vizier needs Vizier. Run: pip install google-vizier"
        raise ModuleNotFoundError(advice, name=error.name) from error
    return real.train_model_with_vizier(*args, **kwargs)


def _module(name: str, **contents: Any) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(contents)
    return module
