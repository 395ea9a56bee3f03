"""A site's data through its dictionary."""

import datetime
import json
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

import fedexec
from fedexec.data.request import METADATA_SERVICE, Field, Request
from fedexec.errors import facts
from tests.data.reading import SECRET, open_site, read, refused, write
from tests.data.test_formats import write_tfrecord

KEPT = Path(__file__).parent / "kept/dictionary-v1.json"
STORED = pd.DataFrame(
    {
        "Patienten-Nr": [7, 8, 7],
        "Name": [SECRET] * 3,
        "Alter": [63, 41, 64],
        "Chol mmol/l": [5.5, 0.0, 4.0],
        "Temperatur": [36.5, 37.0, None],
        "Geschlecht": ["w", "m", "w"],
        "stage": ["II", None, "I"],
        "Raucher": ["ja", "nein", None],
        "diagnosed": ["01.02.2024", "31.12.1969", None],
        "Station": ["Süd", "Nord", "Süd"],
    }
)
DAYS = (datetime.date(2024, 2, 1) - datetime.date(1970, 1, 1)).days
NUMBERS = {
    "age": [63, 41, 64],
    "cholesterol": [5.5 * 38.67, np.nan, 4 * 38.67],
    "temperature": [309.65, 310.15, np.nan],
    "smoker": [1, 0, np.nan],
    "diagnosed": [DAYS, -1, np.nan],
}
WORDS = {
    "sex": ["female", "male", "female"],
    "stage": ["II", "", "I"],
    "ward": ["Süd", "Nord", "Süd"],
    "diagnosed": ["2024-02-01", "1969-12-31", ""],
}
WRITERS = {
    "c.csv": lambda path: STORED.to_csv(path, sep=";", decimal=","),
    "c.xlsx": lambda path: STORED.to_excel(path, index=False),
    "c.parquet": STORED.to_parquet,
    "c.jsonl": lambda path: STORED.to_json(path, orient="records", lines=True),
    "c.json": lambda path: STORED.to_json(path, orient="records"),
    "c.tfrecord": lambda path: write_tfrecord(
        path, [row.dropna().to_dict() for _, row in STORED.iterrows()]
    ),
    "c.npz": lambda path: np.savez(
        path,
        **{
            name: np.array(cells.fillna("").tolist() if cells.dtype.kind == "O" else cells)
            for name, cells in STORED.items()
        },
    ),
}
records = types.SimpleNamespace(client_ids=["c"], load=lambda client_id, split: STORED)


def described(folder, text, person=None, **columns):
    """A site whose client `c` is some CSV."""
    content = {"version": 1, "columns": columns, **({"person": person} if person else {})}
    dictionary = write(folder / "dictionary.json", json.dumps(content))
    return open_site(write(folder / "data/c.csv", text).parent, dictionary=str(dictionary))


@pytest.fixture
def site(tmp_path):
    WRITERS["c.csv"](write(tmp_path / "data/c.csv", ""))
    dictionary = write(tmp_path / "dictionary.json", KEPT.read_bytes())
    return open_site(tmp_path / "data", dictionary=str(dictionary))


@pytest.mark.parametrize("name", [*WRITERS, "loader"])
def test_every_format_gives_the_studys_names_units_and_levels(tmp_path, name):
    if name == "loader":
        site = open_site(loader="tests.data.test_dictionary:records", dictionary=str(KEPT))
    else:
        WRITERS[name](tmp_path / name)
        site = open_site(tmp_path / name, dictionary=str(KEPT))
    numbers = read(site, "c", dict.fromkeys(NUMBERS, tf.float64), missing="nan")
    pd.testing.assert_frame_equal(pd.DataFrame(numbers), pd.DataFrame(NUMBERS, dtype=float))
    assert read(site, "c", dict.fromkeys(WORDS, tf.string), missing="nan") == WORDS
    assert read(site, "c", {"sex": tf.int32}, classes=["male", "female"]) == {"sex": [1, 0, 1]}
    assert len(site.people("c", None)) == 2


def test_a_file_cut_into_clients_need_not_list_their_column(tmp_path):
    STORED.to_csv(tmp_path / "all.csv")
    site = open_site(tmp_path / "all.csv", dictionary=str(KEPT), client_column="Geschlecht")
    assert read(site, "w", {"age": tf.int32}) == {"age": [63, 64]}
    with pytest.raises(fedexec.ArgumentError, match="coordinators see"):
        open_site(tmp_path / "all.csv", dictionary=str(KEPT), client_column="patienten-nr")


@pytest.mark.parametrize("column", ["Name", "Alter", "Patienten-Nr", "person"])
def test_nothing_else_can_be_read(site, column):
    with refused("dictionary has no such column"):
        read(site, "c", {column: tf.string})
    with refused("dictionary has no such column"):
        read(site, "c", {"age": tf.int32}, holdout=0.5, holdout_by=column)
    with refused("dictionary has no such column"):
        site.table("c", {column: ["a"]})


def test_metadata_images_and_arrays_are_refused(site, tmp_path):
    write(tmp_path / "data/c.json", '{"beds": 3}')
    request = Request(fields=[Field.any("beds")]).to_json()
    with refused("has a dictionary", "no metadata"):
        site.services[METADATA_SERVICE](tf.constant(request), tf.constant("c"))
    Image.new("L", (1, 1)).save(write(tmp_path / "data/scans/train/cat/1.png", ""))
    with refused("only tables"):
        read(site, "scans", {"age": tf.int32})
    np.savez(tmp_path / "data/arrays.npz", **{"Alter": np.ones([2, 3]), "Patienten-Nr": [1, 2]})
    with refused("'age'", "one value in each row"):
        read(site, "arrays", {"age": tf.TensorSpec([3])})


@pytest.mark.parametrize(
    ("entry", "cell", "phrase"),
    [
        ({"type": "category", "levels": ["a"]}, SECRET, "not one of the column's levels"),
        ({"type": "category", "levels": ["a"]}, "None", "not one of the column's levels"),
        ({"type": "boolean", "levels": {"ja": True}}, "yes", "not one of the column's levels"),
        ({"type": "boolean"}, "ja", "give the column `levels`"),
        ({"type": "number"}, SECRET, "`missing` in the site's dictionary"),
        ({"type": "number"}, "2024-05-01", "not a number"),
        ({"type": "date"}, "01/02/2024", "ambiguous"),
        ({"type": "date"}, "45000", "not a date"),
        ({"type": "date", "format": "%d.%m.%Y"}, "30.02.2024", "not a date in the `format`"),
        ({"type": "date", "format": "%Y-%d-%m"}, "2024-01-31", "not a date in the `format`"),
    ],
)
def test_a_bad_cell_is_named_as_the_study_knows_it(tmp_path, entry, cell, phrase):
    site = described(tmp_path, f"n,{SECRET}\n1,\n2,{cell}\n", v={**entry, "from": SECRET})
    with refused("row 3, column 'v'", phrase) as caught:
        read(site, "c", {"v": tf.string})
    assert repr(SECRET) in facts(caught.value).detail


@pytest.mark.parametrize(("cell", "format_"), [("1 Feb 2024", "%d %b %Y"), ("01FEB2024", "%d%b%Y")])
def test_a_format_reads_a_month_by_its_name(tmp_path, cell, format_):
    site = described(tmp_path, f"n,v\n1,{cell}\n", v={"type": "date", "format": format_})
    assert read(site, "c", {"v": tf.int32}) == {"v": [DAYS]}


def test_a_column_that_the_file_lacks_is_the_dictionarys_mistake(tmp_path):
    site = described(tmp_path, "a\n1\n", a={"type": "number"}, b={"type": "text", "from": SECRET})
    assert read(site, "c", {"a": tf.int32}) == {"a": [1]}
    with refused("column 'b'", "`from`"):
        read(site, "c", {"b": tf.string})
    with refused("`person`"):
        read(described(tmp_path, "a\n1\n", SECRET, a={"type": "number"}), "c", {"a": tf.int32})


def test_codes_match_however_a_number_is_spelled(tmp_path):
    site = described(
        tmp_path,
        "n;c\n-9,00;1.0\n-9;NA\nrefused; 2,0 \n2,5;9.0\n",
        n={"type": "number", "missing": [-9, "refused"], "scale": 2, "offset": 1},
        c={"type": "category", "levels": {"1": "a", "2": "a", "NA": "America"}, "missing": ["9"]},
    )
    frame = site.table("c", {"n": "number", "c": ["a", "America"]})
    np.testing.assert_equal(frame["n"].to_numpy(), [np.nan, np.nan, np.nan, 6])
    assert list(frame["c"].cat.categories) == ["a", "America"]
    assert list(frame["c"].cat.codes) == [0, 1, 0, -1]


def test_a_change_applies_at_once_and_a_mistake_closes_the_site(site, tmp_path):
    path, age = tmp_path / "dictionary.json", {"age": tf.int32}
    reads = [
        lambda: read(site, "c", age)["age"],
        lambda: list(site.table("c", {"age": "number"})["age"]),
    ]
    assert [each() for each in reads] == [[63, 41, 64]] * 2
    write(path, KEPT.read_text().replace('"unit": "years"', '"scale": 12'))
    assert [each() for each in reads] == [[756, 492, 768]] * 2
    for spoil in (lambda: write(path, "{"), path.unlink):
        spoil()
        for each in (*reads, lambda: site.people("c", None), site.schemas[None].columns):
            with pytest.raises(fedexec.PolicyError, match="dictionary is wrong"):
                each()
    write(path, KEPT.read_text().replace('"age"', '"years"'))
    with refused("no such column"):
        read(site, "c", age)


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ('"version": 1', '"version": 2', "version is 2"),
        ('"version": 1,', "", "must be an object"),
        ('"person"', '"persons"', "write person"),
        ('"Patienten-Nr"', "null", "person must be text"),
        ('"Alter"', '"patienten-nr"', "no study may read"),
        ('"temperature"', '"age"', "stands twice"),
        ('"temperature"', '"Age"', "same name"),
        ('"text"', '"string"', "one of number"),
        ('"scale"', '"scales"', "write scale"),
        ("38.67", '"38,67"', "scale must be a number"),
        ("38.67", "NaN", "scale must be a number"),
        ("38.67", "0", "scale must be a number other than 0, not 0"),
        ('["0"]', '"0"', "must be a list"),
        (', "levels": ["I", "II", "III"]', "", "levels must list"),
        ('"II",', '"I ",', "stands twice"),
        ('"III"]', '"III"], "missing": ["I"]', "both missing and"),
        ("true", '"true"', "true or false"),
        ("%m", "%M", "format must give"),
        ("%Y", "%y", "format must give"),
        ('"date",', '"date", "scale": 2,', "no key 'scale'"),
    ],
)
def test_a_worker_does_not_start_with_a_mistake(tmp_path, old, new, phrase):
    path = write(tmp_path / "dictionary.json", KEPT.read_text().replace(old, new))
    with pytest.raises(fedexec.ArgumentError, match=phrase):
        open_site(write(tmp_path / "c.csv", "a\n"), dictionary=str(path))


def test_the_dictionary_is_not_a_client(tmp_path):
    with pytest.raises(fedexec.ArgumentError, match="Move it out"):
        open_site(tmp_path, dictionary=str(write(tmp_path / "d.json", KEPT.read_bytes())))
