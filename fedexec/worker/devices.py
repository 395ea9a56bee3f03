"""Prepares the device that a worker computes on."""

from __future__ import annotations

import re

from fedexec._tff import tf
from fedexec.errors import ArgumentError

_NAME = re.compile(r"/?(?:DEVICE:)?([A-Z]+)(?::([0-9]{1,9}))?")
_MOST_LOGICAL_CPUS = 64


def list_devices() -> list[str]:
    return [device.name.partition(":")[2] for device in tf.config.list_physical_devices()]


def prepare_device(wanted: str | None) -> str | None:
    """Returns TensorFlow's name for it. Must run before TensorFlow's first op."""
    gpus = tf.config.list_physical_devices("GPU")
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(gpu, True)
    if wanted is None:
        return None
    parts = _NAME.fullmatch(wanted.upper())
    kind, index = (parts[1], int(parts[2] or 0)) if parts else ("", 0)
    if kind == "CPU" and 0 < index < _MOST_LOGICAL_CPUS:
        logical = [tf.config.LogicalDeviceConfiguration()] * (index + 1)
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices(kind)[0], logical
        )
    elif f"{kind}:{index}" not in list_devices():
        hint = " TensorFlow finds no GPU: check its driver, and CUDA_VISIBLE_DEVICES."
        raise ArgumentError(
            f"There is no --device {wanted!r}. Choose from {', '.join(list_devices())}."
            + (hint if kind == "GPU" and not gpus else "")
        )
    # The other GPUs are hidden, or TensorFlow would take memory on each. That renumbers ours.
    tf.config.set_visible_devices(gpus[index : index + 1] if kind == "GPU" else [], "GPU")
    return f"/device:{kind}:{0 if kind == 'GPU' else index}"
