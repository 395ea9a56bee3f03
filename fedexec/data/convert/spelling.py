"""Spells cells of any type as text, or as IDs, in the same way for every format."""

from __future__ import annotations

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexec.data.batches import Batch, is_list, is_text, matches, spell_floats, to_mask
from fedexec.data.faults import Fault

# As Excel saves a long number.
_ROUNDED = r"^\s*-?\d([.,]\d+)?[eE]\+(1[1-9]|[2-9]\d|\d{3})\s*$"


def to_text(column: pa.Array) -> pa.Array:
    if pa.types.is_floating(column.type):
        return spell_floats(column)
    if pa.types.is_timestamp(column.type):
        moments = local_clock(column).cast(pa.large_string())
        return pc.replace_substring_regex(moments, r"( 00:00:00)?(\.0+)?$", "")
    try:
        text = column if is_text(column) else column.cast(pa.large_string())
    except pa.ArrowException as error:
        raise wrong_kind(column, "text") from error
    if pa.types.is_decimal(column.type):  # Its zeros are those of the type, and not of the value.
        return pc.replace_substring_regex(text, r"^(0)E.*|(\.\d*[1-9])0+$|\.0+$", r"\1\2")
    return text


def local_clock(column: pa.Array) -> pa.Array:
    """Timestamps without their time zone."""
    if not column.type.tz:
        return column
    # Arrow forgets summer time after 2037, and pandas fails at the end of 9999.
    rough = pc.local_timestamp(column)
    near = pc.if_else(pc.less(pc.year(rough), 9000), column, None)
    return pc.coalesce(pa.array(near.to_pandas().dt.tz_localize(None)).cast(rough.type), rough)


def label_key(label: str) -> str:
    # Formats spell their booleans differently, and macOS spells accents its own way.
    label = unicodedata.normalize("NFC", label.strip())
    return label.lower() if label.lower() in ("true", "false") else label


def wrong_kind(column: pa.Array, wanted: str) -> Fault:
    name = str(column.type).partition("[")[0]  # A time zone is the file's own text.
    kind = "records" if pa.types.is_nested(column.type) else f"values of the type {name}"
    return Fault(f"it holds {kind}, which cannot be read as {wanted}. Change the spec's dtype.")


def read_ids(batch: Batch, column: str, owner: str) -> pa.Array:
    """Each row's ID, as it is written but for the spaces around it. A missing one is empty."""
    cells = batch.column(column)
    if is_list(cells):
        raise Fault("it does not hold one ID in each row. Choose another.", column=column)
    with batch.about(column):
        ids = pc.utf8_trim_whitespace(to_text(cells)).fill_null("")
    batch.refuse(
        has_lost_digits(cells),
        f"the {owner}'s ID is a long number that has lost digits, so that two may be the same. "
        "Store IDs as text.",
        column,
    )
    return ids


def client_ids(batch: Batch, column: str) -> pa.Array:
    ids = read_ids(batch, column, "client")
    reason = "the client's ID is missing. Fill it in, or remove the row."
    batch.refuse(to_mask(pc.equal(ids, "")), reason, column)
    return ids


def has_lost_digits(cells: pa.Array) -> np.ndarray:
    """Marks the numbers that are too long for the way in which they are stored."""
    if not pa.types.is_floating(cells.type):
        return matches(to_text(cells), _ROUNDED)
    values = cells.to_numpy(zero_copy_only=False)
    return np.isfinite(values) & (np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1))
