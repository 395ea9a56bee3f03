"""A folder of images, with the columns `image` and `label`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image, ImageOps, UnidentifiedImageError

from fedexec.concurrency import cancellation
from fedexec.data.batches import BATCH_BYTES, Batch, Header, from_numpy, from_ragged, name_key
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, check_limit, quote, reading
from fedexec.data.readers.formats import as_text, is_stray, require_inside
from fedexec.data.request import FLOATS, Field
from fedexec.limits import Limits

# Annotations. Any other file is taken for an image, so that none is left out unnoticed.
_SIDECARS = (".txt", ".md", ".csv", ".json", ".xml", ".xmp", ".yaml", ".yml")
_AS_STORED = Field(name="image", dtype="uint8", shape=(None, None, None), columns=("image",))
# Listed, because Pillow hands some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "PPM")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# TIFF's tags.
_BITS, _PHOTOMETRIC, _SAMPLES, _SAMPLE_FORMAT = 258, 262, 277, 339
_WHITE_IS_ZERO, _UNSIGNED = 0, 1

# The limit image_pixels takes the place of Pillow's own, which would call an image damaged.
Image.MAX_IMAGE_PIXELS = None


class ImageFolder:
    """Lists the folder when it is made, and opens no image until it is read.

    Attributes:
        paths: Every folder and image in it.
    """

    def __init__(self, folder: Path, root: Path, options: DataOptions) -> None:
        self._folder, self._root, self._limits = str(folder), root, options.limits()
        self._split = as_text(str(folder.relative_to(root)))
        self.paths: list[str] = []
        self._images: list[tuple[str, str | None]] = []
        self._walk(self._folder, None, ())

    def _walk(self, folder: str, label: str | None, above: tuple[str, ...]) -> None:
        cancellation.current().check()
        real = os.path.realpath(folder)
        if real in above:
            raise Fault("a link in it leads back to itself. Remove it.", detail=quote(folder))
        self.paths.append(folder)
        with os.scandir(folder) as listing:
            entries = sorted((e for e in listing if not is_stray(e.name)), key=lambda e: e.name)
        for entry in entries:
            if entry.is_symlink():
                name = self._name(os.path.join(entry.path, "*") if entry.is_dir() else entry.path)
                require_inside(entry.path, self._root, name)
            if entry.is_dir():
                self._walk(entry.path, label or as_text(entry.name), (*above, real))
            elif not entry.name.lower().endswith(_SIDECARS):
                self.paths.append(entry.path)
                self._images.append((entry.path, label))

    def read(self, fields: Sequence[Field] | None) -> Iterator[Batch]:
        names = Header(["image", "label"]).select(fields)
        field = _image_field(fields) if "image" in names else None
        images, start, nbytes = [], 0, 0
        for row, (path, _) in enumerate(self._images, 1):
            cancellation.current().check()
            if field is not None:
                images.append(self._load(path, row, field))
                nbytes += (
                    images[-1].nbytes if isinstance(images[-1], np.ndarray) else len(images[-1])
                )
            if nbytes >= BATCH_BYTES or row == len(self._images):
                yield self._batch(start, row, images)
                images, start, nbytes = [], row, 0

    def _load(self, path: str, row: int, field: Field) -> np.ndarray | bytes:
        try:
            if not os.path.isfile(path):  # Opening a pipe would block for ever.
                raise Fault("it is not a regular file. Put the image itself there.")
            with reading("a PNG, JPEG, TIFF, BMP, GIF, WebP or PPM image"):
                if field.dtype != "string":
                    return _decode(path, field, self._limits)
                check_limit(self._limits, "row_bytes", os.path.getsize(path), "its size")
                return Path(path).read_bytes()
        except Fault as fault:
            fault.row, fault.column = row, "image"
            fault.file = self._name(path)
            fault.detail = f"It is {os.path.relpath(path, self._root)!r}. {fault.detail}".strip()
            raise

    def _batch(self, start: int, end: int, images: list[np.ndarray | bytes]) -> Batch:
        paths, labels = zip(*self._images[start:end])
        columns = {"image": _to_column(images)} if images else {}
        table = pa.table({**columns, "label": pa.array(labels, pa.string())})
        return Batch(table, np.arange(start + 1, end + 1), files=list(map(self._name, paths)))

    def _name(self, path: str) -> str:
        """An image's name in errors. Its folder's name is its label, which stays at the site."""
        folder, name = os.path.split(path)
        return f"{self._split}/{'' if folder == self._folder else '*/'}{as_text(name)}"


def _image_field(fields: Sequence[Field] | None) -> Field:
    if fields is None:
        return _AS_STORED
    first, *others = [field for field in fields if "image" in map(name_key, field.columns)]
    if any((other.dtype, other.shape) != (first.dtype, first.shape) for other in others):
        raise Fault(
            "the spec asks for it in two forms. Ask for one, and derive the other.", column="image"
        )
    return first


def _to_column(images: Sequence[np.ndarray | bytes]) -> pa.Array:
    arrays = [image for image in images if isinstance(image, np.ndarray)]
    if not arrays:
        return pa.array(images, pa.large_binary())
    shapes = np.array([image.shape for image in arrays])
    if (shapes == shapes[0]).all():
        return from_numpy(np.stack(arrays))
    return from_ragged(pa.array(np.concatenate([image.ravel() for image in arrays])), shapes)


def _decode(path: str, field: Field, limits: Limits) -> np.ndarray:
    """Returns `[height, width, channels]`: floats from 0 to 1, or else integers up to 255."""
    height, width, channels = _wanted(field)
    with _open(path) as stored:
        check_limit(limits, "image_pixels", stored.width * stored.height, "its size")
        tags = dict(getattr(stored, "tag_v2", {}))
        # A phone's JPEG may carry a preview as a second frame.
        if getattr(stored, "is_animated", False) and stored.format != "MPO":
            raise Fault("it has several frames. Save each as a file of its own.")
        deep = stored.mode.startswith("I;16") or (stored.mode == "I" and stored.format != "TIFF")
        signed = set(tags.get(_SAMPLE_FORMAT, ())) - {_UNSIGNED}
        if signed or (stored.mode in ("I", "F") and not deep):
            raise Fault(
                "its pixels have no fixed range. Save it with 8 or 16 unsigned bits, or as .npz."
            )
        if tags.get(_SAMPLES, 1) > len(stored.getbands()) and channels in (None, 4):
            raise Fault("it has bands beyond colour and opacity. Ask for 3, or save it as .npz.")
        image = ImageOps.exif_transpose(stored)
    if deep:
        # Pillow's own conversion would clip all but the darkest 256 shades.
        shades = np.asarray(image, np.float32)
        if "transparency" in image.info and channels in (2, 4):
            raise Fault("one of its 16-bit shades is transparent. Ask for 1 or 3 channels.")
        white = 2 ** tags.get(_BITS, (16,))[0] - 1
        if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:  # Pillow inverts only up to 8 bits.
            shades = white - shades
        image = Image.fromarray(shades / np.float32(white / 255))
    else:
        image = image.convert("RGB") if image.mode == "LAB" else image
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


def _open(path: str) -> Image.Image:
    try:
        return Image.open(path, formats=_FORMATS)
    except UnidentifiedImageError:
        with open(path, "rb") as file:
            if file.read(4) not in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
                raise
        raise Fault(
            "it is a TIFF whose depth or bands cannot be read, or it is cut short. Save it as "
            "grey or RGB with 8 or 16 bits, or as .npz."
        ) from None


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
