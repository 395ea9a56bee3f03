"""Reads a text file as UTF-8, however it was saved."""

from __future__ import annotations

import codecs
import gzip
from collections.abc import Iterator
from pathlib import Path

from fedexec.data.batches import BATCH_BYTES
from fedexec.data.faults import Fault, describe
from fedexec.data.readers.code_pages import code_page

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNREADABLE = "it is not text in one encoding. Save it as UTF-8."


def is_gzipped(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(3) == b"\x1f\x8b\x08"


def utf8_blocks(path: Path) -> Iterator[bytes]:
    """Yields the file's text in blocks that may end anywhere between characters."""
    decoder = None
    with gzip.open(path) if is_gzipped(path) else open(path, "rb") as file:
        while block := file.read(BATCH_BYTES) + file.readline(BATCH_BYTES):
            # Until a byte outside ASCII appears, the encoding makes no difference.
            if decoder is None and (not block.isascii() or b"\0" in block):
                decoder = codecs.getincrementaldecoder(_encoding(block))()
            yield _recode(decoder, block) if decoder else block
    if decoder:
        _recode(decoder, b"")


def _recode(decoder: codecs.IncrementalDecoder, block: bytes) -> bytes:
    try:
        return decoder.decode(block, final=not block).encode()
    except UnicodeError as error:
        raise Fault(_UNREADABLE, detail=describe(error)) from error


def _encoding(block: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if block.startswith(mark):
            return encoding
    if b"\0" in block:
        even, odd = block[::2].count(0), block[1::2].count(0)
        if max(even, odd) < max(len(block) // 16, 4 * min(even, odd)):
            raise Fault(_UNREADABLE)
        return "utf-16-be" if even > odd else "utf-16-le"
    text = block.decode(errors="ignore")
    invalid = len(block) - len(text.encode())
    # A few bad bytes among good UTF-8 are damage, which a code page would hide.
    if invalid <= len(text) - len(text.encode("ascii", "ignore")):
        return "utf-8"
    return code_page(block)
