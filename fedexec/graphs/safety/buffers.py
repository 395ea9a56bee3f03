"""Keeps tf.data from setting aside more than its elements can fill.

Its ops reserve what they are asked for, and the process aborts if that is not to be had. A size may
be computed, so the checks are nodes of the graph. Small constants, the usual case, get none.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, MutableSequence
from typing import Any

from fedexec._tff import tf
from fedexec.errors import ComputationError, PolicyError, facts
from fedexec.graphs.nodes import (
    AttrValue,
    GraphDef,
    NodeDef,
    add_constant,
    add_node,
    bodies,
    data_inputs,
    first_result,
    types_attr,
)
from fedexec.limits import Limits

_SMALL = 2**16
_MOST_THREADS = 256
_MOST_AHEAD = 1024
_MOST_READ_BYTES = 2**26
_INT64 = tf.int64.as_datatype_enum
_SIGN = "fedexec: past buffer_elements"

# Each input is given by its position among the op's, from the end if negative.
# These change only the speed, so they are capped.
_CAPS = {
    "PrefetchDataset": {-1: _MOST_AHEAD},
    "PrivateThreadPoolDataset": {-1: _MOST_THREADS},
    "ParallelMapDatasetV2": {-1: _MOST_THREADS},
    "ParallelFilterDataset": {-1: _MOST_THREADS},
    "ParallelBatchDataset": {-2: _MOST_THREADS},
    "MapAndBatchDataset": {-2: _MOST_THREADS},
    "ParallelInterleaveDatasetV4": {-1: _MOST_THREADS, -2: _MOST_AHEAD, -3: _MOST_AHEAD},
    "TextLineDataset": {-1: _MOST_READ_BYTES},
    "TFRecordDataset": {-1: _MOST_READ_BYTES},
    "TFRecordDatasetV2": {-2: _MOST_READ_BYTES},
    "FixedLengthRecordDataset": {-1: _MOST_READ_BYTES},
    "FixedLengthRecordDatasetV2": {-2: _MOST_READ_BYTES},
    "CSVDataset": {2: _MOST_READ_BYTES},
    "CSVDatasetV2": {2: _MOST_READ_BYTES},
}
# For these, any size from the number of elements up gives the same elements in the same order.
_FITTED = {
    **{f"ShuffleDataset{version}": 1 for version in ("", "V2", "V3")},
    **{f"ShuffleAndRepeatDataset{version}": 1 for version in ("", "V2")},
    "PaddedBatchDatasetV2": 1,  # Unless a short batch is dropped.
    "InterleaveDataset": -2,
    "ParallelInterleaveDatasetV4": -5,
}
# The size of a batch. The last input says whether a short one is dropped.
_BATCHES = {
    "BatchDatasetV2": 1,
    "ParallelBatchDataset": 1,
    "MapAndBatchDataset": -3,
    "WindowDataset": 1,
}


def bound_buffers(graph: GraphDef, limits: Limits) -> None:
    for nodes, in_function in bodies(graph):
        body = _Body(nodes, in_function, limits.buffer_elements)
        for node in list(nodes):
            for index, cap in _CAPS.get(node.op, {}).items():
                body.cap(node, index, cap)
            if node.op in _FITTED:
                body.fit(node, _FITTED[node.op])
            elif node.op in _BATCHES:
                body.check_batch(node, _BATCHES[node.op])
            elif node.op == "TensorListReserve" and len(node.input) > 1:
                size = body.constant_in(node.input[1]) or 0
                limits.check("buffer_elements", size, "The size of a TensorArray")


@contextlib.contextmanager
def refusals(limits: Limits) -> Iterator[None]:
    """Around the running of graphs, gives a failed check its own error."""
    try:
        yield
    except ComputationError as error:
        if (found := re.search(rf"\[{_SIGN}\] \[(\w+)\]", facts(error).detail)) is None:
            raise
        # Without the size, which may have been computed from a site's data.
        raise PolicyError(
            f"A dataset's {found[1]} would set aside more elements than the limit buffer_elements "
            f"of {limits.buffer_elements:,}. Give it a smaller size, or raise the limit with "
            f"{limits.setting.format(name='buffer_elements')}."
        ) from None


class _Body:
    def __init__(self, nodes: MutableSequence[NodeDef], in_function: bool, most: int) -> None:
        self._nodes, self._in_function, self._most = nodes, in_function, min(most, 2**62)
        self._constants = {node.name: node for node in nodes if node.op == "Const"}

    def constant_in(self, tensor: str) -> int | None:
        node = self._constants.get(tensor.partition(":")[0])
        if node is None or "value" not in node.attr:
            return None
        numbers = [*node.attr["value"].tensor.int64_val, *node.attr["value"].tensor.int_val]
        return numbers[0] if len(numbers) == 1 else None

    def cap(self, node: NodeDef, index: int, cap: int) -> None:
        if (index := self._if_above(node, index, cap)) >= 0:
            node.input[index] = self._add("Minimum", node.input[index], self._constant(cap))

    def fit(self, node: NodeDef, index: int) -> None:
        small = _MOST_THREADS if "Interleave" in node.op else _SMALL
        if (index := self._if_above(node, index, min(small, self._most))) >= 0:
            size, count = node.input[index], self._count(node)
            # An interleave needs as many places as it has threads.
            least = self._constant(_MOST_THREADS if "Interleave" in node.op else 1)
            enough = self._add("Minimum", size, self._add("Maximum", count, least))
            is_open = self._add("Less", count, self._constant(0))  # Endless, or unknown.
            fitted = self._add("SelectV2", is_open, size, enough)
            if node.op == "PaddedBatchDatasetV2":
                fitted = self._add("SelectV2", data_inputs(node)[-1], size, fitted)
            node.input[index] = self._checked(node, fitted, fitted)

    def check_batch(self, node: NodeDef, index: int) -> None:
        """Only a batch that must be full is reserved whole. Others grow as far as there is data."""
        if (index := self._if_above(node, index, min(_SMALL, self._most))) >= 0:
            size, count = node.input[index], self._count(node)
            endless = self._add("Equal", count, self._constant(tf.data.INFINITE_CARDINALITY))
            filled = self._add("SelectV2", endless, size, self._add("Minimum", size, count))
            needed = self._add("SelectV2", data_inputs(node)[-1], size, filled)
            node.input[index] = self._checked(node, size, needed)

    def _if_above(self, node: NodeDef, index: int, small: int) -> int:
        """The input's position, or -1 if it is known to be small, or is missing."""
        inputs = data_inputs(node)
        if not -len(inputs) <= index < len(inputs):
            return -1
        size = self.constant_in(inputs[index])
        return index % len(inputs) if size is None or size > small else -1

    def _count(self, node: NodeDef) -> str:
        count = add_node(self._nodes, self._name(), "DatasetCardinality", node.input[:1])
        return first_result(count, self._in_function)

    def _checked(self, node: NodeDef, size: str, needed: str) -> str:
        fits = self._add("LessEqual", needed, self._constant(self._most))
        step = re.sub("Dataset.*", "", node.op).lower()
        texts = [self._constant(text, tf.string) for text in (_SIGN, step)]
        strings = types_attr([tf.string.as_datatype_enum] * len(texts))
        check = add_node(self._nodes, self._name(), "Assert", [fits, *texts], T=strings)
        return self._add("Identity", size, f"^{check.name}")

    def _constant(self, value: Any, dtype: tf.DType = tf.int64) -> str:
        return add_constant(self._nodes, self._name(), value, dtype, self._in_function)

    def _add(self, op: str, *inputs: str) -> str:
        node = add_node(self._nodes, self._name(), op, inputs, T=AttrValue(type=_INT64))
        return first_result(node, self._in_function)

    def _name(self) -> str:
        return f"fedexec_buffer_{len(self._nodes)}"
