"""Stands in for the modules that TFF and its requirements import, and that cannot be had."""

from __future__ import annotations

import contextlib
import importlib
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

_JAX = "tensorflow_federated.python.core.environments.jax_frontend.jax_computation"
_VIZIER = "tensorflow_federated.python.learning.programs.vizier_program_logic"
_SKIP_PRIVACY = "skip_tf_privacy_import"


@contextlib.contextmanager
def standing_in(modules: Mapping[str, Any]) -> Iterator[None]:
    """Importing a name whose module is None fails. Those that were loaded before come back."""
    real = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(real)


@contextlib.contextmanager
def provide_distutils(module: Any) -> Iterator[None]:
    """It is gone from Python 3.12, and two packages compare versions with it."""
    from packaging.version import Version

    version = _module("distutils.version", LooseVersion=Version)
    distutils = _module("distutils", version=version)
    with standing_in({"distutils": distutils, "distutils.version": version}):
        yield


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


@contextlib.contextmanager
def import_privacy_on_first_use(package: Any) -> Iterator[None]:
    """tensorflow-privacy imports all its parts, and some use `tf.estimator`, which is gone."""
    source = Path(package.__file__).read_text("utf-8")
    homes = {name: home for home, name in re.findall(r"from (\S+) import (\w+)", source)}

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package.__name__!r} has no attribute {name!r}")
        if homes[name] == package.__name__:
            return __import__(f"{package.__name__}.{name}", fromlist=["_"])
        return getattr(__import__(homes[name], fromlist=[name]), name)

    setattr(sys, _SKIP_PRIVACY, True)
    try:
        yield
    finally:
        delattr(sys, _SKIP_PRIVACY)
    package.__getattr__ = load
    package.__all__ = [name for name in homes if not name.startswith("_")]
