"""Evaluation by site, the robust aggregators and lost clients, at sites with a policy."""

import asyncio
import json

import matplotlib
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.learning import geometric_median, train, trimmed_mean
from harness.workers import Worker
from tests.learning import study

matplotlib.use("agg")

BY_SITE = {"north": ["ada", "bo", "cy"], "south": ["eve", "di", "flo"]}
DRAWS = [["eve", "ada", "empty", "di", "bo", "cy"], ["flo", "cy", "bo"], study.CLIENTS]


@pytest.fixture(scope="module")
def sites(launcher, study_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (policy := folder / "policy.json").write_text(
        json.dumps({"version": 1, "aggregates_only": True, "min_clients": 1})
    )
    flags = ["--policy", policy, "--threads", 2]
    workers = [Worker(launcher, folder, n, "--data", study_folder / n, *flags) for n in BY_SITE]
    yield workers
    for worker in workers:
        worker.process.kill()


@pytest.fixture
def guarded(sites):
    with fedexec.connect([site.address for site in sites], timeout=120) as federation:
        yield federation


@pytest.fixture(scope="module")
def by_site():
    def metrics_fn():
        return [tf.keras.metrics.SparseCategoricalAccuracy("accuracy")]

    return study.build_evaluation(metrics_fn=metrics_fn, per_site=True)


def expected_metrics(clients, weights=study.LINEAR):
    x, y = map(np.concatenate, zip(*(study.DATA[client] for client in clients)))
    accuracy = np.mean(study.probabilities(weights, x).argmax(axis=1) == y)
    metrics = {"loss": study.losses(weights, x, y).mean(), "num_examples": len(y)}
    return pytest.approx({**metrics, "accuracy": accuracy}, abs=1e-5)


def test_each_sites_metrics_come_in_one_call_under_aggregates_only(guarded, by_site):
    result = by_site((study.LINEAR, []), study.CLIENTS)

    assert result.pop("sites") == {site: expected_metrics(ids) for site, ids in BY_SITE.items()}
    assert result == expected_metrics(study.CLIENTS)
    assert (guarded.last_call.round_trips, guarded.last_call.clients) == (1, 6)


def test_calls_at_the_same_time_each_name_their_own_sites(guarded, by_site):
    async def both():
        calls = [by_site((study.LINEAR, []), ids) for ids in BY_SITE.values()]
        return await asyncio.gather(*calls)

    with tff.framework.get_context_stack().install(guarded.async_context):
        found = [result["sites"] for result in asyncio.run(both())]
    assert found == [{site: expected_metrics(ids)} for site, ids in BY_SITE.items()]


def test_per_site_is_refused_inside_another_computation(by_site):
    with pytest.raises(fedexec.ArgumentError, match="only when it is called directly"):
        tff.federated_computation(lambda w, c: by_site(w, c), *by_site.type_signature.parameter)


def test_per_site_needs_ids():
    with pytest.raises(fedexec.ArgumentError, match="per_site needs clients that belong to sites"):
        study.build_evaluation(data=study.EXAMPLE, per_site=True)


def weiszfeld(points, weights, iterations=3):
    estimate = np.zeros(points.shape[1])
    for _ in range(iterations):
        distances = np.maximum(np.linalg.norm(points - estimate, axis=1), 1e-6)
        estimate = np.average(points, axis=0, weights=weights / distances)
    return estimate


def assert_trains_like(aggregator, combine):
    optimizer = tff.learning.optimizers.build_sgdm(0.5)
    process = study.build(aggregator=aggregator, shuffle=False, client_optimizer=optimizer)
    with pytest.warns(RuntimeWarning, match="lack of examples"):
        history = train(process, lambda number: DRAWS[number - 1], rounds=len(DRAWS))

    def flat(weights):
        return np.concatenate([np.ravel(each) for each in weights])

    weights = study.LINEAR
    for draw in DRAWS:
        clients = [client for client in draw if client != "empty"]
        after = [flat(study.descend(weights, client, learning_rate=0.5)[0]) for client in clients]
        new = flat(weights) - combine(flat(weights) - np.array(after), study.sizes(clients))
        weights = [new[: -study.CLASSES].reshape(-1, study.CLASSES), new[-study.CLASSES :]]
    study.assert_close(history.weights.trainable, weights)
    return process


def test_the_geometric_median_matches_numpy_under_aggregates_only(guarded):
    assert_trains_like(geometric_median(), weiszfeld)


def test_the_trimmed_mean_matches_scipy_and_is_refused_under_aggregates_only(sites, study_cluster):
    with fedexec.connect(study_cluster.addresses, timeout=120):
        process = assert_trains_like(
            trimmed_mean(0.2), lambda updates, _: scipy.stats.trim_mean(updates, 0.2)
        )
    with (
        fedexec.connect([site.address for site in sites], timeout=120),
        pytest.raises(fedexec.PolicyError, match="aggregates_only.*lists or picks"),
    ):
        process.next(process.initialize(), study.CLIENTS)


def test_huge_missing_and_zero_updates_do_not_move_the_median_far(guarded):
    honest = 1 + 0.1 * np.random.default_rng(0).normal(size=(8, 3))
    points = np.array([*honest, [1e30] * 3, [0] * 3], np.float32)
    least = scipy.optimize.minimize(
        # The far point pulls by one unit, whatever its distance.
        lambda z: np.linalg.norm(np.delete(points, 8, 0) - z, axis=1).sum() - z.sum() / 3**0.5,
        np.ones(3),
    ).x
    process = geometric_median(20).create(
        tff.TensorType(np.float32, [3]), tff.TensorType(np.float32)
    )
    output = process.next((), [*points, [np.nan] * 3], [1.0] * 11)
    np.testing.assert_allclose(output.result, least, atol=1e-3)


@pytest.mark.parametrize(
    ("make", "argument"),
    [(geometric_median, 0), (geometric_median, 1.5), (trimmed_mean, 0.5), (trimmed_mean, "0.1")],
)
def test_wrong_options_are_refused(make, argument):
    with pytest.raises(fedexec.ArgumentError, match="must be"):
        make(argument)


def test_rounds_and_evaluations_that_lost_clients_are_marked(sites, plain, by_site, tmp_path):
    def evaluate(weights):
        evaluated.append(weights)
        if len(evaluated) == 2:
            sites[1].process.kill()
        return by_site(weights, study.CLIENTS)

    evaluated, options = [], {"rounds": 3, "monitor": "eval/loss", "checkpoint_dir": tmp_path}
    with fedexec.connect([site.address for site in sites], timeout=3, min_clients=1):
        with pytest.warns(RuntimeWarning) as caught:
            train(plain, study.CLIENTS, evaluate=evaluate, **options)
        history = train(plain, study.CLIENTS, evaluate=evaluate, **options)
    sites[1].start()

    south, frame, rounds = BY_SITE["south"], history.to_dataframe(), history.rounds()
    assert rounds["clients"].tolist() == [6, 6, 3]
    assert rounds["dropped"].tolist() == [[], [], south]
    assert rounds["eval/dropped"].tolist() == [[], south, south]
    assert frame["dropped_clients"].tolist() == [0, 0, 3]
    assert frame["eval/dropped_clients"].tolist() == [0, 3, 3]
    assert frame["eval/sites/south/loss"].notna().tolist() == [True, False, False]
    assert "dropped_clients" in history._repr_html_()
    assert history.best_round == 1
    assert any("neither for the best round" in str(each.message) for each in caught)
    figure = history.plot()
    matplotlib.pyplot.close(figure)
    (marks,) = [line for line in figure.axes[0].lines if line.get_label() == "lost clients"]
    marked = set(map(tuple, marks.get_xydata()))
    assert {(3, frame["loss"][2]), (2, frame["eval/loss"][1])} <= marked
    assert not {(2, frame["loss"][1]), (1, frame["eval/loss"][0])} & marked
