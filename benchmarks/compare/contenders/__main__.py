"""Runs `MODULE:FUNCTION` on the course in `FOLDER`."""

import importlib
import sys
from pathlib import Path

from benchmarks.compare.stopwatch import Stopwatch
from benchmarks.compare.workloads import Course

if __name__ == "__main__":
    stopwatch = Stopwatch()
    module, function = sys.argv[1].split(":")
    run = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    run(Course(Path(sys.argv[2])), stopwatch)
