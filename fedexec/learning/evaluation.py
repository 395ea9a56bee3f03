"""Evaluation at the sites."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

from fedexec._tff import tf, tff
from fedexec.learning import batches, options
from fedexec.learning.clients import ClientFormat
from fedexec.learning.models import ModelFn, build_model, variables_of, weights_type
from fedexec.learning.objective import MetricsFn, Objective
from fedexec.learning.personal import PersonalLayers, PersonalWeights
from fedexec.learning.tracebacks import with_short_tracebacks
from fedexec.learning.tracing import PortableFunction


@with_short_tracebacks
def build_evaluation(
    model_fn: ModelFn,
    *,
    data: Any,
    loss: Any,
    metrics_fn: MetricsFn | None = None,
    metadata_spec: Any = None,
    preprocess: batches.Preprocess | None = None,
    batch_size: int = 256,
    per_client: bool = False,
    local_layers: Iterable[str] = (),
) -> tff.Computation:
    """Returns a computation from weights and clients to `loss`, `num_examples` and the metrics.

    The metrics' variables are added up before their results are taken, so an AUC is that of all
    the clients' examples together. The options are those of `build_fed_avg`, and:

    Args:
        per_client: Adds `clients`: each one's metrics, in argument order, with its `client_id`
            if clients are IDs.
        local_layers: As in training. A client uses its latest layers up to the weights' round,
            and `model_fn`'s if it has none.

    Raises:
        ArgumentError: If an option is wrong, or the model does not fit the examples.
    """
    batch_size = options.whole_number(batch_size, "batch_size")
    options.optional_function(preprocess, "preprocess", ("examples", "metadata"), "examples")
    clients = ClientFormat(data, metadata_spec)
    model = build_model(model_fn)
    personal = PersonalLayers(model, local_layers, clients)
    objective = Objective(model, loss, metrics_fn)
    measure = _trace_measuring(objective, clients, preprocess, batch_size)
    report = objective.reporter()
    model_type = weights_type(model)
    if personal.positions:
        fields = PersonalWeights(model_type.trainable, model_type.non_trainable, tf.int64, tf.int64)
        model_type = tff.types.tensorflow_to_type(fields)

    @tff.tensorflow.computation(model_type, clients.type)
    def at_client(weights: Any, value: Any) -> Any:
        client = clients.open(value)
        flat = [*weights.trainable, *weights.non_trainable]
        if personal.positions:
            flat = personal.load(flat, client, weights.run, weights.round)
        start = zip(tf.nest.flatten(variables_of(model)), flat)
        sums = measure(client.examples, client.metadata, start=start)
        if not per_client:
            return sums, ()
        identity = {} if client.id is None else {"client_id": client.id}
        return sums, collections.OrderedDict(identity, **report(*sums))

    at_server = tff.tensorflow.computation(report, *at_client.type_signature.result[0])

    @tff.federated_computation(
        tff.FederatedType(model_type, tff.SERVER), tff.FederatedType(clients.type, tff.CLIENTS)
    )
    def evaluate(weights: Any, client_data: Any) -> Any:
        sums, own = tff.federated_map(at_client, (tff.federated_broadcast(weights), client_data))
        pooled = tff.federated_map(at_server, tff.federated_sum(sums))
        if not per_client:
            return pooled
        names = tff.structure.name_list(pooled.type_signature.member)
        return collections.OrderedDict(((name, pooled[name]) for name in names), clients=own)

    return evaluate


def _trace_measuring(
    objective: Objective,
    clients: ClientFormat,
    preprocess: batches.Preprocess | None,
    batch_size: int,
) -> PortableFunction:
    def step(count: tf.Tensor, batch: batches.Batch) -> tf.Tensor:
        objective.measure(batch, training=False)
        return count + batch.size

    def measure(examples: tf.data.Dataset, metadata: Any) -> Any:
        examples = batches.prepare(examples, metadata, preprocess)
        size = clients.setting(metadata, "batch_size", batch_size)
        count = batches.fold(batches.batched(examples, size), tf.constant(0, tf.int64), step)
        return objective.totals(), count

    return PortableFunction(measure, clients.examples_spec, clients.metadata_spec)
