"""What `compress` saves in bytes and costs in accuracy: `python -m benchmarks.compression`.

Three models learn Fashion-MNIST at two sites, which are reached over TCP. It fails unless "int8"
moves 3.5 times fewer bytes in a warm round, and ends within 0.01 of the accuracy.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import fedexec  # isort: skip  First, since it adapts TFF.

import keras
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from keras import layers

from benchmarks.compare import workloads
from harness.processes import Launcher
from harness.workers import Worker

SITES, CLIENTS, EXAMPLES, PER_ROUND = ("north", "south"), 40, 300, 10
LEAST_SAVING, MOST_LOSS = 3.5, 0.01
EXAMPLE = {"x": tf.TensorSpec([784]), "y": tf.TensorSpec([], tf.int32)}
# The accuracy is the mean over so many last rounds, since it swings from one to the next.
LAST_ROUNDS = 5


def dense() -> keras.Model:
    return keras.Sequential([keras.Input([784]), layers.Dense(128, "relu"), layers.Dense(10)])


def batch_norm() -> keras.Model:
    parts = [keras.Input([784]), layers.Reshape([28, 28, 1])]
    for filters in (8, 32):
        convolution = layers.Conv2D(filters, 3, strides=2, use_bias=False)
        parts += [convolution, layers.BatchNormalization(momentum=0.9), layers.ReLU()]
    return keras.Sequential([*parts, layers.Flatten(), layers.Dense(32, "relu"), layers.Dense(10)])


def embedding() -> keras.Model:
    """A token is a patch's place together with its brightness, in 16 steps."""
    image = keras.Input([784])
    patches = layers.Flatten()(layers.AveragePooling2D(4)(layers.Reshape([28, 28, 1])(image)))
    tokens = keras.ops.cast(patches * 15.99, "int32") + 16 * np.arange(49, dtype=np.int32)
    vectors = layers.Flatten()(layers.Embedding(49 * 16, 32)(tokens))
    return keras.Model(image, layers.Dense(10)(vectors))


MODELS = {"Dense": (dense, 0.1), "Batch norm": (batch_norm, 0.05), "Embedding": (embedding, 0.5)}


def run(
    model_fn: Callable[[], keras.Model],
    rate: float,
    form: str | None,
    clients: list[str],
    test: workloads.Examples,
    options: argparse.Namespace,
) -> tuple[np.ndarray, float]:
    """The bytes that each round sent and received, and the test accuracy."""
    process = fedexec.learning.build_fed_avg(
        model_fn,
        data=fedexec.client_dataset(EXAMPLE),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        client_optimizer=tff.learning.optimizers.build_sgdm(rate),
        seed=options.seed,
        compress=form,
    )
    accuracies = []

    def measure(number: int, metrics: object, weights: object) -> None:
        if number > options.rounds - LAST_ROUNDS:
            logits = fedexec.learning.to_keras(model_fn, weights)(test[0])
            accuracies.append(np.mean(np.argmax(logits, axis=1) == test[1]))

    with contextlib.redirect_stderr(io.StringIO()):  # The progress lines.
        history = fedexec.learning.train(
            process,
            clients,
            rounds=options.rounds,
            clients_per_round=PER_ROUND,
            seed=options.seed,
            callbacks=[measure],
        )
    return history.rounds()[["bytes_sent", "bytes_received"]].to_numpy(), float(np.mean(accuracies))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=workloads.FASHION_MNIST)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    examples = workloads.fashion_mnist(options.data, "train")
    test = workloads.scaled(workloads.fashion_mnist(options.data, "t10k"), np.arange(10_000))
    missed = []
    with tempfile.TemporaryDirectory() as name, Launcher() as launcher:
        folder = Path(name)
        for number, rows in enumerate(np.arange(CLIENTS * EXAMPLES).reshape(CLIENTS, -1)):
            (site := folder / SITES[number % len(SITES)]).mkdir(exist_ok=True)
            x, y = workloads.scaled(examples, rows)
            np.savez(site / f"client-{number}.npz", x=x, y=y)
        workers = [Worker(launcher, folder, s, "--data", folder / s, "--threads", 1) for s in SITES]
        with fedexec.connect([worker.address for worker in workers]) as federation:
            print(
                "| Model | `compress` | Sent | Received | Times fewer | With round 1 | Accuracy |"
            )
            print("|---|---|--:|--:|--:|--:|--:|")
            for title, model in MODELS.items():
                for form in (None, "float16", "int8"):
                    moved, accuracy = run(*model, form, federation.client_ids, test, options)
                    if form is None:
                        plain, best = moved, accuracy
                    sent, received = np.median(moved[1:], axis=0)
                    saving = plain[1:].sum() / moved[1:].sum()
                    print(
                        f"| {title} | {form} | {sent:,.0f} | {received:,.0f} | {saving:.2f} "
                        f"| {plain.sum() / moved.sum():.2f} | {accuracy:.4f} |",
                        flush=True,
                    )
                if saving < LEAST_SAVING or accuracy < best - MOST_LOSS:
                    missed.append(title)
    if missed:
        sys.exit(f"int8 misses its target on: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
