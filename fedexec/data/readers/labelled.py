"""The files of Stata, SPSS and SAS, whose codes may have labels. They are read whole.

A damaged one can crash the library that parses them, so that runs in a process of its own.
"""

from __future__ import annotations

import importlib.util
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from fedexec.concurrency import cancellation
from fedexec.data.batches import Batch, rows_per_batch
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault
from fedexec.data.request import Field

# The status with which the parser says that its output is a `Fault`.
REFUSED = 3
_PARSER = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from fedexec.data.readers.labelled_parser import main; main()"
)


def read(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> Iterator[Batch]:
    if importlib.util.find_spec("pyreadstat") is None:
        raise Fault("files of Stata, SPSS and SAS need a library. Run: pip install pyreadstat")
    table = _parse_apart(path, options, fields)
    step = rows_per_batch(table.nbytes // max(1, table.num_rows), table.num_columns)
    for start in range(0, max(1, table.num_rows), step):
        yield Batch.following(start, table.slice(start, step))


def _parse_apart(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> pa.Table:
    columns = None if fields is None else [name for field in fields for name in field.columns]
    request = json.dumps([str(path), options.encoding, list(options.limit), columns]).encode()
    command, pipe = [sys.executable, "-c", _PARSER, *sys.path], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as parser:
        with cancellation.current().calling(parser.kill):
            output, log = parser.communicate(request)
        cancellation.current().check()
    if parser.returncode == REFUSED:
        raise Fault(**json.loads(output))
    if parser.returncode:
        raise Fault(
            "it crashed the parser for Stata, SPSS and SAS, so it is probably damaged. Export it "
            "again.",
            detail=log.decode(errors="replace")[-1000:],
        )
    return pa.ipc.open_stream(output).read_all()
