"""Lowers the intrinsics that are written in terms of others.

TFF's own compiler is not used: it prunes `tf.print`s, and the maps that are run only for them.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Container
from typing import Any, cast

from fedexec._tff import tf, tff
from fedexec.errors import ComputationError
from fedexec.executors.strategies import intrinsics
from fedexec.language import datasets, field_order, syntax

_lowered: weakref.WeakKeyDictionary[syntax.Function, syntax.Function | None]
_lowered = weakref.WeakKeyDictionary()


def lower(function: syntax.Function, declared: tff.Type | None = None) -> syntax.Function:
    """Raises `ComputationError` for a computation that cannot run.

    Args:
        declared: Its type with its containers, which only the process that traced it has.
    """
    with contextlib.suppress(KeyError):
        return _lowered[function] or function
    if declared in function.settled:
        return function.settled[declared]
    if field_order.in_doubt(function):  # Not kept by content, which leaves the containers out.
        records = field_order.find_records(function, declared)
        function.settled[declared] = field_order.mark(_expand(function, records), records)
        return function.settled[declared]
    result = _expand(function, ())
    _lowered[function] = None if result is function else result  # Or it would never be freed.
    return result


def _expand(function: syntax.Function, records: Container[field_order.Names]) -> syntax.Function:
    if all(map(intrinsics.is_supported, syntax.walk(function))):
        return function
    block = tff.framework.ComputationBuildingBlock.from_proto(function.proto)
    block, _ = tff.framework.transform_postorder(block, lambda b: _lower_sequence_sum(b, records))
    block, _ = tff.tensorflow.replace_intrinsics_with_bodies(block)
    result = syntax.as_function(block.proto)
    intrinsics.check_supported(result)
    return cast(syntax.Function, result)


def _lower_sequence_sum(block: Any, records: Container[field_order.Names]) -> tuple[Any, bool]:
    if not isinstance(block, tff.framework.Intrinsic) or block.uri != "sequence_sum":
        return block, False
    sequence = block.type_signature.parameter
    leaves = datasets.leaf_types(sequence.element)
    if not all(tff.types.is_shape_fully_defined(leaf.shape) for leaf in leaves):
        raise ComputationError(f"sequence_sum needs elements of a fixed shape, not {sequence}.")

    @tff.tensorflow.computation(
        tff.SequenceType(field_order.with_containers(sequence.element, records))
    )
    def total(dataset: tf.data.Dataset) -> Any:
        zero = tf.nest.map_structure(lambda s: tf.zeros(s.shape, s.dtype), dataset.element_spec)
        return dataset.reduce(zero, functools.partial(tf.nest.map_structure, tf.add))

    return total.to_building_block(), True
