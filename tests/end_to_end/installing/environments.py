"""Commands in other processes, and the last release of fedexec."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[3]
RELEASE, RELEASED_VERSION = "1ee74f4", "0.2.0"


def variables(**added):
    inherited = ("PYTHONPATH", "TF_USE_LEGACY_KERAS", "TF_CPP_MIN_LOG_LEVEL")
    kept = {name: value for name, value in os.environ.items() if name not in inherited}
    return {**kept, **{name: str(value) for name, value in added.items()}}


def run(*command, cwd, succeeds=True, **added):
    ran = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=variables(**added),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert (ran.returncode == 0) == succeeds, ran.stdout + ran.stderr
    return ran
