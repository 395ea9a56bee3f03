"""Every builder in `tff.learning.algorithms`, unmodified, gives stock TFF's answers."""

from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tests.executors.strategies.tiny_task import DATASETS, SPEC, dense, model_fn
from tests.stacks import assert_same

algorithms, sgd = tff.learning.algorithms, tff.learning.optimizers.build_sgdm

pytestmark = pytest.mark.slow


def schedule(round_number):
    return 0.1 / tf.cast(round_number + 1, tf.float32)


def reconstruction_model_fn():
    shared, personal = dense(2), dense(1)
    return tff.learning.models.ReconstructionModel.from_keras_model_and_layers(
        tf.keras.Sequential([tf.keras.Input([2]), shared, personal]),
        global_layers=[shared],
        local_layers=[personal],
        input_spec=SPEC,
    )


MOMENTUM = sgd(0.05, momentum=0.9)
RECONSTRUCTION = {"model_fn": reconstruction_model_fn, "loss_fn": tf.keras.losses.MeanSquaredError}
PROCESSES = {
    "build_weighted_fed_avg": lambda build: build(model_fn, sgd(0.1), MOMENTUM),
    "build_unweighted_fed_avg": lambda build: build(model_fn, sgd(0.1)),
    "build_weighted_fed_avg_with_optimizer_schedule": lambda build: build(model_fn, schedule, sgd),
    "build_weighted_fed_prox": lambda build: build(model_fn, 0.5, sgd(0.1)),
    "build_unweighted_fed_prox": lambda build: build(model_fn, 0.5, sgd(0.1)),
    "build_fed_sgd": lambda build: build(model_fn),
    "build_weighted_mime_lite": lambda build: build(model_fn, MOMENTUM),
    "build_unweighted_mime_lite": lambda build: build(model_fn, MOMENTUM),
    "build_mime_lite_with_optimizer_schedule": lambda build: build(model_fn, schedule, MOMENTUM),
    "build_fed_eval": lambda build: build(model_fn),
    "build_fed_recon": lambda build: build(**RECONSTRUCTION),
    "build_fed_recon_eval": lambda build: build(**RECONSTRUCTION),
    "build_fed_kmeans": lambda build: build(2, (2,), random_seed=(1, 2)),
}


def test_no_builder_is_left_out():
    builders = {name for name in dir(algorithms) if name.startswith("build_")}
    assert builders == {*PROCESSES, "build_personalization_eval_computation"}


@pytest.mark.parametrize("name", PROCESSES)
def test_two_rounds(on, name):
    process, clients = PROCESSES[name](getattr(algorithms, name)), DATASETS
    if name == "build_fed_kmeans":
        clients = [dataset.unbatch().map(lambda example: example["x"]) for dataset in DATASETS]

    def run(stack):
        with on(stack):
            first = process.next(process.initialize(), clients)
            return first, process.next(first.state, clients[::-1])

    expected = run("stock")
    others = ["in_process", "hand_built", "plain", "worker_binary", "stock_coordinator"]
    for stack in ["default", *(others if name == "build_weighted_fed_avg" else [])]:
        assert_same(run(stack), expected, 1e-5, stack)


def test_personalization(on):
    def evaluate(model, dataset):
        def add_loss(total, batch):
            return total + model.forward_pass(batch, training=False).loss

        return OrderedDict(loss=dataset.reduce(0.0, add_loss))

    @tf.function
    def fine_tune(model, train, test, context=None):
        for batch in train:
            with tf.GradientTape() as tape:
                loss = model.forward_pass(batch).loss
            variables = model.trainable_variables
            for variable, gradient in zip(variables, tape.gradient(loss, variables)):
                variable.assign_sub(0.1 * gradient)
        return evaluate(model, test)

    def batched(function):
        return lambda model, *data: function(model, *[d.batch(3) for d in data[:2]])

    evaluation = algorithms.build_personalization_eval_computation(
        model_fn, OrderedDict(tuned=lambda: batched(fine_tune)), batched(evaluate)
    )
    weights = tff.learning.models.ModelWeights.from_model(model_fn())
    clients = [OrderedDict(train_data=d.unbatch(), test_data=d.unbatch().take(2)) for d in DATASETS]

    def run(stack):
        with on(stack):
            metrics = evaluation(weights, clients)
        # The clients come back as a random sample, in any order.
        return sorted(zip(metrics["baseline_metrics"]["loss"], metrics["tuned"]["loss"]))

    expected = run("stock")
    assert len(np.unique(expected)) == 6
    assert_same(run("default"), expected, 1e-5)
