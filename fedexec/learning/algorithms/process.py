"""Puts the halves of a round together as a TFF learning process."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError
from fedexec.language import read_only
from fedexec.language.bound import Bound
from fedexec.learning.algorithms import attendance
from fedexec.learning.algorithms.personal_layers import PersonalLayers, check_weights
from fedexec.learning.algorithms.rounds import Round
from fedexec.learning.keras.adapters import KerasAdapter
from fedexec.learning.keras.models import ModelFn, flat_weights, values_of, weights_type
from fedexec.learning.keras.tracing import LARGE_BYTES
from fedexec.learning.loop.identity import SeededProcess
from fedexec.learning.result_warnings import Watched

_Output = tff.learning.templates.LearningProcessOutput
# Protocol buffers end at 2 GiB.
MAX_GRAPH_BYTES = 2_000_000_000


def build_process(model: KerasAdapter, round_: Round, model_fn: ModelFn) -> SeededProcess:
    fixed = FixedWeights(model, round_.rule.positions)
    initialize = _build_initialize(model, round_, fixed)
    state_type = initialize.type_signature.result.member
    next_round = _build_next(state_type, round_, fixed)
    get_weights, set_weights = _build_accessors(state_type, round_, fixed)
    personal = any(isinstance(hook, PersonalLayers) for hook in round_.hooks)

    def finish_round(*call: Any) -> Any:
        output = round_.finish(*call)
        return output._replace(state=fixed.sealed(output.state))

    @tff.federated_computation
    def server() -> Any:
        return _at_server(round_.rule.initial_optimizer_state), round_.aggregation.initialize()

    return SeededProcess(
        initialize,
        Watched(next_round, prepare=round_.prepare, finish=finish_round, find=round_.warnings),
        get_weights,
        Watched(
            set_weights,
            prepare=lambda own: check_weights(own["weights"], personal),
            finish=fixed.finish,
        ),
        seed=int(round_.settings.seed),
        model_fn=model_fn,
        server=server,
    )


def _build_initialize(model: KerasAdapter, round_: Round, fixed: FixedWeights) -> Bound:
    initial = fixed.initial(values_of(model))

    def first_state(weights: Any, given: Any = None) -> Any:
        """The model's weights are those that are `given`, or else constants from `weights`."""

        def start() -> Any:
            return (
                tf.nest.map_structure(tf.constant, weights),
                tf.constant(0, tf.int64),
                round_.rule.initial_optimizer_state(),
            )

        constants, finished, optimizer = _at_server(start)
        fields = {
            "global_model_weights": constants if given is None else given,
            "round": finished,
            "run": tff.federated_value((), tff.SERVER),
            "optimizer": optimizer,
            "aggregator": round_.aggregation.initialize(),
        }
        for hook in round_.hooks:
            fields[hook.field] = _at_server(hook.initial)
        for field in round_.state_class._fields:
            if field.endswith(attendance.REGISTER):
                fields[field] = _at_server(attendance.empty)
            elif field not in fields:
                fields[field] = tff.federated_value((), tff.SERVER)
        return tff.federated_zip(round_.state_class(**fields))

    @tff.federated_computation(weights_type(model))
    def initialize(weights: Any) -> Any:
        return first_state((), tff.federated_value(weights, tff.SERVER))

    def whole() -> tff.Computation:
        if (size := sum(value.nbytes for value in tf.nest.flatten(initial))) > MAX_GRAPH_BYTES:
            raise ArgumentError(
                f"The model's weights take {size:,} bytes, and a computation can hold "
                f"{MAX_GRAPH_BYTES:,} at most. So process.initialize cannot be serialised, or be "
                "part of another computation. Call it by itself, and pass on its result."
            )
        return tff.federated_computation(lambda: first_state(initial))

    return Bound(Watched(initialize, finish=fixed.finish), initial, whole)


def _build_next(state_type: tff.Type, round_: Round, fixed: FixedWeights) -> tff.Computation:
    def with_weights(state: Any, weights: Any) -> Any:
        return state_type.python_container(weights, *list(state)[1:])

    @tff.federated_computation(
        tff.FederatedType(state_type, tff.SERVER),
        tff.FederatedType(round_.clients.type, tff.CLIENTS),
    )
    def next_round(state: Any, client_data: Any) -> Any:
        weights = state.global_model_weights
        if fixed.positions:
            state = _rearranged(lambda s: with_weights(s, fixed.left_out(s[0])), state)
        if round_.hooks:
            state = _mapped(round_.begin, state)
        broadcast = tff.federated_broadcast(round_.for_clients(state, weights))
        answers = _mapped(round_.at_client, broadcast, client_data)
        sums = [hook.add_up for hook in round_.senders] + [tff.federated_sum] * len(round_.keepers)
        totals = [add_up(answers[i]) for i, add_up in enumerate(sums)]
        reports = answers[len(totals)] if totals else answers
        aggregated = tff.federated_zip(round_.aggregation.aggregate(state.aggregator, reports))
        gathered = tff.federated_zip((state, aggregated, *totals))
        output = _mapped(lambda parts: round_.at_server(*parts), gathered)
        state = output.state
        if fixed.positions:
            state = _rearranged(
                lambda s, w: with_weights(s, fixed.put_back(s[0], w)), state, weights
            )
        return _Output(state, output.metrics)

    return next_round


def _at_server(function: Callable[[], Any]) -> Any:
    return tff.federated_eval(tff.tensorflow.computation(function), tff.SERVER)


def _mapped(function: Callable[..., Any], *values: Any, kind: Any = None) -> Any:
    types = [value.type_signature.member for value in values]
    computation = (kind or tff.tensorflow.computation)(function, *types)
    return tff.federated_map(computation, values if len(values) > 1 else values[0])


# A function that only selects and builds structs runs no graph, and so copies nothing.
_rearranged = functools.partial(_mapped, kind=tff.federated_computation)


def _build_accessors(
    state_type: tff.Type, round_: Round, fixed: FixedWeights
) -> tuple[tff.Computation, tff.Computation]:
    computation = tff.federated_computation if fixed.positions else tff.tensorflow.computation

    @computation(state_type)
    def get_model_weights(state: Any) -> Any:
        weights = state.global_model_weights
        for hook in round_.hooks:
            weights = hook.give_weights(weights, state)
        return weights

    @computation(state_type, get_model_weights.type_signature.result)
    def set_model_weights(state: Any, weights: Any) -> Any:
        state = state_type.python_container(*state)
        for hook in round_.hooks:
            state = hook.take_weights(weights, state)
        shared = tff.learning.models.ModelWeights(weights.trainable, weights.non_trainable)
        return state._replace(global_model_weights=shared)

    return get_model_weights, set_model_weights


class FixedWeights:
    """Large weights that no round changes: frozen layers, and personal layers' initial values.

    They are read-only, so that they travel once, and go round the server's graphs, which would
    copy. Positions are those in a flat list of weights, the trainable ones first.
    """

    def __init__(self, model: KerasAdapter, changing: Collection[int]) -> None:
        self._structure = tf.nest.map_structure(lambda _: 0, model.variables())
        sizes = {
            position: math.prod(variable.shape) * variable.dtype.size
            for position, variable in enumerate(tf.nest.flatten(model.variables()))
            if position not in changing
        }
        self.positions = {position for position, size in sizes.items() if size > LARGE_BYTES}
        # A backbone's small tensors add up. They go through the graphs, but need not travel again.
        self._read_only = [p for p, size in sizes.items() if self.positions and size >= 128]

    def left_out(self, weights: Any) -> Any:
        """For an unplaced `tff.Value`: the weights, with an empty tuple for each that is fixed."""
        flat = flat_weights(weights)
        return self._pack([() if i in self.positions else w for i, w in enumerate(flat)])

    def put_back(self, weights: Any, source: Any) -> Any:
        """Undoes `left_out`, with the fixed weights of `source`."""
        pairs = enumerate(zip(flat_weights(weights), flat_weights(source)))
        return self._pack([old if i in self.positions else new for i, (new, old) in pairs])

    def initial(self, values: list[np.ndarray]) -> Any:
        """Weights that share the memory of `values`, which nothing writes to."""
        for i in self._read_only:
            values[i] = read_only.sealed(values[i], copy=False)
        return self._pack(values)

    def finish(self, arguments: Any, state: Any, calls: Any) -> Any:
        return self.sealed(state)

    def sealed(self, state: Any) -> Any:
        """For a call's result: the state, with the fixed weights read-only."""
        if not self.positions:
            return state
        flat = flat_weights(state.global_model_weights)
        for i in self._read_only:
            if not read_only.is_read_only(flat[i]):
                flat[i] = read_only.sealed(np.asarray(flat[i]))
        return state._replace(global_model_weights=self._pack(flat))

    def _pack(self, flat: list[Any]) -> tff.learning.models.ModelWeights:
        return tf.nest.pack_sequence_as(self._structure, flat)
