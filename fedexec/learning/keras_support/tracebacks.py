"""Keeps the frames of tracing, which fill pages in a notebook, out of the builders' errors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, cast

from fedexec.errors import FedexecError

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARIES = ("contextlib", "fedexec", "keras", "tensorflow", "tensorflow_federated", "tf_keras")


def with_short_tracebacks(function: Function) -> Function:
    """Our own errors show no frames, and those of the user's functions only the user's."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except FedexecError as error:
            raise error.with_traceback(None) from None
        except Exception as error:
            own = _users_frames(error.__traceback__)
            # AutoGraph puts the user's lines in the message. With neither, the fault is ours.
            if own or "in user code" in str(error):
                error.__traceback__ = own
            raise

    return cast(Function, call)


def _users_frames(entry: TracebackType | None) -> TracebackType | None:
    if entry is None:
        return None
    frame, later = entry.tb_frame, _users_frames(entry.tb_next)
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    if package in _LIBRARIES or "__autograph_generated" in frame.f_code.co_filename:
        return later
    return TracebackType(later, frame, entry.tb_lasti, entry.tb_lineno)
