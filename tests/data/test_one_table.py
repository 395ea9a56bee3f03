"""A file is one table, whoever asks and whatever was asked before."""

import datetime
import itertools
import json

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from pyarrow import parquet

import fedexec
from fedexec.data import settled
from fedexec.stats.columns import settle
from tests.data.reading import open_site, read, read_file, refused, write
from tests.data.test_dictionary import described
from tests.data.test_formats import json_lines, write_workbook
from tests.data.test_limits import write_archive
from tests.data.test_on_workers import at_clients

AGE = {"age": tf.float64}
PEOPLE = [["id", "age"], [1, 50], [2, 60], [3, 70]]


def write_grid(path, rows, merged=()):
    if path.suffix == ".csv":
        pd.DataFrame(rows, dtype=object).to_csv(path, header=False, index=False)
        return path
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(path)
    return path


@pytest.fixture(params=["c.csv", "c.xlsx"])
def grid(request, tmp_path):
    return lambda rows, merged=(): write_grid(tmp_path / request.param, rows, merged)


def test_two_sheets_are_never_joined(tmp_path):
    labs = [["id", "sbp"], [3, 140], [2, 130], [1, 120]]
    path = write_workbook(tmp_path / "c.xlsx", Patients=PEOPLE, Labs=labs)
    site = open_site(path)
    for names in (["age"], ["sbp"], ["age", "sbp"]):
        with refused("2 of its sheets", "--sheet"):
            site.table("c", dict.fromkeys(names, "number"))
    site = open_site(path, sheet="labs")
    assert site.table("c", {"sbp": "number"})["sbp"].tolist() == [140, 130, 120]
    with refused("no such column"):
        site.table("c", {"age": "number", "sbp": "number"})


@pytest.mark.parametrize(
    "book",
    [
        [["variable", "meaning"], ["id", "number"], ["age", "years"]],
        [["no.", "variable", "meaning"], [1, "id", "number"], [2, "age", "years"]],
    ],
)
def test_a_code_book_is_no_second_table_in_any_order(tmp_path, book):
    path = write_workbook(tmp_path / "c.xlsx", Codes=book, Data=PEOPLE)
    for asks_schema in (False, True):
        site = open_site(path)
        if asks_schema:
            assert [column.name for column in site.schemas[None].columns()] == ["id", "age"]
        assert site.table("c", {"age": "number"})["age"].tolist() == [50, 60, 70]


def test_other_formats_with_several_tables_are_refused(tmp_path):
    write(tmp_path / "a.json", json.dumps({"data": [{"age": 1}], "labs": [{"sbp": 2}]}))
    np.savez(tmp_path / "b.npz", age=[1, 2, 3], sbp=[1, 2])
    pyreadstat.write_xport(pd.DataFrame({"age": [1.0]}), str(path := tmp_path / "c.xpt"))
    write(path, path.read_bytes() + path.read_bytes()[240:])
    for path in tmp_path.iterdir():
        with refused("several tables"):
            read_file(path, AGE)


@pytest.mark.parametrize(
    "rows, phrase",
    [
        ([*PEOPLE, [], ["id", "sbp"], [1, 120]], "another table"),
        ([*PEOPLE, *PEOPLE], "another table"),
        ([["id", "age", None, "id", "sbp"], [1, 50, None, 2, 120]], "side by side"),
    ],
)
def test_two_tables_in_one_grid_are_refused(grid, rows, phrase):
    with refused(phrase):
        read_file(grid(rows), {"id": tf.string})


def test_a_header_of_two_rows_is_read(grid):
    top = [["ID", "Age", "Pressure", None], [None, None, "sbp", "dbp"]]
    path = grid([*top, [1, 50, 120, 80], [2, 60, 130, 85]], ["A1:A2", "B1:B2", "C1:D1"])
    spec = dict.fromkeys(["id", "sbp", "dbp"], tf.int32)
    assert read_file(path, spec) == {"id": [1, 2], "sbp": [120, 130], "dbp": [80, 85]}


@pytest.mark.parametrize(
    "top, flags",
    [
        ([["ID", "Age", "Pressure", None], [None, None, 1, 2]], {}),
        (
            [["ID", "Age", "SBP", "DBP"], [None, "years", "mmHg", "mmHg"]],
            {"csv_columns": "i,age,s,d"},
        ),
        ([["ID", "Age", "SBP", "DBP"], ["-"] * 4], {"csv_columns": "i,age,s,d"}),
    ],
    ids=["visits", "units", "dashes"],
)
def test_the_second_row_of_a_header_is_never_a_person(grid, top, flags):
    path = grid([*top, [1, 50, 120, 80], [2, 60, 130, 85]])
    with refused("row 2", "--csv-header-row"):
        read_file(path, AGE, missing="drop")
    assert read_file(path, AGE, flags={"csv_header_row": 2, **flags}) == {"age": [50, 60]}


NAMED = [["name", "age"], ["ada", 50], ["bo", 60], ["cy", 70]]


@pytest.mark.parametrize(
    "rows",
    [
        [*NAMED, ["Total", 180], [], ["Source: lab"]],
        [*NAMED, ["Mean", 60]],
        [*NAMED, ["Average", 60]],
        [*NAMED, ["Total (n=3)", 180]],
        [*NAMED, ["Gesamt:", 180]],
        [*NAMED, [None, 180]],
        [*NAMED, ["All patients", 180]],
        [NAMED[0], ["Total", 180], *NAMED[1:]],
        [*NAMED[:3], ["Ward 1 Total", 110], ["cy", 70], ["di", 80]],
        [*NAMED[:3], ["Subtotal", 110], ["cy", 70], ["di", 80], ["Subtotal", 150], ["ed", 1]],
        [*PEOPLE, ["Zusammen", 180]],
        [*PEOPLE, ["Median", 61], [4, 61]],
        [*NAMED, [], ["Exported from the registry"]],
        [*NAMED, ["* corrected"]],
        [*NAMED, ["Source: lab"], ["Exported 2024-01-31"]],
        [*NAMED, ["Итого", 180]],
        [*NAMED, ["Mean age", 60]],
        [*NAMED, ["Total patients", 3]],
        [*NAMED, ["Median", 61], ["Min", 50], ["Max", 70]],
        [["age", "arm"], [50, "a"], [60, "b"], [70, "a"], [180, "Total"]],
        [*PEOPLE, ["Ward 2"], [4, 80]],
    ],
)
def test_totals_and_notes_are_not_people(grid, rows):
    with refused("would pass for a person", "--csv-all-rows"):
        open_site(path := grid(rows), name="c").table("c", {"age": "number"})
    overruled = open_site(path, name="c", csv_all_rows=True)
    assert len(overruled.table("c", {"age": "number"})) == len(list(filter(None, rows))) - 1


@pytest.mark.parametrize("last", [[None, 150_000], ["Average", 50]])
def test_nor_are_they_at_the_end_of_a_long_file(tmp_path, monkeypatch, last):
    monkeypatch.setattr("fedexec.data.batches.BATCH_BYTES", 2**13)
    rows = [NAMED[0], *([f"p{n}", 40 + n % 3 * 10] for n in range(3000)), last]
    with refused("row 3002", "totals"):
        read_file(write_grid(tmp_path / "c.csv", rows), AGE)


@pytest.mark.parametrize(
    "content",
    [
        "v,smoker,\nAnn,yes,\nBob,no,\nCy,no,moved\n",
        "v,Study arm,stage\nAnn,f,2a\n\nBob,m,1b\nCy,m,3\n",
        "v,crp,dx\nAnn,<5,V3000\nBob,60,4019\nCy,7,4280\n",
    ],
)
def test_a_person_is_not_taken_for_a_header(tmp_path, content):
    found = read_file(write(tmp_path / "c.csv", content), {"v": tf.string})
    assert found == {"v": ["Ann", "Bob", "Cy"]}


def test_no_row_is_lost_above_the_names_that_a_flag_gives(tmp_path):
    with refused("row 3", "another table"):
        path = write(tmp_path / "c.csv", "1,50\n2,60\nid,age\n3,70\n")
        read_file(path, AGE, flags={"csv_columns": "id,age"})


@pytest.mark.parametrize(
    "other",
    [
        [["stat", "north", "south", "east", "age"], ["n", 1, 1, 1, 180]],
        [["age in years"], [50], [60]],
        [["id", "test", "value"], [1, "ward", 2], [1, "age", 3]],
    ],
)
def test_no_table_is_mistaken_for_prose_or_a_code_book(tmp_path, other):
    data = [["id", "ward", "age"], [1, "north", 50], [2, "south", 60], [3, "east", 70]]
    with refused("--sheet"):
        read_file(write_workbook(tmp_path / "c.xlsx", a=data, b=other), AGE)


def test_a_record_that_has_a_list_of_its_own_is_one_row(tmp_path):
    path = write(tmp_path / "c.json", '{"age": 50, "visits": [{"age": 1}, {"age": 2}]}')
    assert read_file(path, AGE) == {"age": [50]}


@pytest.mark.parametrize("content", ["v\tcodes\n1,234\t1,2\n", "v;icd\n1.234;250.01\n"])
def test_another_column_brings_in_no_decimal_mark(tmp_path, content):
    with refused("--csv-decimal"):
        read_file(write(tmp_path / "c.csv", content), {"v": tf.float64})


def test_a_bad_cell_moves_nobody_in_a_private_sum(tmp_path):
    number = {"type": "number"}
    site = described(tmp_path, "a,b\n1,1\n2,x\n3,3\n", "row", a=number, b=number)
    people = site.table("c", {"a": "number"}).index
    assert list(site.readable_table("c", {"b": "number"}).index) == list(people[[0, 2]])


def test_parts_do_not_pool_dates_with_numbers(tmp_path):
    for number, day in enumerate([datetime.date(2024, 1, 31), 45322]):
        parquet.write_table(pa.table({"day": [day]}), write(tmp_path / f"c/part-{number}.pq", ""))
    with refused("dates at some"):
        read(open_site(tmp_path), "c", {"day": tf.float64})


@pytest.mark.parametrize(
    "rows",
    [
        [["Total", 50], ["Partial", 60], ["Subtotal", 70], ["Total", 80]],
        [["Good", 50], ["Poor", 60], ["Average", 71]],
        [["NY", 50], ["CA", 60], ["SD", 70]],
        [["AML", 50], ["CML", 70], ["ALL", 60], ["CLL", 66]],
        [["Ulnar", 50], ["Radial", 60], ["Median", 38], ["Total hip", 21]],
        [["Max", 50], ["Al", 50], ["Sam", 100]],
        [["ada", 50], ["bo", 60], [], ["cy", None]],
        [["ada", 0], ["bo", 0], ["cy", 0], [None, 0]],
    ],
)
def test_people_who_merely_resemble_them_are_read(tmp_path, rows):
    path = write_grid(tmp_path / "c.csv", [["kind", "age"], *rows])
    assert len(read_file(path, AGE, missing="nan")["age"]) == len(list(filter(None, rows)))


def test_a_total_fails_every_client_of_a_cut_file(tmp_path):
    path = write_grid(tmp_path / "all.csv", NAMED)
    site = open_site(path, client_column="name")
    write_grid(path, [*NAMED, ["Total", 180]])
    with refused("row 5", "totals"):
        read(site, "ada", AGE)
    assert site.catalogue().ids == ["ada", "bo", "cy"]


def test_a_merged_cell_is_in_every_row_that_shows_it(tmp_path):
    rows = [["Trial 7"], ["arm", "age"], ["drug", 50], [None, 60], [None, 70], ["none", 80], []]
    path = write_grid(tmp_path / "c.xlsx", rows, ["A1:B1", "A3:A5", "A6:A7", "B6:B7"])
    found = read_file(path, {"arm": tf.string, **AGE})
    assert found == {"arm": ["drug"] * 3 + ["none"], "age": [50, 60, 70, 80]}


def test_merged_cells_that_cannot_be_seen_are_refused(tmp_path):
    cell = '<table:table-cell table:number-rows-spanned="3"/>'
    write_archive(tmp_path / "c.ods", {"content.xml": cell})
    ranges = [b"\xb0\x01\x10" + np.int32(span).tobytes() for span in ([0, 0, 0, 1], [1, 3, 0, 0])]
    sheet = b"\xb1\x01\x04\x02\0\0\0" + b"".join(ranges) + b"\xb2\x01\0"
    write_archive(tmp_path / "c.xlsb", {"xl/worksheets/sheet1.bin": sheet})
    for path in tmp_path.iterdir():
        with refused("merged", ".xlsx"):
            read_file(path, AGE)


FAR = 400  # Rows between two cells, which are then in different batches.


@pytest.mark.parametrize(
    "separator, first, last, expected",
    [
        (";", "1,234", "0,5", 1.234),
        (";", "1.234", "0.5", 1.234),
        ("\t", "1.234", "0,5", None),
        (",", "1.234", '"0,5"', None),
        (",", "2024-05-01", "1.5", None),
    ],
)
def test_the_whole_file_decides_and_not_a_cells_neighbours(
    tmp_path, small_batches, separator, first, last, expected
):
    for cells in itertools.permutations([f"a{separator}{first}\n", f"b{separator}{last}\n"]):
        content = f"id{separator}v\n" + (f"z{separator}NA\n" * FAR).join(cells)
        path = write(tmp_path / "c.csv", content)
        for client, site in [("c", open_site(path)), ("a", open_site(path, client_column="id"))]:
            if expected:
                assert expected in read(site, client, {"v": tf.float64}, missing="drop")["v"]
                continue
            with refused("column 'v'"):
                read(site, client, {"v": tf.float64}, missing="drop")


def test_that_is_worked_out_once_for_each_version(tmp_path, monkeypatch):
    scans = []
    monkeypatch.setattr(settled, "_scan", lambda b, scan=settled._scan: scans.append(1) or scan(b))
    site = open_site(path := write(tmp_path / "c.csv", "v;w\n1,234;2,345\n0,5;1\n"))
    assert read(site, "c", {"v": tf.float64})["v"][0] == 1.234
    assert site.table("c", {"w": "number"})["w"].iloc[0] == 2.345
    assert len(list(site.schemas[None].columns())) == 2 and len(scans) == 1
    write(path, "v;w\n1,234;2,345\n0.5;1\n")
    with refused("--csv-decimal"):
        read(site, "c", {"v": tf.float64})


@pytest.mark.parametrize("mark, expected", [(",", [1234, 1.234]), (".", [1.234, 1234])])
def test_the_flag_settles_both_marks(tmp_path, mark, expected):
    path, flags = write(tmp_path / "c.csv", "n;v\n1;1.234\n2;1,234\n"), {"csv_decimal": mark}
    assert read_file(path, {"v": tf.float64}, flags=flags) == {"v": expected}
    with refused("not that of --csv-decimal"):
        read_file(write(path, "n;v\n1;0.5\n2;0,5\n"), {"v": tf.float64}, flags=flags)


def test_a_label_among_codes_is_refused_wherever_it_stands(tmp_path, small_batches):
    path = write(tmp_path / "c.csv", "n,kind\n" + "1,1\n" * FAR + "1,\n" * FAR + "1,ill\n")
    with refused("column 'kind'", "both numbers and"):
        read_file(path, {"n": tf.int32, "kind": tf.int32}, classes=["ill", "well"], missing="drop")


def test_a_key_is_one_column_however_a_record_spells_it(tmp_path):
    path = write(tmp_path / "c.jsonl", json_lines([{"age": 1}, {"Age": 2}, {"age": 3}]))
    assert read_file(path, AGE) == {"age": [1, 2, 3]}


def types_at(path):
    return {column.name: column.type for column in open_site(path).schemas[None].columns()}


def test_an_empty_column_has_no_type_and_a_declared_one_wins(tmp_path):
    frame = pd.DataFrame({"icd": ["4019", "4280", "V3000"], "zip": ["10115"] * 3, "seen": np.nan})
    frame.to_parquet(tmp_path / "c.parquet")
    assert types_at(tmp_path / "c.parquet") == {"icd": "text", "zip": "category", "seen": ""}
    write(tmp_path / "c.csv", "icd,n,seen\n4019,1,\n0389,2,NA\nV3000,3,\n")
    assert types_at(tmp_path / "c.csv") == {"icd": "text", "n": "number", "seen": ""}
    parquet.write_table(pa.table({"v": pa.nulls(2, pa.date32())}), tmp_path / "d.parquet")
    for kind in ("number", "date", "boolean", ["a"]):
        assert open_site(tmp_path / "d.parquet").table("d", {"v": kind})["v"].isna().all()


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    root = tmp_path_factory.mktemp("sites")
    for name in ("east", "west"):
        write(root / name / f"{name}.csv", "age\n1\n")
    cluster = fedexec.LocalCluster([root / "east", root / "west"], threads=1)
    with cluster, fedexec.connect(cluster.addresses):
        yield root


def test_a_cohort_takes_an_empty_columns_type_from_the_other_sites(sites):
    write(sites / "east/east.csv", "age,seen,sex,ill\n50,2024-01-31,f,yes\n60,2024-02-02,f,no\n")
    pd.DataFrame({"age": [70], "seen": [np.nan], "sex": ["f"], "ill": [1]}).to_csv(
        sites / "west/west.csv", index=False
    )
    kinds = {"age": "number", "seen": "date", "sex": ["f"], "ill": "boolean"}
    assert settle(["east", "west"], None) == kinds
    assert fedexec.stats.Cohort(["east", "west"]).describe().loc["age", "mean"] == 60


def test_a_new_client_has_the_columns_of_its_own_site(sites):
    write(sites / "east/new.csv", "only here\n1\n")
    assert settle(["new"], None)["only here"] == "number"


@pytest.mark.parametrize("other", ["west/west", "east/ward"])
@pytest.mark.parametrize("day", [45322, 1706659200000])
def test_a_day_is_never_pooled_with_another_count_of_days(sites, other, day):
    write(sites / "east/east.csv", "n,day\n1,2024-01-31\n")
    path, clients = write(sites / f"{other}.csv", f"n,day\n1,{day}\n"), ["east", other[5:]]
    for kind in (float, datetime.date):
        with pytest.raises(fedexec.DataError, match="date"):
            fedexec.stats.Cohort(clients, {"day": kind}).describe()
    data = fedexec.client_dataset({"day": tf.float64}, missing="drop")

    @at_clients
    @tff.tensorflow.computation(np.str_)
    def total(client):
        return data(client).reduce(np.float64(0), lambda total, row: total + row["day"])

    with pytest.raises(fedexec.DataError, match="dates at some clients"):
        total(clients)
    write(path, "n,day\n1,\n")
    assert total(clients) == [19753, 0]
