"""Writes a reduction's step into the body of its loop, so that it stays on the calling thread.

A call goes to TensorFlow's pool and back, which costs a third of a small model's step. But only a
call gets TensorFlow's optimiser and its oneDNN kernels, so the body is given both here.
"""

from __future__ import annotations

from collections.abc import Mapping

from tensorflow.core.protobuf import device_properties_pb2, meta_graph_pb2
from tensorflow.python.grappler import cluster, tf_optimizer
from tensorflow.python.util import _pywrap_util_port

from fedexec._tff import tf
from fedexec.graphs.nodes import (
    AttrValue,
    FunctionDef,
    NodeDef,
    add_node,
    functions_by_name,
    reachable_functions,
)
from fedexec.graphs.scaled_products import scale_before_products

# Parts of the names of ops that are far faster in oneDNN.
HEAVY = ("MatMul", "Einsum", "Conv", "Pool", "Norm")
_CPU = device_properties_pb2.NamedDevice(name="/device:CPU:0", properties={"type": "CPU"})
_CONFIG = tf.compat.v1.ConfigProto(
    graph_options={
        "rewrite_options": {
            "min_graph_nodes": -1,
            # Its fused kernels need passes that a body does not get.
            "remapping": "OFF",
            "layout_optimizer": "OFF",
            "memory_optimization": "NO_MEM_OPT",
        }
    }
)


def inline_step(loop: NodeDef, step: NodeDef, library: Mapping[str, FunctionDef]) -> bool:
    """Returns False, and changes nothing, if the step is better off as a call."""
    functions = [library[name] for name in reachable_functions([loop], library)]
    if any(_needs_a_call(node) for function in functions for node in function.node_def):
        return False
    name = loop.attr["body"].func.name
    try:
        optimized = _optimize(loop, functions)
    except tf.errors.OpError:  # Running the graph will say what is wrong with it.
        return False
    if reachable_functions(optimized[name].node_def, optimized):  # Such as what XLA compiles.
        return False
    scale_before_products(optimized[name], _scalar_inputs(step, library))
    library[name].CopyFrom(optimized[name])
    for node in library[name].node_def:
        node.device = ""
        if _has_onednn_kernel(node):
            node.op = "_MklMatMul"
            node.attr["_kernel"].s = b"MklNameChangeOp"
    return True


def _scalar_inputs(call: NodeDef, library: Mapping[str, FunctionDef]) -> set[str]:
    declared = library[call.attr["f"].func.name].arg_attr
    scalar = AttrValue(list={"shape": [{}]})
    return {
        tensor
        for index, tensor in enumerate(call.input)
        if index in declared and declared[index].attr.get("_output_shapes") == scalar
    }


def _needs_a_call(node: NodeDef) -> bool:
    """oneDNN's other kernels differ from the ops they stand for in more than their names."""
    return node.op != "MatMul" and any(part in node.op for part in HEAVY)


def _has_onednn_kernel(node: NodeDef) -> bool:
    return (
        node.op == "MatMul"
        and node.attr["T"].type == tf.float32.as_datatype_enum
        and _pywrap_util_port.IsMklEnabled()
    )


def _optimize(loop: NodeDef, functions: list[FunctionDef]) -> dict[str, FunctionDef]:
    """The optimiser takes a graph, and does the functions that it finds in use there."""
    holder = meta_graph_pb2.MetaGraphDef()
    graph = holder.graph_def
    graph.versions.producer = tf.version.GRAPH_DEF_VERSION
    graph.library.function.extend(functions)
    for function in graph.library.function:
        function.attr.pop("_tf_data_function", None)
    unknown = AttrValue(shape={"unknown_rank": True})
    for index, dtype in enumerate(loop.attr["T"].list.type):
        add_node(
            graph.node, f"in{index}", "Placeholder", [], dtype=AttrValue(type=dtype), shape=unknown
        )
    add_node(graph.node, "loop", loop.op, [node.name for node in graph.node], **loop.attr)
    holder.collection_def["train_op"].node_list.value.append("loop")
    machine = cluster.Cluster(devices=[_CPU])  # Only described: the default starts a session.
    try:
        return functions_by_name(
            tf_optimizer.OptimizeGraph(_CONFIG, holder, verbose=False, cluster=machine)
        )
    finally:
        machine.Shutdown()
