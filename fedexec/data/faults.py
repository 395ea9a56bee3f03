"""What is wrong with some data, said without quoting it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fedexec.concurrency.cancellation import Cancelled
from fedexec.errors import DataError, facts
from fedexec.limits import Limits


@dataclass(eq=False)
class Fault(Exception):
    """Raised by code that sees cells but does not know whose they are.

    Attributes:
        reason: The cause and its fix. It leaves the site, so it holds nothing from the data.
        detail: Cells, headers and libraries' messages, which stay at the site.
    """

    reason: str
    row: int | None = None
    column: str | None = None
    detail: str = ""
    file: str | None = None

    def to_error(self, client_id: str | None, file: str | None) -> DataError:
        places = {
            "client": client_id,
            "file": self.file or file,
            "row": self.row,
            "column": self.column,
        }
        where = ", ".join(f"{kind} {at!r}" for kind, at in places.items() if at is not None)
        message = f"Cannot read {where or 'the data'}: {self.reason}"
        return DataError(message, client_id=client_id, _detail=self.detail)


class Unread(Fault):
    """Something that may be sound, but that no reader looks into."""


def check_limit(limits: Limits, name: str, amount: int, what: str, **place: Any) -> None:
    if amount > getattr(limits, name):
        raise Fault(
            f"{what} is past the limit {name} of {getattr(limits, name):,}. Raise it with "
            f"--limit {name}=N.",
            **place,
        )


@contextlib.contextmanager
def located(client_id: str | None, file: str | None = None) -> Iterator[None]:
    """Turns a `Fault`, or a failure of the file system, into a `DataError` that says where."""
    try:
        yield
    except Fault as fault:
        raise fault.to_error(client_id, file) from fault.__cause__
    except OSError as error:
        raise _unreadable(error).to_error(client_id, file) from error


@contextlib.contextmanager
def reading(format_name: str) -> Iterator[None]:
    """Turns whatever a library raises on a damaged file into a `Fault`."""
    try:
        yield
    except (Fault, Cancelled, ModuleNotFoundError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise _unreadable(error) from error
        raise Fault(
            f"it is damaged, cut short, or not {format_name}. Save or copy it again.",
            detail=describe(error),
        ) from error


def afresh(error: DataError, client_id: str | None = None) -> DataError:
    """A copy to keep or to raise again. The error's own traceback would keep rows alive."""
    return DataError(facts(error).message, client_id=client_id, _detail=facts(error).detail)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[:500]!r}"


def quote(cell: object) -> str:
    """Shows a cell briefly, with control characters escaped."""
    text = repr(cell)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _unreadable(error: OSError) -> Fault:
    cause = os.strerror(error.errno) if error.errno else "unknown cause"
    return Fault(
        f"it cannot be opened ({cause}). Check that it exists and that the worker may read it.",
        detail=describe(error),
    )
