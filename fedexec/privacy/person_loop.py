"""Runs a person's graph for several people in one call, one person after another.

Between two calls lies Python, which takes longer than a small model's step. The loop is the
worker's own. Each turn copies out one person's rows and calls the graph, which can name nothing of
the loop's, and makes its state anew.

A failure ends the call. The results so far are kept outside it, and the next call goes on after the
person who failed. So nobody runs twice for another's failure, which could end otherwise.

Condition: every field has a fixed shape, and the graph runs on the calling thread.
"""

from __future__ import annotations

import contextlib
import functools
import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fedexec._tensorflow import to_tensor, use_default_kernel
from fedexec._tff import tf
from fedexec.concurrency import cancellation
from fedexec.data.convert.examples import Values
from fedexec.data.request import Field
from fedexec.graphs.nodes import (
    AttrValue,
    FunctionDef,
    GraphDef,
    add_constant,
    add_function,
    add_node,
    add_op,
    all_nodes,
    finish_function,
    function_attr,
    turn_into_call,
    types_attr,
)
from fedexec.graphs.running.loaded import LoadedGraph
from fedexec.graphs.safety.bind import Callbacks
from fedexec.graphs.safety.isolate import ANONYMOUS
from fedexec.graphs.speed import passes, speedups
from fedexec.graphs.speed.fewer_nodes import use_fewer_nodes
from fedexec.graphs.speed.joining import INPUT, Joint, Wire
from fedexec.graphs.speed.sliced_loops import slice_reductions
from fedexec.privacy.person_graph import PersonGraph, tokens

_INT32, _FLOAT32 = tf.int32.as_datatype_enum, tf.float32.as_datatype_enum
_STRING, _VARIANT = tf.string.as_datatype_enum, tf.variant.as_datatype_enum
_RESOURCE = tf.resource.as_datatype_enum
# What a loop carries before the columns and the shared values: the list of results, the variable
# that keeps it, the number of people, their tokens, and the bounds of their rows.
_OWN = (_VARIANT, _RESOURCE, _INT32, _STRING, _INT32)


class PersonLoop:
    """Any number of threads may use it at once."""

    def __init__(
        self,
        graph: PersonGraph,
        fields: Sequence[Field],
        draft: Callable[[], speedups.Draft],
        callbacks: Callbacks,
    ) -> None:
        self._fields, self._shapes, self._callbacks = fields, graph.shapes, callbacks
        dtypes = [tf.as_dtype(each).as_numpy_dtype for each in graph.signature.output_dtypes]
        # A person's result is one vector of float32, in which a float64 takes two places.
        self._record = np.dtype([("", d, (math.prod(s),)) for d, s in zip(dtypes, graph.shapes)])
        # Both are loaded now, or a failure to load would show what rows there are.
        self._for_one_row = self._for_more = None
        if speedups.wanted() and all(field.size for field in fields):
            with contextlib.suppress(tf.errors.OpError, LookupError, ValueError):  # If damaged.
                self._for_more = self._load(draft(), one_row=False)
                self._for_one_row = self._for_more and self._load(draft(), one_row=True)
        self.size = 4096 + sum(each.size for each in (self._for_one_row, self._for_more) if each)

    def run(
        self, shared: Sequence[tf.Tensor], examples: Sequence[Values], bounds: np.ndarray
    ) -> Iterator[tuple[np.ndarray, ...] | None]:
        """Yields the flat parts of each person's result, or None for one who has to run alone.

        Args:
            bounds: Where each person's examples start, and where the last one's end.
        """
        if self._for_one_row is None or self._for_more is None:
            yield from [None] * (len(bounds) - 1)
            return
        columns = [to_tensor(v.data, tf.as_dtype(f.dtype)) for v, f in zip(examples, self._fields)]
        while len(has_one := np.diff(bounds) == 1):
            count = np.logical_and.accumulate(has_one == has_one[0]).sum()
            loaded = self._for_one_row if has_one[0] else self._for_more
            records = self._call(loaded, bounds[: count + 1], [*columns, *shared])
            yield from zip(*(records[name] for name in self._record.names or ()))
            if failed := len(records) < count:
                yield None
            bounds = bounds[len(records) + failed :]

    def _call(
        self, loaded: LoadedGraph, bounds: np.ndarray, inputs: Sequence[tf.Tensor]
    ) -> np.ndarray:
        """Returns a record for each person before the first who fails."""
        ops, count = tf.raw_ops, len(bounds) - 1
        shape = to_tensor([self._record.itemsize // 4], tf.int32)
        element = {"element_shape": shape, "element_dtype": tf.float32}
        results = ops.EmptyTensorList(max_num_elements=-1, **element)
        kept = ops.VarHandleOp(dtype=tf.variant, shape=[], shared_name=ANONYMOUS)
        ops.AssignVariableOp(resource=kept, value=results)
        own = map(to_tensor, (count, tokens(count), bounds), (tf.int32, tf.string, tf.int32))
        try:
            loaded._run([results, kept, *own, *inputs])  # A call would explain each failure.
        except Exception:  # Whatever it is, the person will meet it again alone.
            cancellation.current().check()
        results = ops.ReadVariableOp(resource=kept, dtype=tf.variant)
        stack = np.asarray(ops.TensorListStack(input_handle=results, **element))
        return np.ndarray(len(stack), self._record, stack)

    def _load(self, draft: speedups.Draft, *, one_row: bool) -> LoadedGraph | None:
        signature = draft.main.signature
        *shared, _, _ = [argument.type for argument in signature.input_arg]
        joint = Joint(
            f"fedexec_{secrets.token_hex(8)}",
            [draft],
            [[Wire(INPUT, i) for i in range(len(signature.input_arg))]],
            [Wire(0, i) for i in range(len(signature.output_arg))],
        )
        only_row = [tf.TensorShape([1, *field.shape]) for field in self._fields if one_row]
        sliced = slice_reductions(joint, [joint.main.signature.input_arg[-1].name], only_row)
        for rewrite in passes.PASSES:
            rewrite(draft)
        if not draft.on_calling_thread:
            return None
        graph = joint.merged()
        for node in all_nodes(graph) if one_row else ():
            use_default_kernel(node)  # oneDNN takes longer to start than such a product takes.
        body = _body(graph, joint.main, self._fields, shared, len(sliced), self._shapes)
        use_fewer_nodes(graph, body)
        main = _loop(graph, body)
        return LoadedGraph(
            graph, main, self._callbacks, straight=True, tagged=False, load_plain=None
        )


def _body(
    graph: GraphDef,
    person: FunctionDef,
    fields: Sequence[Field],
    shared_dtypes: Sequence[int],
    sliced: int,
    shapes: Sequence[tuple[int, ...]],
) -> FunctionDef:
    """`person` takes the columns after the dataset, once for each reduction that is `sliced`."""
    dtypes = [tf.as_dtype(field.dtype).as_datatype_enum for field in fields]
    carried = [*_OWN, *dtypes, *shared_dtypes]
    function, arguments = add_function(graph, f"{person.signature.name}_person", carried)
    add = functools.partial(add_op, function)

    def constant(value: Any) -> str:
        return add_constant(function.node_def, f"node{len(function.node_def)}", value, tf.int32)

    def take(tensor: str, index: str) -> str:
        """A copy, where a slice would share its memory with other people's rows."""
        dtype = carried[arguments.index(tensor)]
        return add("Gather", tensor, index, Tparams=dtype, Tindices=_INT32)

    results, _, _, names, bounds, *rest = arguments
    index, one = add("TensorListLength", results), constant(1)
    start, stop = take(bounds, index), take(bounds, add("AddV2", index, one, T=_INT32))
    rows = add("Range", start, stop, one, Tidx=_INT32)
    columns, shared = [take(each, rows) for each in rest[: len(fields)]], rest[len(fields) :]
    of_a_row = AttrValue(list={"shape": [tf.TensorShape(f.shape).as_proto() for f in fields]})
    dataset = add(
        "TensorSliceDataset", *columns, Toutput_types=types_attr(dtypes), output_shapes=of_a_row
    )
    inputs = [*shared, take(names, index), dataset, *columns * sliced]
    turn_into_call(function.node_def.add(name="run", input=inputs), person)

    parts = []
    for position, (result, shape) in enumerate(zip(person.signature.output_arg, shapes)):
        declared = AttrValue(shape=tf.TensorShape(shape).as_proto())
        part = add("EnsureShape", f"run:output:{position}", T=result.type, shape=declared)
        if is_double := result.type != _FLOAT32:
            part = add("Bitcast", part, T=result.type, type=_FLOAT32)
        is_flat = len(shape) + is_double == 1
        parts.append(part if is_flat else add("Reshape", part, constant([-1]), T=_FLOAT32))
    flat = parts[0]
    if len(parts) > 1:
        flat = add("ConcatV2", *parts, constant(0), T=_FLOAT32, N=AttrValue(i=len(parts)))
    longer = add("TensorListPushBack", results, flat, element_dtype=_FLOAT32)
    return finish_function(function, [longer, *arguments[1:]], carried, effect="run")


def _loop(graph: GraphDef, body: FunctionDef) -> FunctionDef:
    name, carried = body.signature.name, [argument.type for argument in body.signature.input_arg]
    condition, (results, kept, count, *_) = add_function(graph, f"{name}_condition", carried)
    # Here and not in the body, which may yet fail after it has its result.
    variant = AttrValue(type=_VARIANT)
    add_node(condition.node_def, "keep", "AssignVariableOp", [kept, results], dtype=variant)
    done = add_op(condition, "TensorListLength", results, "^keep")
    more = add_op(condition, "Less", done, count, T=_INT32)
    finish_function(condition, [more], [tf.bool.as_datatype_enum], effect="keep")

    main, arguments = add_function(graph, f"{name}_loop", carried)
    add_node(
        main.node_def,
        "loop",
        "While",
        arguments,
        T=types_attr(carried),
        cond=function_attr(condition),
        body=function_attr(body),
        parallel_iterations=AttrValue(i=1),
    )
    return finish_function(main, ["loop:output:2"], [_INT32], effect="loop")
