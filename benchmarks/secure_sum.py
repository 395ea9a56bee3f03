"""What a secure sum costs beside a plain one: `python -m benchmarks.secure_sum`."""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.pki import authority


def sums(size: int) -> dict[str, tff.Computation]:
    """The clients make their own values, so that only sums cross the wire."""
    make = tff.tensorflow.computation(lambda n: tf.fill([size], n), np.int32)
    clients = tff.FederatedType(np.int32, tff.CLIENTS)
    return {
        "plain": tff.federated_computation(
            lambda n: tff.federated_sum(tff.federated_map(make, n)), clients
        ),
        "secure": tff.federated_computation(
            lambda n: tff.federated_secure_sum_bitwidth(tff.federated_map(make, n), 16), clients
        ),
    }


def measure(federation: fedexec.Federation, size: int, clients: int, repeats: int) -> str:
    contenders = sums(size)
    reports: dict[str, list] = {name: [] for name in contenders}
    for _ in range(1 + repeats):
        for name, computation in contenders.items():
            np.testing.assert_array_equal(computation(range(clients)), sum(range(clients)))
            reports[name].append(federation.last_call)
    plain, secure = (statistics.median(r.seconds for r in reports[name][1:]) for name in contenders)
    last_plain, last_secure = (reports[name][-1] for name in contenders)
    return (
        f"| {size:,} | {1000 * plain:.0f} | {1000 * secure:.0f} | {secure / plain:.1f} "
        f"| {last_plain.bytes_received:,} | {last_secure.bytes_received:,} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--clients", type=int, default=12)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        authority.create(folder / "authority")
        for role in ("worker", "coordinator"):
            authority.issue(folder / "authority", role, role, ["localhost"], folder / role)
        with (
            fedexec.LocalCluster(workers=options.workers, certs=folder / "worker") as cluster,
            fedexec.connect(cluster.addresses, certs=folder / "coordinator") as federation,
        ):
            print("| Integers | Plain, ms | Secure, ms | Ratio | Plain, bytes | Secure, bytes |")
            print("|--:|--:|--:|--:|--:|--:|")
            for size in (1, 10_000, 1_000_000):
                print(measure(federation, size, options.clients, options.repeats), flush=True)


if __name__ == "__main__":
    main()
