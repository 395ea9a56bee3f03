"""The functions that are called after each round: the user's own, and TensorBoard's."""

from __future__ import annotations

import copy
import numbers
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedexec._tff import tf
from fedexec.errors import ArgumentError, FedexecError
from fedexec.learning import option_checks
from fedexec.learning.loop.history import Row, metrics_of

Callback = Callable[[int, dict[str, Any], Any], Any]


def checked_callbacks(callbacks: Any) -> list[Callback]:
    if isinstance(callbacks, str) or not isinstance(callbacks, Iterable):
        raise ArgumentError(f"callbacks must be a list of functions, but is {callbacks!r}.")
    listed = list(callbacks)
    for index, callback in enumerate(listed):
        name, parameters = f"callbacks[{index}]", ("round", "metrics", "weights")
        if callback is None or isinstance(callback, type):
            raise ArgumentError(
                f'{name} must be a function, or an object such as TensorBoard("logs") with its '
                f"parentheses, but is {callback!r}."
            )
        option_checks.check_function(callback, name, parameters, "print(metrics)")
    return listed


def any_says_stop(callbacks: Sequence[Callback], row: Row, weights: Any) -> bool:
    """Calls them all. Only a boolean counts, since a lambda returns whatever its last call does."""
    answers = [each(row["round"], copy.deepcopy(metrics_of(row)), weights) for each in callbacks]
    return any(getattr(answer, "dtype", type(answer)) == bool and answer for answer in answers)  # noqa: E721


class TensorBoard:
    """A callback for `train` that logs each metric that is a number, with the round as its step.

    Rounds that are run again, as after a resume, replace their earlier values in TensorBoard.

    Args:
        log_dir: A folder for this run alone. It is made if it does not exist.

    Raises:
        ArgumentError: If the folder cannot be made.
        FedexecError: From `train`, if the log cannot be written.
    """

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        if not isinstance(log_dir, (str, os.PathLike)) or not os.fspath(log_dir):
            raise ArgumentError(f"log_dir must be a folder's path, but is {log_dir!r}.")
        self._folder = Path(log_dir).expanduser().absolute()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ArgumentError(
                f"log_dir must be a folder that you can write to, but {self._folder} is not: "
                f"{error.strerror}."
            ) from error
        self._writer: tf.io.TFRecordWriter | None = None
        self._next_round: int | None = None

    def __call__(self, round: int, metrics: Mapping[str, Any], weights: Any) -> None:
        values = [
            {"tag": name, "simple_value": float(value)}
            for name, value in metrics.items()
            if isinstance(value, numbers.Real)
        ]
        try:
            if round != self._next_round:
                name = f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"
                self._writer = tf.io.TFRecordWriter(str(self._folder / name))
                self._write(file_version="brain.Event:2")
                # This tells TensorBoard to discard what it has from this step on.
                self._write(step=round, session_log={"status": "START"})
            self._write(step=round, summary={"value": values})
        except tf.errors.OpError as error:
            self._next_round = None
            raise FedexecError(
                f"Round {round} cannot be logged in {self._folder}: {error.message}"
            ) from error
        self._next_round = round + 1

    def _write(self, **fields: Any) -> None:
        writer: Any = self._writer
        writer.write(tf.compat.v1.Event(wall_time=time.time(), **fields).SerializeToString())
        writer.flush()
