"""Shapes a graph so that TensorFlow can run it op by op, on the thread that calls it.

Its usual executor hands every op to a pool of threads, which costs more than a small op does. Its
single-threaded one cannot branch, so loops and costly branches move into calls that go to the pool.
A reduction's loop stays on the calling thread. So does its step if it can be inlined; otherwise
the pool gets one whole step at a time.

Condition: no op waits for another, as those of queues and locks do, and loops come last.
"""

from __future__ import annotations

from collections.abc import Container, Mapping

from fedexec._tff import tf
from fedexec.graphs import site_calls
from fedexec.graphs.nodes import (
    CALL_OPS,
    LOOP_OPS,
    AttrValue,
    FunctionDef,
    GraphDef,
    NodeDef,
    add_constant,
    add_function,
    add_loop,
    add_node,
    add_op,
    all_nodes,
    ancestors,
    called_nodes,
    callees,
    copy_function,
    finish_function,
    function_attrs,
    functions_by_name,
    is_compiled,
    needed_nodes,
    producer,
    reachable_functions,
    result_types,
    runs_any,
    turn_into_call,
    unknown_shapes_attr,
)
from fedexec.graphs.speed import dataset_loops
from fedexec.graphs.speed.calling_thread import SINGLE_THREADED
from fedexec.graphs.speed.inline_steps import HEAVY, inline_step, keep_loops_whole
from fedexec.graphs.speed.speedups import Draft

_CHOICES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
# Parts of the names of ops that wait for other threads, or that only the usual executor knows.
_NOT_STRAIGHT = ("Dataset", "Iterator", "Switch", "Merge", "Enter", "Ref", site_calls.OP)
_BOOL = tf.bool.as_datatype_enum
_HANDLES = frozenset({tf.resource.as_datatype_enum, tf.variant.as_datatype_enum})
_MAY_NOT_END = frozenset(
    {
        *("While", "StatelessWhile", "For", "ReduceDataset", "DatasetToSingleElement"),
        *("IteratorGetNext", "IteratorGetNextAsOptional", "IteratorGetNextSync"),
    }
)
_CHECKS = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2"})


def straighten(draft: Draft) -> None:
    graph, main = draft.graph, draft.main
    draft.on_calling_thread = draft.on_calling_thread and put_loops_last(graph, main)
    if not draft.on_calling_thread:
        return
    library = functions_by_name(graph)
    uses_xla = any(map(is_compiled, (*all_nodes(graph), *library.values())))
    # A dataset takes its functions along, perhaps to a machine without oneDNN.
    stays = not draft.returns_dataset
    pending, seen = [main], set()
    while pending:
        function = pending.pop()
        for index, node in enumerate(function.node_def):
            if (step := dataset_loops.step_of(node, library)) is not None:
                may_inline = stays and _never_waits(step, library)
                if not (may_inline and inline_step(node, step, library, draft)):
                    run_on_one_thread(step, library, stays=stays)
            elif node.op in _CHOICES and _is_light(node, library):
                node.attr.pop("_lower_using_switch_merge", None)  # The op itself can then choose.
                if not uses_xla:
                    name = f"{function.signature.name}_choice{index}"
                    branch_in_loops(graph, node, name, library)
            elif node.op in _CHOICES or node.op in LOOP_OPS:
                _move_out(graph, node, f"{function.signature.name}_branching{index}")
            elif (name := _callee(node)) in library and name not in seen:
                seen.add(name)
                # XLA takes a function whole.
                if not is_compiled(node) and not is_compiled(library[name]):
                    pending.append(library[name])


def run_on_one_thread(step: NodeDef, library: Mapping[str, FunctionDef], *, stays: bool) -> None:
    """Has one thread of the pool run a call whole. `stays` says that no dataset takes it away."""
    if _never_waits(step, library) or (
        stays and _never_waits(step, library, LOOP_OPS) and keep_loops_whole(step, library)
    ):
        step.attr["executor_type"].s = SINGLE_THREADED


def _callee(node: NodeDef) -> str:
    return node.attr["f"].func.name if node.op in CALL_OPS and "f" in node.attr else node.op


def _is_light(choice: NodeDef, library: Mapping[str, FunctionDef]) -> bool:
    """Whether the branches would gain nothing from being in a call."""
    is_heavy = any(part in node.op for node in called_nodes([choice], library) for part in HEAVY)
    return not is_heavy and _never_waits(choice, library)


def _never_waits(
    call: NodeDef, library: Mapping[str, FunctionDef], allowed: Container[str] = ()
) -> bool:
    """A step that held a thread of the pool while it waited for another could wait for ever."""
    functions = [library[name] for name in reachable_functions([call], library)]
    return not any(
        "_noinline" in function.attr and not is_compiled(function) for function in functions
    ) and not any(
        (node.op not in CALL_OPS and node.op not in allowed and list(function_attrs(node)))
        or any(part in node.op for part in _NOT_STRAIGHT)
        for function in functions
        for node in function.node_def
    )


def _move_out(graph: GraphDef, node: NodeDef, name: str) -> None:
    if node.op in LOOP_OPS:
        taken = given = list(node.attr["T"].list.type)
    else:
        selector = node.attr["Tcond"].type if "If" in node.op else tf.int32.as_datatype_enum
        taken, given = [selector, *node.attr["Tin"].list.type], list(node.attr["Tout"].list.type)
    function, arguments = add_function(graph, name, taken)
    function.attr["_noinline"].b = True
    add_node(function.node_def, "moved", node.op, arguments, **node.attr)
    results = [f"moved:output:{index}" for index in range(len(given))]
    finish_function(function, results, given, effect="moved")
    turn_into_call(node, function)


def branch_in_loops(
    graph: GraphDef, choice: NodeDef, name: str, library: dict[str, FunctionDef]
) -> None:
    """Writes an `If` as two loops, of which one runs once and the other not at all.

    TensorFlow hands a branch to its pool of threads and waits for it, which takes longer than most
    branches do. It runs a loop's body where it is.

    Condition: the results are plain tensors, so that a loop can start with stand-ins for them. XLA,
    whose loops must keep their shapes, compiles no part of the graph.

    Leaves the node as it is unless the condition holds.
    """
    if "If" not in choice.op:
        return
    taken, given = (list(choice.attr[key].list.type) for key in ("Tin", "Tout"))
    if not _HANDLES.isdisjoint(given):
        return
    # Each loop carries the branch's arguments, whether to run, and the results.
    carried = [*taken, _BOOL, *given]
    condition, arguments = add_function(graph, f"{name}_condition", carried)
    finish_function(condition, [arguments[len(taken)]], [_BOOL])

    function, (selector, *arguments) = add_function(
        graph, name, [choice.attr["Tcond"].type, *taken]
    )
    holds = add_op(function, "ToBool", selector, T=choice.attr["Tcond"])
    fails = add_op(function, "LogicalNot", holds)
    results = [_stand_in(function, dtype) for dtype in given]
    op = "StatelessWhile" if choice.op.startswith("Stateless") else "While"
    shapes = unknown_shapes_attr(len(carried))
    after: list[str] = []
    for key, chosen in (("then_branch", holds), ("else_branch", fails)):
        body = _as_body(graph, f"{name}_{key}", library[choice.attr[key].func.name])
        inputs = [*arguments, chosen, *results, *after]
        outputs = add_loop(function, key, op, inputs, condition, body, output_shapes=shapes)
        results, after = outputs[len(taken) + 1 :], [f"^{key}"]
    effect = "else_branch" if op == "While" else None
    turn_into_call(choice, finish_function(function, results, given, effect))


def _stand_in(function: FunctionDef, dtype: int) -> str:
    empty = AttrValue(tensor={"dtype": dtype, "tensor_shape": {"dim": [{"size": 0}]}})
    return add_op(function, "Const", value=empty, dtype=dtype)


def _as_body(graph: GraphDef, name: str, branch: FunctionDef) -> FunctionDef:
    body = copy_function(graph, branch, name)
    signature = body.signature
    stop = add_constant(body.node_def, "fedexec_stop", False, tf.bool)
    results = [*(argument.name for argument in signature.input_arg), stop]
    results += [branch.ret[result.name] for result in signature.output_arg]
    for index, dtype in enumerate([_BOOL, *result_types(branch)]):
        signature.input_arg.add(name=f"fedexec_carried_{index}", type=dtype)
    signature.ClearField("output_arg")
    body.ClearField("ret")
    for index, (argument, tensor) in enumerate(zip(signature.input_arg, results)):
        signature.output_arg.add(name=f"fedexec_result_{index}", type=argument.type)
        body.ret[f"fedexec_result_{index}"] = tensor
    return body


def put_loops_last(graph: GraphDef, main: FunctionDef) -> bool:
    """Lets whatever can fail do so before a loop that may never end.

    On one thread nothing else runs while a loop does, so a failure beside it would never be seen.

    Returns False if no order will do, because a check waits for one loop beside another.
    """
    library = functions_by_name(graph)
    pending, seen = [main.signature.name], set()
    while pending:
        if (name := pending.pop()) in library and name not in seen:
            seen.add(name)
            if not _order(library[name], library):
                return False
            for node in library[name].node_def:
                pending += callees(node) if node.op in CALL_OPS else [node.op]
    return True


def _order(function: FunctionDef, library: Mapping[str, FunctionDef]) -> bool:
    nodes = needed_nodes(function)
    loops = {name for name, node in nodes.items() if runs_any(node, _MAY_NOT_END, library)}
    # To wait for a node of a branch that is not taken is never to run.
    if not loops or any(node.op == "Switch" for node in nodes.values()):
        return True
    checks = {name for name, node in nodes.items() if runs_any(node, _CHECKS, library)}
    users: dict[str, NodeDef] = {name: NodeDef() for name in nodes}
    for name, node in nodes.items():
        for source in filter(nodes.__contains__, map(producer, node.input)):
            users[source].input.append(name)
    waits = {}
    for loop in loops:
        before = ancestors([loop], nodes)
        late = ancestors(loops - before | {loop}, users)
        if checks & late - ancestors([loop], users):
            return False
        early = nodes.keys() - late
        last = [name for name in early - before if early.isdisjoint(users[name].input)]
        waits[loop] = sorted(f"^{name}" for name in last if nodes[name].op != "Const")
    for loop, controls in waits.items():
        nodes[loop].input.extend(controls)
    return True
