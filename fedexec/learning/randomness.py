"""Randomness that depends only on the seed, the round and the client.

TensorFlow's usual random ops advance from call to call, so their results would depend on which
worker and thread ran a client, and a resumed run would differ from an unbroken one.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from fedexec._tff import tf
from fedexec.learning.models import layers_of

_DRAWS_A_STEP = 2**20


def client_seed(seed: int, round_number: tf.Tensor, client_id: tf.Tensor | None) -> tf.Tensor:
    parts = [str(seed), tf.strings.as_string(round_number)]
    if client_id is not None:
        parts.append(client_id)
    return tf.strings.to_hash_bucket_fast(tf.strings.join(parts, "/"), tf.int64.max)


@contextlib.contextmanager
def seeded_layers(model: tf.keras.Model, seed: tf.Tensor, step: tf.Tensor) -> Iterator[None]:
    """While tracing, makes dropout, noise and augmentation layers draw from `seed` and `step`."""
    draws = itertools.count()

    def next_seed() -> tf.Tensor:
        return tf.stack([seed, step * _DRAWS_A_STEP + next(draws)])

    # Keras's stateless mode has a constant seed, and no public way to give it a tensor.
    generators = [
        layer._random_generator for layer in layers_of(model) if hasattr(layer, "_random_generator")
    ]
    before = [dict(vars(generator)) for generator in generators]
    for generator in generators:
        vars(generator).update(
            _rng_type=generator.RNG_STATELESS, _built=True, make_seed_for_stateless_op=next_seed
        )
    try:
        yield
    finally:
        for generator, attributes in zip(generators, before):
            vars(generator).clear()
            vars(generator).update(attributes)
