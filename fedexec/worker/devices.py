"""Prepares the device that a worker computes on."""

from __future__ import annotations

from fedexec._tff import tf
from fedexec.errors import ArgumentError


def prepare_device(wanted: str | None) -> str | None:
    """Returns TensorFlow's name for it. Must run before TensorFlow's first op."""
    for gpu in tf.config.list_physical_devices("GPU"):
        tf.config.experimental.set_memory_growth(gpu, True)
    if wanted is None:
        return None
    kind, _, number = wanted.upper().removeprefix("/").removeprefix("DEVICE:").partition(":")
    physical = tf.config.list_physical_devices(kind)
    index = int(number or 0) if (number or "0").isdecimal() else -1
    if kind == "CPU" and 0 < index < 64:
        logical = [tf.config.LogicalDeviceConfiguration()] * (index + 1)
        tf.config.set_logical_device_configuration(physical[0], logical)
    elif not 0 <= index < len(physical):
        known = [each.name.partition(":")[2] for each in tf.config.list_physical_devices()]
        raise ArgumentError(f"There is no --device {wanted!r}. Choose from {', '.join(known)}.")
    return f"/device:{kind}:{index}"
