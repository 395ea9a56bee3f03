"""Softmax regression on Fashion-MNIST at epsilon 3, beside DP-SGD in NumPy.

Run it as `python -m benchmarks.privacy`. One site with a budget holds 60,000 people of one image
each. It fails unless the two test accuracies are within 0.01.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import fedexec  # isort: skip  First, since it adapts TFF.

import numpy as np
import psutil
import tensorflow as tf
import tensorflow_federated as tff
from scipy import optimize

from benchmarks.compare import workloads
from fedexec.privacy.noise import floored_gaussian

EPSILON, DELTA = 3, 1e-5
CLIP_NORM, SAMPLING_RATE, RATE = 1.0, 0.01, 2.0
REFERENCE_RUNS = 5


def read(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    images, labels = workloads.fashion_mnist(folder, split)
    return images.reshape(-1, 784).astype(np.float32) / 255 - 0.3, labels.astype(np.int32)


def privacy_for(rounds: int) -> fedexec.Privacy:
    def with_noise(multiplier: float) -> fedexec.Privacy:
        return fedexec.Privacy(CLIP_NORM, multiplier, SAMPLING_RATE)

    least = optimize.brentq(lambda m: with_noise(m).epsilon(rounds, DELTA) - EPSILON, 0.3, 10)
    return with_noise(least + 1e-6)


def dp_sgd(x: np.ndarray, y: np.ndarray, privacy: fedexec.Privacy, seed: int) -> Iterator[list]:
    """Abadi et al. (2016), one person at a time. Yields the weights after each round.

    It is the fastest such loop that we could write: a row for each class suits NumPy best, and a
    gradient's norm is the product of those of its two factors.
    """
    random = np.random.default_rng(seed)
    weights = kernel, bias = [np.zeros((10, 784), np.float32), np.zeros(10, np.float32)]
    while True:
        totals = for_kernel, for_bias = [np.zeros_like(each) for each in weights]
        for person in np.flatnonzero(random.random(len(x)) < privacy.sampling_rate).tolist():
            image = x[person]
            logits = kernel.dot(image) + bias
            error = np.exp(logits - logits.max())
            error /= error.sum()
            error[y[person]] -= 1
            norm = math.sqrt((image.dot(image) + 1) * error.dot(error))
            if norm > privacy.clip_norm:
                error *= privacy.clip_norm / norm
            for_kernel += error[:, None].dot(image[None])
            for_bias += error
        for each, total in zip(weights, totals):
            total += random.normal(0, privacy.noise_multiplier * privacy.clip_norm, total.shape)
            each -= RATE * total / (privacy.sampling_rate * len(x))
        yield [kernel.T, bias]


def make_model() -> tf.keras.Model:
    dense = tf.keras.layers.Dense(10, kernel_initializer="zeros")
    return tf.keras.Sequential([tf.keras.Input([784]), dense])


def seconds() -> np.ndarray:
    """By the clock; and of the processor, here and in the worker."""
    workers = sum(sum(each.cpu_times()[:2]) for each in psutil.Process().children(recursive=True))
    return np.array([time.perf_counter(), time.process_time() + workers])


def at_a_site(x: np.ndarray, y: np.ndarray, privacy: fedexec.Privacy, rounds: int) -> list:
    """Returns the weights, and prints a warm round's time beside that of NumPy's."""
    process = fedexec.learning.build_fed_avg(
        make_model,
        data=fedexec.client_dataset({"x": tf.TensorSpec([784]), "y": tf.int32}),
        loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        shuffle=False,
        client_optimizer=tff.learning.optimizers.build_sgdm(1.0),
        server_optimizer=tff.learning.optimizers.build_sgdm(RATE),
        privacy=privacy,
    )
    with tempfile.TemporaryDirectory() as name:
        data, policy, state_dir = (Path(name, part) for part in ("site.npz", "policy", "state"))
        np.savez(data, x=x, y=y)
        policy.write_text(
            json.dumps({"version": 1, "budget": {"epsilon": EPSILON, "delta": DELTA}})
        )
        with (
            fedexec.LocalCluster([data], policy=policy, state_dir=state_dir, threads=1) as cluster,
            fedexec.connect(cluster.addresses) as federation,
        ):
            state, _ = process.next(process.initialize(), ["site"])  # It reads the file.
            reference, theirs, start = dp_sgd(x, y, privacy, 0), np.zeros(2), seconds()
            for _ in range(rounds - 1):  # In turns, so that both meet the same machine.
                state, _ = process.next(state, ["site"])
                theirs -= time.perf_counter(), time.thread_time()
                next(reference)
                theirs += time.perf_counter(), time.thread_time()
            ours = seconds() - start - theirs
            people = (rounds - 1) * privacy.sampling_rate * len(x)
            for kind, own, other in zip(("clock", "CPU"), ours / people, theirs / people):
                print(
                    f"whole round for each person, {kind}: {own * 1e6:.0f} µs, "
                    f"{own / other:.2f} times NumPy's {other * 1e6:.1f}"
                )
            print(f"epsilon in the ledger: {federation.budgets().spent[0]:.4f}")
    return state.global_model_weights.trainable


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=workloads.FASHION_MNIST)
    parser.add_argument("--rounds", type=int, default=300)
    options = parser.parse_args()
    train, (images, labels) = read(options.data, "train"), read(options.data, "t10k")

    def accuracy(weights: list) -> float:
        return float(np.mean(np.argmax(images @ weights[0] + weights[1], axis=1) == labels))

    started = time.process_time()
    floored_gaussian(10**6, 31)
    print(f"CPU for the noise of a million weights: {time.process_time() - started:.2f} s")
    print(privacy := privacy_for(options.rounds), f"for {options.rounds} rounds")
    runs = [
        accuracy(next(itertools.islice(dp_sgd(*train, privacy, seed), options.rounds - 1, None)))
        for seed in range(REFERENCE_RUNS)
    ]
    print(f"accuracy of NumPy: {np.mean(runs):.4f}, from {min(runs):.4f} to {max(runs):.4f}")
    ours = accuracy(at_a_site(*train, privacy, options.rounds))
    print(f"accuracy of fedexec: {ours:.4f}")
    return int(abs(ours - np.mean(runs)) > 0.01)


if __name__ == "__main__":
    sys.exit(main())
