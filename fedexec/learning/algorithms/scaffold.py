"""SCAFFOLD (Karimireddy et al., 2020), with the paper's option II."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from fedexec._tff import tff
from fedexec.learning.algorithms.fed_avg import build
from fedexec.learning.keras.batches import Preprocess
from fedexec.learning.keras.gradients import LocalStep
from fedexec.learning.keras.models import ModelFn
from fedexec.learning.keras.objective import MetricsFn
from fedexec.learning.keras.tracing import with_short_tracebacks


@with_short_tracebacks
def build_scaffold(
    model_fn: ModelFn,
    *,
    data: Any,
    loss: Any,
    num_clients: int | None = None,
    metrics_fn: MetricsFn | None = None,
    metadata_spec: Any = None,
    preprocess: Preprocess | None = None,
    batch_size: int = 32,
    epochs: int = 1,
    shuffle: bool = True,
    seed: int = 0,
    client_optimizer: tff.learning.optimizers.Optimizer | None = None,
    server_optimizer: tff.learning.optimizers.Optimizer | None = None,
    local_layers: Iterable[str] = (),
    class_weight: Mapping[int, float] | None = None,
    loss_weights: Any = None,
    local_step: LocalStep | None = None,
) -> tff.learning.templates.LearningProcess:
    """Returns a process that trains a Keras model by SCAFFOLD.

    Each client corrects its gradients by the difference between the server's control variate and
    its own, which stays under its worker's `--state-dir`. Clients must be IDs, each listed once in
    a round. They weigh equally, as in the paper, unless their metadata has a `weight`. The options
    and metrics are those of `build_fed_avg`, and:

    Args:
        num_clients: How many clients there are in all: the paper's N. By default, the server's
            control variate is the mean over those that have taken part so far.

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
        local_layers=local_layers,
        class_weight=class_weight,
        loss_weights=loss_weights,
        local_step=local_step,
        scaffold=True,
        num_clients=num_clients,
    )
