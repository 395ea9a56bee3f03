"""Stands in for `distutils`, gone from Python 3.12, where two packages compare versions."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from fedexec.compat.stand_ins import standing_in


@contextlib.contextmanager
def provide(module: Any) -> Iterator[None]:
    from packaging.version import Version

    distutils: Any = ModuleType("distutils")
    distutils.version = ModuleType("distutils.version")
    distutils.version.LooseVersion = Version
    stand_ins = {"distutils": distutils, "distutils.version": distutils.version}
    with standing_in(stand_ins):
        yield
