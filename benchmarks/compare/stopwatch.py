"""A contender's end of the race: it runs a round whenever it is told to, and reports it."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import psutil


class Stopwatch:
    def __init__(self) -> None:
        # Whatever else is printed, here or by a child, goes to the log.
        self._replies = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        self._ready = False

    def start(self) -> None:
        """Blocks until the next round is due, and exits when there is none."""
        if not self._ready:
            self._ready = True
            self._reply(ready=True)
        line = sys.stdin.readline()
        if not line:
            raise SystemExit
        self._order = json.loads(line)
        self._sent = _loopback_bytes()
        self._started = time.perf_counter()

    def stop(self, weights: Iterable[Any], **facts: int) -> None:
        """`facts` are `round_trips` and `wire_bytes`, where the contender knows them."""
        seconds = time.perf_counter() - self._started
        if self._order["isolated"]:
            facts.setdefault("wire_bytes", _loopback_bytes() - self._sent)
        if self._order["save"]:
            np.savez(self._order["save"], *weights)
        self._reply(seconds=seconds, **facts)

    def _reply(self, **fields: Any) -> None:
        print(json.dumps(fields), file=self._replies)


def _loopback_bytes() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent
