"""Large weights that no round changes are not copied, and do not come back from the workers."""

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from tests.learning import study
from tests.learning.study import DATA, assert_close, assert_identical

pytestmark = pytest.mark.usefixtures("federation")
BACKBONE = (np.random.RandomState(1).randn(study.FEATURES, study.FEATURES) / 20).astype(np.float32)


def make_model(keras, frozen=True):
    backbone = keras.layers.Dense(study.FEATURES, use_bias=False, trainable=not frozen, name="big")
    model = keras.Sequential([keras.Input([study.FEATURES]), backbone, study.linear_model(keras)])
    backbone.set_weights([BACKBONE])
    return model


def graphs_of(computation):
    found = []

    def note(block):
        if isinstance(block, tff.framework.CompiledComputation):
            found.append(block)
        return block, False

    tff.framework.transform_postorder(computation.to_building_block(), note)
    return found


def test_a_frozen_backbone_goes_round_the_servers_graphs(federation):
    process = study.build(lambda: make_model(keras_3), shuffle=False)
    start = process.initialize()
    process.next(start, ["ada"])
    state, _ = process.next(start, ["ada"])

    warm = federation.last_call
    assert warm.bytes_sent + warm.bytes_received < BACKBONE.nbytes / 40
    x, y = DATA["ada"]
    error = (study.probabilities(study.LINEAR, x @ BACKBONE) - np.eye(4)[y]) / len(y)
    expected = study.LINEAR[0] - 0.01 * (x @ BACKBONE).T @ error
    weights = process.get_model_weights(state)
    assert_close(weights.trainable[:1], [expected])
    assert_identical(weights.non_trainable, [BACKBONE])
    assert np.shares_memory(weights.non_trainable[0], start.global_model_weights.non_trainable[0])

    signatures = [graph.type_signature for graph in graphs_of(process.next)]
    assert sum("[512,512]" in str(each.parameter) for each in signatures) == 1  # The client's.
    assert not any("[512,512]" in str(each.result) for each in signatures)
    assert graphs_of(process.get_model_weights) == graphs_of(process.set_model_weights) == []

    # As in a state that the first release saved, these can be written to.
    own = weights._replace(non_trainable=(2 * BACKBONE,))
    changed = process.set_model_weights(state, own)
    later, _ = process.next(state._replace(global_model_weights=own), ["ada"])
    assert own.non_trainable[0].flags.writeable
    assert_identical(changed.global_model_weights, own)
    for each in (start, state, changed, later):
        assert not each.global_model_weights.non_trainable[0].flags.writeable


def test_so_do_the_initial_values_of_personal_layers():
    process = study.build(lambda: make_model(tf.keras, frozen=False), local_layers=["big"])
    state, _ = process.next(process.initialize(), ["ada"])
    weights = process.get_model_weights(
        process.set_model_weights(state, process.get_model_weights(state))
    )
    assert weights.round == 1
    assert_identical(weights.trainable[:1], [BACKBONE])
    assert not state.global_model_weights.trainable[0].flags.writeable
    assert not any("[512,512]" in str(g.type_signature.result) for g in graphs_of(process.next))


def test_a_frozen_embedding_is_not_read_by_the_op_that_copies_it(keras):
    def model_fn():
        table = keras.layers.Embedding(10_000, 4, trainable=False)
        return keras.Sequential([keras.Input([], dtype="int32"), table, keras.layers.Dense(4)])

    process = study.build(model_fn, data=(tf.int32, tf.int32))
    graphs = b"".join(g.proto.tensorflow.graph_def.value for g in graphs_of(process.next))
    assert b"GatherV2" in graphs and b"ResourceGather" not in graphs


def test_a_model_too_large_for_a_graph_is_refused(monkeypatch):
    monkeypatch.setattr("fedexec.learning.algorithms.process.MAX_MODEL_BYTES", BACKBONE.nbytes)
    size = BACKBONE.nbytes + sum(weight.nbytes for weight in study.LINEAR)
    with pytest.raises(fedexec.ArgumentError, match=f"take {size:,} bytes.*smaller model"):
        study.build(lambda: make_model(keras_3))
