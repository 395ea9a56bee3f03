"""Imports only what a worker needs of TensorFlow and TFF, with the fastest kernels.

The rest is loaded when it is first used, as by a site's loader.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import platform
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from fedexec.compat import importing
from fedexec.compat.stand_ins import standing_in

# TensorFlow imports these only so that Keras registers its classes early.
_KERAS = ("keras.optimizers", "keras.src.optimizers", "tf_keras.src.optimizers")
# These are for its private copy of Keras, which nothing uses, and which does without them.
_OPTIONAL = ("h5py", "scipy.sparse")
_TFF = "tensorflow_federated"
# They build computations, and bring in Keras, SciPy and more. A worker only runs computations.
_LIBRARIES = ("aggregators", "analytics", "learning", "program", "simulation")
ONEDNN = "TF_ENABLE_ONEDNN_OPTS"


def choose_kernels() -> None:
    """Must run before TensorFlow loads. It asks for oneDNN only on Intel's newer processors."""
    if platform.machine() == "x86_64":
        os.environ.setdefault(ONEDNN, "1")


def import_tff() -> None:
    importing.require_tff()
    if "tensorflow" in sys.modules or "keras" in sys.modules:
        return
    choose_kernels()
    homes = {name: f"{_TFF}.python.{name}" for name in _LIBRARIES}
    with _skipping(_KERAS), _skipping(_OPTIONAL, as_missing=True):
        importlib.import_module("tensorflow")
    with _skipping(homes.values()):
        tff: Any = importlib.import_module(_TFF)

    def load(name: str) -> ModuleType:
        if name not in homes:
            raise AttributeError(f"module {_TFF!r} has no attribute {name!r}")
        return importlib.import_module(homes[name])

    for name in homes:
        delattr(tff, name)
    tff.__getattr__ = load


@contextlib.contextmanager
def _skipping(names: Iterable[str], *, as_missing: bool = False) -> Iterator[None]:
    stand_ins: dict[str, Any] = {
        name: None if as_missing else ModuleType(name) for name in names if name not in sys.modules
    }
    with standing_in(stand_ins):
        yield
