"""Checks on a node's inputs, for kernels that make none themselves.

Each passes an input through ops that fail unless it is sound, and otherwise change nothing. An
assertion would not do: TensorFlow's optimiser runs a kernel on constants without waiting for one.
"""

from __future__ import annotations

import math
from typing import Any, Self

from fedexec._tensorflow import op_definition
from fedexec._tff import tf
from fedexec.errors import ComputationError
from fedexec.graphs.nodes import AttrValue, NodeDef, add_node, default_attrs

_INT32 = AttrValue(type=tf.int32.as_datatype_enum)


class Inputs:
    """The inputs of one node, which the methods take by position."""

    def __init__(self, node: NodeDef, nodes: Any, prefix: str, in_function: bool) -> None:
        self._node, self._nodes, self._prefix, self._in_function = node, nodes, prefix, in_function
        self._names, self._types = node.input, list[AttrValue]()
        for argument in op_definition(node.op).input_arg:
            count = self.number(argument.number_attr) if argument.number_attr else 1
            if not 0 <= count <= len(node.input) - len(self._types):
                raise ComputationError(f"A TensorFlow graph is damaged: {node.op} lacks an input.")
            dtype = argument.type or self._attr(argument.type_attr).type
            self._types += [AttrValue(type=dtype)] * count

    def number(self, attr: str) -> int:
        return self._attr(attr).i

    def rank(self, at: int, rank: int) -> Self:
        shape = AttrValue(shape=tf.TensorShape([None] * rank).as_proto())
        self._names[at] = self._add("EnsureShape", self._names[at], T=self._types[at], shape=shape)
        return self

    def utf8(self, at: int) -> Self:
        """A vector of strings, of which none ends in the middle of a character."""
        utf8 = AttrValue(s=b"UTF-8")
        attrs = {"input_encoding": utf8, "output_encoding": utf8, "errors": AttrValue(s=b"strict")}
        self._names[at] = self._add("UnicodeTranscode", self._names[at], **attrs)
        return self.rank(at, 1)

    def ragged(self, splits_of: dict[int, int], one_per_row: int | None = None) -> Self:
        """Vectors and their row splits, all with the same number of rows."""
        count = self._const(0) if one_per_row is None else self._size(one_per_row)
        for values, splits in splits_of.items():
            self.rank(values, 1).rank(splits, 1)
            count = self._int("Maximum", count, self._int("Sub", self._size(splits), 1))
        for values, splits in splits_of.items():
            self._names[splits] = self._rows(values, self._names[splits], splits, count)
        return self if one_per_row is None else self.rank(one_per_row, 1)._take(one_per_row, count)

    def lengths(self, at: int, values: int) -> Self:
        """The lengths of the rows of a vector."""
        self.rank(at, 1).rank(values, 1)
        dtype = self._types[at]
        padded = self._add("Pad", self._names[at], self._const([[1, 0]]), T=dtype)
        self._rows(values, self._add("Cumsum", padded, self._const(0), T=dtype), at, self._size(at))
        return self

    def segments(self) -> Self:
        """A scalar, N vectors, and then the row splits of each."""
        count = self.number("N")
        for at in range(1, count + 1):
            self.fits_int32(at, "N")
        return self.rank(0, 0).ragged({at: at + count for at in range(1, count + 1)})

    def columns(self, at: int) -> Self:
        """A tensor that has a last axis, which is not empty."""
        name, dtype = self._names[at], self._types[at]
        axis = self._int("Sub", self._add("Rank", name, T=dtype), 1)
        width = self._gather(self._add("Shape", name, T=dtype), _INT32, axis)
        return self._take(at, self._int("Maximum", width, 1), axis)

    def counts(self, at: int, within: int) -> Self:
        """Numbers from zero to the size of another input."""
        dtype, valid = self._types[at], self._range(self._int("AddV2", self._size(within), 1))
        same = self._gather(valid, _INT32, self._names[at], index=dtype)
        self._names[at] = self._add("Cast", same, SrcT=_INT32, DstT=dtype)
        return self

    def fits_int32(self, at: int, *attrs: str) -> Self:
        """A vector whose size a kernel multiplies by these attributes."""
        factors = [self.number(attr) for attr in attrs]
        if min(factors) < 1 or math.prod(factors) > tf.int32.max:
            raise ComputationError(
                f"The op {self._node.op} needs a positive {' and '.join(attrs)}, with a product "
                f"below 2**31, but has {factors}."
            )
        size = self.rank(at, 1)._size(at)
        excess = self._int("FloorDiv", size, tf.int32.max // math.prod(factors))
        return self._take(at, self._int("AddV2", size, excess))

    def _rows(self, at: int, splits: str, splits_at: int, count: str) -> str:
        """Keeps that many rows, which must exist, and returns their splits."""
        one = AttrValue(i=1)
        splits, self._names[at] = self._add_all(
            "RaggedGather",
            *(splits, self._names[at], self._range(count)),
            Tvalues=self._types[at],
            Tsplits=self._types[splits_at],
            Tindices=_INT32,
            PARAMS_RAGGED_RANK=one,
            OUTPUT_RAGGED_RANK=one,
        )
        return splits

    def _take(self, at: int, count: str, axis: str = "") -> Self:
        """Keeps that many entries, which must exist."""
        self._names[at] = self._gather(self._names[at], self._types[at], self._range(count), axis)
        return self

    def _gather(
        self, name: str, dtype: AttrValue, indices: str, axis: str = "", index: AttrValue = _INT32
    ) -> str:
        inputs = name, indices, axis or self._const(0)
        return self._add("GatherV2", *inputs, Tparams=dtype, Tindices=index, Taxis=_INT32)

    def _size(self, at: int) -> str:
        return self._add("Size", self._names[at], T=self._types[at])

    def _range(self, count: str) -> str:
        return self._add("Range", self._const(0), count, self._const(1))

    def _int(self, op: str, left: str, right: str | int) -> str:
        return self._add(
            op, left, self._const(right) if isinstance(right, int) else right, T=_INT32
        )

    def _const(self, value: object) -> str:
        return self._add("Const", dtype=_INT32, value=AttrValue(tensor=tf.make_tensor_proto(value)))

    def _add(self, op: str, *inputs: str, **attrs: AttrValue) -> str:
        return self._add_all(op, *inputs, **attrs)[0]

    def _add_all(self, op: str, *inputs: str, **attrs: AttrValue) -> list[str]:
        name = f"{self._prefix}_{len(self._nodes)}"
        add_node(self._nodes, name, op, inputs, **default_attrs(op) | attrs)
        return [
            f"{name}:{output.name}:0" if self._in_function else f"{name}:{index}"
            for index, output in enumerate(op_definition(op).output_arg)
        ]

    def _attr(self, name: str) -> AttrValue:
        """A serialised graph may leave out an attribute that has its default."""
        return self._node.attr.get(name, default_attrs(self._node.op).get(name, AttrValue()))
