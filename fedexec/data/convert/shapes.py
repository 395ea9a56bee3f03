"""Takes a column of nested lists apart into values and shapes, and fits those to a spec."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedexec.data.batches import is_list, matches, null_mask, plain
from fedexec.data.convert.numerals import MISSING

UNEVEN = "its lists differ in length. Pad them to one length."


@dataclass(frozen=True)
class Nested:
    """A column whose cells are tensors.

    Attributes:
        values: Every row's values, one row after another.
        shapes: A matrix with each row's shape.
        absent: The rows that have no tensor at all.
        uneven: The rows whose inner lists differ in length, and so are not tensors.
    """

    values: pa.Array
    shapes: np.ndarray
    absent: np.ndarray
    uneven: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        return self.shapes.prod(axis=1)

    def rows_with(self, marked: np.ndarray) -> np.ndarray:
        """From a mask of values to a mask of the rows that own them."""
        rows = np.zeros(len(self.shapes), bool)
        if marked.any():
            sizes = self.sizes
            rows[sizes > 0] = np.logical_or.reduceat(marked, (sizes.cumsum() - sizes)[sizes > 0])
        return rows


def unnest(column: pa.Array) -> Nested:
    count = len(column)
    absent = null_mask(column) if is_list(column) else np.zeros(count, bool)
    uneven = np.zeros(count, bool)
    shapes = np.empty((count, 0), np.int64)
    while is_list(column) and not uneven.any():
        if isinstance(column.type, pa.FixedSizeListType) and not column.null_count:
            sizes = np.full(count, column.type.list_size)
        else:
            lengths = pc.list_value_length(column).fill_null(0).to_numpy()
            owners = np.repeat(np.arange(count), shapes.prod(axis=1))
            sizes = np.zeros(count, np.int64)
            sizes[owners] = lengths
            uneven[owners[sizes[owners] != lengths]] = True
        shapes = np.column_stack([shapes, sizes])
        column = plain(column.flatten())
    return Nested(column, shapes, absent, uneven)


def fit(stored: np.ndarray, shape: tuple[int | None, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's shape under a spec, and a mask of the rows that cannot take it.

    Values are never reordered, so a tensor may be flattened, unflattened, or gain and lose axes
    of size one, but `[3, 32, 32]` is not `[32, 32, 3]`.
    """
    sizes = stored.prod(axis=1)
    unknown = [axis for axis, size in enumerate(shape) if size is None]
    shapes = np.tile(np.array([size or 0 for size in shape], np.int64), (len(stored), 1))
    if stored.shape[1] == len(shape):
        shapes[:, unknown] = stored[:, unknown]
    elif len(unknown) == 1:
        shapes[:, unknown[0]] = sizes // math.prod(size or 1 for size in shape)
    else:
        # Axes of size one aside, the unknown sizes are the stored ones in order.
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        if len(axes) <= stored.shape[1]:
            shapes[:, unknown] = stored[:, [axes.index(axis) for axis in unknown]]
    misfit = shapes.prod(axis=1) != sizes
    if stored.shape[1] > 1 and len(shape) > 1:
        misfit |= (sizes > 0) & (
            _squeezed(stored, len(shape)) != _squeezed(shapes, stored.shape[1])
        ).any(axis=1)
    return shapes, misfit


def _squeezed(shapes: np.ndarray, padding: int) -> np.ndarray:
    """Adds `padding` axes of size one, and moves all such axes to the end."""
    padded = np.pad(shapes, [(0, 0), (0, padding)], constant_values=1)
    return np.take_along_axis(padded, np.argsort(padded == 1, axis=1, kind="stable"), axis=1)


def split_lists(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Reads cells such as `[1, 2, 3]` and `1 2 3` as lists.

    Also returns a mask of the cells with commas but no brackets: `1,5` may be one number or two.
    """
    text = pc.utf8_trim_whitespace(cells)
    text = pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(MISSING)), None, text)
    unclear = matches(text, r"^[^\[(][^,]*,")
    text = pc.replace_substring_regex(text, r"(?s)^[\[(]\s*(.*?)[\s,]*[\])]$", r"\1")
    lists = pc.split_pattern_regex(text, r"\s*,\s*|\s+")
    return pc.if_else(pc.equal(text, ""), pa.scalar([], lists.type), lists), unclear
