"""The layer that runs TensorFlow."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fedexec import _tensorflow
from fedexec._tff import Executor, ExecutorValue, tf, tff
from fedexec.concurrency import cancellation
from fedexec.errors import ArgumentError, ComputationError
from fedexec.executors.base import LayerValue, Traits, named_elements, struct_type, type_of
from fedexec.executors.fusing import Fused, Recording
from fedexec.executors.reference_resolving import ReferenceResolvingExecutor
from fedexec.executors.strategies import secure_sums
from fedexec.graphs import failures
from fedexec.graphs.running.as_function import Signature
from fedexec.graphs.running.joined import Declined
from fedexec.graphs.running.loader import GraphLoader, LoadedGraph
from fedexec.graphs.safety import buffers
from fedexec.graphs.speed import calling_thread
from fedexec.graphs.speed.speedups import Speedup
from fedexec.language import caches, datasets, syntax, values
from fedexec.language.arguments import conform
from fedexec.tensor_memory import ALIGNMENT, aligned_bytes


def load_dataset(dataset: datasets.SerializedDataset, element: tff.Type) -> datasets.LiveDataset:
    ours = caches.current()
    with buffers.refusals(ours.limits):
        return datasets.LiveDataset(ours.loader.dataset(dataset), element)


@dataclasses.dataclass(frozen=True)
class _Partial:
    """A lambda that returns a function, with the arguments that it has had so far."""

    function: syntax.Lambda
    arguments: tuple[LayerValue | None, ...]


class EagerTFExecutor(Executor):
    """Runs unplaced computations in this process, on the calling thread.

    Every run of a graph has fresh variables and tables, so threads may share one executor.

    Args:
        device: The TensorFlow device for graphs to run on. By default TensorFlow chooses.

    Raises:
        ArgumentError: If there is no such device; or from `create_value`, if a value does not fit.
        ComputationError: From a call whose graph fails.
        PolicyError: From a call whose graph has an op that is not allowed.
    """

    def __init__(self, device: Any = None) -> None:
        self._device = getattr(device, "name", device)
        self._loader = caches.DEFAULT.loader
        self._recording: Recording | None = None
        if self._device is not None:
            wanted = tf.DeviceSpec.from_string(self._device)
            known = [logical.name for logical in tf.config.list_logical_devices()]
            if f"/device:{wanted.device_type}:{wanted.device_index or 0}" not in known:
                raise ArgumentError(f"There is no device {self._device!r}. Choose from {known}.")

    @classmethod
    def _with_loader(cls, loader: GraphLoader, device: str | None = None) -> EagerTFExecutor:
        executor = cls(device)
        executor._loader = loader
        return executor

    @property
    def _traits(self) -> Traits:
        return Traits(fuse=self._fuse)

    async def create_value(self, value: object, type_spec: Any = None) -> ExecutorValue:
        type_ = type_of(value, type_spec)
        if isinstance(value, syntax.Function):
            return LayerValue(self, value, type_)
        return LayerValue(self, self._to_tensors(conform(value, type_), type_), type_)

    async def create_call(self, comp: LayerValue, arg: LayerValue | None = None) -> ExecutorValue:
        with buffers.refusals(caches.current().limits):
            return await self._call(comp, arg)

    async def _call(self, comp: LayerValue, arg: LayerValue | None) -> ExecutorValue:
        function, type_ = comp.content, comp.type_signature.result
        if isinstance(function, syntax.Graph):
            inputs = [] if arg is None else values.flatten(arg.content)
            if self._recording is not None:
                outputs = self._recording.call(function, inputs, lambda: _signature(function, []))
            else:
                with tf.device(self._device) if self._device else contextlib.nullcontext():
                    outputs = self._load(function)(inputs)
            return LayerValue(self, values.unflatten(iter(outputs), type_), type_)
        if isinstance(function, syntax.Intrinsic) and self._recording is not None:
            raise Declined
        if isinstance(function, syntax.Intrinsic) and function.uri in secure_sums.OPERATIONS:
            arrays = None if arg is None else await arg.compute()
            return await self.create_value(
                secure_sums.OPERATIONS[function.uri](arrays, type_), type_
            )
        if isinstance(function, syntax.Intrinsic) and arg is not None:
            return LayerValue(self, await self._run_intrinsic(function, arg.content), type_)
        partial = function if isinstance(function, _Partial) else _Partial(function, ())
        arguments = (*partial.arguments, arg)
        if isinstance(type_, tff.FunctionType):
            return LayerValue(self, _Partial(partial.function, arguments), type_)
        return await ReferenceResolvingExecutor(self)._apply(partial.function, arguments)

    async def _fuse(
        self,
        operations: Callable[[Executor, Sequence[Any]], Awaitable[Sequence[Any]]],
        types: Sequence[tff.Type],
    ) -> Fused:
        """Returns a function that does in one graph what `operations` does to values of `types`.

        Raises:
            Declined: If that cannot be done. So may the function.
        """
        if not calling_thread.is_possible():
            raise Declined
        recorder = copy.copy(self)
        recording = recorder._recording = Recording(self, self._loader, types)
        return recording.finish(await operations(recorder, recording.parameters))

    async def create_struct(self, elements: Any) -> ExecutorValue:
        names, parts = named_elements(elements)
        return LayerValue(self, tuple([part.content for part in parts]), struct_type(names, parts))

    async def create_selection(self, source: LayerValue, index: int) -> ExecutorValue:
        return LayerValue(self, source.content[index], source.type_signature[index])

    def close(self) -> None:
        """Does nothing: values are freed with their handles, and loaded graphs are shared."""

    async def _compute(self, value: LayerValue) -> Any:
        type_ = value.type_signature
        leaves = map(_to_array, values.flatten(value.content), datasets.leaf_types(type_))
        return values.with_names(values.unflatten(leaves, type_), type_)

    def _to_tensors(self, value: Any, type_: tff.Type) -> Any:
        if isinstance(type_, tff.TensorType):
            return _to_tensor(value, type_)
        if isinstance(type_, tff.StructType):
            return tuple([self._to_tensors(part, field) for part, field in zip(value, type_)])
        if isinstance(value, datasets.SerializedDataset):
            with buffers.refusals(caches.current().limits):
                return self._loader.dataset(value)
        if isinstance(type_, tff.SequenceType):
            return tf.data.experimental.to_variant(value)
        if isinstance(type_, tff.FederatedType):
            raise ArgumentError(f"A value of type {type_} needs a FederatingExecutor.")
        return value

    def _load(self, graph: syntax.Graph, elements: Sequence[tff.Type] = ()) -> LoadedGraph:
        """For a dataset's function, `elements` are the types of those that it takes and makes."""
        orders = [datasets.component_order(element) for element in elements]
        key = graph.digest + repr(orders).encode()
        return self._loader.cached(key) or self._loader.load(
            key, graph.serialized, _signature(graph, orders)
        )

    async def _run_intrinsic(self, intrinsic: syntax.Intrinsic, argument: Any) -> Any:
        parameter, result = intrinsic.type_signature.parameter, intrinsic.type_signature.result
        if intrinsic.uri == "sequence_map":
            function = LayerValue(self, argument[0], parameter[0])
            return await self._map(function, argument[1], parameter[1].element, result.element)
        if intrinsic.uri != "sequence_reduce":
            raise ComputationError(f"{intrinsic.uri} cannot run on unplaced values.")
        sequence, state, step = argument
        for element in _elements(sequence, parameter[0].element):
            pair = LayerValue(self, (state, element), parameter[2].parameter)
            state = (await self.create_call(LayerValue(self, step, parameter[2]), pair)).content
        return state

    async def _map(
        self, function: LayerValue, sequence: tf.Tensor, given: tff.Type, made: tff.Type
    ) -> tf.Tensor:
        if isinstance(function.content, syntax.Graph):  # Stays lazy, so it may be endless.
            loaded = self._load(function.content, (given, made))  # Held until it is copied.
            return tf.raw_ops.MapDataset(
                input_dataset=sequence,
                other_arguments=loaded.tags(),
                f=loaded.name,
                preserve_cardinality=True,
                **datasets.structure_attrs(made),
            )
        mapped = [
            await self.create_call(
                function, LayerValue(self, element, function.type_signature.parameter)
            )
            for element in _elements(sequence, given)
        ]
        return datasets.from_elements([values.flatten(m.content) for m in mapped], made)


def _probe() -> str | None:
    array = aligned_bytes(8).view(np.float32)
    array[:] = (1, 2)
    made = (_share(array), _tensorflow.to_tensor(array, tf.float32))
    if any(_tensorflow.view_of(tensor).tolist() != [1, 2] for tensor in made):
        return "a converted tensor is wrong"
    return None


_converts_quickly = Speedup("converting tensors without copies", _probe)


def _share(array: np.ndarray) -> tf.Tensor:
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def _to_tensor(array: np.ndarray, type_: tff.TensorType) -> tf.Tensor:
    if not _converts_quickly():
        return tf.convert_to_tensor(array, datasets.tensor_dtype(type_))
    # Converting copies. DLPack shares, if the memory is laid out as TensorFlow's own is.
    if values.is_worth_sharing(array) and array.flags.carray and array.ctypes.data % ALIGNMENT == 0:
        return _share(array)
    return _tensorflow.to_tensor(array, datasets.tensor_dtype(type_))


def _to_array(content: Any, type_: tff.Type) -> Any:
    if isinstance(type_, tff.SequenceType):
        return datasets.LiveDataset(content, type_.element)
    if not isinstance(type_, tff.TensorType):
        raise ComputationError(f"A function, here {type_}, cannot be a call's result.")
    array = _tensorflow.view_of(content) if _converts_quickly() else content.numpy()
    return np.asarray(array, object if content.dtype == tf.string else None)


def _elements(sequence: tf.Tensor, element_type: tff.Type) -> Iterator[Any]:
    described = datasets.structure_attrs(element_type)
    positions = np.argsort(datasets.component_order(element_type))
    iterator = tf.raw_ops.AnonymousIteratorV3(**described)
    dtypes = [dtype.as_datatype_enum for dtype in described["output_types"]]
    op_attrs = ("output_types", dtypes, "output_shapes", described["output_shapes"])
    # A filter can search an endless dataset within one step, and only a manager stops that.
    manager, call = _tensorflow.CancellationManager(), cancellation.current()
    try:
        tf.raw_ops.MakeIterator(dataset=sequence, iterator=iterator)
        while True:
            with call.calling(manager.start_cancel):
                components = _tensorflow.execute(
                    "IteratorGetNext", len(dtypes), [iterator], op_attrs, manager
                )
            yield values.unflatten((components[position] for position in positions), element_type)
    except tf.errors.OpError as error:
        call.check()
        if not isinstance(error, tf.errors.OutOfRangeError):
            raise failures.translate(error, {}) from None


def _signature(graph: syntax.Graph, orders: list[list[int]]) -> Signature:
    """`orders`, for a dataset's function, are those in which its tensors come and go."""
    proto, type_ = graph.proto.tensorflow, graph.type_signature
    inputs, outputs = graph.input_names, graph.output_names
    dtypes = [
        (datasets.tensor_dtype(leaf) if isinstance(leaf, tff.TensorType) else tf.variant)
        for leaf in datasets.leaf_types(type_.result)
    ]
    if len(dtypes) != len(outputs):
        raise ComputationError("A graph's results do not match its type.")
    if orders:
        inputs = [inputs[i] for i in orders[0]]
        outputs, dtypes = [outputs[i] for i in orders[1]], [dtypes[i] for i in orders[1]]
    enums = [dtype.as_datatype_enum for dtype in dtypes]
    return Signature(inputs, outputs, enums, proto.initialize_op, in_dataset=bool(orders))
