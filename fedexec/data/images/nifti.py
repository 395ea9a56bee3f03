"""NIfTI-1 and NIfTI-2, in one file."""

from __future__ import annotations

import math

import nibabel
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from numpy.lib.recfunctions import structured_to_unstructured

from fedexec.data.faults import Fault, check_limit, reading
from fedexec.data.images import volumes
from fedexec.data.images.grid import Grid
from fedexec.data.readers.formats import unzipped
from fedexec.limits import Limits

# nibabel would apply a slope to the whole volume in float64.
_PARTS = 32
_CIFTI_INTENTS = range(3000, 3100)


def read(path: str, limits: Limits) -> tuple[np.ndarray, Grid]:
    """A fourth axis, such as time, becomes the channels."""
    with reading("NIfTI"), unzipped(path) as file:
        # `nibabel.load` would unpack the header's extensions too, however large they are.
        header = _header(file.read(nibabel.Nifti2Header.sizeof_hdr))
        shape, dtype = (*header.get_data_shape(), 1, 1), header.get_data_dtype()
        check_limit(limits, "image_pixels", math.prod(shape), "its size")
        nbytes = header.get_data_offset() + math.prod(shape) * dtype.itemsize
        check_limit(limits, "expanded_bytes", nbytes, "its size")
        if dtype.kind == "c":
            raise Fault("its values are complex. Save their magnitude, or each part.")
        if sum(size > 1 for size in shape[3:]) + bool(dtype.names) > 1:
            raise Fault("it has more than four axes. Save each volume as a file of its own.")
        affine = _affine(header)
        proxy = ArrayProxy(file, header, mmap=False)
        values = proxy.get_unscaled()
        file.read(2**16)  # gzip compares its checksum only at the end.
        values = structured_to_unstructured(values) if dtype.names else values
        values = values.reshape(*shape[:3], -1).transpose(2, 1, 0, 3)
        if (proxy.slope, proxy.inter) != (1, 0) and not dtype.names:  # Colours have no slope.
            parts = np.array_split(values, _PARTS)
            values = np.concatenate([volumes.rescaled(p, proxy.slope, proxy.inter) for p in parts])
        return volumes.oriented(values, affine)


def _header(block: bytes) -> nibabel.Nifti1Header:
    is_second = nibabel.Nifti2Header.may_contain_header(block)
    kind = nibabel.Nifti2Header if is_second else nibabel.Nifti1Header
    header = kind(block[: kind.sizeof_hdr])
    if header["magic"] == kind.pair_magic:
        raise Fault("it is a NIfTI header, whose voxels are in another file. Save both as a .nii.")
    if header["intent_code"] in _CIFTI_INTENTS:
        raise Fault("its format is CIFTI, which holds no volume. Save its values as .npz.")
    if header.get_data_offset() < kind.single_vox_offset or min(header.get_data_shape()) < 1:
        raise ValueError("It has no voxels after its header.")
    return header


def _affine(header: nibabel.Nifti1Header) -> np.ndarray:
    forms = (header.get_sform(coded=True), header.get_qform(coded=True))
    affines = [affine[:3, [2, 1, 0, 3]] for affine, code in forms if code]
    if not affines:
        raise Fault(
            "it has neither an sform nor a qform, so left cannot be told from right. Save it with "
            "its affine."
        )
    if volumes.directions(affines[0]) != volumes.directions(affines[-1]):
        raise Fault("its sform and its qform face different ways. Keep the one that is right.")
    return affines[0]
