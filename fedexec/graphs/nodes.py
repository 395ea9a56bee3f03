"""Walks and edits the nodes of a `GraphDef` and of its functions."""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Container, Iterable, Iterator, Mapping, MutableSequence, Sequence
from typing import Any

from fedexec._tensorflow import AttrValue, FunctionDef, GraphDef, NodeDef, op_definition
from fedexec._tff import tf
from fedexec.errors import PolicyError

CALL_OPS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
LOOP_OPS = frozenset({"While", "StatelessWhile"})


def bodies(graph: GraphDef) -> Iterator[tuple[MutableSequence[NodeDef], bool]]:
    """Yields each list of nodes, and whether it is a function's: those name tensors differently."""
    yield graph.node, False
    for function in graph.library.function:
        yield function.node_def, True


def all_nodes(graph: GraphDef) -> Iterator[NodeDef]:
    for nodes, _ in bodies(graph):
        yield from nodes


def functions_by_name(graph: GraphDef) -> dict[str, FunctionDef]:
    return {function.signature.name: function for function in graph.library.function}


def function_attrs(holder: Any) -> Iterator[Any]:
    """Yields every reference to a function among the attributes of a node."""
    for value in holder.attr.values():
        kind = value.WhichOneof("value")
        references = [value.func] if kind == "func" else value.list.func if kind == "list" else ()
        for reference in references:
            yield reference
            yield from function_attrs(reference)


def callees(node: NodeDef) -> list[str]:
    """The names by which a node may call a function. Its op can be one."""
    return [node.op, *(reference.name for reference in function_attrs(node))]


def reachable_functions(nodes: Iterable[NodeDef], library: Mapping[str, FunctionDef]) -> set[str]:
    found: set[str] = set()
    pending = list(nodes)
    while pending:
        for name in callees(pending.pop()):
            if name in library and name not in found:
                found.add(name)
                pending.extend(library[name].node_def)
    return found


def called_nodes(nodes: Iterable[NodeDef], library: Mapping[str, FunctionDef]) -> list[NodeDef]:
    """Those of all the functions that they can reach."""
    return [node for name in reachable_functions(nodes, library) for node in library[name].node_def]


def runs_any(node: NodeDef, ops: Container[str], library: Mapping[str, FunctionDef]) -> bool:
    return any(each.op in ops for each in (node, *called_nodes([node], library)))


def argument_types(function: FunctionDef) -> list[int]:
    return [argument.type for argument in function.signature.input_arg]


def result_types(function: FunctionDef) -> list[int]:
    return [result.type for result in function.signature.output_arg]


def producer(tensor: str) -> str:
    """The name of the node behind an input, be it data or control."""
    return tensor.lstrip("^").partition(":")[0]


def ancestors(names: Iterable[str], nodes: Mapping[str, NodeDef]) -> set[str]:
    """The given nodes and all that they depend on."""
    found: set[str] = set()
    pending = list(names)
    while pending:
        name = pending.pop()
        if name in nodes and name not in found:
            found.add(name)
            pending.extend(map(producer, nodes[name].input))
    return found


def needed_nodes(function: FunctionDef) -> dict[str, NodeDef]:
    """Those that its results and its effects depend on."""
    nodes = {node.name: node for node in function.node_def}
    roots = [*map(producer, function.ret.values()), *function.control_ret.values()]
    needed = ancestors(roots, nodes)
    return {name: node for name, node in nodes.items() if name in needed}


def in_order(function: FunctionDef) -> list[NodeDef]:
    """Each node comes after all that it waits for. Raises `ValueError` if they form a cycle."""
    nodes = {node.name: node for node in function.node_def}
    sources = {name: list(map(producer, node.input)) for name, node in nodes.items()}
    return [nodes[n] for n in graphlib.TopologicalSorter(sources).static_order() if n in nodes]


def data_inputs(node: NodeDef) -> list[str]:
    return [tensor for tensor in node.input if not tensor.startswith("^")]


def is_compiled(holder: NodeDef | FunctionDef) -> bool:
    return "_XlaMustCompile" in holder.attr and holder.attr["_XlaMustCompile"].b


def keep_only(items: Any, wanted: Iterable[bool]) -> None:
    """Filters a repeated field in place, without copying the large constants that it keeps."""
    for index, keep in reversed(list(enumerate(wanted))):
        if not keep:
            del items[index]


def drop_unneeded(function: FunctionDef) -> None:
    needed = needed_nodes(function)
    keep_only(function.node_def, [node.name in needed for node in function.node_def])


def add_node(nodes: Any, name: str, op: str, inputs: Iterable[str], **attrs: AttrValue) -> NodeDef:
    node = nodes.add(name=name, op=op, input=inputs)
    for key, value in attrs.items():
        node.attr[key].CopyFrom(value)
    return node


def first_result(node: NodeDef, in_function: bool = True) -> str:
    output = op_definition(node.op).output_arg[0].name
    return f"{node.name}:{output}:0" if in_function else node.name


def default_attrs(op: str) -> dict[str, AttrValue]:
    return {a.name: a.default_value for a in op_definition(op).attr if a.HasField("default_value")}


def add_op(function: FunctionDef, op: str, *inputs: str, **attrs: AttrValue | int) -> str:
    """Returns the name of the new node's first result. A number among the attributes is a dtype."""
    given = {key: AttrValue(type=v) if isinstance(v, int) else v for key, v in attrs.items()}
    taken = {node.name for node in function.node_def}
    names = (f"fedexec_node{number}" for number in itertools.count(len(taken)))
    name = next(name for name in names if name not in taken)
    # Without the defaults, TensorFlow's optimiser would silently leave the function alone.
    return first_result(add_node(function.node_def, name, op, inputs, **default_attrs(op) | given))


def add_value(function: FunctionDef, value: Any, dtype: tf.DType = tf.int64) -> str:
    tensor = AttrValue(tensor=tf.make_tensor_proto(value, dtype))
    return add_op(function, "Const", value=tensor, dtype=dtype.as_datatype_enum)


def add_constant(
    nodes: Any, name: str, value: Any, dtype: tf.DType, in_function: bool = True
) -> str:
    tensor = AttrValue(tensor=tf.make_tensor_proto(value, dtype))
    add_node(nodes, name, "Const", [], value=tensor, dtype=AttrValue(type=dtype.as_datatype_enum))
    return first_result(nodes[-1], in_function)


def add_loop(
    function: FunctionDef,
    name: str,
    op: str,
    inputs: Iterable[str],
    condition: FunctionDef,
    body: FunctionDef,
    **attrs: AttrValue,
) -> list[str]:
    """One whose turns run one after another. Returns the names of its results."""
    carried = argument_types(body)
    attrs |= {"cond": function_attr(condition), "body": function_attr(body)}
    attrs |= {"T": types_attr(carried), "parallel_iterations": AttrValue(i=1)}
    add_node(function.node_def, name, op, inputs, **attrs)
    return [f"{name}:output:{index}" for index in range(len(carried))]


def intercept(
    nodes: Any,
    in_function: bool,
    node: NodeDef,
    index: int,
    label: str,
    op: str,
    **attrs: AttrValue,
) -> NodeDef:
    """Passes one of a node's inputs through a new node, and returns that."""
    name = f"{node.name}/fedexec_{label}"
    if any(other.name == name for other in nodes):
        raise PolicyError(f"The node name {name!r} is reserved.")
    between = add_node(nodes, name, op, [node.input[index]], **attrs)
    node.input[index] = first_result(between, in_function)
    return between


def add_function(
    graph: GraphDef, name: str, dtypes: Sequence[int]
) -> tuple[FunctionDef, list[str]]:
    """Returns a new function without nodes or results, and the names of its arguments."""
    function = graph.library.function.add()
    function.signature.name = name
    for index, dtype in enumerate(dtypes):
        function.signature.input_arg.add(name=f"argument_{index}", type=dtype)
    return function, [argument.name for argument in function.signature.input_arg]


def copy_function(graph: GraphDef, function: FunctionDef, name: str) -> FunctionDef:
    copy = graph.library.function.add()
    copy.CopyFrom(function)
    copy.signature.name = name
    copy.attr.pop("_input_shapes", None)  # Its arguments are about to change.
    return copy


def finish_function(
    function: FunctionDef, results: Sequence[str], dtypes: Sequence[int], effect: str | None = None
) -> FunctionDef:
    """Keeps a result for each of the `dtypes`. `effect` names a node that must run regardless."""
    for index, (tensor, dtype) in enumerate(zip(results, dtypes)):
        function.signature.output_arg.add(name=f"result_{index}", type=dtype)
        function.ret[f"result_{index}"] = tensor
    if effect is not None:
        function.signature.is_stateful = True
        function.signature.control_output.append(effect)
        function.control_ret[effect] = effect
    return function


def turn_into(node: NodeDef, op: str, **attrs: AttrValue) -> None:
    """It keeps its name and its inputs."""
    node.op = op
    node.ClearField("attr")
    node.ClearField("experimental_type")
    for key, value in attrs.items():
        node.attr[key].CopyFrom(value)


def turn_into_call(node: NodeDef, function: FunctionDef) -> None:
    taken, given = types_attr(argument_types(function)), types_attr(result_types(function))
    turn_into(node, "StatefulPartitionedCall", f=function_attr(function), Tin=taken, Tout=given)


def replace_tensors(function: FunctionDef, renamed: Mapping[str, str]) -> None:
    for node in function.node_def:
        if not renamed.keys().isdisjoint(node.input):
            node.input[:] = [renamed.get(tensor, tensor) for tensor in node.input]
    function.ret.update({key: renamed.get(tensor, tensor) for key, tensor in function.ret.items()})


def rename_outputs(function: FunctionDef, old: str, new: str) -> None:
    """Changes how the tensors that begin with `old` are referred to."""

    def rename(tensor: str) -> str:
        return new + tensor[len(old) :] if tensor.startswith(old) else tensor

    for node in function.node_def:
        node.input[:] = [rename(tensor) for tensor in node.input]
    for key, tensor in list(function.ret.items()):
        function.ret[key] = rename(tensor)


def function_attr(function: FunctionDef) -> AttrValue:
    return AttrValue(func={"name": function.signature.name})


def types_attr(dtypes: Iterable[int]) -> AttrValue:
    return AttrValue(list={"type": list(dtypes)})


def unknown_shapes_attr(count: int) -> AttrValue:
    return AttrValue(list={"shape": [{"unknown_rank": True}] * count})
