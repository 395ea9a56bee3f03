"""Tables that name images, and what a closed site makes of images."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

import fedexec
from fedexec.cli.main import main
from fedexec.data.computations import example_fields
from fedexec.data.request import Request
from harness.processes import PATIENCE
from tests.consent.sites import command
from tests.data.reading import SECRET, open_site, read, refused, write
from tests.data.scans import (
    LABELS,
    SCAN,
    VOLUME,
    arrays,
    radiograph,
    save_dicom,
    save_nifti,
    save_series,
    slices,
)
from tests.data.test_images import mask, photo, save
from tests.privacy.site import private_sum
from tests.security.sites import summed
from tests.surface.test_manual import blocks, steps

COLUMNS = {
    "age": {"type": "number"},
    "ct": {"type": "image", "from": "Scan"},
    "tumour": {"type": "mask", "from": "Outline"},
}
SPEC = {"age": tf.int32, "ct": VOLUME, "tumour": tf.TensorSpec([2, 5, 3, 1], tf.int32)}
CT = {"ct": VOLUME}


def dictionary(folder, columns=COLUMNS):
    content = {"version": 1, "person": "id", "columns": columns}
    return write(folder / "dictionary", json.dumps(content))


def write_cases(table, ids=(1, 1, 2, 3)):
    """Row n has the age n and the scan `SCAN + n`, which for odd n is DICOM."""
    rows = []
    for n, person in enumerate(ids):
        scan, outline = f"{SECRET}{n}{'' if n % 2 else '.nii.gz'}", f"outlines/{SECRET}{n}.nii"
        if n % 2:
            save_series(table.parent / scan, slices(SCAN + n))
        else:
            save_nifti(table.parent / scan, SCAN + n)
        save_nifti(table.parent / outline, LABELS, "LPS")
        rows.append({"id": person, "ward": "c", "age": n, "Scan": scan, "Outline": outline})
    pd.DataFrame(rows).to_csv(table, index=False)
    return table


def replace(table, old, new):
    write(table, table.read_text().replace(old, new))


@pytest.fixture
def table(tmp_path):
    return write_cases(tmp_path / "data/c.csv")


@pytest.fixture
def site(table, tmp_path):
    return open_site(table.parent, dictionary=dictionary(tmp_path))


@pytest.mark.parametrize(
    "file, data, flags",
    [
        ("c.csv", ".", {}),
        ("c/train.csv", ".", {}),
        ("c.csv", "c.csv", {}),
        ("all.csv", "all.csv", {"client_column": "ward"}),
        ("c.csv", ".", {"cache_bytes": 1000}),
    ],
)
def test_paths_start_beside_the_table(tmp_path, capsys, small_batches, file, data, flags):
    write_cases(tmp_path / "data" / file)
    data, described = tmp_path / "data" / data, dictionary(tmp_path)
    site = open_site(data, dictionary=described, **flags)
    assert site.catalogue().ids == ["c"]
    found = arrays(site, "c", SPEC)
    assert found["age"] == [0, 1, 2, 3]
    assert_array_equal(found["ct"], [SCAN + n for n in range(4)])
    assert_array_equal(found["tumour"], [LABELS[1::2, :, 1::2, None]] * 4)
    assert main(["data", "check", str(data), "--dictionary", str(described)]) == 0
    assert capsys.readouterr().out.endswith("1 client, 4 rows, 0 problems.\n")


def test_pictures_are_read_as_in_a_folder(tmp_path):
    save(tmp_path / "data/a b/1.png", photo(0))
    save(tmp_path / "data/2.png", mask(0))
    write(tmp_path / "data/c.csv", f"id,Scan,Outline\n1, a b\\1.png ,{tmp_path}/data/2.png\n")
    site = open_site(tmp_path / "data", dictionary=dictionary(tmp_path))
    found = arrays(site, "c", dict.fromkeys(["ct", "tumour"], tf.TensorSpec([16, 16])))
    np.testing.assert_allclose(found["ct"], [photo(0) / 255], rtol=1e-6)
    assert_array_equal(found["tumour"], [mask(0)])


@pytest.mark.slow
def test_a_path_with_accents_in_an_ascii_locale(table, tmp_path):
    (table.parent / "outlines").rename(table.parent / "Umriß")
    replace(table, "outlines", "Umriß")
    check = ["-m", "fedexec", "data", "check", table, "--dictionary", dictionary(tmp_path)]
    locale = {**os.environ, "LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    output = subprocess.check_output([sys.executable, *check], env=locale, timeout=PATIENCE)
    assert output.endswith(b"4 rows, 0 problems.\n")


@pytest.mark.parametrize("on_disk, typed", [("e\u0301", "\xe9"), ("\xe9", "e\u0301")])
def test_an_accent_may_be_a_character_of_its_own(site, table, on_disk, typed):
    (table.parent / f"{SECRET}0.nii.gz").rename(table.parent / f"{on_disk}.nii.gz")
    replace(table, f"{SECRET}0.nii.gz", f"{typed}.nii.gz")
    assert_array_equal(arrays(site, "c", CT)["ct"][0], SCAN)


@pytest.mark.parametrize("gap", ["", "NA"])
def test_a_missing_path_is_a_missing_value(site, table, gap):
    replace(table, f"outlines/{SECRET}1.nii", gap)
    with refused("row 3, column 'tumour'", "missing"):
        arrays(site, "c", SPEC)
    found = arrays(site, "c", SPEC, missing="drop")
    assert found["age"] == [0, 2, 3]
    assert_array_equal(found["ct"], [SCAN, SCAN + 2, SCAN + 3])


@pytest.mark.parametrize(
    "path, phrase",
    [
        ("../data-2/1.nii", "leads out"),
        ("{outside}/1.nii", "leads out"),
        ("link.nii", "leads out"),
        ("linked/1.nii", "leads out"),
        ("series", "leads out"),
        (f"{SECRET}.nii", "no such file"),
        ("pipe.nii", "not a regular file"),
        ("outlines", "one series and nothing else"),
        ("c.csv", "not a PNG"),
    ],
)
def test_a_path_that_names_no_image_of_the_site(site, table, tmp_path, path, phrase):
    outside = save_nifti(tmp_path / "data-2/1.nii").parent
    (table.parent / "link.nii").symlink_to(outside / "1.nii")
    (table.parent / "linked").symlink_to(outside)
    (table.parent / "series").mkdir()
    (table.parent / "series/1").symlink_to(save_dicom(outside / "1", radiograph(SCAN[0])))
    os.mkfifo(table.parent / "pipe.nii")
    replace(table, f"{SECRET}2.nii.gz", path.format(outside=outside))
    with refused("file 'c.csv', row 4, column 'ct'", phrase):
        arrays(site, "c", CT)


def test_a_path_is_never_a_value(site, table, tmp_path):
    for attempt in (
        lambda: read(site, "c", {"ct": tf.string}),
        lambda: read(site, "c", {"age": tf.int32}, holdout=0.5, holdout_by="ct"),
        lambda: site.table("c", {"ct": ["a"]}),
        lambda: site.readable_table("c", {"ct": "number"}),
    ):
        with refused("'ct'", "stay at the site"):
            attempt()
    with pytest.raises(fedexec.ArgumentError, match="--client-column holds paths"):
        open_site(table, dictionary=dictionary(tmp_path), client_column="scan")
    twice = dictionary(tmp_path, {**COLUMNS, "name": {"type": "text", "from": "scan"}})
    with pytest.raises(fedexec.ArgumentError, match="another column too"):
        open_site(table, dictionary=twice)


def test_a_draft_knows_paths_and_a_schema_shows_none(tmp_path, capsys):
    table = write(tmp_path / "c.csv", "age,ct,ct_mask\n" + f"1,{SECRET}.dcm,{SECRET}.png\n" * 9)
    assert [column.name for column in open_site(table).schemas[None].columns()] == ["age"]
    with refused("type image or mask"):
        arrays(open_site(table), "c", CT)
    main(["data", "check", str(table), "--write-dictionary", str(tmp_path / "draft")])
    drafted = json.loads((tmp_path / "draft").read_text())["columns"]
    assert [column["type"] for column in drafted.values()] == ["number", "image", "mask"]


def test_a_schemas_error_names_no_image(tmp_path):
    save_nifti(tmp_path / f"c/{SECRET}.nii")
    with refused("no split 'train'"):
        open_site(tmp_path).schemas[None].columns()


def test_images_are_no_split_and_their_folder_can_become_a_client(site, table):
    write_cases(table.parent / "d/train.csv")
    with refused("has no split 'outlines'"):
        arrays(site, "d", CT, split="outlines")
    assert site.catalogue().ids == ["c", "d"]
    write_cases(table.parent / "outlines/train.csv")
    assert site.catalogue().ids == ["c", "d", "outlines"]


def test_a_changed_image_is_served_at_once(site, table):
    assert_array_equal(arrays(site, "c", CT)["ct"][:2], [SCAN, SCAN + 1])
    save_nifti(table.parent / f"{SECRET}0.nii.gz", SCAN + 7)
    assert_array_equal(arrays(site, "c", CT)["ct"][:2], [SCAN + 7, SCAN + 1])
    series = save_series(table.parent / f"{SECRET}1", slices(SCAN + 8))
    assert_array_equal(arrays(site, "c", CT)["ct"][:2], [SCAN + 7, SCAN + 8])
    save_dicom(series / "again", slices()[0])
    with refused("at one place"):
        arrays(site, "c", CT)


def test_people_and_holdouts_are_those_of_the_table(tmp_path):
    table = write_cases(tmp_path / "data/c.csv", ids=[1, 2, 3, 4, 5, 6] * 2)
    site = open_site(table, dictionary=dictionary(tmp_path))
    held = {"holdout": 0.5, "split": "test"}
    ages = read(site, "c", {"age": tf.int32}, **held)["age"]
    assert 0 < len(ages) < 12 and {(age + 6) % 12 for age in ages} == set(ages)
    assert_array_equal(arrays(site, "c", CT, **held)["ct"], [SCAN + age for age in ages])
    request = Request(fields=example_fields(CT, None, None)[1], **held)
    assert len(site.people("c", request)) == len(ages) // 2
    write(table.parent / f"{SECRET}0.nii.gz", "broken")
    assert list(site.table("c", {"age": "number"}).age) == list(range(12))
    for columns in (COLUMNS, {"ct": COLUMNS["ct"]}):
        site = open_site(table, dictionary=dictionary(tmp_path, columns))
        assert len(site.people("c", None)) == 6 and len(site.readable_table("c", {})) == 12


def test_in_a_private_sum_a_broken_image_costs_its_own_row(tmp_path, small_batches):
    for n in range(12):
        save_nifti(tmp_path / f"c/train/ill/{n:02}.nii", SCAN + n)
    site, fields = open_site(tmp_path), example_fields({"image": VOLUME}, None, None)[1]

    def held_out():
        rows = site.readable_examples("c", Request(fields=fields, holdout=0.5, split="test"))
        return dict(zip(rows.fields[0].data[:: SCAN.size] - SCAN.flat[0], rows.people))

    before = held_out()
    first = int(min(before))
    write(tmp_path / f"c/train/ill/{first:02}.nii", "broken")
    del before[first]
    assert before and held_out() == before


def test_the_manual(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ((code, shown),) = steps("docs/images.md")
    exec(code, {})
    assert capsys.readouterr().out == shown
    table = write(tmp_path / "data/cases.csv", *blocks("docs/images.md", "csv"))
    for row in pd.read_csv(table).itertuples():
        save_series(table.parent / row.CT, slices())
        save_nifti(table.parent / row.Outline, LABELS)
    site = open_site(table, dictionary=write(tmp_path / "d", *blocks("docs/images.md", "json")))
    assert arrays(site, "cases", SPEC)["age"] == [63, 64]


def test_a_closed_site_serves_images_and_lets_no_header_or_name_out(tmp_path):
    table = write_cases(tmp_path / "data/c.csv", ids=[1, 2, 3, 4, 5, 5])
    write(table.with_name("few.csv"), table.read_text().replace("\n1,", "\n2,"))
    write(table.with_name("bad.csv"), table.read_text().replace(f"{SECRET}0.nii.gz", "bad.dcm"))
    bad = save_dicom(table.with_name("bad.dcm"), radiograph(SCAN[0], RescaleSlope="123456"))
    write(bad, bad.read_bytes().replace(b"123456", SECRET.encode()))
    examples = fedexec.client_dataset({"ct": tf.TensorSpec([4, 5, 6, 1]), "tumour": VOLUME})

    def corners(rows):
        return rows.reduce(0.0, lambda total, row: total + row["ct"][0, 0, 0, 0] - SCAN.flat[0])

    total = summed(lambda client_id: corners(examples(client_id)))
    private = private_sum(fedexec.Privacy(100, 0), corners, examples)
    flags = {"unrestricted": False, "share_errors": False, "dictionary": dictionary(tmp_path)}
    with (
        fedexec.LocalCluster([table.parent], **flags) as cluster,
        fedexec.connect(cluster.addresses, timeout=PATIENCE) as federation,
    ):
        state = ("--state-dir", cluster.workers[0].state_dir)
        assert list(federation.client_ids) == ["bad", "c", "few"]
        assert list(federation.schema()["type"]) == ["number", "image", "mask"]
        cohort = fedexec.stats.Cohort(["c"])
        proposal = federation.propose([total, private, cohort], title="Scans")
        assert "tumour" in command("review", "show", proposal.id, *state).out
        assert command("review", "approve", proposal.id, *state).code == 0
        assert total(["c"]) == 15
        assert list(cohort.describe().index) == ["age"]
        with pytest.raises(fedexec.PolicyError, match="min_people"):
            total(["few"])
        with pytest.raises(fedexec.DataError, match="row 2, column 'ct'") as caught:
            total(["bad"])
        assert SECRET not in str(caught.value) and "bad.dcm" not in str(caught.value)
        with open(cluster.workers[0].log_path) as log:
            assert SECRET in log.read()
        assert private(["c", "bad"]) == pytest.approx(30, abs=0.01)
