"""A model's loss and metrics, kept as totals that can be added up across clients."""

from __future__ import annotations

import collections
import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedexec._tff import tf
from fedexec.errors import ArgumentError
from fedexec.graphs import failures
from fedexec.graphs.nodes import function_attrs, functions_by_name
from fedexec.learning.keras import loss_options, tracing
from fedexec.learning.keras.adapters import KerasAdapter
from fedexec.learning.keras.batches import Batch, not_an_example
from fedexec.learning.keras.loss_options import in_keras
from fedexec.learning.keras.names import stable
from fedexec.learning.keras.tracing import (
    PortableFunction,
    eager_variables,
    gathering_in_place,
    may_write,
    replaced_method,
)
from fedexec.learning.option_checks import ModelOptions

MetricsFn = Callable[[], Any]
Reporter = Callable[[Sequence[tf.Tensor], tf.Tensor], dict[str, Any]]

_RESERVED_NAMES = (
    "aggregator",
    "client_id",
    "clients",
    "empty_clients",
    "loss",
    "non_finite_clients",
    "num_examples",
    "round",
    "rounds_found",
)
_UNBATCHED = "Note that data and preprocess must give single examples, not batches."
# A sum may begin at an epsilon, against division by zero.
_NEARLY_ZERO = 1e-5
_ADDING = {
    "AssignAddVariableOp",
    "AssignSubVariableOp",
    "ResourceScatterAdd",
    "ResourceScatterNdAdd",
}
_SHAPE_ONLY = {"OnesLike", "Rank", "Shape", "Size", "VariableShape", "ZerosLike"}
_PLUS = {"Add", "AddN", "AddV2", "BiasAdd"}


class Objective:
    """Measures a model on batches. Trace `measure` first: Keras makes its variables then."""

    def __init__(
        self,
        model: KerasAdapter,
        options: ModelOptions,
        class_weight: Mapping[int, float] | None = None,
    ) -> None:
        loss, metrics_fn = options.loss, options.metrics_fn
        if isinstance(loss, type):
            raise ArgumentError(
                "loss must be a Keras loss, such as keras.losses.MeanSquaredError() with its "
                f"parentheses, but is {loss!r}."
            )
        metrics = in_keras(model.keras, "metrics", metrics_fn() if metrics_fn else None)
        for metric in (*tf.nest.flatten(metrics), *model.model.metrics):
            if isinstance(metric, model.keras.metrics.Metric) and getattr(metric, "built", True):
                _reset(model, metric)
        self._model = model
        self._trainable_count = len(model.variables().trainable)
        self._needs_labels = loss is not None or bool(metrics)
        self._weigh = loss_options.by_class(class_weight, loss)
        loss, loss_weights = loss_options.by_output(options.loss_weights, loss, model)
        model.compile(in_keras(model.keras, "losses", loss), loss_weights, metrics)

    def measure(self, batch: Batch, *, training: bool) -> tf.Tensor:
        """Runs the model, adds the batch to the totals and returns its loss."""
        if batch.y is None and self._needs_labels:
            raise not_an_example(f"only x={_specs(batch.x)}")
        self._check_batched_once(batch)
        with self.calling_model(batch) as checked:
            try:
                return self._model.measure(checked, self._weigh, training=training)
            except ArgumentError:
                raise
            except AttributeError as error:
                if not self._model.overrides("compile"):
                    raise
                raise ArgumentError(
                    "The model's own compile is not called, so set what it needs in __init__. "
                    f"Python says: {error}"
                ) from error
            except (KeyError, TypeError, ValueError) as error:
                raise ArgumentError(
                    f"The model, loss and metrics do not fit batches of x={_specs(batch.x)} and "
                    f"y={_specs(batch.y)}. {_UNBATCHED} Keras says: {error}"
                ) from error

    @contextlib.contextmanager
    def measuring_own_step(self, batch: Batch) -> Iterator[Batch]:
        """The same as `calling_model` for a `local_step`, whose first predictions are measured."""
        model = self._model.model
        predictions: list[Any] = []

        def call(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(layer, *args, **kwargs)
            given = tf.nest.flatten([*args, *kwargs.values()][:1])
            is_batch = list(map(id, given)) == list(map(id, tf.nest.flatten(checked.x)))
            # What is worked out in a branch, a loop or a tf.function cannot be used outside it.
            if layer is model and is_batch and tf.compat.v1.get_default_graph() is self._step_graph:
                predictions.append(result)
            return result

        with self.calling_model(batch) as checked, eager_variables():
            if not self._needs_labels:
                yield checked
                return
            if batch.y is None:
                raise not_an_example(f"only x={_specs(batch.x)}")
            with replaced_method(type(model), "__call__", call):
                yield checked
            if not predictions:
                raise ArgumentError(
                    "metrics_fn measures what model(batch.x) returns in local_step, which makes no "
                    "such call outside a branch, a loop or a tf.function. Add one, such as "
                    "model(batch.x, training=False)."
                )
            self._model.update_metrics(batch, predictions[0])

    @contextlib.contextmanager
    def calling_model(self, batch: Batch) -> Iterator[Batch]:
        """Surrounds the tracing of a step. Yields the batch to give to the model."""
        self._step_graph = tf.compat.v1.get_default_graph()
        frozen = self._model.variables().non_trainable
        with self._model.normalizing_by_variables(), gathering_in_place(frozen):
            yield self._of_fixed_size(batch)
        if len(self._model.variables().trainable) > self._trainable_count:
            raise ArgumentError(
                "model_fn returned a model of which some layers have no weights yet. Call it once "
                "on a batch before returning it."
            )

    def is_scratch(self, variable: tf.Variable) -> bool:
        """Whether Keras lists as a weight what is a metric's total or a recurrent state.

        Each client begins those afresh, and they are no part of its update.
        """
        totals = self._variables(self._model.model.metrics)
        return any(variable is each for each in (*totals, *self._model.recurrent_states()))

    def totals(self, count: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """The metrics' state after `count` examples. `reporter` takes the clients' sum of it."""
        variables = self._variables(metric for _, metric in self._metrics())
        totals = tuple(variable.read_value() for variable in variables)
        with tf.init_scope():
            changing = [v for v in variables if may_write(self._step_graph, v)]
            offset = [v for v in changing if np.any(np.abs(v.numpy()) > _NEARLY_ZERO)]
            self._not_sums = [*_not_running_sums(self._step_graph, changing), *offset]
        return (*totals, tf.cast(count > 0, tf.int64)) if self._not_sums else totals

    def sums_by_metric(self, option: str) -> list[tuple[str, tf.Variable, bool]]:
        """For each of `totals`: its metric's name, its variable, and whether a step changes it."""
        pairs = [(name, v) for name, metric in self._metrics() for v in self._variables([metric])]
        for name, variable in pairs:
            if any(variable is each for each in self._not_sums):
                raise ArgumentError(
                    f"The metric {name} does not keep sums, so it cannot be used with {option}."
                )
        return [(name, v, may_write(self._step_graph, v)) for name, v in pairs]

    def reporter(self, *, nan_if_wrong: bool = False) -> Reporter:
        """Returns a function, for TFF's graphs, from totals and a count to named metrics.

        A metric that is no sum is right for one client only. For more, it is an error or NaN.
        """
        names, metrics = zip(*self._metrics())
        self._check_names(names)
        results = PortableFunction(lambda: [metric.result() for metric in metrics])
        variables = self._variables(metrics)
        # A constant of the metric's must not be multiplied by the number of clients.
        constant = [not may_write(self._step_graph, v) and np.any(v.numpy()) for v in variables]
        wrong = {id(variable) for variable in self._not_sums if results.uses(variable)}
        unpooled = [n for n, m in zip(names, metrics) if wrong & set(map(id, self._variables([m])))]
        reason = (
            f"The metric {' and '.join(unpooled)} does not keep sums, so it cannot be "
            "pooled over several clients. Only add to its variables in update_state, starting "
            "from zero, and work out the rest in result."
        )
        if unpooled:
            warnings.warn(reason, stacklevel=6)

        def report(totals: Sequence[tf.Tensor], num_examples: tf.Tensor) -> dict[str, Any]:
            start = [pair for pair, fixed in zip(zip(variables, totals), constant) if not fixed]
            loss, *others = results(start=start)
            named = collections.OrderedDict(
                [("loss", loss), ("num_examples", num_examples), *zip(names[1:], others)]
            )
            for name in unpooled:
                named[name] = tf.nest.map_structure(
                    lambda value: _if_one_client(value, totals[-1], reason, nan_if_wrong),
                    named[name],
                )
            return named

        return report

    def _check_names(self, names: Sequence[str]) -> None:
        for name in names[1:]:
            if name in _RESERVED_NAMES or names.count(name) > 1:
                raise ArgumentError(
                    f"The name {name!r} is already taken. Give that metric another with name=."
                )

    def _of_fixed_size(self, batch: Batch) -> Batch:
        if not (states := self._model.recurrent_states()):
            return batch
        size = states[0].shape[0]
        message = (
            f"The model has a stateful recurrent layer, so every batch must have {size} examples. "
            f"Pass batch_size={size}, and leave out the remainder with preprocess=lambda examples, "
            f"metadata: examples.batch({size}, drop_remainder=True).unbatch()."
        )
        with tf.control_dependencies([failures.check(tf.equal(batch.size, size), message)]):
            return tf.nest.map_structure(lambda t: t if t is None else tf.identity(t), batch)

    def _check_batched_once(self, batch: Batch) -> None:
        # Dense layers take any rank, so Keras would train on batches of batches without a word.
        inputs = getattr(self._model.model, "inputs", None) or ()
        declared = [tf.TensorShape(tensor.shape) for tensor in inputs]
        given = [tensor.shape for tensor in tf.nest.flatten(batch.x)]
        if not declared or any(shape.rank is None for shape in [*declared, *given]):
            return
        most = max(shape.rank for shape in declared)
        if all(shape.rank > most and shape[-1] != 1 for shape in given):
            raise ArgumentError(
                f"The model takes batches of the shape {declared[0]}, but would get {given[0]}. "
                f"{_UNBATCHED}"
            )

    def _metrics(self) -> list[tuple[str, Any]]:
        """The compiled ones, and those of the model's own that its call updates."""
        named = [(stable(name), metric) for name, metric in self._model.compiled_metrics()]
        for metric in self._model.model.metrics:
            updated = any(may_write(self._step_graph, v) for v in self._variables([metric]))
            if updated and not any(metric is known for _, known in named):
                name, taken = stable(metric.name), {*_RESERVED_NAMES, *dict(named)}
                while name in taken:
                    name = f"model_{name}"
                named.append((name, metric))
        return named

    def _variables(self, metrics: Iterable[Any]) -> list[tf.Variable]:
        return [variable for metric in metrics for variable in self._model.metric_variables(metric)]


def _reset(model: KerasAdapter, metric: Any) -> None:
    try:
        metric.reset_state()
    except ValueError:  # Keras 2's own can only give each variable a scalar.
        for variable in model.metric_variables(metric):
            variable.assign(tf.zeros_like(variable))


def _specs(tensors: Any) -> Any:
    return None if tensors is None else tf.nest.map_structure(tf.type_spec_from_value, tensors)


def _if_one_client(value: tf.Tensor, clients: tf.Tensor, reason: str, or_nan: bool) -> tf.Tensor:
    if or_nan and value.dtype.is_floating:
        return tf.where(clients <= 1, value, tf.constant(np.nan, value.dtype))
    return tracing.checked(value, clients <= 1, reason)


def _not_running_sums(step: tf.Graph, variables: Sequence[tf.Variable]) -> list[tf.Variable]:
    """Those that the step changes otherwise than by adding what depends on none of them.

    Only running sums can be added across clients.
    """
    names = {id(capture): handle.op.name for capture, handle in step.captures}
    handles = {names[id(v.handle)]: v for v in variables if id(v.handle) in names}
    graph = step.as_graph_def()
    body = _Body(graph.node, functions_by_name(graph), set(handles))
    return [variable for name, variable in handles.items() if not body.only_adds_to(name)]


class _Body:
    """The nodes of a graph or function. `state` names those that depend on the variables."""

    def __init__(self, nodes: Any, library: dict[str, Any], state: set[str]) -> None:
        self._library, self._state = library, state
        self._nodes = {node.name: node for node in nodes}
        self._users = collections.defaultdict(list)
        for node in nodes:
            for name in set(_inputs(node)):
                self._users[name].append(node)
        pending = list(state)
        while pending:
            for node in self._users[pending.pop()]:
                if node.name not in state and node.op not in _SHAPE_ONLY:
                    state.add(node.name)
                    pending.append(node.name)

    def only_adds_to(self, handle: str) -> bool:
        return all(self._only_adds(node, handle) for node in self._users[handle])

    def _only_adds(self, node: Any, handle: str) -> bool:
        inputs = _inputs(node)
        if node.op in tracing.READING_OPS:
            return True
        if node.op in _ADDING:
            return self._state.isdisjoint(inputs[1:])
        if node.op == "AssignVariableOp":
            return self._is_plus_something(inputs[1], handle)
        if node.op == "Identity":
            return self.only_adds_to(node.name)
        functions = [self._library[reference.name] for reference in function_attrs(node)]
        for function in functions:
            # A branching op has its condition before the function's arguments.
            parameters = [argument.name for argument in function.signature.input_arg]
            given = dict(zip(reversed(parameters), reversed(inputs)))
            state = {name for name in given if given[name] in self._state}
            body = _Body(function.node_def, self._library, state)
            if not all(body.only_adds_to(name) for name in given if given[name] == handle):
                return False
        return bool(functions)

    def _is_plus_something(self, name: str, handle: str) -> bool:
        if (node := self._nodes.get(name)) is None:
            return False
        inputs = _inputs(node)
        if node.op == "ReadVariableOp":
            return inputs == [handle]
        stateful = [each for each in inputs if each in self._state]
        if node.op in _PLUS or (node.op in ("Cast", "Identity", "Sub") and stateful == inputs[:1]):
            return len(stateful) == 1 and self._is_plus_something(stateful[0], handle)
        return False


def _inputs(node: Any) -> list[str]:
    return [tensor.partition(":")[0] for tensor in node.input if not tensor.startswith("^")]
