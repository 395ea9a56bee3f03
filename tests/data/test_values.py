"""A value arrives as its owner sees it, in every format."""

import datetime
import decimal
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
import tensorflow as tf
from pyarrow import parquet

import fedexec
from fedexec.cli.main import main
from fedexec.clusters.plan import plan_workers
from fedexec.data.readers import labelled, labelled_parser
from fedexec.data.request import METADATA_SERVICE, Field, Request
from fedexec.site_stats.rows import floats
from fedexec.stats.columns import _kind
from tests.data.reading import open_site, read, read_file, refused, write
from tests.data.test_dictionary import described
from tests.data.test_formats import json_lines, records, write_tfrecord, write_workbook

LEVELS = ["NA", "Süd", "2", "0.5", "None"]
KINDS = {"n": "number", "x": "number", "at": "date", "ill": "boolean", "kind": LEVELS}
SPEC = {"n": tf.int64, "x": tf.float64, "at": tf.float64, "ill": tf.float64, "kind": tf.string}


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr(labelled, "_parse_apart", labelled_parser._parse)
    monkeypatch.setattr("fedexec.data.consistent_read._TICK_SECONDS", 0)


def random_table(seed):
    random = np.random.default_rng(seed)
    size = random.integers(1, 40)
    minutes = random.integers(-(10**7), 3 * 10**7, size) * random.choice([1, 1440]) % (3 * 10**7)
    frame = pd.DataFrame(
        {
            "x": random.integers(-99_999, 99_999, size) / 10.0 ** random.integers(0, 5, size),
            "at": pd.Timestamp("1950-01-01") + pd.to_timedelta(minutes, "min"),
            "ill": random.integers(2, size=size).astype(float),
            "kind": random.choice(LEVELS, size),
        }
    )
    frame = frame.mask(random.random(frame.shape) < random.choice([0, 0.2, 0.9], 4))
    return frame.assign(n=random.integers(-(10**9), 10**9, size))


def singles(frame):
    return frame.astype({"x": np.float32})


def as_text(frame):
    return frame.assign(at=frame["at"].dt.strftime("%Y-%m-%dT%H:%M"))


def for_readstat(frame):
    return frame.astype({"kind": object, "n": float}).fillna({"kind": ""})


def with_labels(frame, path):
    codes = frame["kind"].map({level: 10.0 + n for n, level in enumerate(LEVELS)})
    labels = {"kind": dict(enumerate(LEVELS, 10))}
    pyreadstat.write_sav(frame.assign(kind=codes), str(path), variable_value_labels=labels)


def with_decimals(frame, path):
    exact = [None if np.isnan(x) else decimal.Decimal(str(x)) for x in frame["x"]]
    table = pa.Table.from_pandas(frame).set_column(0, "x", pa.array(exact, pa.decimal128(12, 5)))
    parquet.write_table(table, path, use_deprecated_int96_timestamps=True)


def as_records(frame):
    """An empty feature has no kind, as one that a record lacks."""
    rows = as_text(frame).astype(object).iterrows()
    return [dict.fromkeys(frame) | row.dropna().to_dict() for _, row in rows]


WRITERS = {
    "a.csv": lambda f, path: f.to_csv(path, index=False),
    "b.csv": lambda f, path: f.to_csv(path, sep=";", decimal=",", float_format="%.4f"),
    "c.tsv.gz": lambda f, path: f.to_csv(path, sep="\t", encoding="utf-16"),
    "d.xlsx": lambda f, path: f.to_excel(path, startrow=2, startcol=1),
    "e.parquet": lambda f, path: singles(f).astype({"ill": "boolean"}).to_parquet(path),
    "f.parquet": with_decimals,
    "g.json": lambda f, path: f.to_json(path, orient="table"),
    "h.jsonl": lambda f, path: f.to_json(path, orient="records", lines=True, date_format="iso"),
    "i.npz": lambda f, path: np.savez(
        path, **singles(f).drop(columns="kind"), kind=f["kind"].fillna("").to_numpy(str)
    ),
    "j.dta": lambda f, path: singles(for_readstat(f)).to_stata(path, version=118),
    "k.sav": with_labels,
    "l.xpt": lambda f, path: pyreadstat.write_xport(for_readstat(f), str(path)),
    "m.tfrecord": lambda f, path: write_tfrecord(path, as_records(f)),
}


@pytest.mark.parametrize("seed", range(6))
def test_a_random_table_is_the_same_in_every_format(tmp_path, seed):
    frame = random_table(seed)
    days = (frame["at"] - pd.Timestamp(0)) / pd.Timedelta(days=1)
    expected = frame.assign(at=days, kind=frame["kind"].fillna(""))[list(SPEC)]
    for name, save in WRITERS.items():
        save(frame, tmp_path / name)
    site = open_site(tmp_path)
    assert len(site.catalogue().ids) == len(WRITERS)
    for client in site.catalogue().ids:
        found = pd.DataFrame(read(site, client, SPEC, missing="nan"))
        pd.testing.assert_frame_equal(found, expected, False, check_exact=True, obj=client)
        table = site.table(client, KINDS).reset_index(drop=True)
        assert table.equals(site.readable_table(client, KINDS).reset_index(drop=True))
        table["kind"] = table["kind"].astype(object).fillna("")
        pd.testing.assert_frame_equal(table, expected, False, check_exact=True, obj=client)


@pytest.mark.slow
def test_a_random_table_has_the_same_statistics_in_every_format(tmp_path):
    frame = pd.concat(map(random_table, range(8)), ignore_index=True)
    for name, save in WRITERS.items():
        save(frame, tmp_path / name)
    columns = {"n": float, "x": float, "at": datetime.date, "ill": bool, "kind": LEVELS}
    edges = np.unique(frame["x"].dropna())[::9]
    with fedexec.LocalCluster(tmp_path) as cluster, fedexec.connect(cluster.addresses) as workers:
        tables = []
        for client in workers.client_ids:
            cohort = fedexec.stats.Cohort([client], columns, where=f"x >= {edges[1]}")
            counts = np.histogram(frame["x"][frame["x"] >= edges[1]], edges)[0]
            assert list(cohort.histogram("x", bins=edges)) == list(counts), client
            tables.append(cohort.describe(by="kind"))
    assert len(tables) == len(WRITERS)
    for table in tables:
        pd.testing.assert_frame_equal(table, tables[0], check_exact=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_narrow_float_is_the_number_that_was_typed(tmp_path, dtype):
    np.savez(tmp_path / "c.npz", v=np.array([5.7, 0.1, 2048], dtype))
    text = '{"version": 1, "columns": {"v": {"type": "number"}}}'
    for flags in ({}, {"dictionary": write(tmp_path / "d", text)}):
        site = open_site(tmp_path / "c.npz", **flags)
        assert site.table("c", {"v": "number"})["v"].tolist() == [5.7, 0.1, 2048]
        assert site.table("c", {"v": ["2048", "0.1", "5.7"]})["v"].cat.codes.tolist() == [2, 1, 0]


def test_a_date_keeps_its_time_of_day(tmp_path):
    text = "admit,out\n2024-03-01 02:00,01.03.2024 22:00\n2024-03-01 23:00,02.03.2024 01:00\n"
    out = {"type": "date", "format": "%d.%m.%Y %H:%M"}
    site = described(tmp_path, text, admit={"type": "date"}, out=out)
    stays = site.table("c", {"admit": "date", "out": "date"})
    np.testing.assert_allclose(stays["out"] - stays["admit"], [20 / 24, 2 / 24])
    assert read(site, "c", {"out": tf.string})["out"][0] == "2024-03-01 22:00:00"


def test_a_far_date_does_not_wrap_round(tmp_path):
    far = [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1)]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    parquet.write_table(pa.table({"end": far}), tmp_path / "c.parquet", **options)
    days = [(day - datetime.datetime(1970, 1, 1)).days for day in far]
    assert read_file(tmp_path / "c.parquet", {"end": tf.int32}) == {"end": days}
    assert read_file(tmp_path / "c.parquet", {"end": tf.string})["end"][0] == "9999-12-31"


def test_a_far_date_keeps_its_zone_and_can_mark_a_gap(tmp_path):
    end = pa.array([datetime.datetime(9999, 12, 31, 23)], pa.timestamp("us", "Europe/Berlin"))
    parquet.write_table(pa.table({"end": end}), tmp_path / "c.parquet")
    assert read_file(tmp_path / "c.parquet", {"end": tf.int32}) == {"end": [2_932_897]}
    with refused("is a date"):
        open_site(tmp_path / "c.parquet").table("c", {"end": "number"})
    entry = {"type": "date", "format": "%d.%m.%Y", "missing": ["31.12.9999"]}
    site = described(tmp_path, "end\n9999-12-31\n", end=entry)
    assert site.table("c", {"end": "date"})["end"].isna().all()


def test_a_formulas_result_is_what_the_sheet_shows(tmp_path):
    path = write_workbook(tmp_path / "c.xlsx", a=[["v"], [1.1 + 4.6], [99.9]])
    flags = {"csv_missing": ["99,90"]}
    assert read_file(path, {"v": tf.float64}, flags=flags, missing="drop") == {"v": [5.7]}


def test_a_code_of_one_is_not_taken_for_yes(tmp_path):
    labels, path = {"v": {1: "Nein", 2: "Ja"}}, tmp_path / "c.sav"
    pyreadstat.write_sav(pd.DataFrame({"v": [1]}), str(path), variable_value_labels=labels)
    with refused("true, false"):
        read_file(path, {"v": tf.bool})


def test_a_split_respells_only_what_would_be_in_doubt(tmp_path):
    path, out = (
        write(tmp_path / "t.csv", "ticked;v\n1,2;1.234\n2,10;n.d.\n3;n.d.\n"),
        tmp_path / "o",
    )
    flags = ["--out", str(out), "--sites", "1", "--clients", "1", "--csv-decimal", ","]
    assert main(["data", "split", str(path), *flags]) == 0
    found = read_file(out / "site-1/client-1.csv", {"ticked": tf.string, "v": tf.string})
    assert found == {"ticked": ["1,2", "2,10", "3"], "v": ["1234", "n.d.", "n.d."]}


def test_a_declared_level_outranks_a_spelling_of_a_gap(tmp_path):
    site = open_site(write(tmp_path / "c.csv", "n,v\n1,NA\n2,EU\n3,\n4,null\n"))
    found = floats(site.table("c", {"v": ["EU", "NA"]})["v"])
    np.testing.assert_equal(found, [1, 0, np.nan, np.nan])
    assert read(site, "c", {"v": tf.int32}, classes=["EU", "NA"], missing="drop") == {"v": [1, 0]}


@pytest.mark.parametrize("twins", [["250", "250.0"], ["a", "a "], ["True", "true"], [1, 1.0]])
def test_no_two_declared_levels_fall_together(tmp_path, twins):
    with pytest.raises(fedexec.ArgumentError, match="apart"):
        _kind("v", twins)
    with pytest.raises(fedexec.ArgumentError, match="apart"):
        fedexec.client_dataset({"y": tf.int32}, classes=twins)
    with pytest.raises(fedexec.ArgumentError, match="apart"):
        described(tmp_path, "v\nx\n", v={"type": "category", "levels": dict(zip("xy", twins))})


def test_levels_match_codes_or_labels_in_any_type(tmp_path):
    labels = {"v": {1: "male", 2: "female"}}
    frame = pd.DataFrame({"v": [2, 1]})
    pyreadstat.write_sav(frame, str(tmp_path / "a.sav"), variable_value_labels=labels)
    exact = pa.array(list(map(decimal.Decimal, "21")), pa.decimal128(10, 3))
    parquet.write_table(pa.table({"v": exact}), tmp_path / "b.parquet")
    site = open_site(tmp_path)
    for client, levels in [("a", ["1", "2"]), ("a", ["male", "female"]), ("b", ["1", "2"])]:
        assert site.table(client, {"v": levels})["v"].cat.codes.tolist() == [1, 0]
    assert read(site, "b", {"v": tf.string}) == {"v": ["2", "1"]}


def test_several_spellings_of_a_gap_add_up(tmp_path, capsys):
    path = write(tmp_path / "c.csv", "n,v\n1,-9\n2,-99.0\n3,5\n")
    assert main(["data", "check", str(path), "--csv-missing=-9", "--csv-missing=-99"]) == 0
    assert "c train 3 2 c.csv" in " ".join(capsys.readouterr().out.split())
    (options,) = plan_workers(path, None, {"csv_missing": ["-9", -99]}).values()
    found = read_file(
        path, {"v": tf.int32}, flags={"csv_missing": options.csv_missing}, missing="drop"
    )
    assert found == {"v": [5]}


@pytest.mark.parametrize(
    "shown, stored, expected",
    [
        ("%tm", 769, "2024-02-01"),
        ("%tq", -1, "1959-10-01"),
        ("%th", 129, "2024-07-01"),
        ("%tw", 3329, "2024-01-08"),
        # 27 leap seconds have passed by then.
        ("%tC", 23407 * 86_400_000 - 10_000 + 27_000, "2024-01-31 23:59:50"),
        ("%tC", 86_400_000, "1960-01-02"),
    ],
)
def test_statas_other_dates(tmp_path, shown, stored, expected):
    path, frame = tmp_path / "c.dta", pd.DataFrame({"v": [stored, np.nan]})
    pyreadstat.write_dta(frame, str(path), variable_format={"v": shown})
    assert read_file(path, {"v": tf.string}, missing="drop") == {"v": [expected]}


def test_a_format_of_sas_finds_its_labels_whatever_its_width(tmp_path, monkeypatch):
    """Only SAS writes its tables and catalogues, so a transport file stands in for both."""
    path = tmp_path / "c.sas7bdat"
    pyreadstat.write_xport(pd.DataFrame({"sex": ["2"]}), str(path))
    write(tmp_path / "formats.sas7bcat", path.read_bytes())

    def load(*arguments, **options):
        frame, about = pyreadstat.read_xport(*arguments, **options)
        about.variable_to_label = {"sex": "$a8"}
        return frame, about

    def load_catalogue(*arguments):
        frame, about = pyreadstat.read_xport(arguments[0])
        about.value_labels = {"$A": {"2": "female"}}
        return frame, about

    monkeypatch.setattr(pyreadstat, "read_sas7bdat", load)
    monkeypatch.setattr(pyreadstat, "read_sas7bcat", load_catalogue)
    assert read_file(path, {"sex": tf.string}) == {"sex": ["female"]}


def test_a_workbooks_long_ids_have_lost_digits(tmp_path):
    path = write_workbook(tmp_path / "c.xlsx", a=[["id", "v"], [1234567890123450, 1]])
    for attempt in (
        lambda: open_site(path, client_column="id"),
        lambda: open_site(path, person="id").people("c", None),
        lambda: read_file(path, {"v": tf.int32}, holdout=0.5, holdout_by="id"),
        lambda: read_file(path, {"id": tf.int64}),
        lambda: read_file(path, {"id": tf.string}),
    ):
        with refused("lost digits"):
            attempt()
    write_workbook(path, a=[["id"], [123456789012345], ["1234567890123456"]])
    assert open_site(path, client_column="id").catalogue().ids[1] == "1234567890123456"


@pytest.mark.parametrize("name", ["c.csv", "c.jsonl", "c.parquet"])
def test_an_infinite_cell_is_refused_or_dropped(tmp_path, name):
    table, path = {"a": [1.0, 2.0], "b": [-np.inf, 3.0]}, tmp_path / name
    if name == "c.jsonl":
        write(path, json_lines(records(table)))
    else:
        getattr(pd.DataFrame(table), f"to_{name[2:]}")(path)
    spec, columns = {"x": tf.TensorSpec([2])}, {"x": ["a", "b"]}
    for missing in ("error", "nan"):
        with refused("column 'b'", "infinite"):
            read_file(path, spec, columns=columns, missing=missing)
    assert read_file(path, spec, columns=columns, missing="drop") == {"x": [[2, 3]]}


def test_metadata_may_hold_empty_text(tmp_path):
    write(tmp_path / "c.json", json.dumps({"note": ""}))
    site = open_site(write(tmp_path / "c.csv", "v\n1\n"))
    request = Request(fields=[Field.any("note")]).to_json()
    assert site.services[METADATA_SERVICE](tf.constant(request), tf.constant("c")) == [b""]
