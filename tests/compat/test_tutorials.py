"""What TFF's tutorials use, and TFF alone cannot do on today's Python, protobuf and Keras."""

import gc
import logging

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow_federated.python.core.impl.compiler import building_blocks

import fedexec
from tests import stacks
from tests.stacks import at_clients, at_server, mapped

local, federated = tff.tensorflow.computation, tff.federated_computation
SPEC = (tf.TensorSpec([None, 1]), tf.TensorSpec([None, 1]))


def nested(inner, levels):
    def around(function):
        return federated(lambda value: function(value), inner.type_signature.parameter)

    for _ in range(levels):
        inner = around(inner)
    return inner


@stacks.runs_on("default")
def test_federated_computations_nest_past_protobufs_limit():
    assert nested(federated(tff.federated_sum, at_clients(np.int32)), 25)([1, 2, 4]) == 7


@stacks.runs_on("default")
def test_a_clients_function_that_is_too_deep_to_send_is_refused():
    deep = nested(local(lambda x: x + 1, np.int32), 12)
    assert mapped(deep)([1, 2]) == [2, 3]
    with pytest.raises(fedexec.ArgumentError, match="computations that are nested too deeply"):
        mapped(nested(deep, 8))([1, 2])


def test_each_kind_of_part_reads_back_as_it_was():
    @federated(at_server(np.int32), at_clients(np.int32))
    def computation(a, b):
        return {"a": a, "b": (tff.federated_sum(b), ()), "c": federated(lambda: ())()}

    written = computation.to_building_block()
    read = building_blocks.ComputationBuildingBlock.from_proto(written.proto)
    assert read.compact_representation() == written.compact_representation()


@pytest.mark.slow
@stacks.runs_on("default")
def test_fed_avg_with_distributed_differential_privacy():
    def model_fn():
        layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = tf.keras.Sequential([tf.keras.Input([1]), layer])
        return tff.learning.models.from_keras_model(model, tf.keras.losses.MeanSquaredError(), SPEC)

    process = tff.learning.algorithms.build_unweighted_fed_avg(
        model_fn,
        tff.learning.optimizers.build_sgdm(0.01),
        model_aggregator=tff.learning.ddp_secure_aggregator(0.001, 2),
    )
    datasets = [tf.data.Dataset.from_tensors(([[1.0]], [[y]])) for y in (1.0, 3.0)]
    (slope,) = process.next(process.initialize(), datasets).state.global_model_weights.trainable
    # The steps are 0.02 and 0.06, below the clip of 0.1. The noise's deviation is about 0.00005.
    assert slope.item() == pytest.approx(0.04, abs=0.002)


def test_tffs_ready_made_models_draw_their_seeds():
    task = tff.simulation.baselines.emnist.create_character_recognition_task(
        tff.simulation.baselines.ClientSpec(1, 10), model_id="2nn", use_synthetic_data=True
    )
    assert task.model_fn().trainable_variables[0].shape == (784, 200)
    assert tff.simulation.models.mnist.create_keras_model().output_shape == (None, 10)


def test_a_quantised_secure_sum_logs_no_error(caplog, monkeypatch):
    monkeypatch.setattr(tf.get_logger(), "propagate", True)
    with caplog.at_level(logging.ERROR):
        federated(
            lambda values: tff.aggregators.secure_quantized_sum(values, 0.0, 1.0),
            at_clients(np.float32),
        )
        gc.collect()
    assert "never used" not in caplog.text


def test_keras_3_is_named_where_tff_wants_keras_2():
    model_3, model_2 = (k.Sequential([k.Input([1]), k.layers.Dense(1)]) for k in (keras, tf.keras))
    models = tff.learning.models
    for mistake in (
        lambda: models.from_keras_model(model_3, tf.keras.losses.MeanSquaredError(), SPEC),
        lambda: models.from_keras_model(model_2, keras.losses.MeanSquaredError(), SPEC),
        lambda: models.ModelWeights.from_model(model_2).assign_weights_to(model_3),
    ):
        with pytest.raises(TypeError, match="Keras 3.*tf.keras in place of keras"):
            mistake()
    with pytest.raises(TypeError, match=r"found str\.$"):
        models.from_keras_model(model_2, "mse", SPEC)
