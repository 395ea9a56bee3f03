"""A folder of images. Its folders are the `label` of each `image`, or else columns."""

from __future__ import annotations

import contextlib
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
from fedexec.data.readers import image_pairs
from fedexec.data.readers.formats import as_text, is_stray, other_format, require_inside
from fedexec.data.readers.image_pairs import IMAGE, MASK, Picture, looks_like_a_mask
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
        self._layout = options.image_folders
        self.paths: list[str] = []
        self._files: list[tuple[str, tuple[str, ...]]] = []
        self._walk(self._folder, (), ())

    def _walk(self, folder: str, names: tuple[str, ...], above: tuple[str, ...]) -> None:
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
                self._walk(entry.path, (*names, as_text(entry.name)), (*above, real))
            elif not entry.name.lower().endswith(_SIDECARS):
                self.paths.append(entry.path)
                self._files.append((entry.path, names))

    def read(self, fields: Sequence[Field] | None) -> Iterator[Batch]:
        examples = self._examples()
        stored = list(examples[0]) if examples else ["image"]
        labels = [next(iter(next(iter(e.values())).folders), None) for e in examples]
        has_label = self._layout != "columns" or (
            any(labels) and "label" not in map(name_key, stored)
        )
        names = Header(stored + ["label"] * has_label).select(fields if examples else None)
        wanted = {name: _field(fields, name) for name in stored if name in names}
        cells: dict[str, list[np.ndarray | bytes]] = {name: [] for name in wanted}
        start = nbytes = 0
        for row, example in enumerate(examples, 1):
            cancellation.current().check()
            for name, field in wanted.items():
                cells[name].append(cell := self._load(example[name], row, field))
                nbytes += cell.nbytes if isinstance(cell, np.ndarray) else len(cell)
            if nbytes >= BATCH_BYTES or row == len(examples):
                columns = {name: _to_column(images) for name, images in cells.items()}
                if has_label:
                    columns["label"] = pa.array(labels[start:row], pa.string())
                files = [self._name(e[stored[0]].path) for e in examples[start:row]]
                yield Batch(pa.table(columns), np.arange(start + 1, row + 1), files=files)
                cells, start, nbytes = {name: [] for name in wanted}, row, 0

    def _examples(self) -> list[dict[str, Picture]]:
        if self._layout == "columns":
            return image_pairs.examples(self._files, self._fault)
        if self._layout is None and (pair := image_pairs.find(self._files, self._glance)):
            first, second = (repr(os.path.relpath(path, self._root)) for path in pair)
            raise Fault(
                "its pictures seem to belong together, as an image and its mask do. To read "
                "those of one name as one example, start the worker with --image-folders columns. "
                "If each is an example, and its folder is its class, pass --image-folders labels.",
                detail=f"See {first} and {second}.",
            )
        return [{"image": Picture(path, names, "", "image", IMAGE)} for path, names in self._files]

    def _glance(self, path: str) -> Image.Image | None:
        """A picture that cannot be read is reported when its row is."""
        with contextlib.suppress(Fault), _opened(path, self._limits) as stored:
            return ImageOps.exif_transpose(stored)
        return None

    def _load(self, picture: Picture, row: int, field: Field) -> np.ndarray | bytes:
        try:
            if field.dtype != "string":
                with _opened(picture.path, self._limits) as stored:
                    return _decode(stored, field, picture.kind)
            _require_regular(picture.path)
            with reading("a file"):
                check_limit(self._limits, "row_bytes", os.path.getsize(picture.path), "its size")
                return Path(picture.path).read_bytes()
        except Fault as fault:
            fault.row, fault.column = row, picture.column
            raise self._fault(fault, picture.path) from fault.__cause__

    def _fault(self, fault: Fault, path: str) -> Fault:
        fault.file = self._name(path)
        fault.detail = f"It is {os.path.relpath(path, self._root)!r}. {fault.detail}".strip()
        return fault

    def _name(self, path: str) -> str:
        """An image's name in errors. Its folder's name is its label, which stays at the site."""
        folder, name = os.path.split(path)
        return f"{self._split}/{'' if folder == self._folder else '*/'}{as_text(name)}"


def _field(fields: Sequence[Field] | None, column: str) -> Field:
    asking = [field for field in fields or () if name_key(column) in map(name_key, field.columns)]
    if len({(field.dtype, field.shape) for field in asking}) > 1:
        raise Fault(
            "the spec asks for it in two forms. Ask for one, and derive the other.", column=column
        )
    return asking[0] if asking else _AS_STORED


def _to_column(images: Sequence[np.ndarray | bytes]) -> pa.Array:
    arrays = [image for image in images if isinstance(image, np.ndarray)]
    if not arrays:
        return pa.array(images, pa.large_binary())
    shapes = np.array([image.shape for image in arrays])
    if (shapes == shapes[0]).all():
        return from_numpy(np.stack(arrays))
    return from_ragged(pa.array(np.concatenate([image.ravel() for image in arrays])), shapes)


def _require_regular(path: str) -> None:
    if not os.path.isfile(path):  # Opening a pipe would block for ever.
        raise Fault("it is not a regular file. Put the image itself there.")


@contextlib.contextmanager
def _opened(path: str, limits: Limits) -> Iterator[Image.Image]:
    _require_regular(path)
    # Given a path, Pillow maps the file into memory, and scrambles a TIFF that lies on its side.
    with reading("a PNG, JPEG, TIFF, BMP, GIF, WebP or PPM image"), open(path, "rb") as file:
        if other := other_format(Path(path)):
            raise Fault(
                f"its format is {other}, which fedexec does not read. Save the pictures as PNG "
                "or .npz, or ask for a string, which gets the file's bytes."
            )
        try:
            stored = Image.open(file, formats=_FORMATS)
        except UnidentifiedImageError:
            file.seek(0)
            if file.read(4) not in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
                raise
            raise Fault(
                "it is a TIFF whose depth or bands cannot be read, or it is cut short. Save it as "
                "grey or RGB with 8 or 16 bits, or as .npz."
            ) from None
        check_limit(limits, "image_pixels", stored.width * stored.height, "its size")
        # A phone's JPEG may carry a preview as a second frame.
        if getattr(stored, "is_animated", False) and stored.format != "MPO":
            raise Fault("it has several frames. Save each as a file of its own.")
        yield stored


def _decode(stored: Image.Image, field: Field, kind: str | None) -> np.ndarray:
    """Returns `[height, width, channels]`: floats from 0 to 1, or else integers up to 255.

    A mask keeps its values. So does a picture of no known kind, if they may be labels.
    """
    height, width, channels = _wanted(field)
    tags = dict(getattr(stored, "tag_v2", {}))
    deep = stored.mode.startswith("I;16") or (stored.mode == "I" and stored.format != "TIFF")
    image = ImageOps.exif_transpose(stored)
    size = (width or image.width, height or image.height)
    may_be_labels = kind is None and field.dtype not in FLOATS
    if kind is None and not may_be_labels and looks_like_a_mask(image):
        raise Fault(
            "it may be a mask, whose values would be scaled. Ask for integers, or end its "
            "folder's name in _masks or _images."
        )
    if kind == MASK or (may_be_labels and (deep or looks_like_a_mask(image))):
        return _mask(image, size, channels)
    signed = set(tags.get(_SAMPLE_FORMAT, ())) - {_UNSIGNED}
    if signed or (stored.mode in ("I", "F") and not deep):
        raise Fault(
            "its pixels have no fixed range. Save it with 8 or 16 unsigned bits, or as .npz."
        )
    if tags.get(_SAMPLES, 1) > len(stored.getbands()) and channels in (None, 4):
        raise Fault("it has bands beyond colour and opacity. Ask for 3, or save it as .npz.")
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
    columns, rows = (
        (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(image.size, size)
    )
    return values[rows][:, columns]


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
