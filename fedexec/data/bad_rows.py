"""Goes on past the rows that cannot be read, as a private sum must.

An error would tell the coordinator of that row, and leaving out the whole client would let one
person move the sum by everyone's share.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import pyarrow as pa
from absl import logging

from fedexec.concurrency import cancellation
from fedexec.data.batches import BadCells, NoSuchColumn
from fedexec.data.faults import Fault, describe
from fedexec.display import printable
from fedexec.errors import DataError

T = TypeVar("T")


class BadRows:
    """Counts those that are left out of one client, or of one file."""

    def __init__(self) -> None:
        self._count, self._first = 0, ""

    def around(self, count: int, attempt: Callable[[np.ndarray], T]) -> Iterator[T]:
        """The results of `attempt` on the positions of all the rows that it takes, in order.

        Where a failure does not say which rows it is about, they are halved until it is one.
        """
        waiting = [np.arange(count)]
        while waiting:
            cancellation.current().check()
            if not len(positions := waiting.pop()):
                continue
            try:
                yield attempt(positions)
            except NoSuchColumn:  # That is about the file, and about nobody in it.
                raise
            except BadCells as failure:
                self.add(int(failure.mask.sum()), failure)
                waiting.append(positions[~failure.mask])
            except (Fault, DataError, ArithmeticError, ValueError, pa.ArrowException) as failure:
                if len(positions) > 1:
                    waiting += reversed(np.array_split(positions, 2))
                else:
                    self.add(1, failure)

    def add(self, count: int, cause: Exception) -> None:
        if not self._count:
            self._first = (
                str(cause.to_error(None, None)) if isinstance(cause, Fault) else describe(cause)
            )
        self._count += count

    def log(self, whose: str) -> None:
        if self._count:
            message = "Private sums leave out %d rows of %s. The first: %s"
            logging.warning(message, self._count, whose, printable(self._first))
