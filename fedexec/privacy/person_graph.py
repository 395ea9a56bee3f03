"""A graph that runs for each person: how it is marked, and how a worker takes it apart.

A function of `(shared values, client's ID)` marks its result, and is mapped over the clients and
summed. The mark is a site call that no worker binds. So the graph runs only where the worker's own
code takes it apart, and never as a plain sum.

The run for one person must tell nothing to the run for another. Otherwise one person could move
everyone's results, and clipping each would bound nothing. The loader already gives each run
variables and tables of its own.
"""

from __future__ import annotations

import dataclasses
import functools
import secrets
import weakref
from collections.abc import Mapping
from typing import Any

from fedexec._tensorflow import op_definition
from fedexec._tff import tf, tff
from fedexec.data.request import DATASET_SERVICE, Request
from fedexec.errors import ComputationError
from fedexec.graphs import site_calls
from fedexec.graphs.nodes import (
    AttrValue,
    GraphDef,
    NodeDef,
    add_node,
    all_nodes,
    bodies,
    producer,
)
from fedexec.graphs.running.as_function import Signature
from fedexec.graphs.safety import check, files, isolate
from fedexec.language import datasets, syntax
from fedexec.privacy import settings
from fedexec.site_stats import request as statistics

PRIVATE_SERVICE = "data/private/1"
_ONE_READ = (
    "it must read the site once, with fedexec.client_dataset and the client's ID as it is, outside "
    "any loop or branch. It can use no file, metadata, client state or Cohort.features"
)
# They leave the places that no index names as they find them.
STITCHES = ("DynamicStitch", "ParallelDynamicStitch")
_SHARED = frozenset(
    {"Timestamp", "TensorArrayV3", "TensorArrayGradV3", "TensorArrayGradWithShape", *isolate.QUEUES}
)
# These turn a handle into bytes, which show a counter of the process, or bytes into a handle.
_NOT_FOR_HANDLES = frozenset(
    {
        *("AsString", "CompressElement", "Fingerprint", "SerializeTensor", "StringFormat"),
        *("SerializeSparse", "SerializeManySparse", "DeserializeSparse", "DeserializeManySparse"),
        *("Bitcast", "Const", "ParseTensor", "UncompressElement"),
    }
)
_HANDLES = {tf.resource.as_datatype_enum, tf.variant.as_datatype_enum}
_INT32 = AttrValue(type=tf.int32.as_datatype_enum)


def for_each_person(result: Any, privacy: settings.Privacy) -> Any:
    """Makes the graph that is being traced one to run for each person, and not each client."""
    with tf.control_dependencies(
        site_calls.site_call(PRIVATE_SERVICE, [settings.to_json(privacy)], [tf.bool])
    ):
        return tf.nest.map_structure(tf.identity, result)


@dataclasses.dataclass(frozen=True)
class PersonGraph:
    """What the worker needs to run a marked graph.

    Attributes:
        request: For examples; or for a histogram, which the worker's own code counts.
        serialized: The graph without its site calls. It takes a person's examples last.
        shapes: Those of its results.
    """

    privacy: settings.Privacy
    request: Request | statistics.Request
    serialized: bytes
    signature: Signature
    shapes: list[tuple[int, ...]]


_known: weakref.WeakKeyDictionary[syntax.Graph, PersonGraph | None] = weakref.WeakKeyDictionary()


def person_graph(function: object) -> PersonGraph | None:
    """None if it is not marked. Raises `ComputationError` if it is, and cannot be run so."""
    if not isinstance(function, syntax.Graph) or not function.reads_site:
        return None
    if function not in _known:
        may_be_marked = PRIVATE_SERVICE.encode() in function.serialized
        _known[function] = _take_apart(function) if may_be_marked else None
    return _known[function]


def tokens(count: int) -> list[str]:
    """Each takes the place of the client's ID, so that what is seeded by that differs by person."""
    return secrets.token_bytes(8 * count).hex(" ", 8).split()


def not_private(reason: str) -> ComputationError:
    return ComputationError(f"This computation cannot run for each person: {reason}.")


def _take_apart(function: syntax.Graph) -> PersonGraph | None:
    graph = check.parse(function.serialized)
    calls = {site_calls.service_of(node): node for node in graph.node}
    if (mark := calls.get(PRIVATE_SERVICE)) is None:
        return None
    read = calls.get(DATASET_SERVICE) or calls.get(statistics.STATISTIC_SERVICE)
    reading = [n for n in all_nodes(graph) if n.op in files.READS or n.op == site_calls.OP]
    if read is None or len(reading) != 2:
        raise not_private(_ONE_READ)
    nodes = {node.name: node for node in graph.node}
    given = [producer(name) for name in function.input_names]
    if not given or _origin(read, -1, nodes).name != given[-1]:
        raise not_private(_ONE_READ)
    if reason := _shared_between_people(graph):
        raise not_private(reason)

    privacy = settings.from_json(_text(mark, nodes))
    kind = Request if read is calls.get(DATASET_SERVICE) else statistics.Request
    request = kind.from_json(_text(read, nodes))
    if isinstance(request, Request) and any(field.numbers_too for field in request.fields):
        raise not_private('the data would show which field has classes. Name that "label" or "y"')
    if isinstance(request, statistics.Request) and not request.columns:
        raise not_private("it names no column, so the data would show which row is the header")
    leaves = datasets.leaf_types(function.type_signature.result)
    if len(leaves) != len(function.output_names) or not leaves or not all(map(_is_fixed, leaves)):
        raise not_private("its results must be float32 or float64 tensors of fixed shapes")

    _become(read, "Placeholder", tf.variant).attr["shape"].shape.SetInParent()
    _become(mark, "Const", tf.bool).attr["value"].tensor.CopyFrom(tf.make_tensor_proto(True))
    _refuse_gaps(graph)
    signature = Signature(
        [*function.input_names, read.name],
        function.output_names,
        [datasets.tensor_dtype(leaf).as_datatype_enum for leaf in leaves],
        function.proto.tensorflow.initialize_op,
    )
    shapes = [tuple(leaf.shape) for leaf in leaves]
    return PersonGraph(privacy, request, graph.SerializeToString(), signature, shapes)


def _origin(node: NodeDef, index: int, nodes: Mapping[str, NodeDef]) -> NodeDef:
    """The node that an input comes from, through any identities."""
    for _ in nodes:  # A damaged graph may have a cycle.
        inputs = [name for name in node.input if not name.startswith("^")]
        if not inputs or producer(inputs[index]) not in nodes:
            break
        if (node := nodes[producer(inputs[index])]).op != "Identity":
            return node
    raise not_private(_ONE_READ)


def _text(call: NodeDef, nodes: Mapping[str, NodeDef]) -> bytes:
    source = _origin(call, 0, nodes)
    if source.op != "Const" or len(texts := source.attr["value"].tensor.string_val) != 1:
        raise not_private("its settings and its request for data must be constants")
    return texts[0]


def _is_fixed(leaf: tff.Type) -> bool:
    return (
        isinstance(leaf, tff.TensorType)
        and datasets.tensor_dtype(leaf) in (tf.float32, tf.float64)
        and tff.types.is_shape_fully_defined(leaf.shape)
    )


def _become(node: NodeDef, op: str, dtype: tf.DType) -> NodeDef:
    node.op = op
    node.ClearField("input")
    node.ClearField("attr")
    node.attr["dtype"].type = dtype.as_datatype_enum
    return node


def _shared_between_people(graph: GraphDef) -> str | None:
    for node in all_nodes(graph):
        definition = op_definition(node.op)
        if definition is not None and any(attr.name == "seed" for attr in definition.attr):
            return (
                f"the op {node.op} carries its random state from one person to the next. Use "
                "Keras's random layers, or tf.random's stateless functions"
            )
        if node.op in check.PRINT_OPS:
            return "it prints. Take out tf.print"
        if node.op in _SHARED or (node.op in _NOT_FOR_HANDLES and _HANDLES & _types(node)):
            return f"through the op {node.op}, one person's run could learn of another's"
    return None


def _types(node: NodeDef) -> set[int]:
    found = ((value.type, value.tensor.dtype, *value.list.type) for value in node.attr.values())
    return {dtype for dtypes in found for dtype in dtypes}


def _refuse_gaps(graph: GraphDef) -> None:
    """Makes a stitch fail if its indices leave a gap, which would hold an earlier run's memory."""
    for nodes, in_function in bodies(graph):
        for node in [n for n in nodes if n.op in STITCHES]:
            node.input.append(f"^{_assert_no_gap(nodes, node, in_function)}")


def _assert_no_gap(nodes: Any, stitch: NodeDef, in_function: bool) -> str:
    taken = {node.name for node in nodes}
    prefix = f"{stitch.name}/fedexec_"
    while any(name.startswith(prefix) for name in taken):
        prefix += "_"

    def add(op: str, output: str, *inputs: str, **attrs: AttrValue) -> str:
        name = add_node(nodes, f"{prefix}{len(nodes)}", op, inputs, **attrs).name
        return f"{name}:{output}:0" if in_function and output else name

    def constant(value: Any) -> str:
        tensor = AttrValue(tensor=tf.make_tensor_proto(value, tf.int32))
        return add("Const", "output", value=tensor, dtype=_INT32)

    typed = functools.partial(add, T=_INT32)
    count, zero, flat = stitch.attr["N"].i, constant(0), constant([-1])
    parts = [typed("Reshape", "output", indices, flat) for indices in stitch.input[:count]]
    # With -1 among them, indices without a gap are two more in number than their greatest.
    joined = typed("ConcatV2", "output", flat, *parts, zero, N=AttrValue(i=len(parts) + 1))
    distinct = typed("Size", "output", typed("Unique", "y", joined))
    wanted = typed("AddV2", "z", typed("Max", "output", joined, zero), constant(2))
    shown = AttrValue(list={"type": [_INT32.type]})
    return add("Assert", "", typed("Equal", "z", distinct, wanted), distinct, T=shown)
