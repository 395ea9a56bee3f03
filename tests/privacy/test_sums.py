"""What a private sum is made of, on a real worker. Without noise, it can be checked exactly."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec import Privacy
from fedexec.privacy.person_graph import for_each_person
from tests.privacy.site import AMPLE, IDS, WARDS, private_sum, total_of_a, ward_rows

ROWS = ward_rows()
TOTALS = ROWS.groupby("who").a.sum()
EXACT = Privacy(1, 0)


def close_to(value):
    return pytest.approx(value, abs=1e-4)


def test_a_person_is_clipped_once_whatever_their_clients_and_the_list(site):
    summed = private_sum(EXACT)
    assert summed(WARDS) == close_to(TOTALS.clip(-1, 1).sum())
    assert summed(["west", "east", "west", "west"]) == summed(WARDS)
    assert summed(["east"]) == close_to(
        ROWS[ROWS.ward == "east"].groupby("who").a.sum().clip(-1, 1).sum()
    )


def test_all_of_a_result_is_clipped_together(site):
    def both(rows):
        return {"total": total_of_a(rows), "ones": tf.ones([2, 2], tf.float64)}

    factors = 1 / np.sqrt(TOTALS**2 + 4)
    result = private_sum(EXACT, both)(WARDS)
    assert result["total"] == close_to((TOTALS * factors).sum())
    np.testing.assert_allclose(result["ones"], np.full([2, 2], factors.sum()), 1e-5)


def failing(total):
    with tf.control_dependencies([tf.debugging.Assert(total < 0, [total])]):
        return tf.identity(total)


def with_a_gap(total):
    indices = tf.stack([0, tf.where(total < 0, 1, 2)])
    return tf.dynamic_stitch([indices], [tf.stack([total, total])])[0]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda total: tf.where(total < 0, total, np.nan),
        lambda total: tf.where(total < 0, total, np.inf),
        failing,
        with_a_gap,
    ],
)
def test_a_person_whose_run_goes_wrong_counts_as_zero(site, spoil):
    summed = private_sum(EXACT, lambda rows: spoil(total_of_a(rows)))
    assert summed(WARDS) == close_to(TOTALS.clip(-1, 0).sum())
    site.worker.process.wait_for_output(f"{(TOTALS >= 0).sum()} of {len(TOTALS)} people count as")


def test_a_variable_does_not_carry_over_between_people(site):
    def counting(rows):
        return tf.Variable(0.0).assign_add(1.0) + 0 * total_of_a(rows)

    assert private_sum(Privacy(1000, 0), counting)(WARDS) == pytest.approx(len(TOTALS), abs=0.01)


def test_sampling_takes_whole_people(site):
    def rows_and_people(rows):
        return tf.one_hot(rows.reduce(0, lambda count, _: count + 1), 12)

    summed, sizes = private_sum(Privacy(2, 0, 0.5), rows_and_people), ROWS.who.value_counts()
    draws = np.array([summed(WARDS) for _ in range(30)]).round()
    assert (draws <= np.bincount(sizes, minlength=12)).all()
    assert draws.sum() / 30 / len(sizes) == pytest.approx(0.5, abs=0.09)


def test_a_holdout_has_the_same_people_as_without_privacy(site):
    examples = fedexec.client_dataset({"a": tf.float32}, holdout=0.3, split="test")
    plain = tff.tensorflow.computation(lambda name: total_of_a(examples(name)), np.str_)
    plainly = tff.federated_computation(
        lambda i: tff.federated_sum(tff.federated_map(plain, i)), IDS
    )
    assert private_sum(Privacy(100, 0), examples=examples)(WARDS) == close_to(plainly(WARDS))


def reading(name):
    return lambda rows: total_of_a(fedexec.client_dataset({"a": tf.float32})(name))


def printing(rows):
    with tf.control_dependencies([tf.print(total := total_of_a(rows))]):
        return tf.identity(total)


def forging(rows):
    handle = tf.raw_ops.ParseTensor(serialized="", out_type=tf.resource)
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)[0] + total_of_a(rows)


@pytest.mark.parametrize(
    "function, reason",
    [
        (lambda rows: total_of_a(rows) + reading("west")(rows), "must read the site once"),
        (lambda rows: tf.strings.to_number(tf.io.read_file("east.csv")), "must read the site once"),
        (lambda rows: total_of_a(rows) + tf.random.uniform([], seed=1), "RandomUniform carries"),
        (lambda rows: tf.timestamp(), "the op Timestamp"),
        (lambda rows: tf.reshape(forging(rows), []), "the op ParseTensor"),
        (lambda rows: rows.cardinality(), "float32 or float64 tensors of fixed shapes"),
        (printing, "it prints"),
    ],
)
def test_a_graph_with_a_way_across_people_is_refused_before_it_costs(site, function, reason):
    site.rule(budget=AMPLE)
    before = site.federation.budgets().spent[0]
    with pytest.raises(fedexec.ComputationError, match=reason):
        private_sum(Privacy(1, 1), function)(WARDS)
    assert site.last_line()["fingerprint"].startswith("v1-")
    assert site.federation.budgets().spent[0] == before


def test_the_data_does_not_choose_the_label(site):
    spec = {"a": tf.float32, "b": tf.int32, "c": tf.int32}
    with pytest.raises(fedexec.ComputationError, match='Name that "label" or "y"'):
        private_sum(EXACT, examples=fedexec.client_dataset(spec, classes=["no", "yes"]))(WARDS)


def test_a_marked_graph_never_runs_for_a_client(site):
    examples = fedexec.client_dataset({"a": tf.float32})
    each = tff.tensorflow.computation(
        lambda name: for_each_person(total_of_a(examples(name)), EXACT), np.str_
    )
    gathered = tff.federated_computation(lambda ids: tff.federated_map(each, ids), IDS)
    with pytest.raises(fedexec.ComputationError, match="straight into one aggregate"):
        gathered(WARDS)
    wrapped = tff.federated_computation(lambda name: (each(name), each(name)), np.str_)
    hidden = tff.federated_computation(
        lambda i: tff.federated_sum(tff.federated_map(wrapped, i)), IDS
    )
    with pytest.raises(fedexec.FedexecError, match="straight into one aggregate"):
        hidden(WARDS)


def test_a_bad_cell_costs_its_own_row_and_raises_nothing(site):
    rows = pd.DataFrame({"who": [1, 2, 2, None, 4, 5], "a": ["1", "oops", "2", "4", "300", "8"]})
    rows.assign(b=0, y=0).to_csv(site.data / "messy.csv", index=False)
    try:
        small = fedexec.client_dataset({"a": tf.int8})
        summed = private_sum(
            Privacy(1000, 0),
            lambda rows: tf.cast(rows.batch(9).get_single_element()["a"][0], "float32"),
            small,
        )
        assert summed(["messy"]) == close_to(1 + 2 + 8)
        cohort = fedexec.stats.Cohort(["messy"], {"a": float})
        counts = cohort.histogram("a", [0, 5, 1000], privacy=Privacy(2, 0))
        assert counts.tolist() == close_to([2, 2])
        site.worker.process.wait_for_output("Private sums leave out 3 rows of client 'messy'")
    finally:
        (site.data / "messy.csv").unlink()


def test_a_histogram_clips_each_persons_counts(site):
    edges = [-np.inf, -1, 0, 1, 2]
    cohort = fedexec.stats.Cohort(WARDS, where="b > -1")
    own = [np.histogram(rows.a, edges)[0] for _, rows in ROWS[ROWS.b > -1].groupby("who")]
    wanted = sum(counts / max(1, np.linalg.norm(counts) / 1.5) for counts in own)
    found = cohort.histogram("a", edges, privacy=Privacy(1.5, 0))
    assert found.tolist() == close_to(wanted)
    assert found.index.equals(cohort.histogram("a", edges).index)
    halves = [cohort.histogram("a", edges, privacy=Privacy(1.5, 0, 0.5)).sum() for _ in range(30)]
    assert np.mean(halves) == pytest.approx(wanted.sum(), rel=0.2)


def test_without_a_dictionary_a_row_is_a_person(start_site):
    rows = pd.DataFrame({"a": [0.5, 3, 3, 3], "list": ["1 2", "3", "4 5 6", "7"]})
    site = start_site({"one": rows}, "--share-schema", person=None)
    assert private_sum(EXACT)(["one"]) == close_to(3.5)
    lists = fedexec.client_dataset({"list": tf.TensorSpec([None])})
    last = private_sum(Privacy(6, 0), lambda rows: rows.get_single_element()["list"][-1], lists)
    assert last(["one"]) == close_to(2 + 3 + 6 + 6)

    site.rule(budget=AMPLE)
    by_position = fedexec.client_dataset({"a": tf.float32}, holdout=0.5)
    with pytest.raises(fedexec.PolicyError, match="one row would move the others"):
        private_sum(Privacy(1, 1), examples=by_position)(["one"])
    by_value = fedexec.client_dataset({"a": tf.float32}, holdout=0.5, holdout_by="a")
    assert np.isfinite(private_sum(Privacy(1, 1), examples=by_value)(["one"]))
    with pytest.warns(RuntimeWarning, match="with a privacy budget needs --dictionary"):
        assert site.federation.schema().empty
    cohort = fedexec.stats.Cohort(["one"], {"a": float})
    counts = cohort.histogram("a", [0, 1, 5], privacy=Privacy(1, 0.01))
    assert counts.round().tolist() == [1, 3]
    with pytest.raises(fedexec.DataError, match="The site's log has the cause") as raised:
        private_sum(
            Privacy(1, 1), examples=fedexec.client_dataset({"a": tf.float32}, columns={"a": "c"})
        )(["one"])
    assert "list" not in str(raised.value)
