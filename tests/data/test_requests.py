"""The options of `client_dataset`."""

import json
from fractions import Fraction

import numpy as np
import pytest
import tensorflow as tf

import fedexec
from fedexec.data.computations import example_fields
from fedexec.data.request import DATASET_SERVICE, Request
from tests.data.reading import SECRET, dataset, open_site, read, read_file, refused, write

V = {"v": tf.int32}


def test_columns_rename_and_make_vectors(tmp_path):
    path = write(tmp_path / "c.csv", "a,b,c\n1,2,3\n4,NA,6\n")
    spec, columns = {"y": tf.int32, "x": tf.TensorSpec([2])}, {"x": ["c", "b"], "y": "a"}
    assert read_file(path, spec, columns=columns, missing="drop") == {"y": [1], "x": [[3, 2]]}
    with refused("row 3, column 'b'"):
        read_file(path, spec, columns=columns)


def test_the_parts_of_a_tuple_are_x_and_y(tmp_path):
    site = open_site(write(tmp_path / "c.csv", "y,x\n1,2.5\n"))
    assert list(dataset(site, "c", (tf.float32, tf.int32)).as_numpy_iterator()) == [(2.5, 1)]


def test_classes_number_the_label_and_leave_other_integers_alone(tmp_path):
    path = write(tmp_path / "c.csv", "age,kind\n7,none\n0, mild\n1,NA\n")
    spec, classes = {"age": tf.int32, "kind": tf.int32}, ["severe", "mild", "none"]
    assert read_file(path, spec, classes=classes, missing="drop") == {"age": [7, 0], "kind": [2, 1]}
    with refused("row 3, column 'kind'", "not one of `classes`"):
        read_file(write(path, f"age,kind\n1,mild\n2,{SECRET}\n"), spec, classes=classes)


def test_classes_that_are_numbers(tmp_path):
    path = write(tmp_path / "c.csv", "y\n7\n3.0\n")
    assert read_file(path, {"y": tf.int32}, classes=[3, 5, 7]) == {"y": [2, 0]}


def test_holdout_is_complementary_and_fixed_by_seed_client_and_row(tmp_path):
    rows = "v\n" + "".join(f"{n}\n" for n in range(1000))
    write(tmp_path / "ada.csv", rows)
    write(tmp_path / "bo.csv", rows)
    site = open_site(tmp_path)

    def part(client="ada", split="test", **options):
        return read(site, client, V, split=split, holdout=0.34, **options)["v"]

    test = part()
    assert sorted(test + part(split="train")) == list(range(1000))
    assert test == sorted(test) and 290 < len(test) < 390
    assert 130 < sum(n < 500 for n in test) < 210
    assert part("bo") != test and part(seed=1) != test
    # Neither a dropped row nor a new one moves any other to the other side.
    write(tmp_path / "ada.csv", rows.replace("\n0\n", "\nNA\n") + "1000\n")
    assert set(part(missing="drop")) - {1000} == set(test) - {0}


@pytest.mark.parametrize(
    "spec, options, phrase",
    [
        ("x", {}, "element_spec must"),
        ({"v": tf.complex64}, {}, "complex64"),
        ({"v": tf.TensorSpec(None)}, {}, "known rank"),
        (V, {"missing": "zero"}, "missing must"),
        (V, {"holdout": 34}, "between 0 and 1"),
        (V, {"holdout": 0.2, "split": "valid"}, "holdout makes"),
        (V, {"split": ""}, "split must"),
        (V, {"seed": 0.5}, "seed must"),
        (V, {"seed": True}, "seed must be a whole number, not True"),
        (V, {"missing": np.array("drop")}, "missing must be 'error', 'drop' or 'nan'"),
        (V, {"columns": {"v": 3}}, "In the field 'v', columns must be a column's name"),
        (V, {"seed": np.True_}, "seed must"),
        (V, {"missing": np.array(["drop", "nan"])}, "missing must"),
        (V, {"missing": tf.constant("drop")}, "missing must"),
        (V, {"holdout": True}, "between 0 and 1"),
        (V, {"holdout": np.array([0.1, 0.2]), "holdout_by": "id"}, "between 0 and 1"),
        (V, {"holdout": 0.2, "holdout_by": ""}, "names one column"),
        (V, {"columns": {"w": "a"}}, "columns must"),
        (V, {"columns": {"v": ["a", "b"]}}, "do not fill"),
        (V, {"classes": {"a", "b"}}, "in order"),
        (V, {"classes": ["a", "a"]}, "once"),
        ({"v": tf.float32}, {"classes": ["a"]}, "integer field"),
    ],
)
def test_bad_arguments_are_refused_before_any_worker_is_asked(spec, options, phrase):
    with pytest.raises(fedexec.ArgumentError, match=phrase):
        fedexec.client_dataset(spec, **options)


@pytest.mark.parametrize("holdout", [0.25, Fraction(1, 4), np.float32(0.25)])
def test_a_requests_text_stays_as_fingerprints_know_it(holdout):
    _, fields = example_fields({"é": tf.TensorSpec([None, 2], tf.int8)}, None, np.array(["a"]))
    request = Request(fields=fields, missing=np.str_("drop"), holdout=holdout, seed=np.int8(3))
    text = (
        r'{"fields": [{"name": "\u00e9", "dtype": "int8", "shape": [null, 2], "columns": '
        r'["\u00e9"], "classes": ["a"], "numbers_too": false}], "split": "train", '
        '"missing": "drop", "holdout": 0.25, "seed": 3'
    )
    assert request.to_json() == text + "}"
    assert request.replace(holdout_by="id").to_json() == text + ', "holdout_by": "id"}'


@pytest.mark.parametrize("settings", ["{", "[]", json.dumps({"fields": [{"name": "v"}]})])
def test_a_malformed_request_is_refused(tmp_path, settings):
    with pytest.raises(fedexec.ArgumentError, match="does not understand"):
        open_site(tmp_path).services[DATASET_SERVICE](tf.constant(settings), tf.constant("c"))


def test_a_datasets_method_on_the_computation_says_where_it_belongs():
    examples = fedexec.client_dataset({"x": tf.TensorSpec([])})
    with pytest.raises(AttributeError, match=r"examples\(client_id\)\.batch\(\.\.\.\)"):
        examples.batch(2)
    assert not hasattr(examples, "_variant_tensor")
