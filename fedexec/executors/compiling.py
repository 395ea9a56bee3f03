"""Lowers the intrinsics that are written in terms of others.

TFF's own compiler is not used: it prunes `tf.print`s, and the maps that are run only for them.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

from fedexec._tff import tf, tff
from fedexec.errors import ComputationError
from fedexec.executors import datasets, intrinsics, syntax

_lowered: weakref.WeakKeyDictionary[syntax.Function, syntax.Function | None]
_lowered = weakref.WeakKeyDictionary()


def lower(function: syntax.Function) -> syntax.Function:
    """Raises `ComputationError` for a computation that cannot run."""
    try:
        return _lowered[function] or function
    except KeyError:
        pass
    for part in syntax.walk(function):
        if isinstance(part, syntax.Intrinsic) and part.uri.startswith("sequence_"):
            _check_order(part.uri, part.type_signature)
        elif isinstance(part, syntax.Intrinsic) and part.uri == "federated_select":
            _check_order(part.uri, part.type_signature.result)
    result = None  # Not `function` itself, which would then never be freed.
    if not all(map(intrinsics.is_supported, syntax.walk(function))):
        block = tff.framework.ComputationBuildingBlock.from_proto(function.proto)
        block, _ = tff.framework.transform_postorder(block, _lower_sequence_sum)
        block, _ = tff.tensorflow.replace_intrinsics_with_bodies(block)
        result = syntax.as_function(block.proto)
        intrinsics.check_supported(result)
    _lowered[function] = result
    return result or function


def _check_order(uri: str, type_: tff.Type) -> None:
    """tf.data sorts a mapping's fields but not a named tuple's, and a type does not say which."""
    if isinstance(type_, tff.SequenceType):
        order = datasets.component_order(type_.element)
        if order != sorted(order):
            raise ComputationError(
                f"{uri} could swap the fields of {type_.element}. Make the elements tuples, or "
                "put their names in alphabetical order."
            )
    for child in type_.children():
        _check_order(uri, child)


def _lower_sequence_sum(block: Any) -> tuple[Any, bool]:
    if not isinstance(block, tff.framework.Intrinsic) or block.uri != "sequence_sum":
        return block, False
    sequence = block.type_signature.parameter
    leaves = datasets.leaf_types(sequence.element)
    if not all(tff.types.is_shape_fully_defined(leaf.shape) for leaf in leaves):
        raise ComputationError(f"sequence_sum needs elements of a fixed shape, not {sequence}.")

    @tff.tensorflow.computation(sequence)
    def total(dataset: tf.data.Dataset) -> Any:
        zero = tf.nest.map_structure(lambda s: tf.zeros(s.shape, s.dtype), dataset.element_spec)
        return dataset.reduce(zero, functools.partial(tf.nest.map_structure, tf.add))

    return total.to_building_block(), True
