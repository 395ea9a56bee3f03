"""Reads a text file, which may be gzipped, a few lines at a time."""

from __future__ import annotations

import gzip
import io
import json
from collections.abc import Generator
from pathlib import Path

from fedexec.concurrency import cancellation
from fedexec.data.batches import BATCH_BYTES
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, check_limit, describe

_NOT_TEXT = (
    "it is not text in {}. No file names its code page, so pass --encoding: cp1252 for what Excel "
    "saves as CSV in Western countries. If it is no text at all, give it its format's extension."
)


def blocks(
    path: Path, options: DataOptions, limit: str = "line_bytes"
) -> Generator[list[str], None, None]:
    """Yields whole lines, of which none is longer than the limit of that name."""
    limits, lines, size = options.limits(), [], 0
    with open(path, "rb") as stored:
        file = gzip.GzipFile(fileobj=stored) if stored.peek(2)[:2] == b"\x1f\x8b" else stored
        marked = json.detect_encoding(file.peek(4)[:4])
        encoding = options.encoding if options.encoding and marked == "utf-8" else marked
        decoded, most = io.TextIOWrapper(file, encoding, newline=""), getattr(limits, limit)
        try:
            while line := decoded.readline(most + 1):
                if "\0" in line:
                    raise Fault(f"it holds NUL characters, so {_NOT_TEXT.format(encoding)}")
                if len(line) > most:
                    check_limit(limits, limit, len(line), "a line's length")
                lines.append(line)
                if (size := size + len(line)) >= BATCH_BYTES:
                    cancellation.current().check()
                    yield lines
                    lines, size = [], 0
        except UnicodeError as error:
            raise Fault(_NOT_TEXT.format(encoding), detail=describe(error)) from error
    if lines:
        yield lines
