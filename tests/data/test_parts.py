"""Tables that are folders of parts."""

import pandas as pd
import pytest
import tensorflow as tf

from fedexec.cli.main import main
from tests.data.reading import SECRET, open_site, read, refused, write

V = {"v": tf.int32}
SAVE = {
    "snappy.parquet": pd.DataFrame.to_parquet,
    "csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "json": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}


def write_parts(folder, extension="snappy.parquet"):
    write(folder / "_SUCCESS", "")
    write(folder / "_common_metadata", "x")
    write(folder / ".part-0.crc", "x")
    for number in (0, 2, 10):
        SAVE[extension](pd.DataFrame({"v": [number]}), folder / f"part-{number}.{extension}")


@pytest.mark.parametrize("extension", SAVE)
def test_parts_are_read_in_order_wherever_they_lie(tmp_path, extension):
    for folder in ("ada/train", "bo/train.parquet", "cy.parquet", "eve"):
        write_parts(tmp_path / folder, extension)
    pd.DataFrame({"v": [0, 2, 10]}).to_parquet(tmp_path / "di.snappy.parquet")
    write(tmp_path / "fay.data/train.csv", "v\n0\n2\n10\n")
    site = open_site(tmp_path)
    found = {client: read(site, client, V)["v"] for client in site.catalogue().ids}
    assert found == dict.fromkeys(["ada", "bo", "cy", "di", "eve", "fay.data"], [0, 2, 10])
    (tmp_path / f"cy.parquet/part-2.{extension}").unlink()
    assert read(site, "cy", V) == {"v": [0, 10]}


def test_partitions_are_columns_and_can_cut_the_table(tmp_path):
    table, out = tmp_path / "site/all.parquet", tmp_path / "out"
    table.parent.mkdir()
    frame = pd.DataFrame({"v": [1, 2, 3], "ward": ["a/b c", "a/b c", "007"], "id": [1, 1, 2]})
    frame.to_parquet(table, partition_cols=["ward", "id"])
    found = read(open_site(table.parent), "all", {**V, "ward": tf.string})
    assert found == {"v": [3, 1, 2], "ward": ["007", "a/b c", "a/b c"]}
    assert read(open_site(table.parent), "all", {"id": tf.int32}) == {"id": [2, 1, 1]}
    assert read(open_site(table, client_column="ward"), "a/b c", V) == {"v": [1, 2]}
    flags = ["--out", str(out), "--sites", "1", "--client-column", "id"]
    assert main(["data", "split", str(table), *flags]) == 0
    assert read(open_site(out / "site-1"), "2", V) == {"v": [3]}


def test_a_key_that_a_part_lacks_is_missing(tmp_path):
    write(tmp_path / "c/train/part-0.json", '{"w": 1}\n')
    write(tmp_path / "c/train/part-1.json", '{"v": 2}\n')
    assert read(open_site(tmp_path), "c", V, missing="drop") == {"v": [2]}


@pytest.mark.parametrize(
    "name, content, phrase",
    [
        ("_delta_log/0.json", "{}", "deleted rows"),
        ("_temporary/0/x", "", "not finished"),
        ("part-1.jsonl", '{"v": 1}', "several formats"),
        ("part-1.bin", "", "neither an image nor a table"),
        ("part-1.orc", "", "which is ORC"),
        ("part-1.csv", "v,w\n1,2\n", "columns differ"),
        ("part-1.csv", "v\nx\n", "file 'c/train/part-1.csv', row 2"),
        (f"{SECRET}/1.txt", "v\n1\n", "not a partition"),
    ],
)
def test_a_folder_that_is_not_one_whole_table_is_refused(tmp_path, name, content, phrase):
    write(tmp_path / "c/train/part-0.csv", "v\n1\n")
    write(tmp_path / "c/train" / name, content)
    with refused(phrase):
        read(open_site(tmp_path), "c", V)
