"""Writes a reduction's step into the body of its loop, so that it stays on the calling thread.

A call goes to TensorFlow's pool and back, which costs a third of a small model's step. But only a
call gets TensorFlow's optimiser and its oneDNN kernels, so the body is given both here.

Condition: the step calls nothing that waits, and needs no oneDNN kernel but that for products.
"""

from __future__ import annotations

from collections.abc import Mapping

from fedexec import _tensorflow
from fedexec._tff import tf
from fedexec.graphs.nodes import (
    CALL_OPS,
    LOOP_OPS,
    AttrValue,
    FunctionDef,
    NodeDef,
    add_node,
    called_nodes,
    functions_by_name,
    reachable_functions,
)
from fedexec.graphs.speed import calling_thread
from fedexec.graphs.speed.scaled_products import has_large_variable, scale_before_products
from fedexec.graphs.speed.speedups import Draft, Speedup

# Parts of the names of ops that are far faster in oneDNN.
HEAVY = ("MatMul", "Einsum", "Conv", "Pool", "Norm")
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


def inline_step(
    loop: NodeDef, step: NodeDef, library: Mapping[str, FunctionDef], draft: Draft
) -> bool:
    """Returns False, and changes nothing, if the step is better off as a call."""
    if not _can_inline() or any(map(_needs_a_call, called_nodes([loop], library))):
        return False
    name = loop.attr["body"].func.name
    try:
        optimized = _optimize(loop, library)
    except tf.errors.OpError:  # Running the graph will say what is wrong with it.
        return False
    if reachable_functions(optimized[name].node_def, optimized):  # Such as what XLA compiles.
        return False
    if draft.can_rerun:
        scalars = _scalar_inputs(step, library)
        scale_before_products(optimized[name], scalars, has_large_variable(draft.graph))
    library[name].CopyFrom(optimized[name])
    for node in library[name].node_def:
        node.device = ""
        if _has_onednn_kernel(node):
            _tensorflow.use_onednn_kernel(node)
    return True


def keep_loops_whole(step: NodeDef, library: Mapping[str, FunctionDef]) -> bool:
    """Leaves each loop within a step one op, which runs its body where it is.

    TensorFlow would take it apart, and hand each op of each turn to its pool of threads.

    Returns False, and changes nothing, if a body needs a oneDNN kernel that it would not get.
    """
    loops = [node for node in called_nodes([step], library) if node.op in LOOP_OPS]
    inner = called_nodes(loops, library)
    if not _can_inline() or any(_needs_a_call(node) or node.op in CALL_OPS for node in inner):
        return False
    for loop in loops:
        loop.attr.pop("_lower_using_switch_merge", None)
    for node in filter(_has_onednn_kernel, inner):
        _tensorflow.use_onednn_kernel(node)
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
        and _tensorflow.uses_onednn()
    )


def _optimize(loop: NodeDef, library: Mapping[str, FunctionDef]) -> dict[str, FunctionDef]:
    """The optimiser takes a graph, and does the functions that it finds in use there."""
    holder = tf.compat.v1.MetaGraphDef()
    graph = holder.graph_def
    graph.versions.producer = tf.version.GRAPH_DEF_VERSION
    graph.library.function.extend(library[name] for name in reachable_functions([loop], library))
    for function in graph.library.function:
        function.attr.pop("_tf_data_function", None)
    unknown = AttrValue(shape={"unknown_rank": True})
    for index, dtype in enumerate(loop.attr["T"].list.type):
        add_node(
            graph.node, f"in{index}", "Placeholder", [], dtype=AttrValue(type=dtype), shape=unknown
        )
    add_node(graph.node, "loop", loop.op, [node.name for node in graph.node], **loop.attr)
    holder.collection_def["train_op"].node_list.value.append("loop")
    return functions_by_name(_tensorflow.optimize(_CONFIG, holder))


def _probe() -> str | None:
    if not calling_thread.is_possible():
        return "graphs do not run on the calling thread"
    holder = tf.compat.v1.MetaGraphDef()
    add_node(holder.graph_def.node, "kept", "NoOp", [])
    add_node(holder.graph_def.node, "unused", "NoOp", [])
    holder.collection_def["train_op"].node_list.value.append("kept")
    if [node.name for node in _tensorflow.optimize(_CONFIG, holder).node] != ["kept"]:
        return "TensorFlow's optimiser does not run"
    if _tensorflow.uses_onednn():  # An inlined step would be slower without its kernel.
        calling_thread.check_square(_tensorflow.use_onednn_kernel)
    return None


_can_inline = Speedup("inlining training steps", _probe)
