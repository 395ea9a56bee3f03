"""Notes whose data a graph has read, for whoever is counting."""

from __future__ import annotations

import contextvars
from typing import Callable

# Which of a stage's clients this thread is running.
position: contextvars.ContextVar[int | None] = contextvars.ContextVar("position", default=None)
# Told the position, and a client's ID. Reads on TensorFlow's own threads find nobody here.
observer: contextvars.ContextVar[Callable[[int, str], None] | None] = contextvars.ContextVar(
    "observer", default=None
)


def note(find_client: Callable[[], str | None]) -> None:
    if (tell := observer.get()) is None or (index := position.get()) is None:
        return
    if (client_id := find_client()) is not None:
        tell(index, client_id)
