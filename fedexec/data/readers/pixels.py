"""Decodes one image to the size, channels and dtype of a field."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageOps

from fedexec.data.faults import Fault
from fedexec.data.request import FLOATS, Field

# Listed, because Pillow hands some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "PPM")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def decode(path: str, field: Field) -> np.ndarray:
    """Returns `[height, width, channels]`: floats from 0 to 1, or else integers up to 255."""
    height, width, channels = _wanted(field)
    with Image.open(path, formats=_FORMATS) as stored:
        # A phone's JPEG may carry a preview as a second frame.
        if getattr(stored, "is_animated", False) and stored.format != "MPO":
            raise Fault("it has several frames. Save each as a file of its own.")
        deep = stored.mode.startswith("I;16") or (stored.mode == "I" and stored.format != "TIFF")
        if stored.mode in ("I", "F") and not deep:
            raise Fault("its pixels have no fixed range. Save it with 8 or 16 bits, or as .npz.")
        image = ImageOps.exif_transpose(stored)
    if deep:
        # Pillow's own conversion would clip all but the darkest 256 shades.
        image = Image.fromarray(np.asarray(image, np.float32) / 257)
    else:
        image = image.convert("RGBA") if "transparency" in image.info else image
        image = image.convert(_MODES[channels or _stored_channels(image)])
    image = image.resize((width or image.width, height or image.height), Image.Resampling.BILINEAR)
    pixels = np.atleast_3d(np.asarray(image))
    if deep and channels:
        opaque = [np.full_like(pixels, 255)] * (channels in (2, 4))
        pixels = np.concatenate([pixels] * (channels - len(opaque)) + opaque, axis=2)
    if field.dtype in FLOATS:
        return np.divide(pixels, 255, dtype=np.promote_types(field.dtype, np.float32))
    return pixels.round().astype(np.uint8) if deep else pixels


def _wanted(field: Field) -> tuple[int | None, ...]:
    if len(field.shape) == 1:  # Flattened, so the size is the stored one.
        return None, None, None
    shape = (*field.shape, 1) if len(field.shape) == 2 else field.shape
    if len(shape) != 3 or shape[2] not in (None, *_MODES):
        raise Fault(
            f"field {field.name!r} has the shape {list(field.shape)}. Give an image the shape "
            "[height, width] or [height, width, channels], with up to 4 channels."
        )
    return shape


def _stored_channels(image: Image.Image) -> int:
    colours = 1 if image.mode in ("1", "L", "LA") else 3
    return colours + image.mode.endswith("A")
