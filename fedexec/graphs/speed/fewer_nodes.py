"""Writes called functions into their caller, and drops the nodes that only pass something on.

They are most of the nodes of a client's graph, and on one thread each has its price.

Condition: no function has a `Switch`, after which such nodes say which branch is taken.
Whatever waited for a node still waits for all that the node waited for.
"""

from __future__ import annotations

from collections.abc import Mapping

from fedexec.graphs.nodes import (
    CALL_OPS,
    AttrValue,
    FunctionDef,
    GraphDef,
    NodeDef,
    add_node,
    all_nodes,
    functions_by_name,
    in_order,
    is_compiled,
    keep_only,
    producer,
    reachable_functions,
    replace_tensors,
    turn_into,
)


def use_fewer_nodes(graph: GraphDef, main: FunctionDef) -> None:
    if any("Switch" in node.op for node in all_nodes(graph)):
        return
    library = functions_by_name(graph)
    inline_calls(main, library)
    used = {main.signature.name, *reachable_functions(main.node_def, library)}
    # The others are a dataset's, or go through TensorFlow's optimiser.
    loops = [node for node in main.node_def if node.op.endswith("While")]
    for name in {main.signature.name, *(loop.attr["body"].func.name for loop in loops)}:
        drop_relays(library[name])
    keep_only(graph.library.function, [name in used for name in library])


def inline_calls(function: FunctionDef, library: Mapping[str, FunctionDef]) -> None:
    results: dict[str, str] = {}
    index = 0
    while index < len(function.node_def):  # It grows by the nodes of each callee.
        call = function.node_def[index]
        callee = library[call.attr["f"].func.name] if call.op in CALL_OPS else None
        if callee and not ("_noinline" in callee.attr or is_compiled(callee) or is_compiled(call)):
            results.update(_inline(function, call, callee, f"fedexec_call_{index}"))
        index += 1
    replace_tensors(function, results)


def _inline(
    function: FunctionDef, call: NodeDef, callee: FunctionDef, prefix: str
) -> dict[str, str]:
    """The call becomes the node that waits for the callee's effects. Returns its results' names."""
    nodes, signature = function.node_def, callee.signature
    start = add_node(nodes, prefix, "NoOp", call.input[len(signature.input_arg) :])
    for argument, tensor in zip(signature.input_arg, call.input):
        inputs = [tensor, f"^{start.name}"]
        add_node(
            nodes, f"{prefix}/{argument.name}", "Identity", inputs, T=AttrValue(type=argument.type)
        )

    def rename(tensor: str) -> str:
        if tensor.startswith("^"):
            return f"^{prefix}/{tensor[1:]}"
        return f"{prefix}/{tensor}" if ":" in tensor else f"{prefix}/{tensor}:output:0"

    for node in callee.node_def:
        copy = nodes.add()
        copy.CopyFrom(node)
        copy.name = f"{prefix}/{node.name}"
        copy.input[:] = map(rename, node.input)
        if not node.input and node.op != "Const":
            copy.input.append(f"^{start.name}")
    results = {}
    for index, result in enumerate(signature.output_arg):
        inputs = [rename(callee.ret[result.name]), f"^{call.name}"]
        name = add_node(
            nodes, f"{prefix}_{index}", "Identity", inputs, T=AttrValue(type=result.type)
        ).name
        results[f"{call.name}:output:{index}"] = f"{name}:output:0"
    ends = callee.control_ret.values()
    turn_into(call, "NoOp")
    call.input[:] = [f"^{start.name}", *(f"^{prefix}/{name}" for name in sorted(ends))]
    return results


def drop_relays(function: FunctionDef) -> None:
    nodes = {node.name: node for node in function.node_def}
    constants = {
        f"^{name}" for name, node in nodes.items() if node.op == "Const" and not node.input
    }
    kept = {*function.control_ret.values(), *map(producer, function.ret.values())}
    dropped: dict[str, NodeDef] = {}
    for node in in_order(function):
        name = node.name
        data, waits = [], []
        for tensor in node.input:
            relay = dropped.get(producer(tensor))
            if tensor.startswith("^"):
                waits += [tensor] if relay is None else [f"^{producer(i)}" for i in relay.input]
            elif relay is None:
                data.append(tensor)
            else:
                data.append(relay.input[0])
                waits += relay.input[1:]
        node.input[:] = [*data, *(wait for wait in dict.fromkeys(waits) if wait not in constants)]
        # A NoOp that gathers several saves each of its users from naming them all.
        if name not in kept and (
            node.op == "Identity" or (node.op == "NoOp" and len(node.input) < 2)
        ):
            dropped[name] = node
    keep_only(function.node_def, [name not in dropped for name in nodes])
