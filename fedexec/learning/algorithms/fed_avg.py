"""Federated averaging (McMahan et al., 2017) with a server optimizer (Reddi et al., 2021)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError
from fedexec.learning.algorithms import private
from fedexec.learning.algorithms.aggregation import (
    FactoryAggregation,
    UpdateRule,
    WeightedSum,
    update_spec,
)
from fedexec.learning.algorithms.client_optimizers import client_optimizer
from fedexec.learning.algorithms.clients import ClientFormat, Settings
from fedexec.learning.algorithms.hook import Hook, HookFactory
from fedexec.learning.algorithms.kept_optimizer import KeptOptimizer
from fedexec.learning.algorithms.local_training import LocalTraining
from fedexec.learning.algorithms.personal_layers import LocalLayers, PersonalLayers
from fedexec.learning.algorithms.process import build_process
from fedexec.learning.algorithms.rounds import Round
from fedexec.learning.keras.batches import Preprocess
from fedexec.learning.keras.gradients import LocalStep
from fedexec.learning.keras.models import ModelFn, build_model, refuse_own
from fedexec.learning.keras.names import numbered_afresh
from fedexec.learning.keras.objective import MetricsFn, Objective
from fedexec.learning.keras.tracing import with_short_tracebacks
from fedexec.learning.option_checks import TrainingOptions
from fedexec.privacy.settings import Privacy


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
    steps_per_round: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    client_optimizer: Any = None,
    keep_optimizer_state: bool = False,
    server_optimizer: tff.learning.optimizers.Optimizer | None = None,
    aggregator: Any = None,
    local_layers: LocalLayers = (),
    class_weight: Mapping[int, float] | None = None,
    loss_weights: Any = None,
    proximal_strength: float = 0.0,
    local_step: LocalStep | None = None,
    privacy: Privacy | None = None,
    compress: str | None = None,
) -> tff.learning.templates.LearningProcess:
    """Returns a process that trains a Keras model by federated averaging.

    A client's weight is its number of examples. Empty clients and non-finite updates weigh
    nothing, and draw a warning. When nothing weighs anything the model stays as it was. A round's
    metrics are `loss`, `num_examples`, `empty_clients`, `non_finite_clients`, `aggregator` and
    your own.

    Args:
        model_fn: Returns a built, uncompiled Keras model. Its weights are the initial ones.
        data: A computation from an ID to examples, such as `fedexec.client_dataset(spec)`, and
            clients are then IDs; or the spec of an example, and clients are then datasets.
        loss: A Keras loss, or one for each output. With None, the model's own losses, or
            `local_step`'s, and examples need no `y`.
        metrics_fn: Returns a list of Keras metrics.
        metadata_spec: Makes each client a pair of its data and such metadata. The fields
            `batch_size`, `epochs`, `steps_per_round`, `learning_rate` and `weight` override that
            setting, and `preprocess` must read any others.
        preprocess: `preprocess(examples, metadata)`, from one unbatched dataset to another. An
            example must end up as `(x, y)`, `(x, y, sample_weight)` or a mapping with those keys.
        batch_size: Examples in a step. Unknown dimensions are padded with zeros.
        epochs: Passes over a client's examples in a round.
        steps_per_round: That many steps in place of epochs, on examples drawn anew in each round.
        shuffle: Whether to shuffle the examples, by seed, round and client.
        seed: Fixes shuffling, random layers, `tf.random`, and initializers that have no seed.
        client_optimizer: A Keras optimizer, whose schedule runs on over the rounds, or one of
            `tff.learning.optimizers`. By default SGD at 0.01.
        keep_optimizer_state: Whether each client keeps that optimizer's state under its worker's
            `--state-dir`. Otherwise it begins afresh in each round.
        server_optimizer: One of `tff.learning.optimizers`. By default SGD at 1.0.
        aggregator: One of `tff.aggregators`. An unweighted one weights clients equally.
        local_layers: Names or classes of layers that each client keeps under its worker's
            `--state-dir`. With `[keras.layers.Layer]`, each client trains alone.
        class_weight: From a class's number to its weight in the loss, but not in the metrics.
        loss_weights: Each output's weight in the loss.
        proximal_strength: FedProx's mu (Li et al., 2020): how strongly a client's shared weights
            are pulled back to the server's.
        local_step: `local_step(model, batch)` returns the batch's mean loss and the gradients of
            `model.trainable_weights`. `batch` has `x`, `y` and `sample_weight`. Needs `loss=None`.
            `metrics_fn` measures its first call of `model(batch.x)`.
        privacy: Each person trains as a client would, and each site clips their updates and adds
            noise. People weigh the same. The metrics are noised, and are `loss`, `num_people`,
            `capped_people` and your own. No seed reaches the sampling, shuffling or noise.
        compress: `"float16"` or `"int8"`: the form in which large trainable weights, and each
            site's total update of them, travel. The server keeps them in full.

    Raises:
        ArgumentError: If an option is wrong, or the model does not fit the examples.
    """
    return build(TrainingOptions(**locals()))


@numbered_afresh()
def build(
    options: TrainingOptions, make_hook: HookFactory | None = None
) -> tff.learning.templates.LearningProcess:
    """Makes the parts of a round. Call it straight from a public builder, for warnings' sake."""
    in_steps, keeps = options.steps_per_round is not None, options.keep_optimizer_state
    if in_steps and options.epochs != 1:
        raise ArgumentError("steps_per_round takes the place of epochs. Pass only one of them.")
    clients = ClientFormat(options.data, options.metadata_spec, in_steps=in_steps)
    if options.privacy is not None:
        private.check_options(options, clients)
    if options.local_step is not None and options.loss is not None:
        raise ArgumentError(
            "local_step works out its own loss, so loss would be ignored. Pass loss=None."
        )
    model = build_model(options.model_fn, options.seed)
    if options.local_step is None:
        refuse_own(model, "train_step", "compute_metrics")
    personal = PersonalLayers(model, options.local_layers, clients)
    objective = Objective(model, options, options.class_weight)
    trainable = enumerate(model.variables().trainable)
    shared = {i: update_spec(v) for i, v in trainable if i not in personal.kept_weights}
    hooks: list[Hook] = [personal] if personal.kept_weights else []
    if make_hook is not None:
        hooks.append(make_hook(clients, shared))
    optimizer = client_optimizer(options.client_optimizer, model, is_kept=keeps)
    if keeps:
        hooks.append(KeptOptimizer(optimizer, len(tf.nest.flatten(model.variables())), clients))
    kept = {i for hook in hooks for i in hook.kept_weights}
    pulled = [i for i in shared if i not in kept]
    training = LocalTraining(model, objective, clients, options, optimizer, hooks, pulled)
    if not (changed := training.changed()):
        raise ArgumentError("Training would change no weight. Leave at least one layer unfrozen.")
    averaged = [i for i in changed if i not in kept]
    if not averaged:
        _check_alone(options, make_hook)
    rule = UpdateRule(model, averaged, options.server_optimizer)
    compression = rule.compression(options.compress)
    aggregation = (
        WeightedSum(compression)
        if options.aggregator is None
        else FactoryAggregation(options.aggregator, rule.type, compression)
    )
    report = objective.reporter()
    tuned = Settings(
        np.int64(options.batch_size),
        np.int64(options.steps_per_round or options.epochs),
        optimizer.rate,
        np.str_(options.seed),
    )
    round_ = Round(clients, training, rule, aggregation, report, tuned, hooks, compression)
    if options.privacy is not None:
        round_ = private.PrivateRound.of(round_, objective, options.privacy)
    process = build_process(model, round_, options.model_fn)
    if options.privacy is not None:
        private.check_graphs(process.next)
    return process


def _check_alone(options: TrainingOptions, make_hook: HookFactory | None) -> None:
    """Refuses what acts only on shared weights, when training changes none."""
    names = ("server_optimizer", "aggregator", "compress", "proximal_strength")
    if name := next(filter(vars(options).get, names), "build_scaffold" if make_hook else None):
        raise ArgumentError(
            f"Every weight that training changes is in local_layers, so {name} would have nothing "
            "to act on. Share a layer, or use build_fed_avg without it."
        )
