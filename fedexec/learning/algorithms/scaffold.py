"""SCAFFOLD (Karimireddy et al., 2020), with the paper's option II."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fedexec._tff import tf, tff
from fedexec.errors import ComputationError
from fedexec.language import client_state
from fedexec.learning.algorithms import secure_variates
from fedexec.learning.algorithms.clients import Client, ClientFormat
from fedexec.learning.algorithms.fed_avg import build
from fedexec.learning.algorithms.hook import FedAvgState, Hook, Loaded, Outcome
from fedexec.learning.algorithms.personal_layers import LocalLayers
from fedexec.learning.keras.batches import Preprocess
from fedexec.learning.keras.gradients import LocalStep
from fedexec.learning.keras.models import ModelFn
from fedexec.learning.keras.objective import MetricsFn
from fedexec.learning.keras.tracing import with_short_tracebacks
from fedexec.learning.option_checks import TrainingOptions
from fedexec.validation import Count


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
    local_step: LocalStep | None = None,
    compress: str | None = None,
) -> tff.learning.templates.LearningProcess:
    """Returns a process that trains a Keras model by SCAFFOLD.

    Each client corrects its gradients by the difference between the server's control variate and
    its own, which stays under its worker's `--state-dir`. Clients must be IDs, each listed once in
    a round. They weigh equally, as in the paper, unless their metadata has a `weight`. The options
    and metrics are those of `build_fed_avg`, and:

    Args:
        num_clients: How many clients there are in all: the paper's N. By default, the server's
            control variate is the mean over those that have taken part so far.
        aggregator: `tff.learning.secure_aggregator()`, or a mean of a `SecureSumFactory`. The
            variates are then summed securely too, and are zeroed and clipped if the updates are.

    Raises:
        ArgumentError: If an option is wrong, or the model does not fit the examples.
    """
    options = _Options(**locals())
    if aggregator is None:
        return build(options, functools.partial(_Scaffold, options.num_clients))
    limits = secure_variates.limits_of(aggregator)
    return build(options, functools.partial(_SecureScaffold, limits, options.num_clients))


class _Options(TrainingOptions):
    num_clients: Count | None


_FIELDS = [*FedAvgState._fields, "control", "run_register", "control_register"]
ScaffoldState = collections.namedtuple("ScaffoldState", _FIELDS)  # type: ignore[misc]


class ServerControl(NamedTuple):
    """`total` is the sum of the control variates of the `clients` that have one."""

    total: Any
    clients: Any
    version: Any


class _Scaffold(Hook):
    """A client's control variate is its latest mean gradient, and the server's the mean of those.

    The paper's option II sets a client's to `c_i - c + (x - y) / (K * rate)`. Under SGD that is the
    mean of its gradients, which needs no rate and loses no precision.
    """

    field = "control"
    state_class = ScaffoldState
    sends = True
    weighs_equally = True
    keeps = "control variates"
    kept_name = "scaffold"
    once_a_round = "SCAFFOLD, since the server's control variate would count it twice from now on"

    def __init__(
        self, num_clients: int | None, clients: ClientFormat, shared: Mapping[int, tf.TensorSpec]
    ) -> None:
        clients.require_ids("SCAFFOLD keeps a control variate under each client's ID")
        self._num_clients, self._positions = num_clients, list(shared)
        self.given_specs = tuple(shared.values())
        # The client's variate, and 1 once the server has counted it.
        self._kept = client_state.ClientState(self.kept_name, (self.given_specs, tf.int64))

    def initial(self) -> Any:
        zeros = tuple(tf.zeros(spec.shape, spec.dtype) for spec in self.given_specs)
        return ServerControl(zeros, tf.constant(0, tf.int64), client_state.first_version())

    def begin(self, server: ServerControl, finished_rounds: tf.Tensor) -> ServerControl:
        return server._replace(version=client_state.next_version(server.version))

    def load(self, server: ServerControl, client: Client, weights: list[tf.Tensor]) -> Loaded:
        clients, name = tf.maximum(server.clients, self._num_clients or 1), client.id_text
        own, known = self._kept.read(name, client_state.previous_version(server.version))
        means = [total / tf.cast(clients, total.dtype) for total in server.total]
        corrections = tuple(mean - old for mean, old in zip(means, own))
        return Loaded(weights, corrections, (name, own, known))

    def start_steps(self, given: Sequence[tf.Tensor]) -> Any:
        """The number of steps, and the sums of their gradients."""
        sums = [tf.raw_ops.ZerosLike(x=correction) for correction in given]
        return tf.constant(0, tf.int64), sums

    def change_gradients(
        self,
        gradients: list[Any],
        variables: Sequence[tf.Variable],
        given: Sequence[tf.Tensor],
        carried: Any,
    ) -> tuple[list[Any], Any]:
        corrected, steps, sums = list(gradients), carried[0], list(carried[1])
        for index, (i, correction) in enumerate(zip(self._positions, given)):
            if gradients[i] is not None:
                dense = tf.convert_to_tensor(gradients[i])
                sums[index] += tf.ensure_shape(tf.cast(dense, correction.dtype), correction.shape)
                corrected[i] = dense + tf.cast(correction, dense.dtype)
        return corrected, (steps + 1, sums)

    def end_steps(self, carried: Any) -> tuple[tf.Tensor, ...]:
        steps, sums = carried
        return tuple(total / tf.cast(tf.maximum(steps, 1), total.dtype) for total in sums)

    def save(
        self, server: ServerControl, client: Client, loaded: Loaded, outcome: Outcome
    ) -> tuple[Any, list[tf.Tensor]]:
        """Sends the change in the client's variate, and 1 if it had none."""
        (name, own, known), counts = loaded.note, outcome.counts
        new = tuple(tf.where(counts, fresh, old) for fresh, old in zip(outcome.gathered, own))
        now_known = tf.maximum(known, tf.cast(counts, tf.int64))
        sent = tuple(after - before for after, before in zip(new, own)), now_known - known
        return sent, [self._kept._write(name, server.version, (new, now_known))]

    def update(self, server: Any, total: Any) -> Any:
        change, newcomers = total
        total = tuple(old + more for old, more in zip(server.total, change))
        return server._replace(total=total, clients=server.clients + newcomers)

    def version(self, server: ServerControl) -> Any:
        return server.version

    def check_round(self, server: ServerControl) -> None:
        if self._num_clients is not None and server.clients > self._num_clients:
            raise ComputationError(
                f"num_clients is {self._num_clients}, but more clients have taken part: "
                f"{server.clients}. Pass the number of clients in the whole study, and not in one "
                "round, or leave num_clients out."
            )


SecureControl = collections.namedtuple("SecureControl", [*ServerControl._fields, "estimates"])  # type: ignore[misc]


class _SecureScaffold(_Scaffold):
    """The server also keeps an estimate for each of the `limits`."""

    def __init__(self, limits: Sequence[str], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._limits = {name: secure_variates.LIMITS[name] for name in limits}

    def initial(self) -> Any:
        estimates = tuple(tf.constant(limit.first, tf.float64) for limit in self._limits.values())
        return SecureControl._make([*super().initial(), estimates])

    def save(
        self, server: Any, client: Client, loaded: Loaded, outcome: Outcome
    ) -> tuple[Any, list[tf.Tensor]]:
        estimates = dict(zip(self._limits, server.estimates))
        variate, keeps, within = secure_variates.limited(
            outcome.gathered, outcome.counts, estimates
        )
        kept = outcome._replace(gathered=variate, counts=keeps)
        (change, is_new), writes = super().save(server, client, loaded, kept)
        counts = tf.cast([True, outcome.counts, *within.values()], tf.int64)
        return (secure_variates.encoded(change), is_new, counts), writes

    def add_up(self, sent: tff.Value) -> tff.Value:
        return tff.federated_secure_sum_bitwidth(sent, secure_variates.BITS)

    def update(self, server: Any, total: Any) -> Any:
        change, newcomers, counts = total
        clients, counted, *within = tf.unstack(counts)
        estimates = tuple(
            limit.next(estimate, count, counted)
            for limit, estimate, count in zip(self._limits.values(), server.estimates, within)
        )
        change = secure_variates.decoded(change, clients, server.total)
        return super().update(server._replace(estimates=estimates), (change, newcomers))
