"""One study in which the features meet, with the speed-ups and without, against NumPy."""

import collections
import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.graphs.speed import speedups
from fedexec.learning import build_evaluation, build_fed_avg, build_scaffold, train
from tests.end_to_end.consortium import CLIENTS, PEOPLE, ROWS, Consortium
from tests.end_to_end.fusing_worker import FUSED

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

_rng = np.random.default_rng(1)
# The first is large enough for a worker to keep it, and so to lose it when it is killed.
FROZEN, SHARED, HEAD = (
    _rng.normal(scale=scale, size=shape).astype(np.float32)
    for scale, shape in [(0.02, (2, 8200)), (0.1, (8200, 2)), (0.5, (2, 1))]
)
RATE, EPOCHS, ROUNDS = 0.05, 2, 3
PRIVACY = fedexec.Privacy(clip_norm=0.3, noise_multiplier=0.001)
PRIVATE_METRICS = fedexec.Privacy(clip_norm=10, noise_multiplier=0.001)
SPEC = (tf.TensorSpec([2]), tf.TensorSpec([1]))
TASK = {"data": fedexec.client_dataset(SPEC, columns=(["a", "b"], ["y"])), "loss": "mse"}
TRAINING = {**TASK, "epochs": EPOCHS, "client_optimizer": tff.learning.optimizers.build_sgdm(RATE)}
METHODS = ["shared", "scaffold", "secure", "secure scaffold"]
PERSONAL = {"local_layers": ["head"]}
SECURE = tff.aggregators.MeanFactory(
    tff.aggregators.SecureSumFactory(50.0), tff.aggregators.SecureSumFactory(50.0)
)


def make_model():
    layers = [
        keras.layers.Dense(8200, "tanh", use_bias=False, trainable=False),
        keras.layers.Dense(2, use_bias=False),
        keras.layers.Dense(1, use_bias=False, name="head"),
    ]
    model = keras.Sequential([keras.Input([2]), *layers])
    model.set_weights([FROZEN, SHARED, HEAD])
    return model


def forward(rows, shared, head):
    features = np.tanh(rows[["a", "b"]].to_numpy() @ FROZEN)
    return features, features @ shared @ head - rows[["y"]].to_numpy()


def descend(rows, shared, head, correction=0):
    """Returns the layers after a client's steps, and the shared one's mean gradient."""
    gradients = []
    for _ in range(EPOCHS):
        features, errors = forward(rows, shared, head)
        pull = 2 * features.T @ errors / len(rows)
        gradients.append(pull @ head.T)
        shared, head = shared - RATE * (gradients[-1] + correction), head - RATE * shared.T @ pull
    return shared, head, np.mean(gradients, axis=0)


def in_numpy(method):
    """Returns the shared layer after all rounds, and each site's loss with the clients' heads."""
    clients, scaffold = dict(list(ROWS.groupby("client"))), "scaffold" in method
    shared, heads, controls = SHARED, dict.fromkeys(clients, HEAD), dict.fromkeys(clients, 0)
    for _ in range(ROUNDS):
        mean, trained = sum(controls.values()) / len(clients), []
        for name, rows in clients.items():
            correction = mean - controls[name] if scaffold else 0
            layer, heads[name], controls[name] = descend(rows, shared, heads[name], correction)
            trained.append(layer)
        sizes = None if scaffold else list(map(len, clients.values()))
        shared = np.average(trained, axis=0, weights=sizes)
        if method == "shared":
            heads = dict.fromkeys(clients, np.average([*heads.values()], axis=0, weights=sizes))
    errors = collections.defaultdict(list)
    for name, rows in clients.items():
        errors[rows.site.iloc[0]].extend(forward(rows, shared, heads[name])[1])
    return shared, {site: np.mean(np.square(each)) for site, each in errors.items()}


def privately_in_numpy(rounds):
    shared, head = SHARED, HEAD
    for _ in range(rounds):
        updates = []
        for _, rows in ROWS.groupby(["site", "who"]):
            after = descend(rows, shared, head)
            update = np.concatenate([(after[0] - shared).ravel(), (after[1] - head).ravel()])
            updates.append(update / max(1, np.linalg.norm(update) / PRIVACY.clip_norm))
        mean = np.mean(updates, axis=0)
        shared, head = shared + mean[:-2].reshape(shared.shape), head + mean[-2:, None]
    return shared, head


@pytest.fixture(scope="module")
def programs():
    return {
        # A stage that keeps something at the site is not fused, so these two keep nothing.
        "shared": build_fed_avg(make_model, **TRAINING),
        "shared evaluation": build_evaluation(make_model, **TASK, per_site=True),
        "scaffold": build_scaffold(make_model, **TRAINING, **PERSONAL, num_clients=len(CLIENTS)),
        "secure": build_fed_avg(make_model, **TRAINING, **PERSONAL, aggregator=SECURE),
        "secure scaffold": build_scaffold(
            make_model, **TRAINING, **PERSONAL, num_clients=len(CLIENTS), aggregator=SECURE
        ),
        "evaluation": build_evaluation(make_model, **TASK, **PERSONAL, per_site=True),
        "private": build_fed_avg(make_model, **TRAINING, privacy=PRIVACY),
        "private evaluation": build_evaluation(
            make_model, **TASK, per_site=True, privacy=PRIVATE_METRICS
        ),
    }


def evaluation_of(method, programs):
    return programs["shared evaluation" if method == "shared" else "evaluation"]


@pytest.fixture(scope="module")
def studies(launcher, programs, tmp_path_factory):
    """The same sites, which have approved the programs, for each way of running them."""
    with contextlib.ExitStack() as running:
        found = {}
        for way in ("fused", "unfused", "plain"):
            sites = Consortium(launcher, tmp_path_factory.mktemp(way), way)
            found[way] = running.enter_context(sites)
            sites.approve(programs)
            assert (speedups.VARIABLE in sites.north.process.output) == (way == "plain")
        yield found


@pytest.fixture(params=["fused", "plain"])
def study(request, studies):
    yield studies[request.param]
    studies[request.param].rule()


@pytest.mark.parametrize("method", METHODS)
def test_kills_a_revocation_a_resume_and_fusing_change_no_bit(method, programs, studies, tmp_path):
    def run(rounds, folder=None):
        def evaluate(weights):
            return evaluation_of(method, programs)(weights, CLIENTS)

        return train(
            programs[method], CLIENTS, rounds=rounds, evaluate=evaluate, checkpoint_dir=folder
        )

    shared, losses = in_numpy(method)
    # The other speed-ups reorder arithmetic, so the plain run's last bits are its own.
    for way in ("plain", "unfused"):
        with studies[way].listen():
            calm = run(ROUNDS)
        np.testing.assert_allclose(calm.weights.trainable[0], shared, atol=1e-6)
        last = calm.to_dataframe().iloc[-1]
        found = {site: last[f"eval/sites/{site}/loss"] for site in losses}
        assert found == pytest.approx(losses, rel=1e-4)

    study = studies["fused"]
    with study.listen():
        run(1, tmp_path)
        study.killing(study.west, lambda: run(2, tmp_path))
        study.south.review("revoke", study.id)
        with pytest.raises(fedexec.PolicyError, match=r"south.*revoked") as refusal:
            run(ROUNDS, tmp_path)
        assert refusal.value.history.state.round == 2
    study.south.review("approve", study.id)
    with study.listen():
        history = study.killing(study.south, lambda: run(ROUNDS, tmp_path))
    np.testing.assert_equal(history.weights.trainable, calm.weights.trainable)
    np.testing.assert_equal(history.weights.non_trainable[0], FROZEN)
    assert history.to_dataframe().equals(calm.to_dataframe())
    if method == "shared":
        fused = [way for way, each in studies.items() if FUSED in each.north.process.output]
        assert fused == ["fused"] and FUSED in study.south.process.output


@pytest.mark.parametrize(
    ("method", "study"),
    [*((each, "fused") for each in METHODS), ("shared", "plain")],
    indirect=["study"],
)
def test_the_rules_hold_for_an_approved_study(method, programs, study):
    process = programs[method]
    with study.listen():
        state = process.initialize()
        # People count, and not their 24 rows, nor once in each ward.
        study.rule(min_people=PEOPLE + 1)
        with pytest.raises(fedexec.PolicyError, match="rule min_people"):
            process.next(state, CLIENTS)
        with pytest.raises(fedexec.PolicyError, match="rule min_people"):
            evaluation_of(method, programs)(process.get_model_weights(state), CLIENTS)
        study.rule(min_clients=2)
        with pytest.raises(fedexec.PolicyError, match="north.*rule min_clients"):
            process.next(state, CLIENTS[1:])
        study.rule(budget={"epsilon": 1e9, "delta": 1e-6})
        with pytest.raises(fedexec.PolicyError, match=r"rule budget.*privacy="):
            process.next(state, CLIENTS)
        if "secure" in method:
            study.rule()
            with pytest.raises(fedexec.PolicyError, match="min_secure_workers"):
                process.next(state, CLIENTS[2:])


def test_a_budget_outlasts_a_kill_and_the_run_goes_on_once_it_is_raised(programs, study, tmp_path):
    def run(rounds):
        return train(programs["private"], CLIENTS, rounds=rounds, checkpoint_dir=tmp_path)

    def cost(rounds):
        return PRIVACY.epsilon(rounds=rounds, delta=1e-6)

    study.rule(budget={"epsilon": (cost(3) + cost(4)) / 2, "delta": 1e-6})
    with study.listen() as federation:
        run(1)
        study.killing(study.west, lambda: run(2))
        # North has answered round 2 twice.
        spent = federation.budgets().set_index("worker").spent
        assert [spent["north"], spent["west"]] == pytest.approx([cost(3), cost(2)])
        with pytest.raises(fedexec.PolicyError, match="rule budget") as refusal:
            run(3)
        assert refusal.value.history.state.round == 2
        study.rule(budget={"epsilon": 1e9, "delta": 1e-6})
        weights = run(3).weights
        sites = programs["private evaluation"](weights, CLIENTS)["sites"]

    found, expected, start = (
        np.concatenate(layers, axis=None)
        for layers in (weights.trainable, privately_in_numpy(rounds=3), (SHARED, HEAD))
    )
    # The noise's norm is 0.007, give or take a hundredth of that.
    assert np.linalg.norm(found - expected) < 0.01 < np.linalg.norm(expected - start) / 10
    for site, rows in ROWS.groupby("site"):
        loss = np.mean(forward(rows, *weights.trainable)[1] ** 2)
        assert sites[site]["loss"] == pytest.approx(loss, abs=0.05)
        assert sites[site]["num_people"] == pytest.approx(PEOPLE, abs=0.1)


@pytest.mark.parametrize(
    ("build", "options", "error", "message"),
    [
        (
            build_scaffold,
            {"aggregator": SECURE, "compress": "int8"},
            ValueError,
            "compress.*secure",
        ),
        (build_scaffold, {"privacy": PRIVACY}, TypeError, "build_scaffold.*privacy"),
        (build_scaffold, {"proximal_strength": 1}, TypeError, "build_scaffold.*proximal_strength"),
        *(
            (build, {"privacy": PRIVACY, name: value}, fedexec.ArgumentError, f"{name}.*privacy")
            for build, name, value in [
                (build_fed_avg, "aggregator", SECURE),
                (build_fed_avg, "local_layers", ["head"]),
                (build_evaluation, "local_layers", ["head"]),
                (build_evaluation, "per_client", True),
            ]
        ),
    ],
)
def test_what_does_not_combine_is_refused_when_it_is_built(build, options, error, message):
    with pytest.raises(error, match=message):
        build(make_model, **TASK, **options)
