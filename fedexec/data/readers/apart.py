"""Runs a parser in a process of its own, since a damaged file can crash it or exhaust memory."""

from __future__ import annotations

import importlib.util
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from fedexec.concurrency import cancellation
from fedexec.data.faults import Fault

# The status with which a parser says that its output is a `Fault`.
REFUSED = 3
_RUN = "import runpy, sys; sys.path[:] = sys.argv[2:]; runpy.run_path(sys.argv[1], {}, '__main__')"


def parse(program: str, library: str, request: Any) -> bytes:
    """Gives a file of this folder a request as JSON, and returns what it writes."""
    if importlib.util.find_spec(library) is None:
        raise Fault(f"its format needs a library. Run: pip install {library.replace('_', '-')}")
    command = [sys.executable, "-P", "-c", _RUN, str(Path(__file__).with_name(program)), *sys.path]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as parser:
        with cancellation.current().calling(parser.kill):
            output, log = parser.communicate(json.dumps(request).encode())
        cancellation.current().check()
    if parser.returncode == REFUSED:
        raise Fault(**json.loads(output))
    if parser.returncode == 0:
        return output
    detail = log.decode(errors="replace")[-500:]
    if any(words in log for words in (b"MemoryError", b"memory allocation", b"limit exceeded")):
        raise Fault(
            "it takes more memory than the limit expanded_bytes allows. Delete stray cells far "
            "from the table, save it as CSV, or raise that with --limit expanded_bytes=N.",
            detail=detail,
        )
    reason = "it is damaged, cut short or locked by a password, and stopped its parser."
    raise Fault(f"{reason} Save or copy it again.", detail=detail)
