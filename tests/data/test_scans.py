"""NIfTI and DICOM."""

import gzip
import io
import itertools
import sys
import tracemalloc

import nibabel
import numpy as np
import pydicom
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from pydicom import encaps, uid
from scipy.spatial.transform import Rotation

from fedexec.cli.main import main
from tests.data.reading import SECRET, open_site, read, refused, write
from tests.data.scans import (
    AFFINE,
    LABELS,
    SCAN,
    SLICE,
    VOLUME,
    arrays,
    enhanced,
    facing,
    radiograph,
    save_dicom,
    save_nifti,
    save_series,
    slices,
)
from tests.data.test_images import save

EVERY_WAY = [
    "".join(codes)
    for axes in itertools.permutations(["RL", "AP", "SI"])
    for codes in itertools.product(*axes)
]
PAIR = {"images": VOLUME, "masks": tf.TensorSpec([None] * 3, tf.int32)}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "c/train/ill"


def images(root, spec=VOLUME, **flags):
    return arrays(open_site(root, **flags), "c", {"image": spec})["image"]


def columns(root, spec=PAIR):
    return arrays(open_site(root, image_folders="columns"), "c", spec)


def tilted(*degrees):
    turn = np.eye(4)
    turn[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    return turn @ AFFINE


@pytest.mark.parametrize("affine", [AFFINE, tilted(20, -10, 15)], ids=["straight", "oblique"])
def test_one_scan_is_one_array_however_it_is_saved(tmp_path, folder, affine):
    for codes in EVERY_WAY:
        save_nifti(folder / f"{codes}.nii.gz", SCAN, codes, affine)
    for codes in EVERY_WAY[::5]:
        save_series(folder / f"{codes}-series", slices(SCAN, codes, affine))
        save_dicom(folder / f"{codes}-frames", enhanced(slices(SCAN, codes, affine)[::-1]))
    assert_array_equal(images(tmp_path), [SCAN] * 68)


def test_an_axial_series_by_the_standard(tmp_path, folder):
    """DICOM's columns run to the patient's left, and its rows to the back."""
    pixels = np.array([[[1, 2], [3, 4]], [[5, 6], [7, 8]]], np.uint8)
    axial = {"ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "PixelSpacing": [1, 1]}
    top, bottom = (
        radiograph(p, ImagePositionPatient=[0, 0, z], **axial) for p, z in zip(pixels, [9, -9])
    )
    save_series(folder / "1", [top, bottom])
    left, right, back, front = 0, 1, 0, 1
    (found,) = images(tmp_path)
    assert found[right, front].tolist() == [5, 1] and found[left, front].tolist() == [6, 2]
    assert found[right, back].tolist() == [7, 3]


@pytest.mark.parametrize("viewed, axis", [("LPS", 2), ("LIP", 1), ("PIL", 0)])
def test_a_single_slice_stands_as_it_is_viewed(tmp_path, folder, viewed, axis):
    values = SCAN.take([0], axis)
    (shown,) = slices(values, viewed)
    save_dicom(folder / "1.dcm", shown)
    save_nifti(folder / "2.nii", values)
    save_dicom(folder / "3.dcm", slices(values, {"LPS": "ARS", "LIP": "RSA"}.get(viewed, "SAR"))[0])
    assert_array_equal(images(tmp_path, SLICE, image_folders="labels"), [shown.pixel_array] * 3)


def test_values_are_physical_with_a_slope_for_each_slice(tmp_path, folder):
    series, slopes = slices(), np.arange(1, 7) / 4
    for one, slope in zip(series, slopes):
        one.RescaleSlope, one.RescaleIntercept = slope, -1024 * slope
    save_series(folder / "1", series)
    save_dicom(folder / "2.dcm", enhanced(series))
    image = facing(SCAN, "RAS")
    image.header.set_slope_inter(0.25, -3)
    save_nifti(folder / "3.nii", image)
    assert_array_equal(images(tmp_path), [(SCAN - 1024) * slopes] * 2 + [SCAN / 4 - 3])
    with refused("not a whole number"):
        images(tmp_path, tf.TensorSpec([2, 2, 2, 1], tf.int32))


def test_a_ct_stays_small_and_values_that_need_more_room_stay_exact(tmp_path, folder, capsys):
    for intercept, kind in ((-1024, "int16"), (32_000, "float64"), (2.0**-30, "float64")):
        series, image = slices(), facing(SCAN, "RAS")
        for one in series:
            one.RescaleSlope, one.RescaleIntercept = 1, f"{intercept:.9g}"
        image.header.set_slope_inter(1, intercept)
        save_series(folder / "1", series)
        save_nifti(folder / "2.nii", image)
        expected = [SCAN + np.float64(series[0].RescaleIntercept), SCAN + np.float64(intercept)]
        assert_array_equal(images(tmp_path, tf.TensorSpec([None] * 3, tf.float64)), expected)
        assert main(["data", "check", str(tmp_path)]) == 0
        assert f"{kind} [4, 5, 6, 1]" in capsys.readouterr().out


def test_a_lookup_table_may_span_all_signed_pixels(tmp_path, folder):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "SS", [0, -(2**15), 16])
    table.add_new("LUTData", "OW", np.arange(2**16, dtype="<u2").tobytes())
    pixels = np.array([[-5, 0], [7, 30_000]], np.int16)
    save_dicom(folder / "1.dcm", radiograph(pixels, ModalityLUTSequence=[table]))
    assert_array_equal(images(tmp_path, SLICE), [pixels + 2.0**15])


def test_a_lookup_table_gives_the_values(tmp_path, folder):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [3, 1, 16])
    table.add_new("LUTData", "US", [10, 500, 40_000])
    pixels = np.array([[1, 2], [3, 1]], np.uint8)
    save_dicom(folder / "1.dcm", radiograph(pixels, ModalityLUTSequence=[table]))
    assert_array_equal(images(tmp_path, SLICE), [[[10, 500], [40_000, 10]]])


def test_dicom_without_its_preamble_or_its_syntax(tmp_path, folder):
    bare = radiograph(SCAN[0], SpecificCharacterSet="ISO_IR 100")
    del bare.file_meta
    bare.save_as(write(folder / "IM1", ""), implicit_vr=True, little_endian=True)
    assert_array_equal(images(tmp_path, SLICE), [SCAN[0]])


def test_images_are_blended_and_masks_are_not(tmp_path):
    save_series(tmp_path / "c/images/1.2", slices())
    save_nifti(tmp_path / "c/masks/1.2.nii.gz", LABELS, "PIR")
    shape = [2, 7, 4, 1]

    def resized(values, method):
        wide = tf.image.resize(values.astype(np.float32), shape[:2], method, antialias=True)
        return tf.image.resize(wide[..., None], shape[1:3], method, antialias=True)

    for dtype, tolerance in ((tf.float32, 0.01), (tf.int32, 0.51)):
        found = columns(tmp_path, dict.fromkeys(PAIR, tf.TensorSpec(shape, dtype)))
        assert_allclose(found["images"], [resized(SCAN, "bilinear")], atol=tolerance)
        assert_array_equal(found["masks"], [resized(LABELS, "nearest")])
    (tmp_path / "c/masks").rename(tmp_path / "c/outlines")
    found = columns(tmp_path, {"outlines": tf.TensorSpec(shape, tf.int32)})
    assert_array_equal(found["outlines"], [resized(LABELS, "nearest")])
    with refused("may be a mask"):
        columns(tmp_path, {"outlines": tf.TensorSpec(shape)})


@pytest.mark.parametrize(
    "spec, phrase",
    [
        (tf.TensorSpec([4, 5]), "it is a volume"),
        (tf.TensorSpec([4, 5, 1]), "it is a volume"),
        (tf.TensorSpec([120]), "it is a volume"),
        (tf.TensorSpec([4, 5, 6, 2]), "2 channels"),
        (tf.TensorSpec([4, 5, 6], tf.uint8), "outside the range"),
        (tf.TensorSpec([1000, 1000, 1000]), "image_pixels"),
        (tf.string, "header stays at the site"),
    ],
)
def test_a_spec_that_does_not_fit_a_volume(tmp_path, folder, spec, phrase):
    save_nifti(folder / f"{SECRET}.nii")
    with refused(phrase):
        images(tmp_path, spec)


@pytest.mark.parametrize("name", ["1.dcm", "1.png", "1"])
def test_dicom_is_never_given_as_bytes(tmp_path, folder, name):
    path = save_dicom(folder / name, radiograph(SCAN[0]))
    with refused("header stays at the site"):
        images(tmp_path, tf.string)
    path.write_bytes(gzip.compress(path.read_bytes()))
    with refused():
        images(tmp_path, tf.string)


def changed(number, **attributes):
    series = slices()
    series[number].update(attributes)
    return series


@pytest.mark.parametrize(
    "series, phrase",
    [
        *((slices()[:n] + slices()[n + 1 :], "not evenly spaced") for n in (1, 3, 4)),
        (slices() + slices()[2:3], "at one place"),
        (changed(5, SeriesInstanceUID="1.2.4"), "several series"),
        (changed(0, ImageOrientationPatient=[0, 1, 0, 0, 0, -1]), "face different ways"),
        (changed(2, ImagePositionPatient=None), "no order"),
        (changed(2, ImagePositionPatient=[3, -23.2, 35]), "not evenly spaced"),
        (changed(2, Rows=4, Columns=5), "differ in size"),
        (changed(2, RescaleSlope=0), "slope is 0"),
        (slices(affine=tilted(0, 0, 45)), "45 degrees"),
    ],
)
def test_a_series_that_is_not_one_whole_volume(tmp_path, folder, series, phrase):
    save_series(folder / SECRET, series)
    with refused(phrase):
        images(tmp_path)


def test_a_folder_of_slices_is_a_series_unless_it_is_said_to_be_a_class(tmp_path, folder):
    save_series(folder, slices())
    assert_array_equal(images(tmp_path), [SCAN])
    with refused("column 'label'", "missing"):  # Its name may be a patient's.
        read(open_site(tmp_path), "c", {"label": tf.string})
    assert len(images(tmp_path, SLICE, image_folders="labels")) == 6
    save_series(folder, changed(0, SeriesInstanceUID="1.2.4"))
    with refused("several series", "--image-folders labels"):
        images(tmp_path)


def test_radiographs_are_examples_of_their_class(tmp_path, folder):
    for number, pixels in enumerate(SCAN):
        save_dicom(folder / f"IM{number}", radiograph(pixels))
    write(folder / "labels.csv", "not,a,part\n")
    found = arrays(open_site(tmp_path), "c", {"image": SLICE, "label": tf.string})
    assert_array_equal(found["image"], SCAN)
    assert found["label"] == [b"ill"] * 4


def test_images_on_different_scales_are_not_mixed(tmp_path, folder):
    save_dicom(folder / "1.dcm", radiograph(SCAN[0]))
    other = save_dicom(folder / "2.dcm", radiograph(SCAN[0], "MONOCHROME1"))
    with refused("row 2", "different scales"):
        images(tmp_path, SLICE)
    save(other, np.zeros([2, 2], np.uint8), format="PNG")
    other.rename(folder / "2.png")
    with refused("row 2", "different scales"):
        images(tmp_path, SLICE)


def with_header(**fields):
    image = facing(SCAN, "RAS")
    content = image.to_bytes()
    header = nibabel.Nifti1Header(content[:348])
    for name, value in fields.items():
        header[name] = value
    return header.binaryblock + content[348:]


def with_wrong_checksum():
    content = gzip.compress(nibabel.Nifti1Image(np.tile(SCAN, 99), AFFINE).to_bytes(), 0)
    return content[:-20] + b"?" + content[-19:]


@pytest.mark.parametrize(
    "content, phrase",
    [
        (with_header(sform_code=0, qform_code=0), "left cannot be told from right"),
        (with_header(qform_code=1, srow_x=[-0.5, 0, 0, 0]), "face different ways"),
        (with_header(srow_x=0), "no extent"),
        (with_header(vox_offset=0), "damaged"),  # Its header would be read as voxels.
        (with_header(datatype=32, bitpix=64), "complex"),
        (with_header(dim=[5, 2, 5, 3, 2, 2, 1, 1]), "more than four axes"),
        (with_header()[:-1], "cut short"),
        (with_wrong_checksum(), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_nifti_that_is_wrong_or_unclear(tmp_path, folder, content, phrase):
    write(folder / "1.nii", content)
    with refused(phrase):
        images(tmp_path)


def moved(by):
    return AFFINE + np.outer([by, 0, 0, 0], [0, 0, 0, 1])


@pytest.mark.parametrize(
    "values, affine, phrase",
    [
        (LABELS[:, :, :5], AFFINE, "their shapes differ"),
        (LABELS, moved(0.25), "different places"),
        (LABELS, np.eye(4), "different places"),
        (LABELS, AFFINE @ np.diag([-1, 1, 1, 1]), "different places"),
        (LABELS, AFFINE @ np.diag([1, 1, 1.1, 1]), "different places"),
    ],
)
def test_a_mask_must_line_up_before_it_is_resized(tmp_path, values, affine, phrase):
    save_series(tmp_path / f"c/images/{SECRET}", slices())
    mask = save_nifti(tmp_path / f"c/masks/{SECRET}.nii", LABELS, affine=moved(0.001))
    spec = dict.fromkeys(PAIR, tf.TensorSpec([8, 8, 8]))
    assert len(columns(tmp_path, spec)["masks"]) == 1
    save_nifti(mask, values, affine=affine)
    with refused("row 1, column 'masks'", "do not line up", phrase):
        columns(tmp_path, spec)


def test_a_picture_is_a_mask_only_of_what_was_not_turned(tmp_path):
    spec, labels = dict.fromkeys(PAIR, SLICE), LABELS[..., 0].T
    save(tmp_path / "c/masks/1.png", labels)
    image = save_dicom(tmp_path / "c/images/1.dcm", slices()[0])
    assert_array_equal(columns(tmp_path, spec)["masks"], [labels])
    save_dicom(image, slices(codes="RAS")[0])
    with refused("only one says which way it faces"):
        columns(tmp_path, spec)
    image.unlink()
    save(tmp_path / "c/images/1.png", labels.T)
    with refused("their shapes differ"):
        columns(tmp_path, dict.fromkeys(PAIR, tf.TensorSpec([4, 4])))


def as_bytes(content):
    content.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def with_syntax(syntax, frames=(), **attributes):
    content = radiograph(np.zeros([2, 2], np.uint8), **attributes)
    content.file_meta.TransferSyntaxUID = syntax
    if frames:
        content.PixelData = encaps.encapsulate(list(frames))
    return as_bytes(content)


def large_jpeg():
    Image.new("L", (4000, 4000)).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


MANY = 2**24
BOMBS = {
    "shape.nii": (lambda: with_header(dim=[3, *[30_000] * 3, 1, 1, 1, 1]), "image_pixels"),
    "offset.nii.gz": (lambda: gzip.compress(with_header(vox_offset=2**40)), "expanded_bytes"),
    "shape.dcm": (lambda: as_bytes(radiograph(SCAN[0], NumberOfFrames=2**30)), "image_pixels"),
    "frames.dcm": (
        lambda: as_bytes(radiograph(SCAN[0, :1, :1], NumberOfFrames=MANY)),
        "expanded_bytes",
    ),
    "zeros.dcm.gz": (lambda: gzip.compress(bytes(MANY), 1), "expanded_bytes"),
    "deflated.dcm": (
        lambda: with_syntax(uid.DeflatedExplicitVRLittleEndian, EncapsulatedDocument=bytes(MANY)),
        "expanded_bytes",
    ),
    "items.dcm": (
        lambda: as_bytes(radiograph(SCAN[0], ContentSequence=[pydicom.Dataset()] * 3000)),
        "expanded_bytes",
    ),
    "runs.dcm": (
        lambda: with_syntax(
            uid.RLELossless, [b"\1\0\0\0\x40".ljust(64, b"\0") + b"\x81\0" * (MANY // 128)]
        ),
        "expanded_bytes",
    ),
    "frame.dcm": (lambda: with_syntax(uid.JPEGBaseline8Bit, [large_jpeg()]), "not DICOM"),
    "jpeg-ls.dcm": (
        lambda: with_syntax(uid.JPEGLSLossless, [b"\xff\xd8\xff\xf7\0\x0b\x08@@@@\1\1\x11\0\0"]),
        "not DICOM",
    ),
}


@pytest.mark.parametrize("name", BOMBS)
def test_limits_hold_before_anything_is_unpacked(tmp_path, folder, name):
    make, phrase = BOMBS[name]
    write(folder / name, make())
    tracemalloc.start()
    try:
        with refused(phrase):
            images(tmp_path, limit=[f"expanded_bytes={2**21}"])
        assert tracemalloc.get_traced_memory()[1] < MANY * 3 // 4
    finally:
        tracemalloc.stop()


def test_a_series_is_limited_as_a_whole(tmp_path, folder):
    save_series(folder / "1", slices())
    assert len(images(tmp_path, limit=[f"image_pixels={SCAN.size}"])) == 1
    with refused("its size is past the limit image_pixels"):
        images(tmp_path, limit=[f"image_pixels={SCAN.size - 1}"])


def test_a_worker_without_the_extra_says_what_to_install(tmp_path, folder, monkeypatch):
    save_nifti(folder / "1.nii")
    monkeypatch.delitem(sys.modules, "fedexec.data.images.nifti", raising=False)
    monkeypatch.setitem(sys.modules, "nibabel", None)
    with refused("it is NIfTI", "`imaging`", "pip install nibabel pydicom"):
        images(tmp_path)


def test_check_reads_every_file_and_names_each_bad_one(tmp_path, capsys):
    for number in range(5):
        save_series(tmp_path / f"c/images/{number}", slices()[:: 2 if number == 1 else 1])
        save_nifti(tmp_path / f"c/masks/{number}.nii", LABELS)
    write(tmp_path / "c/masks/3.nii", with_header()[:-1])
    for path in (tmp_path, tmp_path / "c"):
        assert main(["data", "check", str(path)]) == 1
        assert "--image-folders columns" in capsys.readouterr().out
    assert main(["data", "check", str(tmp_path), "--image-folders", "columns"]) == 1
    output = " ".join(capsys.readouterr().out.split())
    assert "images int16 [4, 5, 6, 1]" in output and output.endswith("3 rows, 2 problems.")
    assert "See 'c/images/1' and 'c/masks/1.nii'" in output and "See 'c/masks/3.nii'" in output


@pytest.mark.parametrize(
    "first, second",
    [
        ("scans/{}.nii", "outlines/{}.nii"),
        ("{0}/image.nii", "{0}/mask.nii"),
        ("{0}/{0}_t1.nii", "{0}/{0}_seg.nii"),
    ],
)
def test_pairs_of_scans_are_not_taken_for_classes(tmp_path, first, second):
    for name in (1, 2):
        save_nifti(tmp_path / "c/train" / first.format(name))
        save_nifti(tmp_path / "c/train" / second.format(name), LABELS)
    with refused("--image-folders columns"):
        images(tmp_path)


@pytest.mark.parametrize("names", [("image", "mask"), ("{}", "{}_mask")])
def test_a_folder_for_each_example_is_no_label(tmp_path, names):
    for number in (1, 2):
        for name, values in zip(names, (SCAN + number, LABELS)):
            case = f"{SECRET}{number}"
            save_nifti(tmp_path / f"c/train/{case}/{name.format(case)}.nii", values)
    found = columns(tmp_path, {"image": VOLUME, "mask": VOLUME})
    assert_array_equal([found["image"], found["mask"]], [[SCAN + 1, SCAN + 2], [LABELS] * 2])
    with refused("no such column"):
        columns(tmp_path, {"label": tf.string})


def test_a_clients_own_folder_is_not_one_split_if_it_may_hold_several(tmp_path):
    for folder in ("images", "masks", "val/images", "val/masks"):
        save_nifti(tmp_path / "c" / folder / "1.nii")
    with refused("no split 'train'"):
        columns(tmp_path)
