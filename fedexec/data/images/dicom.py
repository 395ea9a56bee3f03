"""DICOM: a file with one frame or many, or the files of a series."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pydicom
from PIL import Image, UnidentifiedImageError
from pydicom import encaps, filereader, pixels, uid

from fedexec.concurrency import cancellation
from fedexec.data.faults import Fault, check_limit, describe, reading
from fedexec.data.images import volumes
from fedexec.data.images.grid import MASK, Grid
from fedexec.data.readers.formats import unzipped
from fedexec.limits import Limits

_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
# By whether a file that does not name its syntax is implicit, and little-endian.
_PLAIN_SYNTAXES = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
# What starts an item of a sequence, and about what each item or frame takes in memory.
_ITEM_TAGS, _ITEM_BYTES = (b"\xfe\xff\x00\xe0", b"\xff\xfe\xe0\x00"), 1024
_MOST_RLE_GROWS = 64
# JPEG's markers that give a size, and that of JPEG-LS.
_STARTS_OF_FRAME = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}
_TO_RAS = np.diag([-1, -1, 1])


@dataclasses.dataclass(frozen=True)
class _Frame:
    dataset: pydicom.Dataset
    index: int

    def holder(self, group: str) -> pydicom.Dataset:
        """An enhanced file has its attributes in groups, for each frame or for all."""
        own = self.dataset.get("PerFrameFunctionalGroupsSequence")
        shared = self.dataset.get("SharedFunctionalGroupsSequence")
        for groups in (own and own[self.index], shared and shared[0]):
            if groups and groups.get(group):
                return groups[group][0]
        return self.dataset

    def position(self) -> np.ndarray | None:
        return _numbers(self.holder("PlanePositionSequence").get("ImagePositionPatient"))

    def steps(self) -> np.ndarray | None:
        """From one row to the next, and from one column to the next."""
        ways = _numbers(self.holder("PlaneOrientationSequence").get("ImageOrientationPatient"))
        spacing = _numbers(self.holder("PixelMeasuresSequence").get("PixelSpacing"))
        if ways is None or spacing is None:
            return None
        return ways.reshape(2, 3)[::-1] * spacing.reshape(2, 1)


def read(paths: Sequence[str], kind: str | None, limits: Limits) -> tuple[np.ndarray, Grid]:
    """Checks all the headers before it decodes a pixel."""
    with reading("DICOM"):
        datasets = list(_datasets(paths, limits))
        first = datasets[0]
        if len({dataset.get("SeriesInstanceUID") for dataset in datasets}) > 1:
            raise Fault("its files are of several series. Give each series a folder of its own.")
        for dataset in datasets:
            _require_an_image(dataset)
        if len({(d.Rows, d.Columns, d.PhotometricInterpretation) for d in datasets}) > 1:
            raise Fault("its slices differ in size or in colour. Remove those that do not belong.")
        is_palette = first.PhotometricInterpretation == "PALETTE COLOR" and kind != MASK
        size = first.Rows * first.Columns * (3 if is_palette else first.SamplesPerPixel)
        count = sum(max(_count(dataset), 1) for dataset in datasets)
        check_limit(limits, "image_pixels", size * count, "its size")
        check_limit(limits, "expanded_bytes", _ITEM_BYTES * count, "the list of its frames")
        frames = [_Frame(dataset, n) for dataset in datasets for n in range(_count(dataset))]
        order, affine = _arranged(frames)
        decoded = (frame for dataset in datasets for frame in _decoded(dataset, limits))
        slices = [
            pixels.apply_color_lut(values, frame.dataset)
            if is_palette
            else _physical(values, frame)
            for frame, values in zip(frames, decoded, strict=True)
        ]
        values = np.stack([np.atleast_3d(slices[index]) for index in order])
        if first.PhotometricInterpretation == "MONOCHROME1":
            return volumes.oriented(values, affine, "a scan in which white is low (MONOCHROME1)")
        return volumes.oriented(values, affine)


def series_of(path: str, limits: Limits) -> str | None:
    """If the file is one slice of a series. One that cannot be read is reported when its row is."""
    with contextlib.suppress(Fault), reading("DICOM"):
        (dataset,) = _datasets([path], limits)
        if _count(dataset) == 1 and _Frame(dataset, 0).position() is not None:
            return str(dataset.get("SeriesInstanceUID"))
    return None


def _datasets(paths: Sequence[str], limits: Limits) -> Iterator[pydicom.Dataset]:
    """Parses from memory, where a length that a header claims allocates nothing."""
    nbytes = 0
    for path in paths:
        buffer = io.BytesIO()
        with unzipped(path) as file:
            while block := file.read(2**20):
                cancellation.current().check()
                nbytes += buffer.write(block)
                check_limit(limits, "expanded_bytes", nbytes, "its size")
        content = buffer.getvalue()
        buffer.seek(0)
        filereader.read_preamble(buffer, force=True)
        meta = filereader.read_dataset(buffer, False, True, stop_when=lambda t, *_: t.group != 2)
        # pydicom would inflate it without a bound.
        if deflated := meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
            room = limits.expanded_bytes - nbytes + 1
            content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(buffer.read(), room)
            nbytes += len(content)
        nbytes += _ITEM_BYTES * sum(map(content.count, _ITEM_TAGS))
        check_limit(limits, "expanded_bytes", nbytes, "its size")
        if deflated:
            dataset = filereader.read_dataset(io.BytesIO(content), False, True)
            dataset.file_meta = pydicom.FileMetaDataset(meta)
        else:
            dataset = pydicom.dcmread(io.BytesIO(content), force=True)
        yield dataset


def _require_an_image(dataset: pydicom.Dataset) -> None:
    if "Rows" not in dataset or not any(name in dataset for name in _PIXELS):
        raise Fault(
            "it is DICOM without pixels, such as a report or contours, or it is cut short. Remove "
            "it, or save contours as a NIfTI mask."
        )
    if "MOSAIC" in (dataset.get("ImageType") or ()):
        raise Fault("it is a mosaic, whose slices lie side by side. Convert it to NIfTI.")
    if len(dataset.get("SegmentSequence") or ()) > 1 and dataset.SegmentationType != "LABELMAP":
        raise Fault("it has frames for each of several segments. Save it as one mask of labels.")


def _count(dataset: pydicom.Dataset) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def _numbers(value: Any) -> np.ndarray | None:
    return None if value is None or value == "" else np.array(value, float, ndmin=1)


def _arranged(frames: Sequence[_Frame]) -> tuple[Sequence[int], np.ndarray | None]:
    """The order of the frames in space, and their affine. A radiograph or a film has none."""
    dataset, one_file = frames[0].dataset, frames[0].dataset is frames[-1].dataset
    steps = [step for frame in frames if (step := frame.steps()) is not None]
    places = [place for frame in frames if (place := frame.position()) is not None]
    if not len(steps) == len(places) == len(frames):
        are_slices = steps or places or "NumberOfSlices" in dataset
        if not one_file or (len(frames) > 1 and are_slices):
            raise Fault(
                "its slices do not all say where they lie, so they have no order. Export the "
                "series again. Files that are separate images belong in their class's folder."
            )
        return range(len(frames)), None
    if np.ptp(steps, axis=0).max() > 1e-3 * np.abs(steps).max():
        raise Fault("its slices face different ways, or differ in scale. Remove the localizers.")
    normal = np.cross(steps[0][1], steps[0][0])
    normal /= np.linalg.norm(normal) or 1
    positions = np.array(places)
    offsets = _numbers(dataset.get("GridFrameOffsetVector"))
    if one_file and len(frames) > 1 and offsets is not None:  # A dose.
        positions += np.outer(offsets - offsets[0], normal)
    order = np.argsort(positions @ normal, kind="stable")
    positions = positions[order]
    across = _even_step(positions, normal) if len(frames) > 1 else normal
    return order.tolist(), _TO_RAS @ np.column_stack([across, *steps[0], positions[0]])


def _even_step(positions: np.ndarray, normal: np.ndarray) -> np.ndarray:
    gaps = np.diff(positions @ normal)
    if gaps.min() < 1e-3:
        raise Fault(
            "two of its slices lie at one place. Remove the copy, or give each echo or time a "
            "folder of its own."
        )
    even, step = np.linspace(positions[0], positions[-1], len(positions), retstep=True)
    if np.linalg.norm(positions - even, axis=1).max() > gaps.mean() / 5:
        raise Fault(
            "its slices are not evenly spaced, as when one is missing. Export the whole series, "
            "or resample it.",
            detail=f"They are from {gaps.min():.3g} to {gaps.max():.3g} mm apart.",
        )
    return np.asarray(step)


def _decoded(dataset: pydicom.Dataset, limits: Limits) -> np.ndarray:
    """The stored values, with frames on the first axis."""
    cancellation.current().check()
    meta = dataset.file_meta
    if not meta.get("TransferSyntaxUID"):
        implicit, little = dataset.original_encoding
        meta.TransferSyntaxUID = _PLAIN_SYNTAXES[bool(implicit), bool(little)]
    syntax = meta.TransferSyntaxUID
    if syntax not in uid.UncompressedTransferSyntaxes:
        _check_compressed(dataset, limits)
    try:
        values = pixels.pixel_array(dataset)
    except (RuntimeError, NotImplementedError) as error:
        raise Fault(
            "no installed decoder reads its compression, or it is damaged. Save it uncompressed, "
            "or install one at the site: pip install python-gdcm",
            detail=f"It is {syntax.name}. {describe(error)}",
        ) from error
    frame = (dataset.Rows, dataset.Columns, dataset.SamplesPerPixel)
    values = values.reshape(_count(dataset), *frame)
    return values[..., 0] if frame[2] == 1 else values


def _check_compressed(dataset: pydicom.Dataset, limits: Limits) -> None:
    """A decoder goes by what each frame says of itself, and not by the header."""
    count = _count(dataset)
    for number, frame in enumerate(
        encaps.generate_frames(dataset.PixelData, number_of_frames=count)
    ):
        if number == count:
            raise ValueError("It has more frames than its header says.")
        if dataset.file_meta.TransferSyntaxUID == uid.RLELossless:
            check_limit(limits, "expanded_bytes", _MOST_RLE_GROWS * len(frame), "a frame's size")
        if (size := _claimed_size(frame)) not in (None, (dataset.Rows, dataset.Columns)):
            raise ValueError(f"A frame has the size {size}, which is not its header's.")


def _claimed_size(frame: bytes) -> tuple[int, ...] | None:
    with contextlib.suppress(UnidentifiedImageError):
        return Image.open(io.BytesIO(frame), formats=("JPEG", "JPEG2000")).size[::-1]
    if not frame.startswith(b"\xff\xd8"):
        return None
    at = 2  # Pillow opens neither JPEG-LS nor 12 bits, which a site's own decoder may.
    while (marker := frame[at + 1]) not in _STARTS_OF_FRAME:
        at += 1 if marker == 0xFF else 2 + int.from_bytes(frame[at + 2 : at + 4])
    return struct.unpack_from(">HH", frame, at + 5)


def _physical(values: np.ndarray, frame: _Frame) -> np.ndarray:
    holder = frame.holder("PixelValueTransformationSequence")
    if holder.get("ModalityLUTSequence"):
        # pydicom subtracts the table's first value in the pixels' own type, which may wrap round.
        return pixels.apply_modality_lut(values.astype(np.int64), holder)
    slope = _numbers(holder.get("DoseGridScaling", holder.get("RescaleSlope")))
    intercept = _numbers(holder.get("RescaleIntercept"))
    if slope is not None and not slope.item():
        raise Fault("its slope is 0, which would make all its values the same. Export it again.")
    return volumes.rescaled(
        values, 1 if slope is None else slope.item(), 0 if intercept is None else intercept.item()
    )
