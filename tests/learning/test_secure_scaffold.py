"""SCAFFOLD with secure sums at three closed sites, against NumPy."""

import json

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.learning import build_scaffold, train
from harness.workers import Worker
from tests.consent.sites import command

FEATURES, RATE, EPOCHS = 3, 0.01, 2
SITES = {"north": ["ada", "bo", "huge"], "south": ["cy", "di", "wild"], "west": ["eve"]}
ROUNDS = [["ada", "cy", "eve"], ["ada", "bo", "di", "eve"], ["bo", "cy", "di", "eve"]]
# Of each client's labels. The gradients of ada and di are within the first clipping norm.
SCALES = {"ada": 0.1, "bo": 3, "huge": 1e8, "cy": 2, "di": 0.2, "wild": 1e5, "eve": 4}
_random = np.random.default_rng(0)
X = {name: _random.normal(size=(12, FEATURES)).astype(np.float32) for name in SCALES}
Y = {
    name: (SCALES[name] * x @ _random.normal(size=FEATURES)).astype(np.float32)
    for name, x in X.items()
}
SUM = tff.aggregators.SecureSumFactory


def build(aggregator):
    def model_fn():
        dense = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        return tf.keras.Sequential([tf.keras.Input([FEATURES]), dense])

    return build_scaffold(
        model_fn,
        data=fedexec.client_dataset({"x": tf.TensorSpec([FEATURES]), "y": tf.TensorSpec([])}),
        loss="mse",
        num_clients=len(SCALES),
        epochs=EPOCHS,
        client_optimizer=tff.learning.optimizers.build_sgdm(RATE),
        aggregator=aggregator,
    )


def in_numpy(rounds, *, limits, bound=np.inf):
    """The weights and the sum of the variates. Of the updates, `limits` touch only wild's."""
    weights, own = np.zeros(FEATURES), dict.fromkeys(SCALES, 0)
    zeroing, clipping = (10, 1) if limits else (np.inf, np.inf)
    for clients in rounds:
        mean, moves, largest, norms = sum(own.values()) / len(own), [], [], []
        for name in clients:
            x, local, gradients = X[name], weights, []
            for _ in range(EPOCHS):
                gradients.append(2 * x.T @ (x @ local - Y[name]) / len(x))
                local = local - RATE * (gradients[-1] + mean - own[name])
            moves.append(np.clip(local - weights, -bound, bound) * (name != "wild"))
            variate = np.mean(gradients, axis=0)
            largest.append(np.abs(variate).max())
            norms.append(np.linalg.norm(variate) if largest[-1] <= 2 * zeroing + 1 else 0)
            if norms[-1]:
                own[name] = variate * min(1, clipping / norms[-1])
        weights = weights + np.mean(moves, axis=0)
        zeroing *= 10 ** (0.98 - np.mean(np.array(largest) <= zeroing))
        clipping *= np.exp(0.2 * (0.8 - np.mean(np.array(norms) <= clipping)))
    return weights, sum(own.values())


@pytest.fixture(scope="module")
def states(launcher, tmp_path_factory):
    """The sites' state folders, while they are connected."""
    folder, workers = tmp_path_factory.mktemp("closed"), []
    for site, names in SITES.items():
        (folder / site).mkdir()
        for name in names:
            np.savez(folder / site / f"{name}.npz", x=X[name], y=Y[name])
        flags = [
            "--data",
            folder / site,
            "--state-dir",
            folder / f"{site}-state",
            "--person",
            "row",
        ]
        workers.append(Worker(launcher, folder, site, *flags, closed=True))
    with fedexec.connect([worker.address for worker in workers], timeout=120) as federation:
        yield federation, [folder / f"{site}-state" for site in SITES]
    for worker in workers:
        worker.process.kill()


def approved(states, aggregator):
    """Also returns what the site finds to leave it, with a number for each weight."""
    (federation, folders), process = states, build(aggregator)
    study = federation.propose(process, title="SCAFFOLD").id
    for folder in folders:
        assert command("review", "approve", study, "--state-dir", folder).code == 0
    stored = json.loads((folders[0] / "consent" / f"{study}.description.json").read_text())
    stages = stored["content"]["descriptions"]
    leaves = [leaf for stage in stages for leaf in stage["leaves"]]
    return process, [leaf["how"] for leaf in leaves if leaf["shape"] == [FEATURES, 1]]


def run(process, rounds, **options):
    return train(process, lambda number: rounds[number - 1], rounds=len(rounds), **options)


def assert_like(history, expected):
    found = history.weights.trainable[0], history.state.control.total[0]
    np.testing.assert_allclose(np.squeeze(found), expected, atol=1e-5)


def test_a_bound_that_cuts_updates_leaves_the_variates_exact_and_hidden(states, tmp_path):
    process, leaving = approved(states, tff.aggregators.MeanFactory(SUM(0.05), SUM(1.0)))
    assert leaving == ["secure sum"] * 2

    run(process, ROUNDS[:2], checkpoint_dir=tmp_path)
    history = run(process, ROUNDS, checkpoint_dir=tmp_path)
    assert_like(history, in_numpy(ROUNDS, limits=False, bound=0.05))
    assert history.to_dataframe()["aggregator/mean_value/secure_upper_clipped_count"].any()
    with pytest.raises(fedexec.ComputationError, match="secure sum cannot hold. Standardise"):
        process.next(history.state, ["huge", "cy", "eve"])


@pytest.mark.slow
@pytest.mark.parametrize("weighted", [True, False])
def test_the_variates_are_zeroed_and_clipped_if_the_updates_are(states, weighted):
    process, leaving = approved(states, tff.learning.secure_aggregator(weighted=weighted))
    assert leaving == ["secure sum"] * 2

    rounds = [ROUNDS[0], [*ROUNDS[1], "wild"], ROUNDS[2]]
    assert_like(run(process, rounds), in_numpy(rounds, limits=True))


@pytest.mark.parametrize(
    "aggregator",
    [
        tff.aggregators.MeanFactory,
        fedexec.learning.geometric_median,
        lambda: tff.aggregators.clipping_factory(1.0, tff.aggregators.MeanFactory(SUM(1.0))),
        pytest.param(lambda: tff.learning.dp_aggregator(1.0, 100), marks=pytest.mark.slow),
        pytest.param(lambda: tff.learning.ddp_secure_aggregator(1.0, 100), marks=pytest.mark.slow),
    ],
    ids=["plain", "median", "own clipping", "noise", "noise in a secure sum"],
)
def test_an_aggregator_that_the_variates_would_bypass_is_refused(aggregator):
    with pytest.raises(fedexec.ArgumentError, match="build_scaffold cannot take this aggregator"):
        build(aggregator())
