"""Large weights that no round changes are not copied, and do not come back from the workers."""

import gc
import shutil
import weakref
from pathlib import Path

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.learning import train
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


def wide_model(keras, width):
    frozen = [keras.layers.Dense(size, trainable=False) for size in (width, study.FEATURES)]
    return keras.Sequential([keras.Input([study.FEATURES]), *frozen, study.linear_model(keras)])


def test_no_graph_grows_with_the_weights(keras, study_cluster, tmp_path, monkeypatch):
    graphs = []
    trace = tff.framework.ConcreteComputation.__init__

    def note(self, **options):
        graphs.append(options["computation_proto"].ByteSize())
        trace(self, **options)

    def model_fn():
        models.append(weakref.ref(model := wide_model(keras, 5000)))  # 20 MB.
        return model

    models = []
    monkeypatch.setattr(tff.framework.ConcreteComputation, "__init__", note)
    gc.disable()
    try:
        process, evaluation = study.build(model_fn), study.build_evaluation(model_fn)
    finally:
        gc.enable()
    assert models[1]() is None
    with fedexec.connect(
        study_cluster.addresses, limits={"computation_bytes": 10**6}
    ) as federation:
        federation.propose([process, evaluation], title="A wide model")
        for rounds in (1, 2):
            history = train(
                process,
                ["ada", "di"],
                rounds=rounds,
                evaluate=lambda weights: evaluation(weights, ["bo"]),
                checkpoint_dir=tmp_path,
            )
        first = process.initialize().global_model_weights
    assert 10**4 < max(graphs) < 10**6
    # The checkpoint's backbone is the process's, which is the model's.
    assert history.weights.non_trainable[0] is first.non_trainable[0]
    x, y = DATA["bo"]
    model = fedexec.learning.to_keras(model_fn, history.weights)
    assert_close([history.to_dataframe()["eval/loss"].iloc[-1]], [study.LOSS(y, model(x))])


def test_the_first_state_stays_as_it_was_built(keras):
    model = make_model(keras)
    process = study.build(lambda: model)
    process.initialize().global_model_weights.trainable[0][:] = 7
    for weight in model.weights:
        weight.assign_add(tf.ones(weight.shape))
    assert_identical(process.initialize().global_model_weights, [*study.LINEAR, BACKBONE])


def test_initialize_is_still_a_whole_computation_unless_it_is_too_large(monkeypatch):
    process, large = (study.build(lambda: make_model(keras_3)) for _ in range(2))
    serialized = tff.framework.serialize_computation(process.initialize)
    nested = tff.federated_computation(lambda: process.initialize())
    assert nested.type_signature == process.initialize.type_signature
    for initialize in (
        process.initialize,
        nested,
        tff.framework.deserialize_computation(serialized),
    ):
        assert_identical(
            tff.structure.flatten(tff.structure.from_container(initialize(), recursive=True))[:3],
            [*study.LINEAR, BACKBONE],
        )

    monkeypatch.setattr("fedexec.learning.algorithms.process.MAX_GRAPH_BYTES", BACKBONE.nbytes)
    size = BACKBONE.nbytes + sum(weight.nbytes for weight in study.LINEAR)
    with pytest.raises(fedexec.ArgumentError, match=f"take {size:,} bytes.*Call it by itself"):
        tff.federated_computation(lambda: large.initialize())
    assert large.next(large.initialize(), ["ada"]).state.round == 1


@pytest.mark.parametrize("kept", ["format_3_frozen", "format_4_frozen"])
def test_a_stored_run_notices_another_frozen_weight(kept, tmp_path):
    """Each was written after one round of `small_model(1)` with ada. Never write them anew."""
    shutil.copytree(Path(__file__).parent / kept, tmp_path, dirs_exist_ok=True)

    def resume(last):
        process = study.build(lambda: small_model(last), shuffle=False)
        return train(process, ["ada"], rounds=2, checkpoint_dir=tmp_path)

    with pytest.raises(fedexec.ArgumentError, match="began with other weights"):
        resume(2)
    assert resume(1).state.round == 2


def small_model(last):
    """Its frozen kernel is just large enough to be fixed, and ends in the number `last`."""
    frozen = keras_3.layers.Dense(33, use_bias=False, trainable=False)
    head = keras_3.layers.Dense(study.CLASSES, kernel_initializer="zeros")
    model = keras_3.Sequential([keras_3.Input([study.FEATURES]), frozen, head])
    kernel = np.eye(study.FEATURES, 33)
    kernel[-1, -1] = last
    frozen.set_weights([kernel])
    return model
