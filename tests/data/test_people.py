"""Holdouts by person, and the tables and people that a site gives its own statistics."""

import hashlib
import json

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import fedexec
from fedexec.concurrency.cancellation import Cancellation, Cancelled
from fedexec.data.holdout import is_held_out
from fedexec.data.readers import formats
from fedexec.data.request import Field, Request
from tests.data.reading import open_site, read, refused, write
from tests.data.test_dictionary import described

NUMBER = {"type": "number"}
VISITS = pd.DataFrame({"id": np.arange(600) % 200, "visit": range(600)})
VISITS["who"] = VISITS["id"]


def sides(site, client="c", **options):
    spec = {"who": tf.int32}
    return [
        set(read(site, client, spec, split=split, holdout=0.3, seed=5, **options)["who"])
        for split in ("train", "test")
    ]


def splitmix(person, seed):
    """The rule, in Python's own integers."""

    def number(text):
        return int.from_bytes(hashlib.sha256(str(text).encode()).digest()[:8], "little")

    bits = (number(seed) + number(person) * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return (bits ^ bits >> 31) / 2**64


HELD = {person for person in range(200) if splitmix(person, 5) < 0.3}


@pytest.mark.parametrize("options", [{}, {"holdout_by": "id"}])
def test_a_person_keeps_their_side_whatever_else_is_there(tmp_path, small_batches, options):
    site = described(tmp_path, VISITS.to_csv(), "id", who=NUMBER)
    if options:
        site = open_site(tmp_path / "data")
    assert 45 < len(HELD) < 75
    assert sides(site, **options) == [set(range(200)) - HELD, HELD]
    others = VISITS[VISITS["id"] >= 50].astype(float).sample(frac=1, random_state=0)
    others.to_parquet(tmp_path / "data/other.parquet")
    assert sides(site, "other", **options)[1] == HELD - set(range(50))


def test_a_person_is_the_same_however_their_number_is_saved(tmp_path):
    ids = ["1018", "1018.0", "1018,0", "1,018", "1.018", "1 018", "001018", "101.8", "A1018"]
    site = described(tmp_path, "id;who\n" + "".join(f"{i};1\n" for i in ids), "id", who=NUMBER)
    assert list(site.table("c", {}).index.factorize()[0]) == [0] * 7 + [1, 2]


def test_holdout_by_may_not_part_a_persons_rows(tmp_path):
    site = described(tmp_path, VISITS.to_csv(), "id", who=NUMBER, visit=NUMBER)
    assert sides(site, holdout_by="who")[1] == HELD
    with refused("some people on both sides"):
        sides(site, holdout_by="visit")


@pytest.mark.parametrize(("cell", "phrase"), [("", "missing"), ("1.2E+19", "lost digits")])
def test_a_row_must_say_whose_it_is(tmp_path, cell, phrase):
    site = described(tmp_path, f"id,who\n1,1\n{cell},2\n", "id", who=NUMBER)
    with refused("row 3", "person's ID", phrase):
        read(site, "c", {"who": tf.int32}, missing="drop")


def test_a_gap_in_holdout_by_follows_missing(tmp_path):
    site = open_site(write(tmp_path / "c.csv", "id,who\n1,1\n,2\n"))
    with refused("row 3", "holdout_by needs a value"):
        sides(site, holdout_by="id")
    assert set.union(*sides(site, holdout_by="id", missing="drop")) == {1}


def test_only_a_request_that_uses_holdout_by_names_it():
    fields = (Field.any("a"),)
    keys = ["fields", "split", "missing", "holdout", "seed"]
    assert list(json.loads(Request(fields=fields, holdout=0.5).to_json())) == keys
    request = Request(fields=fields, holdout=0.5, holdout_by="id")
    assert Request.from_json(request.to_json().encode()) == request
    for options in ({"holdout_by": "id"}, {"holdout": 0.5, "holdout_by": ["id"]}):
        with pytest.raises(fedexec.ArgumentError, match="holdout_by"):
            fedexec.client_dataset({"a": tf.int32}, **options)


def test_people_are_those_behind_a_requests_examples(tmp_path):
    site = described(tmp_path, VISITS.to_csv(), "id", who={**NUMBER, "missing": [min(HELD)]})
    frame = site.table("c", {"who": "number"})
    assert frame.index.dtype == np.uint64
    assert set(site.people("c", None)) == set(frame.index) and frame.index.nunique() == 200
    held = frame[is_held_out(frame.index, 0.3, 5)].dropna()
    assert set(held["who"]) == HELD - {min(HELD)}
    who = Field(name="who", dtype="int32", shape=[], columns=["who"])
    request = Request(fields=[who], split="test", missing="drop", holdout=0.3, seed=5)
    assert list(site.people("c", request)) == sorted(set(held.index))


def test_without_a_person_each_row_of_each_client_is_one(tmp_path, small_batches):
    for name in "ab":
        VISITS.to_csv(tmp_path / f"{name}.csv")
    site = open_site(tmp_path)
    assert len({*site.people("a", None), *site.people("b", None)}) == 1200
    request = Request(fields=[Field.any("visit")], split="test", holdout=0.3)
    rows = read(site, "a", {"visit": tf.int32}, split="test", holdout=0.3)["visit"]
    assert set(site.people("a", request)) == set(site.table("a", {}).index[rows])


def test_a_table_needs_no_dictionary(tmp_path):
    site = open_site(write(tmp_path / "c.csv", "n,d,b,c\n1.5,1970-01-03,yes,None\n,,,NA\n2,,0,A\n"))
    frame = site.table("c", {"N": "number", "d": "date", "b": "boolean", "c": ["A", "None"]})
    gap = np.nan
    expected = {"N": [1.5, gap, 2], "d": [2, gap, gap], "b": [1, gap, 0]}
    expected["c"] = pd.Categorical(["None", None, "A"])
    pd.testing.assert_frame_equal(frame.reset_index(drop=True), pd.DataFrame(expected))
    for columns in (
        {"n": "date"},
        {"d": "number"},
        {"c": "number"},
        {"n": "boolean"},
        {"other": "number"},
    ):
        with refused(f"column {next(iter(columns))!r}"):
            site.table("c", columns)
    write(tmp_path / "c.csv", "n,c\n")
    assert site.table("c", {"n": "number", "c": ["A"]}).shape == (0, 2)


def test_a_column_is_read_once_until_its_file_changes(tmp_path, monkeypatch):
    site, asked, stored = open_site(write(tmp_path / "c.csv", "a,b\n1,2\n")), [], formats.read

    def counting(path, reader, options, fields):
        asked.append([field.name for field in fields])
        return stored(path, reader, options, fields)

    monkeypatch.setattr(formats, "read", counting)
    for names in ("a", "ab", "b", "ba"):
        frame = site.table("c", dict.fromkeys(names, "number"))
    assert asked == [["a"], ["b"]] and frame.to_numpy().tolist() == [[2, 1]]
    write(tmp_path / "c.csv", "a,b\n3,4\n")
    with Cancellation().applied() as call, pytest.raises(Cancelled):
        call.cancel()
        site.table("c", {"a": "number"})
    assert site.table("c", {"b": "number"})["b"].tolist() == [4]
