"""Switches off the speed-ups that cannot work here. No result needs any of them."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable

from fedexec.graphs.nodes import FunctionDef, GraphDef

VARIABLE = "FEDEXEC_NO_SPEEDUPS"

_all: list[Speedup] = []


@dataclasses.dataclass
class Draft:
    """A graph that has been made safe, for the optional passes to edit."""

    graph: GraphDef
    main: FunctionDef
    initializer: str
    # Whether it is to run on the calling thread. A pass may decide against that.
    on_calling_thread: bool
    can_rerun: bool
    returns_dataset: bool
    # Whether it takes its run's tag after its inputs.
    tagged: bool


def wanted() -> bool:
    return os.environ.get(VARIABLE, "").lower() in ("", "0", "false", "no")


class Speedup:
    """One that rests on TensorFlow's private names. Calling it says whether to use it.

    Args:
        probe: Tries it on a small example, and returns why it does not apply here, if so.
    """

    def __init__(self, name: str, probe: Callable[[], str | None]) -> None:
        self.name, self._probe = name, probe
        _all.append(self)

    def __call__(self) -> bool:
        return self.why_off is None

    @functools.cached_property
    def why_off(self) -> str | None:
        if not wanted():
            return f"{VARIABLE} is set"
        try:
            return self._probe()
        except Exception as error:  # There is no telling how a private name has changed.
            return f"it fails here with {error!r:.200}"


def probe_all() -> dict[str, str]:
    """From each speed-up that is off to the reason. Starts TensorFlow's runtime."""
    return {each.name: each.why_off for each in _all if each.why_off is not None}
