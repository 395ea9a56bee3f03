"""Randomness that depends only on the seed, the round and the client.

TensorFlow's usual random ops advance from call to call, so their results would depend on which
worker and thread ran a client, and a resumed run would differ from an unbroken one.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from fedexec._tff import tf
from fedexec.graphs.nodes import all_nodes
from fedexec.learning.keras.adapters import PACKAGES, adapter_class
from fedexec.learning.keras.tracing import PortableFunction, eager_variables, replaced_method

_DRAWS_A_STEP = 2**20
_STATEFUL_OPS = {
    "Multinomial",
    "ParameterizedTruncatedNormal",
    "RandomGamma",
    "RandomPoissonV2",
    "RandomShuffle",
    "RandomStandardNormal",
    "RandomUniform",
    "RandomUniformInt",
    "RngReadAndSkip",
    "TruncatedNormal",
}


def client_seed(seed: Any, round_number: tf.Tensor, client_id: tf.Tensor | None) -> tf.Tensor:
    """`seed` is an integer as text."""
    parts = [seed, tf.strings.as_string(round_number)]
    if client_id is not None:
        parts.append(client_id)
    return tf.strings.to_hash_bucket_fast(tf.strings.join(parts, "/"), tf.int64.max)


def seed_variable() -> tf.Variable:
    """Start a `PortableFunction` that was traced under `seeded_layers` with a seed in this."""
    return _variable("seed")


def unseeded_ops(function: PortableFunction) -> list[str]:
    """The random ops in a function that no seed of ours reaches."""
    return sorted({node.op for node in all_nodes(function.graph_def())} & _STATEFUL_OPS)


@contextlib.contextmanager
def seeded_layers() -> Iterator[Draws]:
    """While tracing, makes the random layers of any Keras draw from `seed_variable`."""
    draws = Draws()
    seed_variable()  # Made now: inside one of TFF's graphs, it would belong to that graph.
    with contextlib.ExitStack() as stack:
        # The layers in `preprocess` need not come from the model's Keras.
        for keras in filter(None, map(sys.modules.get, PACKAGES)):
            stack.enter_context(adapter_class(keras).drawing_from(keras, draws.next_seed))
        stack.enter_context(replaced_method(tf.data.Dataset, "map", draws.map_in_order))
        yield draws


class Draws:
    """Gives each place in a graph where a layer draws its own stream of seeds."""

    def __init__(self) -> None:
        self._places: collections.Counter[Any] = collections.Counter()
        self._stepwise: dict[tf.Graph, Callable[[], tf.Tensor]] = {}

    def count_by_step(self, seed: tf.Tensor, step: tf.Tensor) -> None:
        """Spares the draws in the current graph, which runs once for each `step`, their counters.

        Only for Keras 2: Keras 3 cuts seeds to 31 bits, so steps would come to share them.
        """
        draws = itertools.count()
        self._stepwise[tf.compat.v1.get_default_graph()] = lambda: tf.stack(
            [seed, step * _DRAWS_A_STEP + next(draws)]
        )

    def next_seed(self, generator: Any, chosen_seed: Any) -> tf.Tensor:
        if (stepwise := self._stepwise.get(tf.compat.v1.get_default_graph())) is not None:
            return stepwise()
        self._places[generator] += 1
        # Layers with one seed draw alike, which is how an image and its mask get the same flip.
        owner = f"#{list(self._places).index(generator)}" if chosen_seed is None else chosen_seed
        stream = zlib.crc32(f"{owner}/{self._places[generator]}".encode())
        # A place in a loop or in a dataset's function runs many times, so it counts its runs.
        runs = _variable(f"runs_{sum(self._places.values())}").assign_add(1)
        return tf.stack([tf.bitwise.bitwise_xor(seed_variable(), stream), runs])

    def map_in_order(self, map_: Any, examples: Any, map_func: Any, *args: Any, **kw: Any) -> Any:
        """A function that draws is mapped in order, or threads would decide who gets which draw."""
        before = sum(self._places.values())
        mapped = map_(examples, map_func, *args, **kw)
        if (args or kw) and sum(self._places.values()) > before:
            return map_(examples, map_func)
        return mapped


@functools.cache
def _variable(name: str) -> tf.Variable:
    # One for the process, since a user's tf.function keeps what it captured in an earlier trace.
    with eager_variables():
        return tf.Variable(0, trainable=False, name=name, dtype=tf.int64)
