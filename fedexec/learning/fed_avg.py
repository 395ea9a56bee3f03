"""Federated averaging (McMahan et al., 2017) with a server optimizer (Reddi et al., 2021)."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError
from fedexec.learning import options
from fedexec.learning.aggregation import build_aggregation
from fedexec.learning.batches import Preprocess
from fedexec.learning.clients import ClientFormat
from fedexec.learning.local_training import LocalTraining
from fedexec.learning.models import ModelFn, build_model, variables_of
from fedexec.learning.objective import MetricsFn, Objective
from fedexec.learning.personal import PersonalLayers, PersonalWeights, new_run
from fedexec.learning.rounds import FedAvgState, Round
from fedexec.learning.tracebacks import with_short_tracebacks
from fedexec.learning.updates import UpdateRule


@with_short_tracebacks
def build_fed_avg(
    model_fn: ModelFn,
    *,
    data: Any,
    loss: Any,
    metrics_fn: MetricsFn | None = None,
    metadata_spec: Any = None,
    preprocess: Preprocess | None = None,
    batch_size: int = 32,
    epochs: int = 1,
    shuffle: bool = True,
    seed: int = 0,
    client_optimizer: tff.learning.optimizers.Optimizer | None = None,
    server_optimizer: tff.learning.optimizers.Optimizer | None = None,
    aggregator: Any = None,
    local_layers: Iterable[str] = (),
) -> tff.learning.templates.LearningProcess:
    """Returns a process that trains a Keras model by federated averaging.

    A client's weight is its number of examples. Empty clients and non-finite updates weigh
    nothing, and when nothing weighs anything the model stays as it was. A round's metrics are
    `loss`, `num_examples`, `empty_clients`, `non_finite_clients`, `aggregator` and your own.

    Args:
        model_fn: Returns a built, uncompiled Keras model. Its weights are the initial ones.
        data: A computation from an ID to examples, such as `fedexec.client_dataset(spec)`, and
            clients are then IDs; or the spec of an example, and clients are then datasets.
        loss: A Keras loss.
        metrics_fn: Returns a list of Keras metrics.
        metadata_spec: Makes each client a pair of its data and such metadata. The fields
            `batch_size`, `epochs`, `learning_rate` and `weight` override that setting.
        preprocess: `preprocess(examples, metadata)`, from one unbatched dataset to another. An
            example must end up as `(x, y)`, `(x, y, sample_weight)` or a mapping with those keys.
        batch_size: Examples in a step. Unknown dimensions are padded with zeros.
        epochs: Passes over a client's examples in a round.
        shuffle: Whether to shuffle the examples, by seed, round and client.
        seed: Fixes shuffling, dropout and initializers that have no seed of their own.
        client_optimizer: One of `tff.learning.optimizers`. By default SGD at 0.01.
        server_optimizer: The same for the server. By default SGD at 1.0.
        aggregator: One of `tff.aggregators`. An unweighted one weights clients equally.
        local_layers: Names of layers that each client keeps under its worker's `--state-dir`.

    Raises:
        ArgumentError: If an option is wrong, or the model does not fit the examples.
    """
    seed = options.whole_number(seed, "seed", least=None)
    client_optimizer = options.optimizer_or_sgd(client_optimizer, "client_optimizer", rate=0.01)
    server_optimizer = options.optimizer_or_sgd(server_optimizer, "server_optimizer", rate=1.0)
    options.optional_function(preprocess, "preprocess", ("examples", "metadata"), "examples")
    if shuffle not in (True, False):
        raise ArgumentError(f"shuffle must be True or False, but is {shuffle!r}.")
    clients = ClientFormat(data, metadata_spec)
    model = build_model(model_fn, seed)
    personal = PersonalLayers(model, local_layers, clients)
    objective = Objective(model, loss, metrics_fn)
    training = LocalTraining(
        model,
        objective,
        clients,
        preprocess=preprocess,
        batch_size=options.whole_number(batch_size, "batch_size"),
        epochs=options.whole_number(epochs, "epochs"),
        shuffle=shuffle,
        optimizer=client_optimizer,
    )
    shared = [i for i in training.changed() if i not in personal.positions]
    rule = UpdateRule(model, shared, server_optimizer)
    aggregation = build_aggregation(aggregator, rule.type)
    if "weight" in clients.settings and not aggregation.weighted:
        warnings.warn(
            "This aggregator weights clients equally, so the metadata's weight only decides "
            "whether a client counts: 0 leaves its update out.",
            stacklevel=3,
        )
    round_ = Round(clients, training, personal, rule, aggregation, objective.reporter(), seed)
    initialize = _build_initialize(model, round_)
    state_type = initialize.type_signature.result.member
    return tff.learning.templates.LearningProcess(
        initialize,
        _build_next(state_type, round_),
        *_build_accessors(state_type, personal=bool(personal.positions)),
    )


def _build_initialize(model: tf.keras.Model, round_: Round) -> tff.Computation:
    values = tf.nest.map_structure(lambda variable: variable.numpy(), variables_of(model))

    @tff.tensorflow.computation
    def start() -> Any:
        return (
            tf.nest.map_structure(tf.constant, values),
            tf.constant(0, tf.int64),
            new_run() if round_.personal.positions else (),
            round_.rule.initial_optimizer_state(),
        )

    @tff.federated_computation
    def initialize() -> Any:
        weights, finished, run, optimizer = tff.federated_eval(start, tff.SERVER)
        aggregator = round_.aggregation.initialize()
        return tff.federated_zip(FedAvgState(weights, finished, run, optimizer, aggregator))

    return initialize


def _build_next(state_type: tff.Type, round_: Round) -> tff.Computation:
    @tff.federated_computation(
        tff.FederatedType(state_type, tff.SERVER),
        tff.FederatedType(round_.clients.type, tff.CLIENTS),
    )
    def next_round(state: Any, client_data: Any) -> Any:
        broadcast = tff.federated_broadcast((state.global_model_weights, state.round, state.run))
        at_client = tff.tensorflow.computation(
            round_.at_client, broadcast.type_signature.member, round_.clients.type
        )
        reports = tff.federated_map(at_client, (broadcast, client_data))
        aggregated = tff.federated_zip(round_.aggregation.aggregate(state.aggregator, reports))
        at_server = tff.tensorflow.computation(
            round_.at_server, state_type, aggregated.type_signature.member
        )
        output = tff.federated_map(at_server, (state, aggregated))
        return tff.learning.templates.LearningProcessOutput(output.state, output.metrics)

    return next_round


def _build_accessors(state_type: tff.Type, *, personal: bool) -> tuple[tff.Computation, ...]:
    @tff.tensorflow.computation(state_type)
    def get_model_weights(state: FedAvgState) -> Any:
        weights = state.global_model_weights
        if personal:
            return PersonalWeights(weights.trainable, weights.non_trainable, state.run, state.round)
        return weights

    @tff.tensorflow.computation(state_type, get_model_weights.type_signature.result)
    def set_model_weights(state: FedAvgState, weights: Any) -> FedAvgState:
        if personal:
            state = state._replace(run=weights.run, round=weights.round)
        shared = tff.learning.models.ModelWeights(weights.trainable, weights.non_trainable)
        return state._replace(global_model_weights=shared)

    return get_model_weights, set_model_weights
