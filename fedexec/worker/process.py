"""What a worker sets up for its whole process: its device, threads, allocator and crash handler."""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import os
import platform
import re
import signal
import sys
from collections.abc import Callable

import threadpoolctl

from fedexec._tff import tf
from fedexec.concurrency.threads import start_thread
from fedexec.errors import ArgumentError

_NAME = re.compile(r"/?(?:DEVICE:)?([A-Z]+)(?::([0-9]{1,9}))?")
_MOST_LOGICAL_CPUS = 64
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_SPARE_THREADS = 16
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_FATAL = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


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


def tune_process(cores: int) -> None:
    """Must run before TensorFlow's first op."""
    # A long loop keeps its thread, so there are some to spare for other calls.
    tf.config.threading.set_inter_op_parallelism_threads(cores + _SPARE_THREADS)
    tf.config.threading.set_intra_op_parallelism_threads(cores)
    # Clients run side by side already, and BLAS's idle threads spin on the cores that they need.
    threadpoolctl.threadpool_limits(1, "blas")
    if _libc is not None:
        # glibc would hand every large tensor back to the kernel, and fault it in a step later.
        _libc.mallopt(_M_ARENA_MAX, 1)
        _libc.mallopt(_M_MMAP_MAX, 0)
        _libc.mallopt(_M_TRIM_THRESHOLD, -1)
    gc.freeze()  # Or every full collection would walk all that TensorFlow and TFF have imported.
    gc.enable()


def release_memory() -> None:
    """Hands freed memory back to the kernel, which `tune_process` keeps glibc from doing."""
    if _libc is not None:
        _libc.malloc_trim(0)


def on_crash(last_words: Callable[[], None]) -> None:
    """After a fatal signal, calls `last_words` on another thread, and then aborts.

    No Python can run safely in a signal handler. So `faulthandler` writes to a pipe, and passes the
    signal on to C's `sleep`, which holds the thread for as many seconds as the signal's number.
    The handler serves once, so the process ends after that even if no other thread could run.
    """
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    for number in _FATAL:
        libc.sysv_signal(number, libc.sleep)
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    faulthandler.enable(writing, all_threads=False)

    def wait() -> None:
        start = os.read(reading, 1)
        try:
            last_words()
            os.set_blocking(reading, False)
            os.write(2, start + os.read(reading, 2**16))
        finally:
            libc.sysv_signal(signal.SIGABRT, None)
            os.abort()

    start_thread(wait, name="crash")
