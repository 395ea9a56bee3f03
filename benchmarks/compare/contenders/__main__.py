"""Runs `MODULE:FUNCTION` on the course in `FOLDER`."""

import importlib
import os
import sys
import traceback
from pathlib import Path

from benchmarks.compare.stopwatch import Stopwatch
from benchmarks.compare.workloads import Course

if __name__ == "__main__":
    stopwatch = Stopwatch()
    module, function = sys.argv[1].split(":")
    run = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    try:
        run(Course(Path(sys.argv[2])), stopwatch)
    except Exception:
        traceback.print_exc()
        os._exit(1)  # Some would wait for ever for their other processes.
