"""Sets TensorFlow up as it loads: its version, its log, and which Keras `tf.keras` is."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

_HIDDEN_SEVERITIES = {"1": b"I", "2": b"IW", "3": b"IWE"}
_STDERR = 2
_VERSION = "2.21"
_KERAS_VARIABLE = "TF_USE_LEGACY_KERAS"
_API_FOLDERS = {"tensorflow": "_v2", "tensorflow.compat.v2": "_v2", "tensorflow.compat.v1": "_v1"}
_KERAS_ADVICE = (
    "That is from Keras 3, and TFF's own functions take only Keras 2. Make the model, its loss and "
    "its metrics with tf.keras in place of keras, or use fedexec.learning, which takes both."
)


@contextlib.contextmanager
def require_version(tff: ModuleType) -> Iterator[None]:
    """Another fails later and obscurely, since TFF and fedexec use its private names."""
    import tensorflow as tf

    if not tf.__version__.startswith(f"{_VERSION}."):
        raise ModuleNotFoundError(
            f"fedexec needs TensorFlow {_VERSION}, but this is {tf.__version__}. Run: "
            f"pip install 'tensorflow=={_VERSION}.*' 'tf-keras=={_VERSION}.*'",
            name="tensorflow",
        )
    yield


@contextlib.contextmanager
def obey_log_level(tensorflow: ModuleType) -> Iterator[None]:
    """TensorFlow logs as it loads, before it reads `TF_CPP_MIN_LOG_LEVEL`."""
    severities = _HIDDEN_SEVERITIES.get(os.environ.get("TF_CPP_MIN_LOG_LEVEL", ""))
    with contextlib.ExitStack() as stack:
        # Without a temporary folder or a standard error, TensorFlow must still load.
        with contextlib.suppress(OSError):
            if severities:
                stack.enter_context(_without(rb"[%s]0000 |WARNING: All log messages" % severities))
        yield


@contextlib.contextmanager
def _without(pattern: bytes) -> Iterator[None]:
    """Holds back standard error, and then writes the lines that do not begin with the pattern."""
    with open(os.dup(_STDERR), "wb") as real, tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(real.fileno(), _STDERR)
            held.seek(0)
            real.writelines(line for line in held if not re.match(pattern, line))


def select_keras_2() -> None:
    """Makes `tf.keras` Keras 2, which TFF's builders need. `import keras` stays Keras 3.

    TensorFlow reads the variable when `tf.keras` is first used, so it may be loaded already.
    """
    package = importlib.util.find_spec("tf_keras")
    if package is None or package.origin is None or _KERAS_VARIABLE in os.environ:
        return
    os.environ[_KERAS_VARIABLE] = "1"
    # But where `import tensorflow.keras` looks was settled when TensorFlow was loaded.
    for name, version in _API_FOLDERS.items():
        if name in sys.modules:
            sys.modules[name].__path__.insert(0, str(Path(package.origin).parent / "api" / version))


@contextlib.contextmanager
def warn_of_keras_3(tff: ModuleType) -> Iterator[None]:
    import tensorflow as tf

    if "keras" in sys.modules and getattr(tf.keras, "__version__", "2").startswith("3"):
        warnings.warn(
            "tf.keras is already Keras 3, and TFF's own builders take only Keras 2. If you need "
            "them, start Python again and import fedexec before you use tf.keras, or set "
            f"{_KERAS_VARIABLE}=1. fedexec.learning takes both.",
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
                error.args = (f"{error} {_KERAS_ADVICE}",)
            raise

    py_typecheck.check_type = check_type
