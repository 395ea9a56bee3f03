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

from fedexec._tensorflow import function_context, gen_image_ops, gen_random_ops, random_op
from fedexec._tff import tf
from fedexec.errors import ArgumentError
from fedexec.graphs.nodes import all_nodes
from fedexec.learning.keras.adapters import PACKAGES, adapter_class
from fedexec.learning.keras.tracing import PortableFunction, eager_variables, replaced_method

# Names the draws that had other graphs before format 4 of checkpoints.
REDRAWN = "fedexec_redrawn"
_DRAWS_A_STEP = 2**20
_MOST_SEED = 2**31 - 2
# What `tf.random` and `tf.image` come down to, and the stateless function with the same arguments.
_STATELESS: dict[tuple[Any, str], Callable[..., Any]] = {
    (gen_random_ops, "random_uniform"): lambda shape, dtype, seed, name=None: (
        tf.random.stateless_uniform(shape, seed, dtype=dtype)
    ),
    (gen_random_ops, "random_uniform_int"): lambda shape, least, most, seed, name=None: (
        tf.random.stateless_uniform(shape, seed, least, most, least.dtype)
    ),
    (gen_random_ops, "random_standard_normal"): lambda shape, dtype, seed: (
        tf.random.stateless_normal(shape, seed, dtype=dtype)
    ),
    (gen_random_ops, "truncated_normal"): lambda shape, dtype, seed: (
        tf.random.stateless_truncated_normal(shape, seed, dtype=dtype)
    ),
    (gen_random_ops, "random_shuffle"): tf.random.experimental.stateless_shuffle,
    (gen_random_ops, "multinomial"): lambda logits, count, seed, output_dtype: (
        tf.random.stateless_categorical(logits, count, seed, output_dtype)
    ),
    (gen_random_ops, "random_gamma"): lambda shape, alpha, seed: tf.random.stateless_gamma(
        _for_each(alpha, shape), seed, alpha, dtype=alpha.dtype
    ),
    (gen_random_ops, "random_poisson_v2"): lambda shape, rate, dtype, seed: (
        tf.random.stateless_poisson(_for_each(rate, shape), seed, rate, dtype)
    ),
    (gen_image_ops, "sample_distorted_bounding_box_v2"): (
        tf.image.stateless_sample_distorted_bounding_box
    ),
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


def doubts(function: PortableFunction) -> Iterator[str]:
    """Of the random ops that no seed of ours reaches, such as those of a loaded SavedModel."""
    # Keras 2's recurrent layers hold a version for GPUs, which has a seed and does not use it.
    nodes = [
        n for n in all_nodes(function.graph_def()) if "seed2" in n.attr and "Cudnn" not in n.op
    ]
    if repeating := sorted({node.op for node in nodes if node.attr["seed"].i}):
        raise ArgumentError(
            f"The {' and '.join(repeating)} in the model or preprocess has a seed of its own, and "
            "would draw the same for every round and client. Leave out that seed."
        )
    if ops := sorted({node.op for node in nodes}):
        yield (
            f"seed does not reach the {' and '.join(ops)} in the model or preprocess. It draws "
            "anew each time, so runs will not repeat exactly."
        )


@contextlib.contextmanager
def seeded_layers() -> Iterator[Draws]:
    """While tracing, makes Keras, `tf.random` and `tf.data` draw from `seed_variable`."""
    draws = Draws()
    seed_variable()  # Made now: inside one of TFF's graphs, it would belong to that graph.
    replacements: list[tuple[Any, str, Callable[..., Any]]] = [
        (tf.data.Dataset, "map", draws.map_in_order),
        (tf.data.Dataset, "interleave", draws.interleave_in_order),
        (tf.data.Dataset, "shuffle", draws.shuffle),
        (random_op, "_random", draws.random_dataset),
        (tf.random.Generator, "skip", draws.generator_state),
        (function_context, "make_function_context", draws.own_traces),
        *((*op, functools.partial(draws.op, stateless)) for op, stateless in _STATELESS.items()),
    ]
    with contextlib.ExitStack() as stack:
        # The layers in `preprocess` need not come from the model's Keras.
        for keras in filter(None, map(sys.modules.get, PACKAGES)):
            stack.enter_context(adapter_class(keras).drawing_from(keras, draws.next_seed))
        for replacement in replacements:
            stack.enter_context(replaced_method(*replacement))
        yield draws


class Draws:
    """Gives each place in a graph where something draws its own stream of seeds."""

    def __init__(self) -> None:
        self.happened, self._token = False, object()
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
        self.happened = True
        stepwise = self._stepwise.get(tf.compat.v1.get_default_graph())
        return stepwise() if stepwise else self._counted_seed(generator, chosen_seed)

    def _counted_seed(self, generator: Any, chosen_seed: Any) -> tf.Tensor:
        self.happened = True
        self._places[generator] += 1
        # Layers with one seed draw alike, which is how an image and its mask get the same flip.
        owner = f"#{list(self._places).index(generator)}" if chosen_seed is None else chosen_seed
        stream = zlib.crc32(f"{owner}/{self._places[generator]}".encode())
        # A place in a loop or in a dataset's function runs many times, so it counts its runs.
        runs = _variable(f"runs_{self._places.total()}").assign_add(1)
        return tf.stack([tf.bitwise.bitwise_xor(seed_variable(), stream), runs])

    def _own_seed(self, generator: Any, chosen_seed: Any) -> tf.Tensor:
        with tf.name_scope(REDRAWN):
            return self._counted_seed(generator, chosen_seed)

    def op(self, stateless: Any, op: Any, *args: Any, seed: Any, seed2: Any, **kw: Any) -> Any:
        """`seed2` is the one that the user chose, if any."""
        if tf.executing_eagerly():  # As for the initial value of a variable.
            return op(*args, seed=seed, seed2=seed2, **kw)
        return stateless(
            *args, seed=self._own_seed(object(), seed2 if seed or seed2 else None), **kw
        )

    def generator_state(self, skip: Any, generator: tf.random.Generator, delta: Any) -> tf.Tensor:
        """Each client would otherwise begin every round at the state that was traced."""
        if tf.executing_eagerly():
            return skip(generator, delta)
        seed = self._own_seed(generator, None)
        return tf.random.stateless_uniform(generator.state.shape, seed, None, None, tf.int64)

    def shuffle(
        self,
        shuffle: Any,
        examples: Any,
        buffer_size: Any,
        seed: Any = None,
        reshuffle_each_iteration: bool = True,
        name: str | None = None,
    ) -> Any:
        """An order that is seeded and not reshuffled is meant to last, as for a split."""
        if seed is None or reshuffle_each_iteration is not False:
            seed = self._dataset_seed(seed)
        return shuffle(examples, buffer_size, seed, reshuffle_each_iteration, name)

    def random_dataset(self, random: Any, seed: Any, **options: Any) -> Any:
        return random(self._dataset_seed(seed), **options)

    def _dataset_seed(self, chosen: Any) -> Any:
        """One that is worked out at the client, as our own shuffle's is, stays."""
        known = tf.get_static_value(chosen) if tf.is_tensor(chosen) else chosen
        if tf.executing_eagerly() or (known is None and chosen is not None):
            return chosen
        seed = self._own_seed(object(), known)
        return tf.random.stateless_uniform([], seed, 1, _MOST_SEED, tf.int64)

    def own_traces(self, make_context: Any, *args: Any, **kw: Any) -> Any:
        """A `tf.function` is traced anew, or it would keep the draws of an earlier trace."""
        context = make_context(*args, **kw)
        return context._replace(context=(context.context, self._token))

    def map_in_order(self, map_: Any, examples: Any, map_func: Any, *args: Any, **kw: Any) -> Any:
        """A function that draws is mapped in order, or threads would decide who gets which draw."""
        before = self._places.total()
        mapped = map_(examples, map_func, *args, **kw)
        return (
            map_(examples, map_func) if (args or kw) and self._places.total() > before else mapped
        )

    def interleave_in_order(self, interleave: Any, *args: Any, **kw: Any) -> Any:
        before = self._places.total()
        mixed = interleave(*args, **kw)
        in_order = {key: kw[key] for key in kw.keys() - {"num_parallel_calls", "deterministic"}}
        return interleave(*args[:4], **in_order) if self._places.total() > before else mixed


def _for_each(parameter: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    return tf.concat([shape, tf.shape(parameter, shape.dtype)], axis=0)


@functools.cache
def _variable(name: str) -> tf.Variable:
    # One for the process, since a user's tf.function keeps what it captured in an earlier trace.
    with eager_variables():
        return tf.Variable(0, trainable=False, name=name, dtype=tf.int64)
