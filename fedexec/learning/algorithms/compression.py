"""The option `compress`: large tensors are rounded to fewer bytes for as long as they travel.

A tensor is cut into blocks, and each block has a scale of its own. So no total is too large or too
small for the format, and an outlier coarsens only its neighbours.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError
from fedexec.executors.strategies import in_transit
from fedexec.language import builders, datasets, syntax

BLOCK = 64
# A smaller tensor, such as a bias or a regression's coefficients, is not worth its precision.
FEWEST_NUMBERS = 256
# What a block's largest number becomes. Rounding the scale can take that to 127, but no further.
_LARGEST = 126.0


class Compression:
    """Rounds the large trainable weights that a round changes, and their updates.

    Args:
        form: `"float16"` or `"int8"`.
        update_type: A tuple of tensors.
        trainable: The positions, among the model's trainable weights, of the first of those
            tensors. The rest are statistics and counters, which travel exactly.
    """

    def __init__(self, form: str, update_type: tff.StructType, trainable: Sequence[int]) -> None:
        self._dtype, self._update_type = tf.as_dtype(form), update_type
        self._in_update = [
            index < len(trainable) and self._gains(leaf) for index, leaf in enumerate(update_type)
        ]
        self._positions = list(itertools.compress(trainable, self._in_update))
        if not self._positions:
            raise ArgumentError(
                f"compress would save nothing: only tensors of {FEWEST_NUMBERS} numbers or more "
                "are rounded, and the clients train and share none so large. Leave it out."
            )

    def for_clients(self, weights: Any) -> Any:
        """For `ModelWeights` at the server. A client passes what it gets to `opened`."""

        def apart(whole: Any) -> Any:
            others = [w for i, w in enumerate(whole.trainable) if i not in self._positions]
            return [whole.trainable[i] for i in self._positions], others, whole.non_trainable

        # Frozen weights pass through no graph, and so they still travel only once.
        split = tff.federated_computation(apart, weights.type_signature.member)
        changing, *exact = tff.federated_map(split, weights)
        return self.rounded(changing), *exact

    def opened(self, sent: Any) -> list[tf.Tensor]:
        """The flat weights, the trainable ones first."""
        changing, weights = tf.nest.flatten(sent[0]), tf.nest.flatten(sent[1:])
        for position, weight in zip(self._positions, changing):
            weights.insert(position, weight)
        return weights

    def rounded(self, value: Any) -> Any:
        """A value at the server, whose large tensors are rounded on their way to the sites."""
        type_ = value.type_signature.member
        if not any(chosen := list(map(self._gains, datasets.leaf_types(type_)))):
            return value
        rounding = _as_block(self._there_and_back(type_, chosen))
        return tff.federated_map(_computation(rounding, tff.FunctionType(type_, type_)), value)

    def applied_to(self, aggregate: tff.Computation) -> tff.Computation:
        """The computation, with the update rounded in each site's total and in each broadcast."""
        totals = 0

        def changed(block: Any) -> tuple[Any, bool]:
            nonlocal totals
            uri = getattr(getattr(block, "function", None), "uri", None)
            if uri == "federated_aggregate":
                *parts, report = map(_as_term, block.argument)
                if rounding := self._of_update(parts[2].type.result):
                    totals += 1
                    argument = builders.struct([*parts, rounding])
                    total = builders.intrinsic(uri, argument, _at_server(rounding.type.result))
                    return _as_block(_applied(report, total)), True
            type_ = block.type_signature
            if uri == "federated_broadcast" and (rounding := self._of_update(type_.member)):
                value = _applied(rounding, _as_term(block.argument))
                return _as_block(builders.intrinsic(uri, value, type_)), True
            return block, False

        block, _ = tff.tensorflow.replace_intrinsics_with_bodies(aggregate.to_building_block())
        block, _ = tff.framework.transform_postorder(block, changed)
        if not totals:
            raise ArgumentError(
                "compress would not shrink what this aggregator sends, which is no total in the "
                "shape of the model's update. Leave out one of the two. TFF's compressing "
                "aggregators save no bytes here, so use compress in their place."
            )
        return _computation(block, aggregate.type_signature)

    def _gains(self, leaf: tff.TensorType) -> bool:
        dtype = datasets.tensor_dtype(leaf)
        is_wider = dtype.is_floating and dtype.size > self._dtype.size
        return is_wider and math.prod(leaf.shape) >= FEWEST_NUMBERS

    def _of_update(self, type_: tff.Type) -> builders.Term | None:
        """Rounds the update wherever a value has one, and not the counts and metrics beside it."""
        # Only the first, since metrics that follow it may happen to have its shape.
        first, exact = iter([self._in_update]), [False] * len(self._in_update)

        def marks(part: tff.Type) -> list[bool]:
            if part.is_equivalent_to(self._update_type):
                return next(first, exact)
            if isinstance(part, tff.StructType):
                return [mark for field in part for mark in marks(field)]
            return [False]

        return self._there_and_back(type_, chosen) if any(chosen := marks(type_)) else None

    def _there_and_back(self, type_: tff.Type, chosen: Sequence[bool]) -> builders.Term:
        type_ = tff.types.deserialize_type(tff.types.serialize_type(type_))  # Without containers.
        leaves = list(itertools.compress(datasets.leaf_types(type_), chosen))

        def shrink(value: Any) -> Any:
            tensors = _flat(value)
            with tf.name_scope(in_transit.SHRINKS):
                codes, scales = _encode(list(itertools.compress(tensors, chosen)), self._dtype)
            exact = _packed(type_, (() if mark else t for t, mark in zip(tensors, chosen)))
            return collections.OrderedDict(rounded=codes, scales=scales, exact=exact)

        def restore(rounded: tf.Tensor, scales: tf.Tensor, exact: Any) -> Any:
            decoded, others = _decode(rounded, scales, leaves), iter(_flat(exact))
            return _packed(type_, (next(decoded if mark else others) for mark in chosen))

        first = tff.tensorflow.computation(shrink, type_)
        second = tff.tensorflow.computation(restore, first.type_signature.result)
        return in_transit.there_and_back(first, second)


def _encode(tensors: Sequence[tf.Tensor], dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
    """A row of codes for each block, and each block's scale as the bits of a bfloat16."""
    rows = []
    for tensor in tensors:
        flat = tf.reshape(tf.cast(tensor, tf.float32), [-1])
        rows.append(tf.reshape(tf.pad(flat, [[0, -flat.shape[0] % BLOCK]]), [-1, BLOCK]))
    blocks = tf.concat(rows, axis=0)
    scales = tf.reduce_max(tf.abs(blocks), axis=1, keepdims=True) / _LARGEST
    scales = tf.maximum(scales, np.finfo(np.float32).tiny)
    # No code stands for a NaN or an infinity, so its whole block arrives as NaN.
    is_finite = tf.reduce_all(tf.math.is_finite(blocks), axis=1, keepdims=True)
    scales = tf.cast(tf.where(is_finite, scales, np.nan), tf.bfloat16)
    codes = blocks / tf.cast(scales, tf.float32)
    if dtype.is_integer:
        # Up or down by chance, so that a number far below its neighbours still counts on average.
        # The numbers themselves are the seed: each round draws anew, and a rerun draws the same.
        digest = tf.fingerprint(tf.reshape(blocks, [1, -1]))
        seed = tf.bitcast(tf.reshape(digest, [2, 4]), tf.int32)
        codes = tf.floor(codes + tf.random.stateless_uniform(blocks.shape, seed, alg="philox"))
    return tf.cast(codes, dtype), tf.bitcast(scales, tf.int16)


def _decode(
    codes: tf.Tensor, scales: tf.Tensor, leaves: Sequence[tff.TensorType]
) -> Iterator[tf.Tensor]:
    blocks = tf.cast(codes, tf.float32) * tf.cast(tf.bitcast(scales, tf.bfloat16), tf.float32)
    sizes = [math.prod(leaf.shape) for leaf in leaves]
    parts = tf.split(blocks, [math.ceil(size / BLOCK) for size in sizes])
    for rows, size, leaf in zip(parts, sizes, leaves):
        tensor = tf.reshape(tf.reshape(rows, [-1])[:size], leaf.shape)
        yield tf.cast(tensor, datasets.tensor_dtype(leaf))


def _flat(value: Any) -> list[tf.Tensor]:
    """In the order of its type, where `tf.nest` would sort the names."""
    return tff.structure.flatten(tff.structure.from_container([value], recursive=True))


def _packed(type_: tff.Type, leaves: Iterator[Any]) -> Any:
    return tff.structure.pack_sequence_as(type_, list(leaves))


def _applied(function: builders.Term, value: builders.Term) -> builders.Term:
    argument = builders.struct([function, value])
    return builders.intrinsic("federated_apply", argument, _at_server(function.type.result))


def _at_server(member: tff.Type) -> tff.FederatedType:
    return tff.FederatedType(member, tff.SERVER)


def _as_term(block: Any) -> builders.Term:
    return builders.Term(block.proto, block.type_signature)


def _as_block(term: builders.Term) -> Any:
    return tff.framework.ComputationBuildingBlock.from_proto(term.proto)


def _computation(block: Any, declared: tff.FunctionType) -> tff.Computation:
    """`declared` has the Python containers, which a building block loses."""
    kind = tff.framework.ConcreteComputation
    return kind.with_type(kind.from_building_block(block), declared)


def check_aggregator(aggregate: tff.Computation, *, adds_noise: bool) -> None:
    parts = syntax.walk(syntax.as_expression(aggregate))  # type: ignore[arg-type]
    if any(isinstance(part, syntax.Intrinsic) and "secure" in part.uri for part in parts):
        raise ArgumentError(
            "compress cannot be used with a secure sum: a site's masked total is random, and its "
            "masks cancel only if it travels exactly. Leave out one of the two."
        )
    if adds_noise:
        raise ArgumentError(
            "compress cannot be used with a private aggregator: rounding a site's total would let "
            "one client move it by more than the noise allows for. Leave out one of the two."
        )
