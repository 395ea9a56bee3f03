"""Carries a function that closes over live TensorFlow objects into TFF's graphs.

TFF's own way is to call `model_fn` again inside each graph. There it cannot load weights or adapt
a layer, and every client pays for random initial weights that are at once overwritten.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, TypeVar, cast

from fedexec._tensorflow import ResourceVariable, autograph
from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError, FedexecError
from fedexec.graphs import failures

# A resource with this name belongs to its handle alone, so clients side by side share nothing.
_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"
READING_OPS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
_KEY_DTYPES = (tf.string, tf.int64, tf.int32)
_VALUE_DTYPES = (*_KEY_DTYPES, tf.float32, tf.float64, tf.bool)
# Smaller weights cost less to copy than to spare.
LARGE_BYTES = 2**16
_LIBRARIES = ("contextlib", "fedexec", "keras", "tensorflow", "tensorflow_federated", "tf_keras")
_replacing = threading.RLock()

Function = TypeVar("Function", bound=Callable[..., Any])


def with_python_control_flow(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a user's function use `if` and `for` on tensors, as it could in a `tf.function`."""
    return autograph.tf_convert(function, autograph.control_status_ctx())


def unconverted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Spares our own code AutoGraph, and leaves Keras and tf.data free to convert the user's."""
    context = autograph.control_status_ctx()
    return autograph.tf_convert(function, context, convert_by_default=False)


@contextlib.contextmanager
def replaced_method(kind: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """On this thread, a method or a module's function calls `replacement`, with itself first."""
    with _replacing:
        original, thread = getattr(kind, name), threading.get_ident()

        def method(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return original(*args, **kwargs)
            return replacement(original, *args, **kwargs)

        setattr(kind, name, unconverted(method))
        try:
            yield
        finally:
            setattr(kind, name, original)


def eager_variables() -> contextlib.AbstractContextManager:
    """While tracing, new variables are made at once. `tf.function` would trace again, or refuse."""

    def create(_: Any, **options: Any) -> tf.Variable:
        kept = ("initial_value", "trainable", "name", "dtype", "shape")
        with tf.init_scope():
            # This class, unlike tf.Variable, does not ask the creators again.
            return ResourceVariable(**{key: options[key] for key in kept})

    return tf.variable_creator_scope(create)


@contextlib.contextmanager
def noting_variables() -> Iterator[list[tf.Variable]]:
    """Yields a list of the variables that are made meanwhile."""
    made: list[tf.Variable] = []

    def note(create: Any, **options: Any) -> tf.Variable:
        made.append(create(**options))
        return made[-1]

    with tf.variable_creator_scope(note):
        yield made


def gathering_in_place(variables: Iterable[tf.Variable]) -> contextlib.AbstractContextManager:
    """While tracing, rows are taken from these variables' values, if they are large.

    TensorFlow's own op first copies a variable that shares its memory, as each client's does.
    """
    large = {id(v.handle) for v in variables if v.shape.num_elements() * v.dtype.size > LARGE_BYTES}

    def gather(original: Any, variable: Any, indices: Any, name: str | None = None) -> tf.Tensor:
        if id(variable.handle) in large:
            return tf.gather(variable.read_value(), indices, name=name)
        return original(variable, indices, name)

    return replaced_method(ResourceVariable, "sparse_read", gather)


def checked(value: tf.Tensor, condition: tf.Tensor, message: str, *details: Any) -> tf.Tensor:
    """`value`, or a `ComputationError` unless `condition` holds."""
    with tf.control_dependencies([failures.check(condition, message, *details)]):
        return tf.identity(value)


def may_write(function_graph: tf.Graph, variable: tf.Variable) -> bool:
    """Whether the graph of a traced function may change a variable."""
    for capture, handle in function_graph.captures:
        if capture is variable.handle:
            return not all(_only_reads(op, handle) for op in handle.consumers())
    return False


def specs_of(value_type: tff.Type) -> Any:
    """The nest of `tf.TypeSpec`s that a TensorFlow computation sees for a type."""
    seen = []

    def probe(value: Any, unused: Any) -> Any:
        seen.append(tf.nest.map_structure(tf.type_spec_from_value, value))
        return unused

    tff.tensorflow.computation(probe, value_type, tf.int32)
    return seen[0]


class PortableFunction:
    """A function traced once. Each call in a graph gets new variables and lookup tables."""

    def __init__(self, function: Callable[..., Any], *specs: Any) -> None:
        function = unconverted(function)

        def unseeded(*arguments: Any) -> Any:
            # The result must not depend on whether the caller has used tf.random.set_seed.
            tf.compat.v1.get_default_graph().seed = None
            return function(*arguments)

        self._traced = tf.function(unseeded, autograph=False).get_concrete_function(*specs)
        self._captures = list(self._traced.captured_inputs)
        variables = {id(variable.handle): variable for variable in self._traced.variables}
        self._variables = [variables.get(id(capture)) for capture in self._captures]
        # Read now: nothing can be run eagerly once TFF is tracing.
        self._contents = [
            _read(capture, variable) for capture, variable in zip(self._captures, self._variables)
        ]

    def uses(self, variable: tf.Variable) -> bool:
        return any(capture is variable.handle for capture in self._captures)

    def graph_def(self) -> tf.compat.v1.GraphDef:
        return self._traced.graph.as_graph_def()

    def __call__(self, *arguments: Any, start: Iterable[tuple[tf.Variable, tf.Tensor]]) -> Any:
        """Adds a call to the current graph. Variables begin at `start`, or as they were traced."""
        given = {id(variable.handle): value for variable, value in start}
        copies = []
        for capture, variable, content in zip(self._captures, self._variables, self._contents):
            if variable is not None:
                copies.append(_new_variable(given.get(id(capture), content)))
            elif capture.dtype == tf.resource:
                copies.append(_new_table(*content))
            else:
                copies.append(tf.constant(content, capture.dtype))
        self._traced.set_external_captures(copies)
        return self._traced(*arguments)


def _read(capture: tf.Tensor, variable: tf.Variable | None) -> Any:
    if variable is not None:
        # A tensor shares the variable's memory, where an array would copy the whole model.
        return tf.raw_ops.ReadVariableOp(resource=capture, dtype=variable.dtype)
    if capture.dtype == tf.resource:
        return _read_table(capture)
    if capture.dtype == tf.variant:
        raise ArgumentError(
            "preprocess uses a tf.data.Dataset that was made outside it, which cannot travel to "
            "the workers. Make that dataset inside the function."
        )
    return capture.numpy()


def _read_table(handle: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    # A handle does not tell its types. Exporting with the wrong ones would end the process,
    # whereas a lookup checks them.
    for keys, values in itertools.product(_KEY_DTYPES, _VALUE_DTYPES):
        try:
            tf.raw_ops.LookupTableFindV2(
                table_handle=handle, keys=tf.zeros([0], keys), default_value=tf.zeros([], values)
            )
        except tf.errors.OpError:
            continue
        return tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values)
    raise ArgumentError(
        "The model or preprocess uses a TensorFlow resource that is neither a variable nor a "
        "lookup table of scalars, and so cannot travel to the workers."
    )


def _in_graph(value: tf.Tensor) -> tf.Tensor:
    return value if tf.is_symbolic_tensor(value) else tf.constant(value.numpy(), value.dtype)


def _new_variable(value: tf.Tensor) -> tf.Tensor:
    handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=value.shape, shared_name=_ANONYMOUS)
    assign = tf.raw_ops.AssignVariableOp(resource=handle, value=_in_graph(value))
    with tf.control_dependencies([assign]):
        return tf.identity(handle)


def _new_table(keys: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    handle = tf.raw_ops.AnonymousHashTable(key_dtype=keys.dtype, value_dtype=values.dtype)
    fill = tf.raw_ops.LookupTableImportV2(
        table_handle=handle, keys=_in_graph(keys), values=_in_graph(values)
    )
    with tf.control_dependencies([fill]):
        return tf.identity(handle)


def _only_reads(op: tf.Operation, handle: tf.Tensor) -> bool:
    if op.type in READING_OPS:
        return True
    # TensorFlow notes on each loop, branch and call which resources its body merely reads.
    notes = op.node_def.attr
    name = "_read_only_resource_inputs"
    read_only = notes[name].list.i if name in notes else ()
    return all(index in read_only for index, value in enumerate(op.inputs) if value is handle)


def with_short_tracebacks(function: Function) -> Function:
    """Keeps the frames of tracing, which fill pages in a notebook, out of a builder's errors.

    Our own errors show no frames, and those of the user's functions only the user's.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except FedexecError as error:
            raise error.with_traceback(None) from None
        except Exception as error:
            own = _users_frames(error.__traceback__)
            # AutoGraph puts the user's lines in the message. With neither, the fault is ours.
            if own or "in user code" in str(error):
                error.__traceback__ = own
            raise

    return cast(Function, call)


def _users_frames(entry: TracebackType | None) -> TracebackType | None:
    if entry is None:
        return None
    frame, later = entry.tb_frame, _users_frames(entry.tb_next)
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    if package in _LIBRARIES or "__autograph_generated" in frame.f_code.co_filename:
        return later
    return TracebackType(later, frame, entry.tb_lasti, entry.tb_lineno)
