"""The arithmetic of secure sums, as intrinsics of our own that run on NumPy.

A sum's state is `<<an int64 tensor for each leaf>, their moduli>`, with a modulus of 0 for 2**64.
Clients `enter` their values, a worker `accumulate`s and `mask`s them, and the coordinator `merge`s
the masked parts and `report`s the total. The masks themselves come from the worker's `masker`.

A vector of floats is added up plainly within each worker, and enters only as that worker's total.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from fedexec._tff import tff
from fedexec.errors import ComputationError
from fedexec.executors.strategies import plan, residues
from fedexec.language import builders, datasets, syntax, values

PREFIX = "fedexec_secure_"
OFFER, MASK = PREFIX + "offer", PREFIX + "mask"
# As the `report` of an aggregate that adds vectors of floats, it makes that a secure sum.
FLOATS = PREFIX + "floats"
# From each of TFF's intrinsics to what it calls its second argument.
BOUNDS = {
    "federated_secure_sum": "max_input",
    "federated_secure_sum_bitwidth": "bitwidth",
    "federated_secure_modular_sum": "modulus",
}
OFFER_TYPE = tff.TensorType(np.str_)
OFFERS_TYPE = tff.TensorType(np.str_, [None])
NEEDS_WORKERS = (
    "A secure sum needs fedexec workers that mask their own parts, and is never imitated in the "
    "clear. Run it through fedexec.connect."
)
_LARGEST = 2**63 - 1


class Masker(Protocol):
    def offer(self) -> bytes: ...

    def mask(
        self, parts: Sequence[np.ndarray], moduli: Sequence[int], offers: Sequence[bytes]
    ) -> list[np.ndarray]: ...


masker: contextvars.ContextVar[Masker | None] = contextvars.ContextVar("masker", default=None)


class SecureSum(plan.Aggregate):
    """An aggregate whose parts leave their workers only under masks.

    Attributes:
        offers: A key from each of the workers, once they have been asked.
    """

    offers: plan.Source


def planner(uri: str) -> Callable[[plan.Node], plan.Node]:
    def planned(argument: plan.Node) -> plan.Node:
        member = argument.type[0]
        state = _state_type(member)
        pair = tff.StructType([state, state])
        entered = plan.Call(_step(BOUNDS[uri], argument.type, state), argument, tff.CLIENTS)
        zero = plan.Call(_step("zero", None, state), None)
        total = SecureSum(
            entered, zero, _step("accumulate", pair, state), _step("merge", pair, state)
        )
        return plan.Call(_step("report", state, member), total, tff.SERVER)

    return planned


def of_floats(total: SecureSum) -> plan.Node:
    """Takes a plain sum of vectors, and has each worker's part of it travel as remainders."""
    vector = total.type
    remainders = tff.StructType([tff.TensorType(np.int64, vector.shape)] * len(residues.MODULI))
    total.type = state = _state_type(remainders)
    total.shrink = _step("encode", vector, state)
    total.merge_parts = _step("merge", tff.StructType([state, state]), state)
    return plan.Call(_step("decode", state, vector), total, tff.SERVER)


def _step(name: str, parameter: tff.Type | None, result: tff.Type) -> plan.Node:
    function = intrinsic(PREFIX + name, parameter, result)
    return plan.Source(function, function.type_signature)


@functools.lru_cache(maxsize=256)
def intrinsic(uri: str, parameter: tff.Type | None, result: tff.Type) -> syntax.Intrinsic:
    return syntax.Intrinsic(builders.named(uri, tff.FunctionType(parameter, result)).proto)


def _state_type(member: tff.Type) -> tff.StructType:
    leaves = datasets.leaf_types(member)
    if not all(tff.types.is_shape_fully_defined(leaf.shape) for leaf in leaves):
        raise ComputationError(f"A secure sum needs values of a fixed shape, not {member}.")
    parts = tff.StructType([tff.TensorType(np.int64, leaf.shape) for leaf in leaves])
    return tff.StructType([parts, tff.TensorType(np.int64, [len(leaves)])])


def add(one: np.ndarray, other: np.ndarray, modulus: int) -> np.ndarray:
    total = np.add(np.asarray(one).view(np.uint64), np.asarray(other).view(np.uint64))
    return np.asarray(total % np.uint64(modulus) if modulus else total).view(np.int64)


def subtract(one: np.ndarray, other: np.ndarray, modulus: int) -> np.ndarray:
    return add(one, np.subtract(np.uint64(modulus), other), modulus)


def _enter(bound_name: str, argument: Any, _: tff.Type) -> Any:
    leaves = [np.asarray(leaf, np.int64) for leaf in values.flatten(argument[0])]
    bounds = [int(bound) for bound in values.flatten(argument[1])]
    bounds = bounds * len(leaves) if len(bounds) == 1 else bounds
    if len(bounds) != len(leaves):
        raise ComputationError(f"A secure sum needs one {bound_name}, or one for each tensor.")
    for bound in bounds:
        if not (0 if bound_name == "max_input" else 1) <= bound <= _LARGEST:
            raise ComputationError(f"A secure sum cannot have a {bound_name} of {bound}.")
    if bound_name == "modulus":  # TFF defines it for any integer, and its aggregators rely on that.
        return tuple(map(np.mod, leaves, bounds)), np.array(bounds, np.int64)
    for leaf, bound in zip(leaves, bounds):
        largest = bound if bound_name == "max_input" else 2 ** min(bound, 63) - 1
        if np.any(leaf < 0) or np.any(leaf > largest):
            raise ComputationError(
                f"A secure sum with a {bound_name} of {bound} takes numbers from 0 to {largest}, "
                "and was given one outside them. Clip the values first."
            )
    return tuple(leaves), np.zeros(len(leaves), np.int64)


def _zero(_: None, state: tff.StructType) -> Any:
    parts = tuple([np.zeros(part.shape, np.int64) for part in state[0]])
    return parts, np.zeros(len(parts), np.int64)


def _merge(pair: Any, _: tff.Type) -> Any:
    (ones, our_moduli), (others, their_moduli) = pair
    moduli = np.maximum(our_moduli, their_moduli)  # The zero does not know them.
    return tuple(map(add, ones, others, moduli.tolist())), moduli


def _accumulate(pair: Any, state: tff.Type) -> Any:
    parts, moduli = _merge(pair, state)
    if any(np.any(part < 0) for part in parts):
        raise _too_large()
    return parts, moduli


def _offer(_: None, __: tff.Type) -> Any:
    return np.array(_masker().offer(), dtype=object)


def _mask(argument: Any, _: tff.Type) -> Any:
    (parts, moduli), offers = argument
    for part, modulus in zip(parts, moduli):
        # Under the masks, nobody could tell that the total had wrapped around.
        if not modulus and np.any(part > _LARGEST // max(1, len(offers))):
            raise _too_large()
    return tuple(_masker().mask(list(map(np.asarray, parts)), moduli.tolist(), offers)), moduli


def _report(state: Any, member: tff.Type) -> Any:
    leaves = []
    for part, leaf in zip(state[0], datasets.leaf_types(member)):
        if np.any(part < 0) or np.any(part > np.iinfo(leaf.dtype).max):
            raise _too_large(leaf.dtype.name)
        leaves.append(np.asarray(part, leaf.dtype))
    return values.unflatten(iter(leaves), member)


def _encode(vector: Any, _: tff.Type) -> Any:
    return tuple(residues.encode(np.asarray(vector))), np.array(residues.MODULI, np.int64)


def _decode(state: Any, _: tff.Type) -> Any:
    return residues.decode(list(map(np.asarray, state[0])))


def _in_the_clear(_: Any, __: tff.Type) -> Any:
    raise ComputationError(NEEDS_WORKERS)


def _masker() -> Masker:
    if (current := masker.get()) is None:
        raise ComputationError(NEEDS_WORKERS)
    return current


def _too_large(dtype: str = "int64") -> ComputationError:
    return ComputationError(
        f"A secure sum is too large for {dtype}. Use smaller numbers, or a modular sum."
    )


# Each takes its argument, and the type of its result.
OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    **{PREFIX + name: functools.partial(_enter, name) for name in BOUNDS.values()},
    PREFIX + "zero": _zero,
    PREFIX + "accumulate": _accumulate,
    PREFIX + "merge": _merge,
    PREFIX + "report": _report,
    PREFIX + "encode": _encode,
    PREFIX + "decode": _decode,
    FLOATS: _in_the_clear,
    OFFER: _offer,
    MASK: _mask,
}
