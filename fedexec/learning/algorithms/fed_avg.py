"""Federated averaging (McMahan et al., 2017) with a server optimizer (Reddi et al., 2021)."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from fedexec._tff import tff
from fedexec.errors import ArgumentError
from fedexec.learning import option_checks
from fedexec.learning.algorithms import private
from fedexec.learning.algorithms.aggregation import UpdateRule, build_aggregation, update_spec
from fedexec.learning.algorithms.clients import ClientFormat, settings_of
from fedexec.learning.algorithms.hook import Hook, HookFactory
from fedexec.learning.algorithms.local_training import LocalTraining
from fedexec.learning.algorithms.personal_layers import PersonalLayers
from fedexec.learning.algorithms.private import PrivateRound
from fedexec.learning.algorithms.process import build_process
from fedexec.learning.algorithms.rounds import Round
from fedexec.learning.keras.batches import Preprocess
from fedexec.learning.keras.gradients import LocalStep, LossGradients, OwnGradients
from fedexec.learning.keras.models import ModelFn, build_model
from fedexec.learning.keras.objective import MetricsFn, Objective
from fedexec.learning.keras.tracing import with_short_tracebacks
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
    shuffle: bool = True,
    seed: int = 0,
    client_optimizer: tff.learning.optimizers.Optimizer | None = None,
    server_optimizer: tff.learning.optimizers.Optimizer | None = None,
    aggregator: Any = None,
    local_layers: Iterable[str] = (),
    class_weight: Mapping[int, float] | None = None,
    loss_weights: Any = None,
    proximal_strength: float = 0.0,
    local_step: LocalStep | None = None,
    privacy: Privacy | None = None,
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
            `batch_size`, `epochs`, `learning_rate` and `weight` override that setting.
        preprocess: `preprocess(examples, metadata)`, from one unbatched dataset to another. An
            example must end up as `(x, y)`, `(x, y, sample_weight)` or a mapping with those keys.
        batch_size: Examples in a step. Unknown dimensions are padded with zeros.
        epochs: Passes over a client's examples in a round.
        shuffle: Whether to shuffle the examples, by seed, round and client.
        seed: Fixes shuffling, Keras's random layers, and initializers that have no seed.
        client_optimizer: One of `tff.learning.optimizers`. By default SGD at 0.01.
        server_optimizer: The same for the server. By default SGD at 1.0.
        aggregator: One of `tff.aggregators`. An unweighted one weights clients equally.
        local_layers: Names of layers that each client keeps under its worker's `--state-dir`.
        class_weight: From a class's number to its weight in the loss, but not in the metrics.
        loss_weights: Each output's weight in the loss.
        proximal_strength: FedProx's mu (Li et al., 2020): how strongly a client's shared weights
            are pulled back to the server's.
        local_step: `local_step(model, batch)` returns the batch's mean loss and the gradients of
            `model.trainable_weights`. `batch` has `x`, `y` and `sample_weight`. Needs `loss=None`.
        privacy: Each person trains as a client would, and each site clips their updates and adds
            noise. People weigh the same. The metrics are noised, and are `loss`, `num_people`,
            `capped_people` and your own. No seed reaches the sampling, shuffling or noise.

    Raises:
        ArgumentError: If an option is wrong, or the model does not fit the examples.
    """
    return build(
        model_fn,
        data=data,
        loss=loss,
        metrics_fn=metrics_fn,
        metadata_spec=metadata_spec,
        preprocess=preprocess,
        batch_size=batch_size,
        epochs=epochs,
        shuffle=shuffle,
        seed=seed,
        client_optimizer=client_optimizer,
        server_optimizer=server_optimizer,
        aggregator=aggregator,
        local_layers=local_layers,
        class_weight=class_weight,
        loss_weights=loss_weights,
        proximal_strength=proximal_strength,
        local_step=local_step,
        privacy=privacy,
    )


def build(
    model_fn: ModelFn,
    *,
    data: Any,
    loss: Any,
    metrics_fn: Any,
    metadata_spec: Any,
    preprocess: Any,
    batch_size: Any,
    epochs: Any,
    shuffle: Any,
    seed: Any,
    client_optimizer: Any,
    server_optimizer: Any,
    local_layers: Any,
    class_weight: Any,
    loss_weights: Any,
    local_step: Any,
    aggregator: Any = None,
    proximal_strength: float = 0.0,
    make_hook: HookFactory | None = None,
    privacy: Any = None,
) -> tff.learning.templates.LearningProcess:
    seed = option_checks.whole_number(seed, "seed", least=None)
    batch_size = option_checks.whole_number(batch_size, "batch_size")
    epochs = option_checks.whole_number(epochs, "epochs")
    client_optimizer = option_checks.optimizer_or_sgd(
        client_optimizer, "client_optimizer", rate=0.01
    )
    server_optimizer = option_checks.optimizer_or_sgd(
        server_optimizer, "server_optimizer", rate=1.0
    )
    option_checks.optional_function(preprocess, "preprocess", ("examples", "metadata"), "examples")
    if shuffle not in (True, False):
        raise ArgumentError(f"shuffle must be True or False, but is {shuffle!r}.")
    clients = ClientFormat(data, metadata_spec)
    if privacy is not None:
        private.check_private_options(
            privacy,
            clients,
            aggregator=aggregator is not None,
            local_layers=local_layers,
            metadata_spec=metadata_spec is not None,
        )
    option_checks.optional_function(
        local_step, "local_step", ("model", "batch"), "(loss, gradients)"
    )
    if local_step is not None and (loss is not None or metrics_fn is not None):
        raise ArgumentError(
            "local_step works out its own loss, so loss and metrics_fn would be ignored. Pass "
            "loss=None, and update metrics that are attributes of the model in the step."
        )
    model = build_model(model_fn, seed, depth=1)
    personal = PersonalLayers(model, local_layers, clients)
    objective = Objective(
        model, loss, metrics_fn, loss_weights=loss_weights, class_weight=class_weight
    )
    trainable = enumerate(model.variables().trainable)
    shared = {i: update_spec(v) for i, v in trainable if i not in personal.kept_weights}
    hooks: list[Hook] = [personal] if personal.kept_weights else []
    if make_hook is not None:
        hooks.append(make_hook(clients, shared))
    kept = {i for hook in hooks for i in hook.kept_weights}
    training = LocalTraining(
        model,
        objective,
        clients,
        preprocess=preprocess,
        shuffle=shuffle,
        optimizer=client_optimizer,
        differentiate=LossGradients(model, objective)
        if local_step is None
        else OwnGradients(model, objective, local_step),
        pulled=[i for i in shared if i not in kept],
        proximal_strength=option_checks.non_negative(proximal_strength, "proximal_strength"),
        hooks=hooks,
    )
    rule = UpdateRule(model, [i for i in training.changed() if i not in kept], server_optimizer)
    aggregation = build_aggregation(aggregator, rule.type)
    if "weight" in clients.settings and not aggregation.weighted:
        warnings.warn(
            "This aggregator weights clients equally, so the metadata's weight only decides "
            "whether a client counts: 0 leaves its update out.",
            stacklevel=4,
        )
    report = objective.reporter(depth=1)
    tuned = settings_of(
        batch_size=batch_size, epochs=epochs, learning_rate=training.learning_rate, seed=seed
    )
    round_ = Round(clients, training, rule, aggregation, report, tuned, hooks)
    if privacy is None:
        return build_process(model, round_)
    process = build_process(model, PrivateRound.of(round_, model, objective, privacy))
    private.check_private_graphs(process.next)
    return process
