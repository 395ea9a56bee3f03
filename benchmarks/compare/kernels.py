"""TensorFlow's settings that choose its kernels, and the processor that they run on."""

from __future__ import annotations

import os
import platform
from pathlib import Path
from typing import NamedTuple

ONEDNN, XLA = "TF_ENABLE_ONEDNN_OPTS", "TF_FUNCTION_JIT_COMPILE_DEFAULT"


class Kernels(NamedTuple):
    onednn: bool
    xla: bool

    def environment(self) -> dict[str, str]:
        return {ONEDNN: str(int(self.onednn)), XLA: str(self.xla).lower()}

    def __str__(self) -> str:
        return " and ".join(["oneDNN"] * self.onednn + ["XLA"] * self.xla) or "Eigen"


SETTINGS = [Kernels(onednn, xla) for onednn in (True, False) for xla in (False, True)]


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    facts = {key.strip(): value.strip() for key, _, value in (s.partition(":") for s in lines)}
    name = facts.get("model name", platform.machine())
    if "cpu family" in facts:  # A virtual machine may hide the rest of the name.
        name += f" (family {facts['cpu family']}, model {facts['model']})"
    widest = [f for f in ("amx_tile", "avx512f", "avx2") if f in facts.get("flags", "").split()]
    return ", ".join([name, f"{len(os.sched_getaffinity(0))} cores", *widest[:1]])
