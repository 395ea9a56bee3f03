"""Checks a user's dataset against its type, and readies it to travel.

Parts that are stored on this machine are read here. The steps after such a part, such as a shuffle
or an endless repeat, still run at the worker.
"""

from __future__ import annotations

import itertools
import threading
import warnings
import weakref
from typing import Any

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError, ComputationError
from fedexec.graphs.nodes import (
    AttrValue,
    GraphDef,
    NodeDef,
    add_node,
    all_nodes,
    ancestors,
    functions_by_name,
    keep_only,
    runs_any,
    turn_into,
    types_attr,
)
from fedexec.graphs.safety import check
from fedexec.graphs.speed.dataset_arguments import is_unchanging
from fedexec.language import caches, datasets, sql_clients

_warned_about: set[type] = set()
# Programs tend to pass the same datasets in every round. An entry goes when its dataset does.
_ready: weakref.WeakKeyDictionary[Any, tuple[tff.Type, datasets.SerializedDataset]]
_ready = weakref.WeakKeyDictionary()
_ready_bytes = [0]
_numbers = itertools.count(1)
_lock = threading.RLock()  # A finalizer may run on the thread that holds it.
# No worker runs these. The last two are how `Dataset.load` reads a distributed snapshot.
OPS = frozenset(
    {sql_clients.OP, "LoadDataset", "ListSnapshotChunksDataset", "SnapshotChunkDataset"}
)
# Half of what a protocol buffer can hold.
_MOST_BYTES = 2**30
_BYTES_PER_NODE = 256
_ROWS_AT_ONCE = 256


def conform_dataset(
    dataset: tf.data.Dataset, wanted: tff.Type, path: str
) -> datasets.SerializedDataset:
    known = _ready.get(dataset)
    if known is not None and known[0] is wanted:
        return known[1]
    _warn_of_attributes(dataset, path)
    given = dataset
    spec = datasets.element_spec(wanted)
    if dataset.element_spec != spec or type(dataset.element_spec) is not type(spec):
        dataset = _restructured(dataset, wanted, path)
    try:
        serialized = datasets.serialize(dataset)
    except ComputationError as error:
        raise ArgumentError(f"The dataset for {path} cannot be serialised. {error}") from None
    graph = check.parse(serialized.graph)
    ops = {node.op for node in all_nodes(graph)}
    if ops & check.PYTHON_OPS:
        raise ArgumentError(
            f"The dataset for {path} runs Python (from_generator or py_function), so it cannot "
            "travel to a worker. Build it from tensors, or have the site load it: --loader."
        )
    if is_unchanging(graph):
        return _remember(given, wanted, serialized)
    if ops & OPS:  # For every call, since the files may change.
        embed_elements(graph, path)
        serialized = datasets.SerializedDataset(graph.SerializeToString())
    return datasets.SiteDataset(serialized.graph) if check.reads_site(graph) else serialized


def _remember(
    dataset: tf.data.Dataset, wanted: tff.Type, serialized: datasets.SerializedDataset
) -> datasets.SerializedDataset:
    size = len(serialized.graph)
    with _lock:
        if _ready_bytes[0] + size <= 2 * caches.current().limits.dataset_cache_bytes:
            serialized = datasets.SerializedDataset(serialized.graph, next(_numbers))
            _ready[dataset] = (wanted, serialized)
            _count_bytes(size)
            weakref.finalize(serialized, _count_bytes, -size)
    return serialized


def _count_bytes(change: int) -> None:
    with _lock:
        _ready_bytes[0] += change


def _restructured(dataset: tf.data.Dataset, wanted: tff.Type, path: str) -> tf.data.Dataset:
    """Checks the elements, and puts their tensors in the order that `wanted` implies."""
    try:
        actual = tff.types.tensorflow_to_type(dataset.element_spec)
    except TypeError:
        raise ArgumentError(
            f"For {path}, expected a dataset of {wanted}, but got one of {dataset.element_spec}, "
            "which TFF has no type for. Turn each element into tensors with dataset.map."
        ) from None
    if (problem := _difference(actual, wanted, "each element")) is not None:
        raise ArgumentError(
            f"For {path}, expected a dataset of {wanted}, but got one of {actual}. {problem}"
        )
    if _order(dataset.element_spec, actual) == _order(datasets.element_spec(wanted), actual):
        return dataset
    single = not isinstance(dataset.element_spec, tuple) or hasattr(dataset.element_spec, "_fields")
    spec = datasets.element_spec(wanted)
    return dataset.map(lambda *parts: _like(parts[0] if single else parts, spec))


def _named(nest: Any) -> dict[str, Any] | None:
    if isinstance(nest, dict):
        return dict(nest)
    return nest._asdict() if hasattr(nest, "_asdict") else None


def _order(spec: Any, type_: tff.Type) -> list[Any]:
    """The positions in `type_` of the fields of `spec`, in tf.data's order."""
    if not isinstance(spec, (dict, tuple)):
        return []
    named, names = _named(spec), tff.structure.name_list(type_)
    fields: dict[Any, Any] = dict(enumerate(spec)) if named is None else named
    # They are matched by name if both have names, and otherwise by position.
    places = names if named and names else list(fields)
    keys = sorted(fields) if isinstance(spec, dict) else fields
    return [(i := places.index(key), _order(fields[key], type_[i])) for key in keys]


def _like(element: Any, spec: Any) -> Any:
    if not isinstance(spec, (dict, tuple)):
        return element
    given, wanted = _named(element), _named(spec)
    if wanted is None:
        parts = element if given is None else given.values()
        return tuple(_like(part, field) for part, field in zip(parts, spec))
    given = given or dict(zip(wanted, element))
    return type(spec)(**{key: _like(given[key], field) for key, field in wanted.items()})


def _difference(actual: tff.Type, wanted: tff.Type, where: str) -> str | None:
    """The first thing to fix, if there is one."""
    if isinstance(actual, tff.StructType) and isinstance(wanted, tff.StructType):
        have, need = tff.structure.name_list(actual), tff.structure.name_list(wanted)
        if have and need:
            for key in (*need, *have):
                if (key in have) != (key in need):
                    state, verb = ("missing", "Add") if key in need else ("unknown", "Drop")
                    return f"The key {key!r} is {state}. {verb} it with dataset.map."
            pairs = [
                (actual[have.index(key)], field, repr(key)) for key, field in zip(need, wanted)
            ]
        elif len(actual) == len(wanted):
            pairs = [(a, w, f"field {i}") for i, (a, w) in enumerate(zip(actual, wanted))]
        else:
            return f"Give {where} {len(wanted)} fields with dataset.map."
        return next(filter(None, (_difference(*pair) for pair in pairs)), None)
    if wanted.is_assignable_from(actual):
        return None
    if isinstance(actual, tff.TensorType) and isinstance(wanted, tff.TensorType):
        if actual.dtype != wanted.dtype:
            return f"Convert {where} with tf.cast to {datasets.tensor_dtype(wanted).name}."
        if actual.shape is not None and len(actual.shape) + 1 == len(wanted.shape):
            return "It looks unbatched: call dataset.batch(n)."
        if actual.shape is not None and len(actual.shape) - 1 == len(wanted.shape):
            return "It looks batched: call dataset.unbatch()."
        return f"Give {where} the shape {wanted.shape}, with tf.reshape or tf.ensure_shape."
    return f"Turn {where} into {wanted} with dataset.map."


def _warn_of_attributes(dataset: tf.data.Dataset, path: str) -> None:
    kind = type(dataset)
    if kind in _warned_about or kind.__module__.startswith("tensorflow"):
        return
    properties = [name for name in dir(kind) if isinstance(getattr(kind, name, None), property)]
    names = [name for name in (*vars(dataset), *properties) if not hasattr(tf.data.Dataset, name)]
    if own := [name for name in names if not name.startswith("_")]:
        _warned_about.add(kind)
        warnings.warn(
            f"Only the elements of the {kind.__name__} for {path} travel; its attributes "
            f"({', '.join(own)}) stay behind. Pass them as metadata: (dataset, metadata).",
            stacklevel=2,
        )


def embed_elements(graph: GraphDef, path: str) -> None:
    """Raises `ArgumentError` if the elements cannot be read, or are too large."""
    nodes, library = {node.name: node for node in graph.node}, functions_by_name(graph)
    results = [node.name for node in graph.node if node.op == "_Retval"]
    room = _Room(path)
    for node in reversed(list(graph.node)):  # From the last step, which may cover earlier ones.
        if runs_any(node, OPS, library) and node.name in ancestors(results, nodes):
            try:
                _replace(graph, node, _build(graph, node, nodes), room)
            except tf.errors.OpError as error:
                raise ArgumentError(
                    f"The dataset for {path} cannot be read: {error.message}"
                ) from None
    needed = ancestors(results, {node.name: node for node in graph.node})
    keep_only(graph.node, [node.name in needed for node in graph.node])


class _Room:
    def __init__(self, path: str) -> None:
        self._path, self._left = path, _MOST_BYTES

    def take(self, tensor: tf.Tensor, overhead: int) -> tf.Tensor:
        if tensor.dtype == tf.string:
            size = tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64) + 8).numpy()
        else:
            size = tensor.shape.num_elements() * (tensor.dtype.size or 8)
        self._left -= size + overhead
        if self._left < 0:
            raise ArgumentError(
                f"The dataset for {self._path} is read from this machine, and is endless or past "
                f"the {_MOST_BYTES:,} bytes that can travel. Split it, or put it at a site."
            )
        return tensor


def _build(graph: GraphDef, last: NodeDef, nodes: dict[str, NodeDef]) -> tf.data.Dataset:
    """The dataset that a node makes, with flat elements."""
    part = GraphDef(library=graph.library, versions=graph.versions)
    needed = ancestors([last.name], nodes)
    part.node.extend(node for node in nodes.values() if node.name in needed)
    variant = AttrValue(type=tf.variant.as_datatype_enum)
    add_node(part.node, "fedexec_result", "_Retval", [last.name], T=variant, index=AttrValue(i=0))
    described = zip(last.attr["output_shapes"].list.shape, last.attr["output_types"].list.type)
    return tf.data.experimental.from_variant(
        tf.raw_ops.DatasetFromGraph(graph_def=part.SerializeToString()),
        tuple(tf.TensorSpec(tf.TensorShape(shape), dtype) for shape, dtype in described),
    )


def _replace(graph: GraphDef, node: NodeDef, dataset: tf.data.Dataset, room: _Room) -> None:
    specs = dataset.element_spec
    stacked = all(spec.shape.is_fully_defined() and spec.dtype != tf.variant for spec in specs)
    pieces = [
        [room.take(tensor, _BYTES_PER_NODE) for tensor in piece]
        for piece in (dataset.batch(_ROWS_AT_ONCE) if stacked else dataset)
    ]
    shapes = AttrValue(list={"shape": [spec.shape.as_proto() for spec in specs]})
    dtypes = types_attr(spec.dtype.as_datatype_enum for spec in specs)
    if stacked or not pieces:
        tensors = [tf.concat(column, 0) for column in zip(*pieces)] or map(_no_rows, specs)
        turn_into(node, "TensorSliceDataset", Toutput_types=dtypes, output_shapes=shapes)
    else:
        tensors = [tensor for piece in pieces for tensor in piece]
        taken = types_attr([*dtypes.list.type] * len(pieces))
        turn_into(
            node, "ListDataset", Tinput_types=taken, output_types=dtypes, output_shapes=shapes
        )
    node.input[:] = [_constant(graph, f"{node.name}/fedexec_{i}", t) for i, t in enumerate(tensors)]


def _no_rows(spec: tf.TensorSpec) -> Any:
    sizes = [size or 0 for size in (spec.shape if spec.shape.rank is not None else ())]
    return tf.raw_ops.Empty(shape=[0, *sizes], dtype=spec.dtype)


def _constant(graph: GraphDef, name: str, tensor: tf.Tensor) -> str:
    node = add_node(
        graph.node, name, "Const", [], dtype=AttrValue(type=tensor.dtype.as_datatype_enum)
    )
    node.attr["value"].tensor.ParseFromString(tf.io.serialize_tensor(tensor).numpy())
    return name
