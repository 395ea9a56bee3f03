"""Keeps a graph apart from other graphs, and each of its runs from the others."""

from __future__ import annotations

import hashlib

from fedexec._tensorflow import op_definition
from fedexec._tff import tf
from fedexec.errors import ComputationError
from fedexec.graphs.nodes import (
    AttrValue,
    FunctionDef,
    GraphDef,
    NodeDef,
    add_node,
    all_nodes,
    ancestors,
    bodies,
    data_inputs,
    function_attrs,
    functions_by_name,
    intercept,
    producer,
    rename_outputs,
    turn_into,
)
from fedexec.graphs.safety.extra_arguments import pass_to_functions

# TensorFlow gives a variable of this name a fresh buffer, freed with its last handle.
ANONYMOUS = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"
_ANONYMOUS_TABLES = {
    "HashTableV2": "AnonymousHashTable",
    "MutableHashTableV2": "AnonymousMutableHashTable",
    "MutableHashTableOfTensorsV2": "AnonymousMutableHashTableOfTensors",
    "MutableDenseHashTableV2": "AnonymousMutableDenseHashTable",
}
QUEUES = frozenset({"FIFOQueueV2", "RandomShuffleQueueV2"})
_IN_PLACE = frozenset({"InplaceAdd", "InplaceSub", "InplaceUpdate"})
# Other private attributes can choose kernels, devices or functions that the check never saw.
_KEPT_PRIVATE_ATTRS = frozenset(
    {
        "_XlaMustCompile",
        "_input_shapes",
        "_lower_using_switch_merge",
        "_num_original_outputs",
        "_output_shapes",
        "_read_only_resource_inputs",
        "_tf_data_function",
        "_noinline",
    }
)
_RESOURCE = AttrValue(type=tf.resource.as_datatype_enum)
_BY_NAME = {*_ANONYMOUS_TABLES, "VarHandleOp", "MutexV2"} - {"HashTableV2"}
_CONSTANT = frozenset({"AddV2", "Cast", "ConcatV2", "Const", "Identity", "Pack", "Range", "Size"})


def rename_functions(graph: GraphDef, prefix: str) -> None:
    """All graphs in a process share one namespace of functions."""
    renamed = {name: f"{prefix}_{index}" for index, name in enumerate(functions_by_name(graph))}
    for function in graph.library.function:
        function.signature.name = renamed[function.signature.name]
    for node in all_nodes(graph):
        node.op = renamed.get(node.op, node.op)
        for reference in function_attrs(node):
            reference.name = renamed[reference.name]


def make_state_private(graph: GraphDef) -> None:
    """Gives variables and tables fresh state on every run."""
    for node in all_nodes(graph):
        if node.op in ("VarHandleOp", "MutexV2"):
            node.attr["shared_name"].s = ANONYMOUS
            node.attr["container"].s = b""
            node.attr.pop("allowed_devices", None)
        elif node.op == "Empty":  # Or it would hold what an earlier run left in memory.
            node.attr["init"].b = True
        elif node.op in QUEUES:  # Then private to one loading of the graph.
            node.attr["shared_name"].s = node.attr["container"].s = b""
        elif node.op in _ANONYMOUS_TABLES:
            node.op = _ANONYMOUS_TABLES[node.op]
            for key in ("container", "shared_name", "use_node_name_sharing"):
                node.attr.pop(key, None)


def copy_before_writing(graph: GraphDef) -> None:
    """Some ops overwrite their input, which may be a constant, or shared with other clients."""
    for nodes, in_function in bodies(graph):
        for node in [node for node in nodes if node.op in _IN_PLACE and node.input]:
            intercept(nodes, in_function, node, 0, "copy", "DeepCopy", T=node.attr["T"])


def forget_handles(graph: GraphDef) -> None:
    """A serialised dataset names its seed generators and caches, and would share any so named."""
    caches = {name for node in graph.node if node.op == "CacheDatasetV2" for name in node.input}
    for node in graph.node:
        if node.op == "Const" and node.attr["dtype"].type == tf.resource.as_datatype_enum:
            turn_into(node, "DummyMemoryCache" if node.name in caches else "DummySeedGenerator")


def drop_directives(graph: GraphDef) -> None:
    """Leaves the choice of devices, kernels and executors to the process that runs the graph."""
    for holder in (*all_nodes(graph), *graph.library.function):
        for key in [key for key in holder.attr if key not in _KEPT_PRIVATE_ATTRS]:
            if key.startswith(("_", "api_")) or key.endswith("ward_function_name"):
                del holder.attr[key]
    for node in all_nodes(graph):
        node.device = ""
        for key in ("config", "config_proto", "executor_type"):
            if key in node.attr:
                node.attr[key].s = b""


def lift_state(graph: GraphDef) -> None:
    """Makes the tables, variables and locks that functions create once for each run of the graph.

    A session finds them by name, so that every step of a loop has the same one. Ours have no names
    (see `make_state_private`), and each call would get a new one. So the graph makes them, and
    passes them down.
    """
    at_top = {_name(node, ""): node.name for node in graph.node}
    lifted: dict[tuple[bytes, ...], str] = {}
    for function in graph.library.function:
        for node in function.node_def:
            if (name := _name(node, function.signature.name)) is None:
                continue
            if name not in lifted:
                lifted[name] = f"fedexec_state_{len(lifted)}"
                if name in at_top:
                    add_node(graph.node, lifted[name], "Identity", [at_top[name]], T=_RESOURCE)
                else:
                    _copy_to_top(graph, function, node, lifted[name])
            output = op_definition(node.op).output_arg[0].name
            rename_outputs(function, f"{node.name}:{output}:", f"{node.name}:output:")
            turn_into(node, "Identity", T=_RESOURCE)
            node.input[:] = [lifted[name], *(each for each in node.input if each[0] == "^")]
    for handle in lifted.values():
        pass_to_functions(graph, handle, _RESOURCE.type)


def _name(node: NodeDef, function: str) -> tuple[bytes, ...] | None:
    if node.op not in _BY_NAME:
        return None
    container, shared = (
        node.attr[key].s if key in node.attr else b"" for key in ("container", "shared_name")
    )
    if shared == ANONYMOUS:
        return None
    return node.op.encode(), container, shared or f"{function}/{node.name}".encode()


def _copy_to_top(graph: GraphDef, function: FunctionDef, node: NodeDef, name: str) -> None:
    """A dense table has inputs: the keys that mark its free places."""
    constants = {each.name: each for each in function.node_def if each.op == "Const"}
    top = graph.node.add(name=name, op=node.op, attr=node.attr)
    for index, tensor in enumerate(data_inputs(node)):
        if (constant := constants.get(producer(tensor))) is None:
            raise ComputationError("Make a DenseHashTable outside the function that uses it.")
        top.input.append(
            graph.node.add(name=f"{name}_{index}", op="Const", attr=constant.attr).name
        )


def name_constant_tables(graph: GraphDef) -> None:
    """Lets a dataset that captures a lookup table be serialised.

    TensorFlow finds a captured table by its name, which a private table lacks. A table of constants
    is the same on every run, so it can be named after its content. It then lasts as long as the
    process, and any graph can reach it: this is only for loaders whose graphs are trusted.
    """
    nodes = {node.name: node for node in graph.node}
    for fill in [node for node in graph.node if node.op == "LookupTableImportV2"]:
        table = nodes[producer(fill.input[0])]
        content = [nodes[name] for name in sorted(ancestors(map(producer, fill.input[1:]), nodes))]
        if table.op == "AnonymousHashTable" and all(node.op in _CONSTANT for node in content):
            digest = hashlib.sha256()
            for node in (fill, *content):
                digest.update(node.SerializeToString(deterministic=True))
            table.op = "HashTableV2"
            table.attr["shared_name"].s = f"fedexec_{digest.hexdigest()}".encode()
