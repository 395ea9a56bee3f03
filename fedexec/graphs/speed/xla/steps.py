"""Has XLA compute the loss and the gradients of a step, for each full batch.

A small recurrent layer is thousands of small ops, which XLA fuses. It is no faster for wide ones,
dense layers or attention, and slower for convolutions. TensorFlow still reads and writes the
variables, looks up embeddings and runs every check. It also keeps the batches of other sizes, since
XLA would compile for each size, which takes seconds. And it keeps each client's first batch, so
that a bad index of the program's own fails, where XLA would clamp it. The results differ in their
rounding.

Condition: the step has a loop of small products, and every product is fit for XLA (see `ops`). Only
the number of rows varies. If XLA still refuses it, the graph fails with `COMPILED` in the message,
to be run again as it was written.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Container, Mapping, MutableMapping

from fedexec._tensorflow import op_definition
from fedexec._tff import tf
from fedexec.graphs.nodes import (
    LOOP_OPS,
    AttrValue,
    FunctionDef,
    GraphDef,
    NodeDef,
    add_constant,
    add_function,
    add_node,
    add_op,
    add_value,
    ancestors,
    argument_types,
    copy_function,
    data_inputs,
    finish_function,
    first_result,
    function_attr,
    functions_by_name,
    in_order,
    keep_only,
    producer,
    reachable_functions,
    replace_tensors,
    result_types,
    turn_into_call,
    types_attr,
)
from fedexec.graphs.safety.extra_arguments import append_input
from fedexec.graphs.speed import calling_thread
from fedexec.graphs.speed.dataset_loops import element_types
from fedexec.graphs.speed.fewer_nodes import drop_relays, inline_calls
from fedexec.graphs.speed.inline_steps import HEAVY
from fedexec.graphs.speed.speedups import Draft
from fedexec.graphs.speed.straight_line import run_on_one_thread
from fedexec.graphs.speed.xla.loops import simplify_loops
from fedexec.graphs.speed.xla.ops import CHECKS_LABELS, unfit_nodes

COMPILED = "fedexec_compiled"
# TensorFlow's own switch for XLA.
VARIABLE = "TF_FUNCTION_JIT_COMPILE_DEFAULT"
# The time and the memory for compiling grow with them.
_MOST_NODES = 4000
_MOST_WEIGHTS = 2**17
# Their results' shapes follow from those of their inputs, so XLA may take over after them.
_FIRST = frozenset({"GatherV2", "LookupTableFindV2", "NoOp", "ReadVariableOp", "ResourceGather"})
_KEEP_BATCHES = frozenset({"Identity", "PrefetchDataset", "RepeatDataset", "TakeDataset"})
_NUMBERS = {t.as_datatype_enum for t in (tf.bool, tf.float32, tf.int32, tf.int64, tf.uint8)}
_INT64 = tf.int64.as_datatype_enum


def is_wanted() -> bool:
    is_on = os.environ.get(VARIABLE, "true").lower() in ("true", "1")
    return is_on and calling_thread.is_possible()


def compile_steps(draft: Draft) -> None:
    if not (draft.on_calling_thread and draft.can_rerun and is_wanted()) or draft.returns_dataset:
        return
    graph, library = draft.graph, functions_by_name(draft.graph)
    for function in list(library.values()):
        for node in [node for node in function.node_def if node.op == "ReduceDataset"]:
            step, batch = library[node.attr["f"].func.name], _batch_of(node, function)
            if batch and _may_gain(step, library) and _has_fixed_shapes(node, step):
                name, before = f"{step.signature.name}_xla{len(library)}", len(library)
                split = copy_function(graph, step, name)
                if _split(graph, split, dict(library)):
                    _choose_by_size(graph, function, node, batch, step, split)
                else:
                    del graph.library.function[before:]
                library = functions_by_name(graph)


def _batch_of(reduction: NodeDef, function: FunctionDef) -> NodeDef | None:
    nodes = {node.name: node for node in function.node_def}
    node = nodes.pop(producer(reduction.input[0]), None)
    while node and node.op in _KEEP_BATCHES:
        node = nodes.pop(producer(node.input[0]), None)
    return node if node and node.op == "BatchDatasetV2" else None


def _may_gain(step: FunctionDef, library: Mapping[str, FunctionDef]) -> bool:
    functions = [step, *(library[name] for name in reachable_functions(step.node_def, library))]
    nodes = [node for function in functions for node in function.node_def]
    ops, loops = {node.op for node in nodes}, [node for node in nodes if node.op in LOOP_OPS]
    # The backward loop carries a gradient for each weight.
    carried = [shape for loop in loops for shape in loop.attr["output_shapes"].list.shape]
    widest = max((tf.TensorShape(shape).num_elements() or 0 for shape in carried), default=0)
    # With `jit_compile`, the researcher has chosen.
    is_open = not any("_XlaMustCompile" in each.attr for each in (*functions, *nodes))
    is_plain = not any("Switch" in op for op in ops) and len(nodes) <= _MOST_NODES
    return is_open and is_plain and "MatMul" in ops and 0 < widest <= _MOST_WEIGHTS


def _has_fixed_shapes(reduction: NodeDef, step: FunctionDef) -> bool:
    first, count = len(reduction.attr["Tstate"].list.type), len(element_types(reduction, step))
    for index, argument in enumerate(step.signature.input_arg):
        if argument.type != tf.resource.as_datatype_enum:
            notes = step.arg_attr[index].attr
            declared = notes["_output_shapes"].list.shape if "_output_shapes" in notes else ()
            shape = tf.TensorShape(declared[0] if declared else None)
            if not (shape[1:] if 0 <= index - first < count else shape).is_fully_defined():
                return False
    return True


def _split(graph: GraphDef, step: FunctionDef, library: MutableMapping[str, FunctionDef]) -> bool:
    """Moves the products, and all that is fit after them, into a call that XLA compiles."""
    inline_calls(step, library)
    drop_relays(step)
    simplify_loops(graph, step, library)
    _measure_values(step)
    order, unfit = in_order(step), unfit_nodes(step, library)
    late: set[str] = set()
    moved: set[str] = set()
    for node in order:
        is_heavy = node.op in LOOP_OPS or any(part in node.op for part in HEAVY)
        stays = node.name in unfit or node.op == "NoOp"
        sources = set(map(producer, node.input if stays else data_inputs(node)))
        if sources & late or (stays and (sources & moved or node.op not in _FIRST)):
            if is_heavy:
                return False
            late.add(node.name)
        elif is_heavy or sources & moved:
            moved.add(node.name)
    kept = [node for node in order if node.name not in moved]
    for node in order:
        if node.name in moved and node.op == CHECKS_LABELS:
            kept.append(_check_again(step, node))
    core = _core(graph, step, kept, moved, unfit)
    if core is not None:
        _call(step, moved, *core)
    return core is not None


def _check_again(step: FunctionDef, node: NodeDef) -> NodeDef:
    """The assertion only keeps the optimiser from dropping a copy that nothing uses."""
    nodes, name = step.node_def, f"{node.name}/fedexec_check"
    inputs = [add_constant(nodes, f"{name}_true", True, tf.bool), f"{name}_copy:loss:0"]
    add_node(nodes, name, "Assert", inputs, T=types_attr([node.attr["T"].type]))
    step.control_ret[name] = name
    return add_node(nodes, f"{name}_copy", node.op, data_inputs(node), **node.attr)


def _measure_values(step: FunctionDef) -> None:
    """XLA knows the shape of a variable's value, but a shape that it is given is data."""
    dtypes = {n.input[0]: n.attr["dtype"] for n in step.node_def if n.op == "ReadVariableOp"}
    for node in [n for n in step.node_def if n.op == "VariableShape" and n.input[0] in dtypes]:
        name, dtype = f"{node.name}/fedexec_read", dtypes[node.input[0]]
        add_node(step.node_def, name, "ReadVariableOp", node.input, dtype=dtype)
        node.op, node.input[:] = "Shape", [f"{name}:value:0"]
        node.attr["T"].CopyFrom(dtype)


def _core(
    graph: GraphDef, step: FunctionDef, kept: list[NodeDef], moved: set[str], unfit: Container[str]
) -> tuple[FunctionDef, list[str], list[str]] | None:
    """The function to compile, with the step's tensors that it takes and that it gives."""
    wanted = [*(tensor for node in kept for tensor in data_inputs(node)), *step.ret.values()]
    given = list(dict.fromkeys(tensor for tensor in wanted if producer(tensor) in moved))
    # It has its own copy of the cheap nodes before it, since it has to know the shapes among them.
    fit = {
        node.name: NodeDef(name=node.name, op=node.op, input=data_inputs(node), attr=node.attr)
        for node in step.node_def
        if node.name not in unfit
    }
    needed = ancestors(map(producer, given), fit)
    nodes = [node for node in fit.values() if node.name in needed]
    taken = list(dict.fromkeys(t for node in nodes for t in node.input if producer(t) not in fit))
    dtypes = _dtypes(step, [*taken, *given])
    if not given or not _NUMBERS.issuperset(dtypes):
        return None
    core, arguments = add_function(graph, f"{step.signature.name}_{COMPILED}", dtypes[: len(taken)])
    renamed = dict(zip(taken, arguments))
    for node in nodes:
        inputs = [renamed.get(tensor, tensor) for tensor in node.input]
        add_node(core.node_def, node.name, node.op, inputs, **node.attr)
    core.attr["_XlaMustCompile"].b = core.attr["_noinline"].b = True
    return finish_function(core, given, dtypes[len(taken) :]), taken, given


def _dtypes(function: FunctionDef, tensors: list[str]) -> list[int]:
    nodes = {node.name: node for node in function.node_def}
    arguments = {argument.name: argument.type for argument in function.signature.input_arg}

    def dtype(tensor: str) -> int:
        name, output, index = tensor.split(":")
        node, op = nodes[name], op_definition(nodes[name].op)
        declared = next(each for each in op.output_arg if each.name == output)
        if declared.type_list_attr:
            return node.attr[declared.type_list_attr].list.type[int(index)]
        default = next((a.default_value for a in op.attr if a.name == declared.type_attr), None)
        return declared.type or node.attr.get(declared.type_attr, default).type

    return [arguments.get(tensor) or dtype(tensor) for tensor in tensors]


def _call(
    step: FunctionDef, moved: set[str], core: FunctionDef, taken: list[str], given: list[str]
) -> None:
    """Whatever waited for a moved node waits for the call, and what that waited for still runs."""
    renamed = {tensor: f"fedexec_core:output:{index}" for index, tensor in enumerate(given)}
    renamed |= {f"^{name}": "^fedexec_core" for name in moved}
    effects = {t for n in step.node_def if n.name in moved for t in n.input if t.startswith("^")}
    effects |= {f"^{name}" for name in step.control_ret.values()}
    keep_only(step.node_def, [node.name not in moved for node in step.node_def])
    replace_tensors(step, renamed)
    call = step.node_def.add(name="fedexec_core", input=taken)
    turn_into_call(call, core)
    call.attr["_XlaMustCompile"].b = True
    add_node(step.node_def, "fedexec_end", "NoOp", sorted({renamed.get(e, e) for e in effects}))
    step.signature.control_output[:] = ["fedexec_end"]
    step.ClearField("control_ret")
    step.control_ret["fedexec_end"] = "fedexec_end"


def _choose_by_size(
    graph: GraphDef,
    function: FunctionDef,
    reduction: NodeDef,
    batch: NodeDef,
    plain: FunctionDef,
    split: FunctionDef,
) -> None:
    """Gives the reduction a step that calls one of the two."""
    taken, given = argument_types(plain), result_types(plain)
    results = [f"call:output:{index}" for index in range(len(given))]
    branches = {}
    for key, step in (("then_branch", split), ("else_branch", plain)):
        branch, arguments = add_function(graph, f"{split.signature.name}_{key}", taken)
        call = branch.node_def.add(name="call", input=arguments)
        turn_into_call(call, step)
        if step is plain:
            run_on_one_thread(call, functions_by_name(graph), stays=True)
        else:
            call.attr["executor_type"].s = calling_thread.SINGLE_THREADED
        step.attr["_noinline"].b = True
        branches[key] = function_attr(finish_function(branch, results, given, effect="call"))

    name, first = f"{split.signature.name}_choice", len(given)
    # The state gains the size to compile, which is 0 until TensorFlow has run one batch.
    dtypes = [*given, _INT64, *taken[first:], _INT64]
    choice, (*arguments, full) = add_function(graph, name, dtypes)
    add, size = functools.partial(add_op, choice), arguments.pop(first)
    shape = add("Shape", arguments[first], T=taken[first], out_type=_INT64)
    rows = add("Gather", shape, add_value(choice, 0), Tparams=_INT64, Tindices=_INT64)
    inputs = [add("Equal", rows, size, T=_INT64), *arguments]
    types = {"Tin": types_attr(taken), "Tout": types_attr(given)}
    types["Tcond"] = AttrValue(type=tf.bool.as_datatype_enum)
    add_node(choice.node_def, "call", "If", inputs, **types, **branches)
    finish_function(choice, [*results, add("Identity", full, T=_INT64)], [*given, _INT64], "call")
    reduction.attr["f"].CopyFrom(function_attr(choice))

    # A client's only batch has the size of that client, so it does not count as full.
    add, zero = functools.partial(add_op, function), add_value(function, 0)
    batches = add("DatasetCardinality", first_result(batch))
    is_only = add("Equal", batches, add_value(function, 1), T=_INT64)
    append_input(reduction, add("SelectV2", is_only, zero, batch.input[1], T=_INT64))
    reduction.input.insert(1 + first, zero)
    for key in ("Targuments", "Tstate", "output_types"):
        reduction.attr[key].list.type.append(_INT64)
    reduction.attr["output_shapes"].list.shape.add()
