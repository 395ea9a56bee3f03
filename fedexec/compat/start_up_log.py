"""Makes `TF_CPP_MIN_LOG_LEVEL` hold while TensorFlow loads, which it does before it reads it."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from types import ModuleType

_HIDDEN_SEVERITIES = {"1": b"I", "2": b"IW", "3": b"IWE"}
_STDERR = 2
_VERSION = "2.21"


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
