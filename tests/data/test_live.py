"""Caching, streaming, and files that change."""

import itertools
import os
import time
import weakref
from unittest import mock

import pytest
import tensorflow as tf

import fedexec
from fedexec.data import consistent_read
from fedexec.data.readers import delimited
from tests.data.reading import SECRET, dataset, open_site, read, refused, write

V = {"v": tf.int32}
CUT = "ward,v\n007,1\n7,2\n Zürich ,3\n007,4\nNA,5\n"


def numbers(count):
    return "v\n" + "".join(f"{n}\n" for n in range(count))


@pytest.fixture
def parses(monkeypatch):
    """Lists the files that are parsed. Its `meanwhile` runs after each one's first batch."""

    class Parses(list):
        def meanwhile(self):
            pass

    def counted(path, *arguments, read=delimited.read):
        seen.append(path.name)
        batches = read(path, *arguments)
        yield next(batches)
        seen.meanwhile()
        yield from batches

    seen = Parses()
    monkeypatch.setattr(delimited, "read", counted)
    return seen


def test_changes_show_at_the_next_call_and_nothing_else_is_parsed_again(tmp_path, parses):
    path = write(tmp_path / "ada.csv", "v\n1\n")
    site = open_site(tmp_path)
    before, times = site.catalogue(), path.stat()
    assert read(site, "ada", V) == read(site, "ada", V) == {"v": [1]}
    write(tmp_path / "bo.csv", "v\n5\n")
    assert site.catalogue().ids == ["ada", "bo"] and site.catalogue().version != before.version
    assert read(site, "ada", V) == {"v": [1]}
    assert parses == ["ada.csv"]
    # The same size and the same time, as after `cp -p`.
    os.utime(write(path, "v\n2\n"), ns=(times.st_atime_ns, times.st_mtime_ns))
    assert read(site, "ada", V) == {"v": [2]}
    path.unlink()
    with pytest.raises(fedexec.UnknownClientError):
        read(site, "ada", V)


def test_a_file_that_changes_while_it_is_read_is_read_again(tmp_path, parses, small_batches):
    path = write(tmp_path / "ada.csv", numbers(400))
    parses.meanwhile = lambda: len(parses) == 1 and write(path, "v\n" + "7\n" * 900)
    assert read(open_site(tmp_path), "ada", V) == {"v": [7] * 900}


def test_a_file_that_keeps_changing_is_refused(tmp_path, parses):
    path = write(tmp_path / "ada.csv", numbers(1))
    parses.meanwhile = lambda: write(path, numbers(len(parses) + 1))
    with refused("file 'ada.csv'", "changed while"):
        read(open_site(tmp_path), "ada", V)


@pytest.mark.parametrize("flags", [{}, {"client_column": "ward"}])
def test_a_writer_that_pauses_is_waited_for(tmp_path, monkeypatch, flags):
    path = write(tmp_path / "ada.csv", "ward,v\nada,0\n")
    site = open_site(path, **flags)
    monkeypatch.setattr(consistent_read, "_PAUSE_SECONDS", 100)
    with open(path, "wb", buffering=0) as file:
        # Nothing at all happens while the reader merely lets the clock tick.
        steps = [lambda: None, lambda: None, lambda: file.write(b"ada,2\n"), file.close]
        monkeypatch.setattr(consistent_read, "time", mock.Mock(wraps=time))
        consistent_read.time.sleep = lambda seconds: steps and steps.pop(0)()
        file.write(b"ward,v\nada,1\n")
        assert read(site, "ada", V) == {"v": [1, 2]}


def test_a_file_that_is_left_open_is_read_after_a_pause(tmp_path, monkeypatch):
    monkeypatch.setattr(consistent_read, "_PAUSE_SECONDS", 0.1)
    with open(tmp_path / "ada.csv", "wb", buffering=0) as file:
        file.write(b"v\n1\n")
        assert read(open_site(tmp_path), "ada", V) == {"v": [1]}


def test_the_cache_forgets_the_least_recent_client_at_its_bound(tmp_path, parses):
    for name in "abcd":
        write(tmp_path / f"{name}.csv", numbers(20_000))  # 80,000 bytes as int32.
    site = open_site(tmp_path, cache_bytes=300_000)
    for name in "abcadab":
        dataset(site, name, V)
    assert [name[0] for name in parses] == list("abcdb")


def test_a_client_beyond_the_bound_is_streamed_with_the_same_examples(tmp_path, small_batches):
    rows = [f"{n if n % 7 else 'NA'},é{n},{' '.join('1' * (n % 3 + 1))}\n" for n in range(300)]
    write(tmp_path / "ada.csv", "v,t,w\n" + "".join(rows))
    spec = {**V, "t": tf.string, "w": tf.TensorSpec([None])}
    options = {"missing": "drop", "holdout": 0.3}
    small, large = open_site(tmp_path, cache_bytes=1000), open_site(tmp_path)
    assert dataset(small, "ada", spec, **options).cardinality() == tf.data.UNKNOWN_CARDINALITY
    assert dataset(large, "ada", spec, **options).cardinality() > 150
    assert read(small, "ada", spec, **options) == read(large, "ada", spec, **options)


def test_a_stream_reports_a_late_bad_cell(tmp_path, small_batches):
    write(tmp_path / "ada.csv", numbers(500) + SECRET)
    with refused("client 'ada', file 'ada.csv', row 502, column 'v'"):
        read(open_site(tmp_path, cache_bytes=100), "ada", V)


def test_a_stream_refuses_a_file_that_changes_under_it(tmp_path, parses, small_batches):
    path = write(tmp_path / "ada.csv", numbers(500))
    parses.meanwhile = lambda: write(path, numbers(300))
    with refused("changed while"):
        read(open_site(tmp_path, cache_bytes=100), "ada", V)


@pytest.mark.parametrize("cache_bytes", [2**20, 50], ids=["kept", "too large to keep"])
def test_a_column_cuts_a_file_into_clients(tmp_path, cache_bytes):
    path = write(tmp_path / "all.csv", CUT)
    site = open_site(path, client_column="Ward", cache_bytes=cache_bytes)
    found = {client: read(site, client, V)["v"] for client in site.catalogue().ids}
    assert found == {"007": [1, 4], "7": [2], "NA": [5], "Zürich": [3]}


def test_a_cut_file_is_parsed_once_for_each_change(tmp_path, parses, small_batches):
    rows = "".join(f"{n % 3},{n}\n" for n in range(600))
    path = write(tmp_path / "all.csv", "ward,v\n" + rows)
    site = open_site(path, client_column="ward")
    for client, spec in itertools.product(range(3), [V, {"v": tf.float32}]):
        assert read(site, str(client), spec)["v"] == list(range(client, 600, 3))
    assert len(parses) == 1
    old_rows = weakref.ref(site.tables.files[0]._contents)
    write(path, "ward,v\n0,8\nnew,9\n")
    assert site.catalogue().ids == ["0", "new"]
    assert read(site, "0", V) == {"v": [8]}
    assert len(parses) == 2
    assert old_rows() is None


def test_a_bad_cell_in_a_cut_file_harms_only_its_client(tmp_path):
    site = open_site(write(tmp_path / "all.csv", f"{CUT}7,{SECRET}\n"), client_column="ward")
    with refused("client '7', file 'all.csv', row 7, column 'v'"):
        read(site, "7", V)
    assert read(site, "007", V) == {"v": [1, 4]}


def test_a_cut_file_that_breaks_keeps_its_clients_and_serves_no_old_rows(tmp_path):
    path = write(tmp_path / "all.csv", CUT)
    site = open_site(path, client_column="ward")
    assert read(site, "7", V) == {"v": [2]}
    write(path, f"{CUT},6\n")
    assert "7" in site.catalogue().ids
    with refused("row 7, column 'ward'", "ID is missing"):
        read(site, "7", V)
    with refused("row 7, column 'ward'"):
        open_site(path, client_column="ward")
    write(path, f"{CUT}7,6\n")
    assert read(site, "7", V) == {"v": [2, 6]}


def test_cutting_json_lines_whose_keys_change(tmp_path, small_batches):
    lines = ['{"id": 1}'] * 99 + ['{"id": 2, "v": 5}', '{"id": 1, "v": 6}']
    site = open_site(write(tmp_path / "all.jsonl", "\n".join(lines)), client_column="id")
    assert read(site, "1", V, missing="drop") == {"v": [6]}
