"""Reads a text file as UTF-8, however it was saved."""

from __future__ import annotations

import codecs
import dataclasses
import gzip
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from fedexec.concurrency import cancellation
from fedexec.data.batches import BATCH_BYTES, Batch
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, check_limit, describe

_NOT_TEXT = (
    "it is not text in the encoding that was expected. Name its encoding with --encoding; or, if "
    "it is no text at all, give it its format's extension."
)
_ASSUMED = "it is not UTF-8, so it is read as Windows-1252. If that is wrong, pass --encoding."
_OVERRULED = "it looks like UTF-8, but is read as --encoding says. Save all files in one encoding."
# No file names its code page, but these show that it is not Windows-1252, as when Čačak comes out
# as Èaèak. They only ever refuse text, and choose no other encoding.
_NOT_WESTERN = (
    r"\x{fffd}|[Â-ÅÎ-Ñ][^\x00-\x7fÀ-ÿ]|â€|[À-ÖØ-öø-ÿ]{4}|[a-zó][£¥¯³¹¾¿][a-z]|[a-z]Ÿ|[aeiou]º[a-z]"
    r"|È[aeiou]|è[aeok]|iæ\PL|ø[áí]|ì[kš]|õs\PL|ûcs|ç[lnrs]|^[^áíóúæÁÍÓÚÆ]*ý[^áíóúæÁÍÓÚÆ]*$"
)


def is_gzipped(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(3) == b"\x1f\x8b\x08"


class TextFile:
    """Text in the encoding that its byte-order mark or `--encoding` names, or else in UTF-8.

    A file that is none of those is Windows-1252, which is what Excel writes in Western countries.
    Where cells are read alone, one cannot decide that for the others, and is garbled by itself.
    """

    def __init__(self, path: Path, options: DataOptions) -> None:
        self._path, self._options = path, options
        self._doubt: str | None = None
        self._garbled = options.alone

    def blocks(self, limit: str = "line_bytes") -> Iterator[bytes]:
        """Yields whole lines, of which none is longer than the limit of that name."""
        limits, length = self._options.limits(), 0
        rest: list[bytes] = []
        for block in self.pieces():
            # A carriage return at the very end may be the first half of a line ending.
            end = max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1
            # Lines inside a block need a look only under a limit that is smaller than it.
            most = 0 if getattr(limits, limit) < len(block) else 1
            first, *others = re.split(rb"[\r\n]", block, maxsplit=most)
            longest = max(length + len(first), 0 if most else max(map(len, others), default=0))
            check_limit(limits, limit, longest, "a line's length")
            if end:
                yield b"".join([*rest, block[:end]])
                rest, length = [], 0
            rest.append(block[end:])
            length += len(rest[-1])
        if length:
            yield b"".join(rest)

    def pieces(self) -> Iterator[bytes]:
        """Yields the text in pieces that may end anywhere between characters."""
        with gzip.open(self._path) if is_gzipped(self._path) else open(self._path, "rb") as file:
            try:
                yield from filter(None, self._decode(file))  # type: ignore[arg-type]
            except UnicodeError as error:
                raise Fault(_NOT_TEXT, detail=describe(error)) from error

    def with_doubts(self, batch: Batch) -> Batch:
        """Tells a batch what has had to be assumed about its text."""
        doubts = () if self._doubt is None else (Fault(self._doubt),)
        return dataclasses.replace(batch, garbled=self._garbled, notes=(*batch.notes, *doubts))

    def _decode(self, file: IO[bytes]) -> Iterator[bytes]:
        head = file.read(4)
        marked = json.detect_encoding(head)
        named = marked if marked in ("utf-8-sig", "utf-16", "utf-32") else self._options.encoding
        errors = "replace" if self._options.alone else "strict"
        decoder = codecs.getincrementaldecoder(named or marked)(errors)
        settled = bool(named) or marked != "utf-8"
        file.seek(0)
        for raw in itertools.chain(iter(lambda: file.read(BATCH_BYTES), b""), [b""]):
            cancellation.current().check()
            try:
                text = decoder.decode(raw, final=not raw)
            except UnicodeDecodeError as error:
                if settled:
                    raise
                decoder = codecs.getincrementaldecoder("cp1252")("replace")
                text, self._doubt = decoder.decode(error.object), _ASSUMED
            if "\0" in text and not (named or settled):
                raise Fault(f"it holds NUL characters, so {_NOT_TEXT}")
            utf8 = text.encode()
            if not text.isascii():
                settled = True
                if self._doubt == _ASSUMED:
                    found = pc.match_substring_regex(pa.array([text]), _NOT_WESTERN)
                    self._garbled |= found[0].as_py()
                elif named and named != marked and utf8 != raw and _is_utf8(raw):
                    self._doubt = _OVERRULED
            yield utf8


def _is_utf8(raw: bytes) -> bool:
    return raw.decode(errors="ignore").encode() == raw
