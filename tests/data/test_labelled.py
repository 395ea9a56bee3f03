"""The files of Stata, SPSS and SAS."""

import datetime
import sys

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import tensorflow as tf

from fedexec.cli.main import main
from fedexec.data.readers import apart, labelled, labelled_parser
from tests.data.reading import open_site, read, read_file, refused, write

FRAME = pd.DataFrame(
    {
        "sex": [1, 2, 1, 2],
        "age": [63, 999, 50.5, 40],
        "day": [datetime.date(1970, 1, day) for day in (2, 3, 4, 5)],
        "town": ["Köln", "Ulm", "", "Ulm"],
    }
)
FILES = ["c.dta", "c.sav", "c.zsav", "c.xpt"]
LABELS = {"sex": {1: "male", 2: "female"}}


@pytest.fixture(autouse=True)
def parser(request, monkeypatch):
    """Only the slow tests start a Python for each read, as a worker does."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(labelled, "_parse_apart", labelled_parser._parse)


def write_labelled(path):
    """With a code of the file's own for the second age."""
    if path.suffix == ".dta":
        frame = FRAME.assign(age=[63.0, "a", 50.5, 40.0])
        codes = {"missing_user_values": {"age": ["a"]}}
        pyreadstat.write_dta(frame, str(path), variable_value_labels=LABELS, **codes)
    elif path.suffix == ".xpt":
        pyreadstat.write_xport(FRAME.replace({"age": {999: np.nan}}), str(path))
    else:
        codes = {"missing_ranges": {"age": [{"lo": 900, "hi": 999}]}}
        packed = path.suffix == ".zsav"
        pyreadstat.write_sav(
            FRAME, str(path), variable_value_labels=LABELS, compress=packed, **codes
        )
    return path


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_numbers_dates_text_and_missing_codes(tmp_path, name):
    spec = {"sex": tf.int32, "age": tf.float32, "day": tf.int32, "town": tf.string}
    found = read_file(write_labelled(tmp_path / name), spec, missing="drop")
    assert found == {"sex": [1, 2], "age": [63, 40], "day": [1, 4], "town": ["Köln", "Ulm"]}


# 1970-02-01, as each program counts it.
DAYS = (datetime.date(1970, 2, 1) - datetime.date(1960, 1, 1)).days
SPSS_SECONDS = (datetime.date(1970, 2, 1) - datetime.date(1582, 10, 14)).days * 86400
SHOWN_AS = {
    "dta": {
        **dict.fromkeys(["%td", "%tdDD/NN/CCYY", "%-tdMonth_dd,_CCYY", "%dM_d,_CY"], DAYS),
        **dict.fromkeys(["%tc", "%tcDD.NN.CCYY_HH:MM"], DAYS * 86_400_000),
        "%9.0g": 31,
    },
    "sav": {
        **dict.fromkeys(["EDATE10", "MOYR8", "QYR8", "WKYR10", "DATETIME20"], SPSS_SECONDS),
        **dict.fromkeys(["F8.2", "TIME8"], 31),
    },
    "xport": {
        **dict.fromkeys(["DATE9.", "WORDDATE18.", "MONYY7.", "EURDFDD10.", "YYMMN6."], DAYS),
        **dict.fromkeys(["YYQZ4.", "PDJULG4.", "PDJULI4."], DAYS),
        **dict.fromkeys(["DATETIME20.", "NLDATM30.", "E8601DN10.", "E8601DZ20."], DAYS * 86400),
        **dict.fromkeys(["DTDATE9.", "DTWEEKV9.", "DTMONYY7."], DAYS * 86400),
        **dict.fromkeys(["DOLLAR12.2", "TIME8."], 31),
    },
}


@pytest.mark.parametrize("kind", SHOWN_AS)
def test_a_date_is_the_same_day_however_it_is_shown(tmp_path, kind):
    shown = {f"c{index}": each for index, each in enumerate(SHOWN_AS[kind])}
    frame = pd.DataFrame({name: [np.nan, SHOWN_AS[kind][each]] for name, each in shown.items()})
    path = tmp_path / f"c.{kind.replace('xport', 'xpt')}"
    getattr(pyreadstat, f"write_{kind}")(frame, str(path), variable_format=shown)
    found = read_file(path, dict.fromkeys(shown, tf.float64), missing="drop")
    assert {shown[name]: days for name, days in found.items()} == {f: [31] for f in shown.values()}


@pytest.mark.parametrize("kind", SHOWN_AS)
def test_a_time_of_day_is_a_fraction(tmp_path, kind):
    path = tmp_path / f"c.{kind.replace('xport', 'xpt')}"
    moments = [datetime.datetime(1969, 12, 31, 6), datetime.datetime(1970, 1, 3, 18)]
    getattr(pyreadstat, f"write_{kind}")(pd.DataFrame({"at": moments}), str(path))
    assert read_file(path, {"at": tf.float64}) == {"at": [-0.75, 2.75]}


@pytest.mark.parametrize("name", ["c.dta", "c.sav"])
def test_words_are_the_labels_and_numbers_the_codes(tmp_path, name):
    site = open_site(write_labelled(tmp_path / name))
    assert read(site, "c", {"sex": tf.string})["sex"] == ["male", "female"] * 2
    assert read(site, "c", {"sex": tf.int32}, classes=["female", "male"])["sex"] == [1, 0] * 2
    assert read(site, "c", {"sex": tf.int32}, classes=["1", "2"])["sex"] == [0, 1] * 2
    assert list(site.table("c", {"sex": ["male", "female"]})["sex"]) == ["male", "female"] * 2
    assert {c.name: c.levels or c.type for c in site.schemas[None].columns()} == {
        "sex": ["female", "male"],
        "age": "number",
        "day": "date",
        "town": "text",
    }


@pytest.mark.parametrize("levels", ['{"1": "m", "2": "f"}', '{"male": "m", "female": "f"}'])
def test_a_dictionary_maps_codes_or_labels(tmp_path, levels):
    text = f'{{"version": 1, "columns": {{"sex": {{"type": "category", "levels": {levels}}}}}}}'
    flags = {"dictionary": str(write(tmp_path / "d.json", text))}
    found = read_file(write_labelled(tmp_path / "c.sav"), {"sex": tf.string}, flags=flags)
    assert found["sex"] == ["m", "f"] * 2


def test_what_pandas_writes_for_stata(tmp_path):
    frame = pd.DataFrame({"c": pd.Categorical(["b", None, "a"]), "v": np.float32([99.9, 1, 2])})
    frame.to_stata(tmp_path / "c.dta")
    text = '{"version": 1, "columns": {"v": {"type": "number", "missing": [99.9]}}}'
    flags = {"dictionary": str(write(tmp_path / "d.json", text))}
    assert read_file(tmp_path / "c.dta", {"c": tf.string}, missing="nan") == {"c": ["b", "", "a"]}
    found = read_file(tmp_path / "c.dta", {"v": tf.int32}, flags=flags, missing="drop")
    assert found == {"v": [1, 2]}


def test_yes_is_true_whatever_its_code(tmp_path):
    pd.DataFrame({"ill": pd.Categorical(["Yes", "No"], ["Yes", "No"])}).to_stata(tmp_path / "c.dta")
    text = '{"version": 1, "columns": {"ill": {"type": "boolean"}}}'
    for flags in ({}, {"dictionary": str(write(tmp_path / "d.json", text))}):
        site = open_site(tmp_path / "c.dta", **flags)
        assert read(site, "c", {"ill": tf.bool}) == {"ill": [True, False]}
        assert list(site.table("c", {"ill": "boolean"})["ill"]) == [1, 0]


@pytest.mark.slow
def test_labels_survive_being_cut_into_clients(tmp_path):
    path = write_labelled(tmp_path / "all.sav")
    flags = ["--out", str(tmp_path / "out"), "--sites", "1", "--client-column", "sex"]
    assert main(["data", "split", str(path), *flags]) == 0
    for site in (open_site(tmp_path / "out/site-1"), open_site(path, client_column="sex")):
        assert read(site, "2", {"sex": tf.string}) == {"sex": ["female"] * 2}


def test_an_export_beside_its_original_is_refused(tmp_path):
    write_labelled(tmp_path / "c.dta")
    write(tmp_path / "c.csv", "age\n1\n")
    with refused("'c.csv' and 'c.dta' could each be meant. Keep one"):
        read(open_site(tmp_path), "c", {"age": tf.int32})


@pytest.mark.parametrize("name", [pytest.param(FILES[0], marks=pytest.mark.slow), *FILES[1:]])
def test_a_file_that_cannot_be_read_says_why(tmp_path, monkeypatch, name):
    path, spec = write_labelled(tmp_path / name), {"sex": tf.int32}
    with refused("expanded_bytes"):
        read_file(path, spec, flags={"limit": ["expanded_bytes=20"]})
    write(path, path.read_bytes()[:-50])
    with refused("cut short"):
        read_file(path, spec)
    monkeypatch.undo()
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with refused("pip install pyreadstat"):
        read_file(path, spec)


@pytest.mark.slow
def test_a_crash_of_the_parser_is_an_error(tmp_path, monkeypatch):
    no_core = "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    monkeypatch.setattr(apart, "_RUN", f"{no_core}; os.kill(os.getpid(), 11)")
    with refused("stopped its parser"):
        read_file(write_labelled(tmp_path / "c.sav"), {"sex": tf.int32})
