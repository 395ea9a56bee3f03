"""Spells cells of any type as text, or as IDs, in the same way for every format."""

from __future__ import annotations

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexec.data.batches import Batch, is_list, is_text, to_mask
from fedexec.data.faults import Fault

GARBLED = (
    "the file is not UTF-8, and its words do not show what it is. Name its encoding with "
    "--encoding, such as cp1250 or cp1252, or save it as UTF-8."
)
# As Excel saves a long number.
_ROUNDED = r"^-?\d[.,]\d+[eE]\+\d+$"


def garbled(batch: Batch, text: pa.Array) -> np.ndarray:
    """The cells of a garbled batch that cannot be relied on."""
    if batch.alone:
        return to_mask(pc.match_substring(text, "\ufffd"))
    return to_mask(pc.invert(pc.string_is_ascii(text)))


def to_text(column: pa.Array) -> pa.Array:
    if pa.types.is_floating(column.type):
        return _spell_floats(column)
    try:
        return column if is_text(column) else column.cast(pa.large_string())
    except pa.ArrowException as error:
        raise wrong_kind(column, "text") from error


def _spell_floats(column: pa.Array) -> pa.Array:
    """Writes whole numbers out while they are exact, as labels and IDs need. NaN is missing."""
    values = column.to_numpy(zero_copy_only=False)
    exact = np.abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1)
    whole = exact & (values == np.floor(values))
    text = pa.array(values, mask=np.isnan(values)).cast(pa.large_string())
    digits = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.large_string())
    return pc.if_else(whole, digits, text)


def label_key(label: str) -> str:
    # Formats spell their booleans differently, and macOS spells accents its own way.
    label = unicodedata.normalize("NFC", label.strip())
    return label.lower() if label.lower() in ("true", "false") else label


def wrong_kind(column: pa.Array, wanted: str) -> Fault:
    kind = "records" if pa.types.is_nested(column.type) else f"values of the type {column.type}"
    return Fault(f"it holds {kind}, which cannot be read as {wanted}. Change the spec's dtype.")


def read_ids(batch: Batch, column: str, owner: str) -> pa.Array:
    """Each row's ID, as it is written but for the spaces around it. A missing one is empty."""
    cells = batch.column(column)
    if is_list(cells):
        raise Fault("it does not hold one ID in each row. Choose another.", column=column)
    with batch.about(column):
        ids = pc.utf8_trim_whitespace(to_text(cells)).fill_null("")
    batch.refuse(
        _is_rounded(cells, ids),
        f"the {owner}'s ID is a long number that has lost digits, so that two may be the same. "
        "Store IDs as text.",
        column,
    )
    if batch.garbled:
        batch.refuse(garbled(batch, ids), GARBLED, column)
    return ids


def client_ids(batch: Batch, column: str) -> pa.Array:
    ids = read_ids(batch, column, "client")
    reason = "the client's ID is missing. Fill it in, or remove the row."
    batch.refuse(to_mask(pc.equal(ids, "")), reason, column)
    return ids


def _is_rounded(cells: pa.Array, ids: pa.Array) -> np.ndarray:
    if not pa.types.is_floating(cells.type):
        return to_mask(pc.match_substring_regex(ids, _ROUNDED))
    values = cells.to_numpy(zero_copy_only=False)
    return np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)
