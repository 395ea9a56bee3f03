"""What NIfTI and DICOM have in common: one orientation, and the step to a field's shape."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from fedexec.concurrency import cancellation
from fedexec.data.faults import Fault, check_limit
from fedexec.data.images.grid import IMAGE, MASK, MOST_LABELS, Grid, nearest
from fedexec.data.request import FLOATS, Field
from fedexec.limits import Limits

PHYSICAL = "a scan"
# A last axis up to this size may be meant as a picture's channels.
_MOST_CHANNELS = 4


def rescaled(stored: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    """A few slices' physical values: in int16 if that holds them exactly, as it does a CT's."""
    if (slope, intercept) == (1, 0):
        return stored
    values = stored * np.float64(slope) + intercept
    with np.errstate(invalid="ignore"):
        narrow = values.astype(np.int16)
    return narrow if np.array_equal(narrow, values) else values


def oriented(
    values: np.ndarray, affine: np.ndarray | None, scale: str = PHYSICAL
) -> tuple[np.ndarray, Grid]:
    """Turns a volume to RAS+, and a single slice to how radiologists view it.

    Args:
        values: `[slices, rows, columns, channels]`, as the file orders them.
        affine: From those indices and a 1 to millimetres to the right, the front and the head.
    """
    if affine is None:
        values = values[0] if len(values) == 1 else values
        return values, Grid(values.shape[:-1], scale)
    ends = np.moveaxis(np.indices((2, 2, 2)), 0, -1) * (np.array(values.shape[:3]) - 1)
    stored = corners = ends @ affine[:, :3].T + affine[:, 3]
    axes, backwards = directions(affine)
    values, corners = (np.flip(a, tuple(backwards)).transpose(*axes, 3) for a in (values, corners))
    if 1 in values.shape[:3]:
        values, corners = (np.flip(a, (0, 1, 2)).transpose(2, 1, 0, 3) for a in (values, corners))
        flat = values.shape.index(1)
        values, corners, stored = values.squeeze(flat), corners.take(0, flat), stored[0]
    spacing = np.linalg.norm(affine[:, :3], axis=0).min()
    turned = values.ndim == 4 or not np.array_equal(corners, stored)
    return values, Grid(values.shape[:-1], scale, corners, spacing, turned)


def directions(affine: np.ndarray) -> tuple[list[int], list[int]]:
    """The stored axes that run most nearly right, forward and up; and those that run backwards."""
    steps = affine[:, :3]
    lengths = np.linalg.norm(steps, axis=0)
    if not np.isfinite(affine).all() or abs(np.linalg.det(steps)) <= 1e-3 * lengths.prod():
        raise Fault("its header gives it no extent in some direction. Export it again.")
    cosines, axes = np.abs(steps) / lengths, [0, 0, 0]
    for _ in range(3):
        way, axis = divmod(int(cosines.argmax()), 3)
        rivals = np.append(np.delete(cosines[way], axis), np.delete(cosines[:, axis], way))
        if rivals.max() > cosines[way, axis] - 1e-5:  # Rounding would decide.
            raise Fault("it lies at 45 degrees, so it could be turned in two ways. Resample it.")
        axes[way] = axis
        cosines[way], cosines[:, axis] = -1, -1
    return axes, sorted(axis for way, axis in enumerate(axes) if steps[way, axis] < 0)


def fitted(values: np.ndarray, field: Field, kind: str | None, limits: Limits) -> np.ndarray:
    """Gives the values of `oriented` a field's size and channels."""
    shape, channels = _wanted(values.shape, field)
    check_limit(limits, "image_pixels", math.prod(shape) * channels, "the spec's size")
    if channels != values.shape[-1] and (kind == MASK or values.shape[-1] != 1 or channels != 3):
        raise Fault(
            f"it does not have the {channels} channels of field {field.name!r}. Ask for as many "
            "as it has, which `fedexec data check` at the site shows."
        )
    is_float = field.dtype in FLOATS
    if shape != values.shape[:-1]:
        if kind is None and is_float and 1 < len(np.unique(values)) <= MOST_LABELS:
            raise Fault(
                "it may be a mask, whose values would be blended. Ask for integers, or end its "
                "folder's name in _masks or _images."
            )
        if kind == MASK or (kind != IMAGE and not is_float):
            values = nearest(values, shape)
        elif is_float:
            values = _linear(values, shape)
        else:  # Fractions that the file itself holds are refused later, as they are in any cell.
            whole = np.array_equal(values, np.floor(values))
            values = _linear(values, shape).round() if whole else _linear(values, shape)
    if is_float:
        with np.errstate(over="ignore"):
            values = values.astype(np.promote_types(field.dtype, np.float32), copy=False)
    return np.broadcast_to(values, (*shape, channels))


def _wanted(stored: tuple[int, ...], field: Field) -> tuple[tuple[int, ...], int]:
    rank, asked = len(stored) - 1, field.shape
    # Were [64, 64, 1] taken for a volume's shape, all its slices would be blended into one.
    for_a_picture = len(asked) == 3 and asked[2] not in (None, stored[2])
    if rank == 3 and (len(asked) < 3 or (for_a_picture and (asked[2] or 0) <= _MOST_CHANNELS)):
        raise Fault(
            f"it is a volume, and field {field.name!r} has the shape {list(asked)}. Give it the "
            "shape [x, y, z, channels]."
        )
    if len(asked) not in (rank, rank + 1):
        form = "[height, width, channels]" if rank == 2 else "[x, y, z, channels]"
        raise Fault(
            f"it is {'a single slice' if rank == 2 else 'a volume'}, and field {field.name!r} has "
            f"the shape {list(asked)}. Give it the shape {form}."
        )
    *shape, channels = (new or old for new, old in zip((*asked, 1), stored))
    return tuple(shape), channels


def _linear(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Resizes one axis at a time, as pictures are: what shrinks is averaged."""
    # Those that shrink most come first, so that no step is larger than both ends.
    for axis in np.argsort(np.divide(shape, values.shape[:-1]), kind="stable"):
        cancellation.current().check()
        if shape[axis] != values.shape[axis]:
            lines = np.ascontiguousarray(np.moveaxis(values, axis, 0), np.float32)
            image = Image.fromarray(lines.reshape(len(lines), -1))
            image = image.resize((image.width, shape[axis]), Image.Resampling.BILINEAR)
            values = np.moveaxis(np.asarray(image).reshape(-1, *lines.shape[1:]), 0, axis)
    return values
