"""Makes the loops of a recurrent layer, and of its gradient, fit for XLA.

In each turn the forward loop pushes onto lists all that the backward one will need. That includes
the weights, which XLA would copy each time, and shapes, which it has to know while it compiles.
"""

from __future__ import annotations

from collections.abc import MutableMapping

from fedexec._tff import tf
from fedexec.graphs.nodes import (
    LOOP_OPS,
    AttrValue,
    FunctionDef,
    GraphDef,
    NodeDef,
    add_constant,
    add_node,
    copy_function,
    drop_unneeded,
    first_result,
    producer,
    replace_tensors,
    turn_into,
)
from fedexec.graphs.speed.fewer_nodes import drop_relays
from fedexec.graphs.speed.xla.ops import MEASURES

_RESOURCE = tf.resource.as_datatype_enum


def simplify_loops(
    graph: GraphDef, function: FunctionDef, library: MutableMapping[str, FunctionDef]
) -> None:
    """Gives each loop its own copies of its functions, and edits those."""
    nodes = [node for node in function.node_def if node.op in LOOP_OPS]
    loops = {node.name: _Loop(graph, function, node, library) for node in nodes}
    for loop in loops.values():
        for index, dtype in enumerate(loop.types):
            if dtype == _RESOURCE:
                loop.read_before(index)
    for backward in loops.values():
        for index, tensor in enumerate(backward.node.input[: len(backward.types)]):
            if forward := loops.get(producer(tensor)):
                _unstack(function, forward, int(tensor.rpartition(":")[2]), backward, index)
    for loop in loops.values():
        drop_unneeded(loop.body)


class _Loop:
    def __init__(
        self,
        graph: GraphDef,
        outer: FunctionDef,
        node: NodeDef,
        library: MutableMapping[str, FunctionDef],
    ) -> None:
        self._outer, self.node, self.types = outer, node, node.attr["T"].list.type
        for key in ("body", "cond"):
            name = f"{outer.signature.name}_{key}{len(library)}"
            library[name] = copy_function(graph, library[node.attr[key].func.name], name)
            node.attr[key].func.name = name
            drop_relays(library[name])
        self.body, self._condition = (library[node.attr[k].func.name] for k in ("body", "cond"))
        self.arguments = [argument.name for argument in self.body.signature.input_arg]
        node.attr["output_shapes"].list.ClearField("shape")
        node.attr["_xla_propagate_compile_time_consts"].b = True
        node.attr.pop("_read_only_resource_inputs", None)
        node.attr.pop("_lower_using_switch_merge", None)

    def result(self, index: int) -> str:
        tensor = self.body.ret[self.body.signature.output_arg[index].name]
        node = _maker(self.body, tensor)
        return node.input[0] if node and node.op == "Identity" else tensor

    def users(self, index: int) -> list[NodeDef]:
        """Those of an argument, in the body and in the condition."""
        return [
            node
            for function in (self.body, self._condition)
            for node in function.node_def
            if function.signature.input_arg[index].name in node.input and node.op != "Identity"
        ]

    def hold(self, index: int, tensor: str, dtype: int) -> None:
        """Carries a tensor unchanged, in place of what it carried there."""
        self.node.input[index], self.types[index] = tensor, dtype
        result = self.body.signature.output_arg[index]
        self.body.ret[result.name] = self.arguments[index]
        for function in (self.body, self._condition):
            function.arg_attr.pop(index, None)
        for each in (result, *(f.signature.input_arg[index] for f in (self.body, self._condition))):
            each.CopyFrom(type(each)(name=each.name, type=dtype))

    def read_before(self, index: int) -> None:
        """If the loop only reads a variable, it gets the value."""
        reads, handle = self.users(index), self.node.input[index]
        if self.result(index) != self.arguments[index] or any(
            node.op != "ReadVariableOp" or node not in self.body.node_def for node in reads
        ):
            return
        replace_tensors(self._outer, {f"{self.node.name}:output:{index}": handle})
        if not reads:
            self.hold(index, self.node.input[0], self.types[0])
            return
        name, dtype = f"{self.node.name}/fedexec_read{index}", reads[0].attr["dtype"]
        waits = self.node.input[len(self.types) :]
        add_node(self._outer.node_def, name, "ReadVariableOp", [handle, *waits], dtype=dtype)
        self.hold(index, f"{name}:value:0", dtype.type)
        for read in reads:
            replace_tensors(self.body, {first_result(read): self.arguments[index]})
            turn_into(read, "NoOp")  # Something may wait for it.
            del read.input[0]


def _unstack(outer: FunctionDef, forward: _Loop, pushed: int, backward: _Loop, popped: int) -> None:
    """Hands over what never changes once, and has a shape taken after its tensor is popped."""
    empty, stack = _maker(outer, forward.node.input[pushed]), backward.node.input[popped]
    uses = [*(tensor for node in outer.node_def for tensor in node.input), *outer.ret.values()]
    pushes, pops = forward.users(pushed), backward.users(popped)
    ops = [node.op for node in (empty, *pushes, *pops) if node]
    if ops != ["EmptyTensorList", "TensorListPushBack", "TensorListPopBack"] or not empty:
        return
    (push,), (pop,) = pushes, pops
    handles = [f"{node.name}:output_handle:0" for node in (push, pop)]
    is_shared = uses.count(stack) + uses.count(forward.node.input[pushed]) != 2
    if is_shared or [forward.result(pushed), backward.result(popped)] != handles:
        return
    measure = _maker(forward.body, push.input[1])
    measure = measure if measure and measure.op in MEASURES else None
    value, found = measure.input[0] if measure else push.input[1], f"{pop.name}:tensor:0"
    place = forward.arguments.index(value) if value in forward.arguments else None
    source = found
    if place is not None and forward.result(place) == value:
        forward.hold(pushed, forward.node.input[0], forward.types[0])
        backward.hold(popped, forward.node.input[place], forward.types[place])
        source = backward.arguments[popped]
    elif measure and "T" in measure.attr:
        push.input[1] = value
        for node in (empty, push, pop):
            node.attr["element_dtype"].CopyFrom(measure.attr["T"])
        for function, node, position in ((outer, empty, 0), (backward.body, pop, 1)):
            name = f"{node.name}/fedexec_any_shape"
            node.input[position] = add_constant(function.node_def, name, -1, tf.int32)
        empty.attr["shape_type"].CopyFrom(AttrValue(type=tf.int32.as_datatype_enum))
    else:
        return
    if measure is None:
        replace_tensors(backward.body, {found: source})
    else:
        name = f"{pop.name}/fedexec_measure"
        again = add_node(backward.body.node_def, name, measure.op, [], **measure.attr)
        replace_tensors(backward.body, {found: first_result(again)})
        again.input.append(source)  # Only now, since it may be what was replaced.


def _maker(function: FunctionDef, tensor: str) -> NodeDef | None:
    return next((node for node in function.node_def if node.name == producer(tensor)), None)
