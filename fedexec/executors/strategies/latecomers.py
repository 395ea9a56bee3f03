"""Lets a call go on without its late groups, so that the others do not do their work again.

Until the first stage has ended, no group has been sent anything that depends on another. So to skip
a group in its merge, and from then on, gives just what a call without that group would.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import TypeVar

from fedexec.executors.strategies import plan, secure_sums

T = TypeVar("T")


class Latecomers:
    """For one attempt at a call. A group is named by its place among the strategy's children.

    Attributes:
        is_open: Whether groups that start work now may be left behind.
        left_behind: The groups that count for nothing, and get no more work.
    """

    def __init__(self, is_open: bool = False) -> None:
        self.is_open = is_open
        self.left_behind: set[int] = set()
        self._lock = threading.Lock()
        self._working: dict[int, asyncio.Task] = {}

    def consider(self, roots: Iterable[plan.Node]) -> None:
        """Masks cancel only among all the groups, and a list would have gaps."""
        self.is_open = self.is_open and not any(
            isinstance(node, (secure_sums.SecureSum, plan.Gather)) for node in plan.pending(roots)
        )

    async def run(self, group: int, work: Callable[[], Awaitable[T]]) -> T | None:
        """For a task of its own. Gives None if the group is left behind before its work ends."""
        if not self.is_open or (task := asyncio.current_task()) is None:
            return await work()
        with self._lock:
            self._working[group] = task
        try:
            result = await work()
        except (Exception, asyncio.CancelledError):
            if self._still_counts(group):
                raise
            return None
        return result if self._still_counts(group) else None

    def leave_behind(self, groups: Collection[int], agree: Callable[[], bool]) -> bool:
        """From any thread. Does so if they are all still at work, and then `agree` is true."""
        with self._lock:
            if not groups or not self._working.keys() >= set(groups) or not agree():
                return False
            self.left_behind.update(groups)
            for task in map(self._working.pop, groups):
                task.get_loop().call_soon_threadsafe(task.cancel)
            return True

    def _still_counts(self, group: int) -> bool:
        with self._lock:
            return self._working.pop(group, None) is not None
