"""Holds back what a request saves for its clients until the whole request has succeeded.

A worker that is lost in a round has finished some of its clients and not others. All of them are
dropped from that round, so none may keep its result.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from fedexec.concurrency import cancellation

Commit = Callable[[], None]

_own: contextvars.ContextVar[list[Commit] | None] = contextvars.ContextVar("commits", default=None)
_running: dict[int, list[Commit]] = {}


@contextlib.contextmanager
def committed_together() -> Iterator[None]:
    """Makes the block's commits at its end, unless it fails or is cancelled."""
    commits: list[Commit] = []
    _running[id(commits)], token = commits, _own.set(commits)
    try:
        yield
        cancellation.current().check()
        for commit in commits:
            commit()
    finally:
        del _running[id(commits)]
        _own.reset(token)
        commits.clear()


def when_request_succeeds(commit: Commit) -> None:
    """Outside any request, that is now. `commit` must bear being called more than once."""
    own = _own.get()
    # TensorFlow's own threads do not know their request, which is one of those that are running.
    requests = list(_running.values()) if own is None else [own]
    for commits in requests:
        commits.append(commit)
    if not requests:
        commit()
