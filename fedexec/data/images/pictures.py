"""PNG, JPEG and the other formats that Pillow reads."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL import TiffImagePlugin as tiff

from fedexec.data.faults import Fault, check_limit, reading
from fedexec.data.images.grid import MASK, MOST_LABELS, Grid, nearest
from fedexec.data.request import FLOATS, Field
from fedexec.limits import Limits

_AS_STORED = Field(name="image", dtype="uint8", shape=(None, None, None), columns=("image",))
_SCALE = "a picture"
# Listed, because Pillow hands some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "PPM")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# Values of TIFF's tags.
_WHITE_IS_ZERO, _UNSIGNED = 0, 1

# The limit image_pixels takes the place of Pillow's own, which would call an image damaged.
Image.MAX_IMAGE_PIXELS = None


def read(
    path: str, field: Field | None, kind: str | None, limits: Limits
) -> tuple[np.ndarray | bytes, Grid]:
    """Gives `[height, width, channels]`: floats from 0 to 1, or else integers up to 255.

    A mask keeps its values. So does a picture of no known kind, if they may be labels.
    """
    with _opened(path) as stored:
        if field is not None and field.dtype == "string":
            check_limit(limits, "row_bytes", os.path.getsize(path), "its size")
            return Path(path).read_bytes(), Grid(stored.size[::-1], _SCALE)
        image = _upright(stored, limits)
        return _decode(stored, image, field or _AS_STORED, kind), Grid(image.size[::-1], _SCALE)


def glance(path: str, limits: Limits) -> Image.Image | None:
    """A picture that cannot be read is reported when its row is."""
    if os.path.isfile(path):
        with contextlib.suppress(Fault), _opened(path) as stored:
            return _upright(stored, limits)
    return None


def looks_like_a_mask(image: Image.Image) -> bool:
    """Whether it has only a few values, for all its size."""
    flat = image.convert("F") if image.mode.startswith("I;16") else image
    values = len(flat.getcolors(MOST_LABELS) or ())
    return 1 < values <= image.width * image.height // 4


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    # Given a path, Pillow maps the file into memory, and scrambles a TIFF that lies on its side.
    with reading("a PNG, JPEG, TIFF, BMP, GIF, WebP or PPM image"), open(path, "rb") as file:
        try:
            stored = Image.open(file, formats=_FORMATS)
        except UnidentifiedImageError:
            file.seek(0)
            if file.read(4) not in tiff.PREFIXES:
                raise
            raise Fault(
                "it is a TIFF whose depth or bands cannot be read, or it is cut short. Save it as "
                "grey or RGB with 8 or 16 bits, or as .npz."
            ) from None
        yield stored


def _upright(stored: Image.Image, limits: Limits) -> Image.Image:
    check_limit(limits, "image_pixels", stored.width * stored.height, "its size")
    # A phone's JPEG may carry a preview as a second frame.
    if getattr(stored, "is_animated", False) and stored.format != "MPO":
        raise Fault("it has several frames. Save each as a file of its own.")
    return ImageOps.exif_transpose(stored)


def _decode(stored: Image.Image, image: Image.Image, field: Field, kind: str | None) -> np.ndarray:
    height, width, channels = _wanted(field)
    tags = dict(getattr(stored, "tag_v2", {}))
    deep = stored.mode.startswith("I;16") or (stored.mode == "I" and stored.format != "TIFF")
    size = (width or image.width, height or image.height)
    may_be_labels = kind is None and field.dtype not in FLOATS
    if kind is None and not may_be_labels and looks_like_a_mask(image):
        raise Fault(
            "it may be a mask, whose values would be scaled. Ask for integers, or end its "
            "folder's name in _masks or _images."
        )
    if kind == MASK or (may_be_labels and (deep or looks_like_a_mask(image))):
        return _mask(image, size, channels)
    signed = set(tags.get(tiff.SAMPLEFORMAT, ())) - {_UNSIGNED}
    if signed or (stored.mode in ("I", "F") and not deep):
        raise Fault(
            "its pixels have no fixed range. Save it with 8 or 16 unsigned bits, or as .npz."
        )
    if tags.get(tiff.SAMPLESPERPIXEL, 1) > len(stored.getbands()) and channels in (None, 4):
        raise Fault("it has bands beyond colour and opacity. Ask for 3, or save it as .npz.")
    if deep:
        # Pillow's own conversion would clip all but the darkest 256 shades.
        shades = np.asarray(image, np.float32)
        if "transparency" in image.info and channels in (2, 4):
            raise Fault("one of its 16-bit shades is transparent. Ask for 1 or 3 channels.")
        white = 2 ** tags.get(tiff.BITSPERSAMPLE, (16,))[0] - 1
        if (
            tags.get(tiff.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
        ):  # Pillow inverts only up to 8 bits.
            shades = white - shades
        image = Image.fromarray(shades / np.float32(white / 255))
    else:
        image = image.convert("RGB") if image.mode == "LAB" else image
        image = image.convert("RGBA") if "transparency" in image.info else image
        image = image.convert(_MODES[channels or _stored_channels(image)])
    image = image.resize(size, Image.Resampling["NEAREST" if may_be_labels else "BILINEAR"])
    pixels = np.atleast_3d(np.asarray(image))
    if deep and channels:
        opaque = [np.full_like(pixels, 255)] * (channels in (2, 4))
        pixels = np.concatenate([pixels] * (channels - len(opaque)) + opaque, axis=2)
    if field.dtype in FLOATS:
        return np.divide(pixels, 255, dtype=np.promote_types(field.dtype, np.float32))
    return pixels.round().astype(np.uint8) if deep else pixels


def _mask(image: Image.Image, size: tuple[int, int], channels: int | None) -> np.ndarray:
    """A palette's numbers are the labels, unless its colours are asked for."""
    if image.mode == "P" and channels in (3, 4):
        image = image.convert(_MODES[channels])
    values = np.atleast_3d(np.asarray(image))
    values = values.astype(np.uint8) if values.dtype == bool else values
    if channels not in (None, values.shape[2]):
        if image.mode.endswith("A") and (values[..., -1] == 255).all():
            values = values[..., :-1]
        if channels == 1 and (values == values[..., :1]).all():
            values = values[..., :1]
        if values.shape[2] != channels:
            raise Fault(
                f"it is a mask with {len(image.getbands())} channels, whose values would change "
                f"in {channels}. Ask for as many as it has, or save each class as a number."
            )
    return nearest(values, size[::-1])


def _wanted(field: Field) -> tuple[int | None, ...]:
    if len(field.shape) == 1:  # Flattened, so the size is the stored one.
        return None, None, None
    shape = (*field.shape, 1) if len(field.shape) == 2 else field.shape
    if len(shape) != 3 or shape[2] not in (None, *_MODES):
        raise Fault(
            f"field {field.name!r} has the shape {list(field.shape)}. Give a picture the shape "
            "[height, width] or [height, width, channels], with up to 4 channels."
        )
    return shape


def _stored_channels(image: Image.Image) -> int:
    colours = 1 if image.mode in ("1", "L", "LA") else 3
    return colours + image.mode.endswith("A")
