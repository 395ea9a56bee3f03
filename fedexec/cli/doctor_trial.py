"""The part of `fedexec doctor` that loads TensorFlow. It prints a line of JSON for each step."""

from __future__ import annotations

import json
import tempfile
import time
from pathlib import Path

import fedexec

_RATE = 0.1


def main() -> None:
    steps = {"import": _import, "devices": _devices, "speed-ups": _speedups, "round": _round}
    try:
        for name, step in steps.items():
            print(json.dumps({name: step()}), flush=True)
    except Exception as error:
        print(json.dumps({"error": " ".join(f"{type(error).__name__}: {error}".split())}))


def _import() -> str:
    started = time.monotonic()
    from fedexec._tff import tf, tff

    seconds = time.monotonic() - started
    return f"TensorFlow {tf.__version__} and TFF {tff.__version__} load in {seconds:.0f} s"


def _devices() -> str:
    from fedexec._tff import tf
    from fedexec.worker.devices import list_devices, prepare_device

    prepare_device(None)  # Or this process would take the GPU's memory from the worker.
    names = list_devices()
    for name in names:
        with tf.device(name):
            if int(tf.reduce_sum(tf.matmul(tf.ones([2, 2]), tf.ones([2, 2])))) != 8:
                raise ArithmeticError(f"{name} multiplies wrongly")
    return ", ".join(names)


def _speedups() -> str:
    import fedexec.worker.runtime  # noqa: F401  Each is declared where it is used.
    from fedexec.graphs.speed import speedups

    off = [f"{name} is off: {reason}" for name, reason in speedups.probe_all().items()]
    return "; ".join(off) or "all are on"


def _round() -> str:
    """With one batch for each client, FedAvg is one step of gradient descent on all the data."""
    import keras
    import numpy as np

    from fedexec._tff import tf, tff

    x, y = np.split(np.random.default_rng(0).random((12, 4), np.float32), [3], axis=1)
    expected = _RATE * 2 * x.T @ y / len(x)

    def make_model() -> keras.Model:
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        return keras.Sequential([keras.layers.Input([3]), layer])

    with tempfile.TemporaryDirectory(prefix="fedexec-doctor-") as folder:
        np.savez(Path(folder, "a.npz"), x=x[:4], y=y[:4])
        np.savez(Path(folder, "b.npz"), x=x[4:], y=y[4:])
        with fedexec.LocalCluster(folder) as cluster, fedexec.connect(cluster.addresses):
            process = fedexec.learning.build_fed_avg(
                make_model,
                data=fedexec.client_dataset({"x": tf.TensorSpec([3]), "y": tf.TensorSpec([1])}),
                loss=keras.losses.MeanSquaredError(),
                client_optimizer=tff.learning.optimizers.build_sgdm(_RATE),
            )
            state, _ = process.next(process.initialize(), ["a", "b"])
            (weights,) = process.get_model_weights(state).trainable
    if not np.allclose(weights, expected, rtol=1e-2):  # A GPU may multiply with ten bits.
        raise ArithmeticError(f"the weights are {weights.ravel()}, not {expected.ravel()}")
    return "FedAvg on a local worker gives the weights that NumPy does"
