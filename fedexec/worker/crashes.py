"""Gives a worker a moment to report that native code has crashed it."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import sys
from collections.abc import Callable

from fedexec.concurrency.threads import start_thread

_FATAL = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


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
