"""Keeps `tf.keras` at Keras 2, which TFF's builders need. `import keras` stays Keras 3."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

_VARIABLE = "TF_USE_LEGACY_KERAS"
_API_FOLDERS = {"tensorflow": "_v2", "tensorflow.compat.v2": "_v2", "tensorflow.compat.v1": "_v1"}
_ADVICE = (
    "That is from Keras 3, and TFF's own functions take only Keras 2. Make the model, its loss and "
    "its metrics with tf.keras in place of keras, or use fedexec.learning, which takes both."
)


def select() -> None:
    """TensorFlow reads the variable when `tf.keras` is first used, so it may be loaded already."""
    package = importlib.util.find_spec("tf_keras")
    if package is None or package.origin is None or _VARIABLE in os.environ:
        return
    os.environ[_VARIABLE] = "1"
    # But where `import tensorflow.keras` looks was settled when TensorFlow was loaded.
    for name, version in _API_FOLDERS.items():
        if name in sys.modules:
            sys.modules[name].__path__.insert(0, str(Path(package.origin).parent / "api" / version))


@contextlib.contextmanager
def warn_if_too_late(tff: ModuleType) -> Iterator[None]:
    import tensorflow as tf

    if "keras" in sys.modules and getattr(tf.keras, "__version__", "2").startswith("3"):
        warnings.warn(
            "tf.keras is already Keras 3, and TFF's own builders take only Keras 2. If you need "
            "them, start Python again and import fedexec before you use tf.keras, or set "
            f"{_VARIABLE}=1. fedexec.learning takes both.",
            stacklevel=1,
        )
    yield


@contextlib.contextmanager
def explain_type_errors(py_typecheck: Any) -> Iterator[None]:
    """TFF names the two Keras by their modules, which hardly differ."""
    yield
    check = py_typecheck.check_type

    def check_type(target: Any, type_spec: Any, label: str | None = None) -> Any:
        try:
            return check(target, type_spec, label)
        except TypeError as error:
            packages = [kind.__module__.partition(".")[0] for kind in type(target).__mro__]
            if "keras" in packages and "tf_keras." in str(error):
                error.args = (f"{error} {_ADVICE}",)
            raise

    py_typecheck.check_type = check_type
