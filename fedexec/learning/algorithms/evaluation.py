"""Evaluation at the sites."""

from __future__ import annotations

import collections
import operator
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedexec._tff import tf, tff
from fedexec.coordinator.reports import CallReport
from fedexec.errors import ArgumentError, ComputationError
from fedexec.language.arguments import fields as fields_of
from fedexec.learning import result_warnings
from fedexec.learning.algorithms import attendance, private
from fedexec.learning.algorithms.aggregation import Rows
from fedexec.learning.algorithms.clients import SETTINGS_SPEC, ClientFormat
from fedexec.learning.algorithms.personal_layers import (
    LocalLayers,
    PersonalLayers,
    PersonalWeights,
    check_weights,
)
from fedexec.learning.keras import batches, randomness
from fedexec.learning.keras.models import (
    ModelFn,
    build_model,
    flat_weights,
    freeing_models,
    refuse_own,
    weights_type,
)
from fedexec.learning.keras.names import numbered_afresh
from fedexec.learning.keras.objective import MetricsFn, Objective
from fedexec.learning.keras.tracing import PortableFunction, with_short_tracebacks
from fedexec.learning.measured import measured
from fedexec.learning.option_checks import ModelOptions
from fedexec.privacy.person_graph import for_each_person
from fedexec.privacy.settings import Privacy

_ONLY_DIRECTLY = (
    "An evaluation with per_site=True needs the workers' names, so it runs only when it is called "
    "directly on a federation, as from fedexec.connect."
)


@with_short_tracebacks
@freeing_models()
@numbered_afresh()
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
    local_layers: LocalLayers = (),
    per_site: bool = False,
    loss_weights: Any = None,
    privacy: Privacy | None = None,
) -> tff.Computation:
    """Returns a computation from weights and clients to `loss`, `num_examples` and the metrics.

    The metrics' variables are added up before their results are taken, so an AUC is that of all
    the clients' examples together. The options are those of `build_fed_avg`, and:

    Args:
        per_client: Adds `clients`: each one's metrics, in argument order, with its `client_id`
            if clients are IDs.
        local_layers: As in training. A client uses its latest layers up to the weights' round,
            and `model_fn`'s if it has none.
        per_site: Adds `sites`: from each worker's name to the metrics of its clients together.
            Only aggregates leave the sites.
        privacy: Each site adds noise, and people weigh the same. `clip_norm` is the most that a
            person's mean loss counts for. `num_people` and `capped_people` replace `num_examples`.

    Raises:
        ArgumentError: If an option is wrong, or the model does not fit the examples.
    """
    options = _Options(**locals())
    clients = ClientFormat(data, metadata_spec)
    if privacy is not None:
        private.check_options(options, clients)
    if per_site:
        clients.require_ids("per_site needs clients that belong to sites")
    model = build_model(model_fn)
    refuse_own(model, "test_step", "compute_metrics")
    personal = PersonalLayers(model, local_layers, clients)
    objective = Objective(model, options)
    measure = _trace_measuring(objective, clients, preprocess)
    report = objective.reporter(nan_if_wrong=per_client or per_site)
    if privacy is not None:
        people = private.PersonMetrics(objective, report, privacy, share=1, cap=privacy.clip_norm)
        report = people.report
    model_type = sent_type = weights_type(model)
    if personal.kept_weights:
        version = (tf.int64, tf.int64, tf.TensorSpec([None], tf.int64))
        fields = PersonalWeights(
            model_type.trainable, model_type.non_trainable, *version, attendance.SPEC
        )
        model_type = tff.types.tensorflow_to_type(fields)
        sent_type = tff.StructType(tff.structure.to_elements(model_type)[:-1])

    @tff.tensorflow.computation(sent_type, tf.int64, clients.type)
    def at_client(weights: Any, size: tf.Tensor, value: Any) -> Any:
        client = clients.open(value)
        flat = flat_weights(weights)
        found: list[tf.Tensor] = []
        if personal.kept_weights:
            flat, *found = personal.for_evaluation(weights, client)
        pairs = zip(tf.nest.flatten(model.variables()), flat)
        start = [pair for pair in pairs if not objective.is_scratch(pair[0])]
        if measure.uses(randomness.seed_variable()):
            seed = randomness.client_seed("0", tf.constant(0), client.seed_text(draws=True))
            start.append((randomness.seed_variable(), seed))
        sums = measure(client.examples, client.metadata, size, start=start)
        if privacy is not None:
            return for_each_person(people.of_person(*sums), privacy)
        if not per_client:
            return sums, (), *found
        identity = {} if client.id is None else {"client_id": client.id}
        return sums, collections.OrderedDict(identity, **report(*sums)), *found

    def report_with_sites(totals: Any, num_examples: Any) -> Any:
        rows = (totals, num_examples)
        pooled = report(*tf.nest.map_structure(lambda each: tf.reduce_sum(each, axis=0), rows))
        if "sites" in pooled:
            raise ArgumentError("The name 'sites' is already taken. Give that metric another.")
        specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, pooled)
        sites = tf.map_fn(lambda row: report(*row), rows, fn_output_signature=specs)
        return collections.OrderedDict(pooled, sites=sites)

    @tff.federated_computation(
        tff.FederatedType(model_type, tff.SERVER), tff.FederatedType(clients.type, tff.CLIENTS)
    )
    def evaluate(weights: Any, client_data: Any) -> Any:
        size = tff.federated_value(np.int64(batch_size), tff.CLIENTS)
        if personal.kept_weights:
            names = tff.structure.name_list(sent_type)
            weights = tff.federated_zip(collections.OrderedDict((n, weights[n]) for n in names))
        sent = (tff.federated_broadcast(weights), size, client_data)
        mapped = tff.federated_map(at_client, sent)
        sums, own, *found = mapped if privacy is None else (mapped, ())
        sums = _sum_at_each_site(sums) if per_site else tff.federated_sum(sums)
        at_server = tff.tensorflow.computation(
            report_with_sites if per_site else report, *sums.type_signature.member
        )
        pooled = tff.federated_map(at_server, sums)
        if not per_client and not found:
            return pooled
        names = tff.structure.name_list(pooled.type_signature.member)
        result = collections.OrderedDict((name, pooled[name]) for name in names)
        if found:
            result[attendance.FOUND] = tff.federated_sum(found[0])
        return (
            collections.OrderedDict(result, clients=own)
            if per_client
            else tff.federated_zip(result)
        )

    def prepare(arguments: dict[str, Any]) -> None:
        if per_site and isinstance(arguments["client_data"], tff.Value):
            raise ArgumentError(_ONLY_DIRECTLY)
        check_weights(arguments["weights"], bool(personal.kept_weights))
        if personal.kept_weights:
            clients.check_list(arguments)

    def finish(arguments: Any, metrics: Any, calls: list[CallReport]) -> Any:
        found = metrics.pop(attendance.FOUND, None)
        if personal.kept_weights and (ids := clients.ids(arguments)):
            fields = fields_of(arguments["weights"], model_type, "weights")
            given = PersonalWeights(*(value for value, _, _ in fields))
            ids = attendance.present(ids, calls)
            attendance.check(given.register, ids, found, int(given.round), personal.keeps)
        metrics = _with_named_sites(metrics, calls) if per_site else metrics
        return measured(metrics) if privacy is None else measured(metrics, people.fewest_people)

    def find(arguments: Any, metrics: Any) -> Iterator[str]:
        return (
            result_warnings.in_evaluation(metrics) if privacy is None else people.warnings(metrics)
        )

    if privacy is not None:
        private.check_graphs(evaluate)
    return result_warnings.Watched(evaluate, prepare=prepare, finish=finish, find=find)


class _Options(ModelOptions):
    per_client: Any
    per_site: Any


def _trace_measuring(
    objective: Objective, clients: ClientFormat, preprocess: batches.Preprocess | None
) -> PortableFunction:
    def step(count: tf.Tensor, batch: batches.Batch) -> tf.Tensor:
        objective.measure(batch, training=False)
        return count + batch.size

    def measure(examples: tf.data.Dataset, metadata: Any, batch_size: tf.Tensor) -> Any:
        examples = batches.prepare(examples, metadata, preprocess)
        clients.check_is_read(metadata)
        size = clients.setting(metadata, "batch_size", batch_size)
        count = batches.fold(batches.batched(examples, size), tf.constant(0, tf.int64), step)
        return objective.totals(count), count

    with randomness.seeded_layers():
        traced = PortableFunction(
            measure, clients.examples_spec, clients.metadata_spec, SETTINGS_SPEC.batch_size
        )
    for message in randomness.doubts(traced):
        warnings.warn(message, stacklevel=6)
    return traced


def _sum_at_each_site(value: Any) -> Any:
    """Like `tff.federated_sum`, with a row for each worker along a new first axis.

    A worker only ever accumulates, and only the coordinator merges. So each row is an aggregate, as
    a site's policy sees it.
    """
    member = value.type_signature.member
    rows = Rows(member)

    @tff.tensorflow.computation(rows.type, member)
    def accumulate(total: Any, own: Any) -> Any:
        return tf.nest.map_structure(tf.add, total, own)

    report = tff.federated_computation(lambda totals: totals, rows.type)
    return tff.federated_aggregate(value, rows.zeros(1), accumulate, rows.join, report)


def _with_named_sites(metrics: Any, calls: list[CallReport]) -> dict[str, Any]:
    """Workers are merged in the order in which a call's report lists them."""
    if not calls:
        raise ArgumentError(_ONLY_DIRECTLY)
    names = [name for name, worker in calls[-1].workers.items() if worker.clients]
    rows = metrics["sites"]
    if names and len(rows["loss"]) != len(names):
        raise ComputationError("The workers did not each answer with one total.")
    sites = {
        name: tf.nest.map_structure(operator.itemgetter(index), rows)
        for index, name in enumerate(names)
    }
    return collections.OrderedDict(metrics, sites=sites)
