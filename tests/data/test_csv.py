"""CSV files as people save them."""

import gzip

import numpy as np
import pytest
import tensorflow as tf

from fedexec.errors import facts
from tests.data.reading import SECRET, open_site, read, read_file, refused, write

SPEC = {"name": tf.string, "age": tf.int32, "dose": tf.float64, "ill": tf.bool}
CLEAN = "name,age,dose,ill\nJosé,63,1.5,true\nZoë,41,0.25,false\n"
EXPECTED = {"name": ["José", "Zoë"], "age": [63, 41], "dose": [1.5, 0.25], "ill": [True, False]}
FORMS = {
    "clean": CLEAN,
    **{e: CLEAN.encode(e) for e in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")},
    "gzipped": gzip.compress(CLEAN.encode()),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "sep line": "sep=|\r\n" + CLEAN.replace(",", "|"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "quoted": '"' + CLEAN.strip().replace(",", '","').replace("\n", '"\n"') + '"\n',
    "padded": CLEAN.replace(",", ", "),
    "loose header": CLEAN.replace("name,age,dose", " Name ,AGE,Dose "),
    "title": "Ward 7, March\n\n" + CLEAN,
    "title from Excel": "Ward 7,,,\n,,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\nZ", "\n,,,\n\n  \nZ") + ",,,\n\n",
    "other columns": ",ill,dose,note,age,name\n0,true,1.5,?,63,José\n1,false,0.25,x,41,Zoë\n",
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "spelled otherwise": "name,age,dose,ill\nJosé,63.0,15e-1,YES\nZoë,+41,.25,FALSE\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_the_clean_file(tmp_path, form):
    assert read_file(write(tmp_path / "c.CSV", FORMS[form]), SPEC) == EXPECTED


@pytest.mark.parametrize(
    "encoding, word",
    [("cp1252", "Tromsø"), ("cp1250", "Dvořák"), ("cp1254", "Şahin"), ("cp932", "頭痛がします")],
)
def test_a_code_page_is_named_and_not_guessed(tmp_path, encoding, word):
    path = write(tmp_path / "c.csv", f"n,text\n1,{word}\n".encode(encoding))
    with refused("--encoding", "cp1252"):
        read_file(path, {"text": tf.string})
    assert read_file(path, {"text": tf.string}, flags={"encoding": encoding}) == {"text": [word]}


@pytest.mark.parametrize("padding", [0, 999], ids=["early", "late"])
def test_damaged_utf8_is_not_taken_for_a_code_page(tmp_path, small_batches, padding):
    content = ("t\nJosé\n" + "x\n" * padding).encode() + b"Zo\xeb\n"
    with refused("--encoding"):
        read_file(write(tmp_path / "c.csv", content), {"t": tf.string})


def test_a_byte_order_mark_outranks_the_flag(tmp_path):
    path = write(tmp_path / "c.csv", CLEAN.encode("utf-8-sig"))
    assert read_file(path, SPEC, flags={"encoding": "cp1250"}) == EXPECTED


@pytest.mark.parametrize("flag, separator", [(" ", " "), ("\\t", "\t"), ("::", "::"), ("¦", "¦")])
def test_the_separator_can_be_named(tmp_path, flag, separator):
    path = write(tmp_path / "c.csv", 'v,t\n1,"a,b"\n2,c\n'.replace(",", separator))
    found = read_file(path, {"v": tf.int32, "t": tf.string}, flags={"csv_separator": flag})
    assert found == {"v": [1, 2], "t": [f"a{separator}b", "c"]}


def test_the_header_row_can_be_named(tmp_path, small_batches):
    path = write(tmp_path / "c.csv", "1,2,3,4,5,6,7\n" * 70 + "2023;2024\n1;2\n")
    with refused("--csv-header-row"):
        read_file(path, {"2024": tf.int32})
    assert read_file(path, {"2024": tf.int32}, flags={"csv_header_row": 71}) == {"2024": [2]}
    renamed = {"csv_header_row": 71, "csv_columns": "a,b"}
    assert read_file(path, {"b": tf.int32}, flags=renamed) == {"b": [2]}
    with refused("row 99", "Correct --csv-header-row"):
        read_file(path, {"2024": tf.int32}, flags={"csv_header_row": 99})


@pytest.mark.parametrize(
    "content",
    [
        '"v"\t"w"\n"1"\t5\t1\n"2"\tNA\t2\n"3"\t7\t3\n',
        '"","v","w"\n"1",5,1\n"2",NA,2\n"3",7,3\n',
        "v,w\n5,1\n.,2\n.a,2\n7,3\n",
        "v,w\n5,1\n#DIV/0!,2\n7,3\n",
    ],
    ids=["write.table", "write.csv", "Stata", "Excel"],
)
def test_tables_as_other_programs_write_them(tmp_path, content):
    spec = {"v": tf.int32, "w": tf.int32}
    found = read_file(write(tmp_path / "c.csv", content), spec, missing="drop")
    assert found == {"v": [5, 7], "w": [1, 3]}


def test_the_columns_of_a_vector_each_have_their_own_decimal_mark(tmp_path):
    path = write(tmp_path / "c.csv", 'a,b\n"1,5","1,234"\n')
    with refused("column 'b'", "thousands"):
        read_file(path, {"x": tf.TensorSpec([2])}, columns={"x": ["a", "b"]})


@pytest.mark.parametrize(
    "content, expected",
    [
        ("n;v\n1;1,234\n2;0,5\n", [1.234, 0.5]),
        ("n;v\n1;1.234,5\n2;2 000,25\n", [1234.5, 2000.25]),
        ('n,v\n1,"1,234.5"\n2,1.234\n', [1234.5, 1.234]),
        ("v\n1,5\n2,25\n", [1.5, 2.25]),
    ],
)
def test_marks_that_the_file_makes_clear(tmp_path, content, expected):
    assert read_file(write(tmp_path / "c.csv", content), {"v": tf.float64})["v"] == expected


@pytest.mark.parametrize(
    "content, dtype, reason",
    [
        ('n,v\n1,2\n2,"1,234"\n', tf.float32, "thousands"),
        ("n;v\n1;2\n2;1,234\n", tf.float32, "thousands"),
        ("n;v\n1;2,5\n2;1.234\n", tf.float32, "thousands"),
        (f"n,v\n1,2\n2,{SECRET}\n", tf.float32, "not a number"),
        ("n,v\n1,2\n2,0x10\n", tf.int32, "not a number"),
        ("n,v\n1,2\n2,63.5\n", tf.int32, "whole number"),
        ("n,v\n1,2\n2,256\n", tf.uint8, "range of uint8"),
        ("n,v\n1,2\n2,-1\n", tf.uint64, "range of uint64"),
        ("n,v\n1,2\n2,9223372036854775808\n", tf.int64, "range of int64"),
        ("n,v\n1,2\n2,inf\n", tf.int64, "range of int64"),
        ("n,v\n1,2\n2,1e39\n", tf.float32, "range of float32"),
        ("n,v\n1,2\n2,1e999\n", tf.float64, "range of float64"),
        ("n,v\n1,1\n2,2\n", tf.bool, "true, false"),
        ("n,v\n1,2\n2,NA\n", tf.float32, "missing"),
    ],
)
def test_a_bad_cell_is_named_and_not_quoted(tmp_path, content, dtype, reason):
    write(tmp_path / "ada.csv", content)
    write(tmp_path / "bo.csv", "v\n1\n")
    site = open_site(tmp_path)
    with refused("client 'ada', file 'ada.csv', row 3, column 'v'", reason) as caught:
        read(site, "ada", {"v": dtype})
    assert caught.value.client_id == "ada"
    assert "The cell holds" in facts(caught.value).detail
    assert read(site, "bo", {"v": dtype}) == {"v": [1]}


@pytest.mark.parametrize(
    "content, phrases",
    [
        (f"n,v\n1,2\n3,4\n{SECRET},5,6\n", ["row 4", "2 cells, but has 3"]),
        (f"n,v\n1,2\n3,4\n{SECRET}\n", ["row 4", "2 cells, but has 1"]),
        (f'n,v\n1,2\n"{SECRET},4\n5,6\n', ["row 3", "quote"]),
        (f"{SECRET},1\n{SECRET},2\n", ["no such column"]),
        (f"{SECRET},1\n", ["no such column"]),
        ("a,b\nsome,words\nv,w\nmore,words\n", ["no such column"]),
        ("a,b\n1,2\n\nv,w\n3,4\n", ["row 4", "another table"]),
        ("7,5\n3,4\n", ["--csv-columns"]),
        ("v,v\n1,2\n", ["several columns"]),
        ("n,v\na,2\nb,4\nTotal,6\n", ["row 4", "totals"]),
        ("n,v,w\na,2,1\nb,4,1\nTotal,,2\n", ["row 4", "totals"]),
        ("n,v\nsome\0,1\n", ["NUL"]),
        ("", ["empty"]),
        (gzip.compress(b"v\n" + b"1\n" * 99, mtime=0)[:-9], ["cut short"]),
        (bytes(range(256)), ["not text", "--encoding"]),
    ],
)
def test_a_broken_file_is_refused(tmp_path, content, phrases):
    with refused("file 'c.csv'", *phrases):
        read_file(write(tmp_path / "c.csv", content), {"v": tf.int32})


@pytest.mark.parametrize(
    "content, expected",
    [
        ("Report, by the lab\n\nv,w\n1,2\n", ["1"]),
        ('"Ward" 7\nv,w\n1,2\n', ["1"]),
        ("Site:,North\nDate:,2024\n\nv,w\n1,2\n", ["1"]),
        ("A title\n\nv\n1\n2\n", ["1", "2"]),
        ("v,w\n\nsome,words\nmore,words\n", ["some", "more"]),
        ("v,w\n,\n?,?\n1,2\n", ["?", "1"]),
    ],
)
def test_the_header_among_rows_that_resemble_it(tmp_path, content, expected):
    assert read_file(write(tmp_path / "c.csv", content), {"v": tf.string}) == {"v": expected}


def test_missing_values(tmp_path):
    rows = ["1,,x", "2,NA,x", "3,NaN,x", "4,null,x", "5,?,x", "6,-9.0,x", "7,8,"]
    path = write(tmp_path / "c.csv", "\n".join(["n,v,unasked", *rows]))
    spec, flags = {"n": tf.int32, "v": tf.float32}, {"csv_missing": ["-9"]}
    assert read_file(path, spec, missing="drop", flags=flags) == {"n": [7], "v": [8]}
    assert read_file(path, spec, missing="drop") == {"n": [6, 7], "v": [-9, 8]}
    values = read_file(path, spec, missing="nan", flags=flags)["v"]
    np.testing.assert_array_equal(values, [np.nan] * 6 + [8])
    with refused("row 2", "holds no NaN"):
        read_file(path, {"v": tf.int32}, missing="nan")


def test_csv_columns_suit_files_with_and_without_the_header(tmp_path):
    write(tmp_path / "bare.data", "1,2\n3,4\n")
    write(tmp_path / "named.csv", "B,A\n2,1\n4,3\n")
    write(tmp_path / "wide.csv", "1,2,3\n")
    site, spec = open_site(tmp_path, csv_columns="a,b"), {"a": tf.int32, "b": tf.int32}
    assert read(site, "bare", spec) == read(site, "named", spec) == {"a": [1, 3], "b": [2, 4]}
    with refused("row 1", "more cells"):
        read(site, "wide", spec)


def test_text_and_large_integers_arrive_exactly(tmp_path):
    content = 'id,text,n\n007,"a, ""b""\r\nc",9007199254740993\nNA,,-9223372036854775808\n'
    spec = {"id": tf.string, "text": tf.string, "n": tf.int64}
    assert read_file(write(tmp_path / "c.csv", content), spec, missing="nan") == {
        "id": ["007", "NA"],
        "text": ['a, "b"\r\nc', ""],
        "n": [2**53 + 1, -(2**63)],
    }


def test_lists_in_cells(tmp_path):
    path = write(tmp_path / "c.csv", 'n,v\n1,"[1, 2, 3]"\n2,4 5\n3,[]\n')
    assert read_file(path, {"v": tf.TensorSpec([None], tf.int32)})["v"] == [[1, 2, 3], [4, 5], []]


def test_a_header_alone_is_a_client_without_examples(tmp_path):
    spec = {"v": tf.float32, "w": tf.TensorSpec([None]), "t": tf.string}
    assert read_file(write(tmp_path / "c.csv", "v,w,t\n"), spec) == {"v": [], "w": [], "t": []}


def test_rows_keep_their_numbers_across_batches(tmp_path, small_batches):
    rows = [f'{n},"line\r\nbreak"' if n % 50 else "" for n in range(2, 400)]
    content = "\r\n".join(["v,text", *rows, ""])
    values = read_file(write(tmp_path / "c.csv", content), {"v": tf.int32})["v"]
    assert values == [n for n in range(2, 400) if n % 50]
    with refused("row 400,"):
        read_file(write(tmp_path / "c.csv", content + "x,y\r\n"), {"v": tf.int32})
