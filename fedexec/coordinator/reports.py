"""What a federation tells its user about its workers and its latest call."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Mapping

from fedexec.display import html_table


@dataclasses.dataclass(frozen=True)
class WorkerReport:
    """`client_ids` are as the worker knows them: the last known ones, if it is not `alive`."""

    address: str
    client_ids: list[str] = dataclasses.field(repr=False)
    alive: bool


@dataclasses.dataclass(frozen=True)
class CallReport:
    """What a call took, reruns included.

    Attributes:
        round_trips: For the whole call, the most that any one worker needed.
        clients: How many clients the result covers.
        dropped: The clients that `min_clients` left out: their IDs, or else their positions.
        workers: The same figures for each worker, by name.
    """

    seconds: float
    round_trips: int
    bytes_sent: int
    bytes_received: int
    clients: int
    dropped: list[str | int]
    workers: Mapping[str, CallReport] = dataclasses.field(default_factory=dict, repr=False)

    def _repr_html_(self) -> str:
        header = ("", "seconds", "round trips", "bytes sent", "bytes received", "clients")
        rows = [
            (name, f"{r.seconds:.3f}", r.round_trips, f"{r.bytes_sent:,}", f"{r.bytes_received:,}")
            + (r.clients, len(r.dropped))
            for name, r in [*self.workers.items(), ("whole call", self)]
        ]
        return html_table((*header, "dropped"), rows)


_askers: contextvars.ContextVar[tuple[list[CallReport], ...]]
_askers = contextvars.ContextVar("fedexec_reports", default=())


@contextlib.contextmanager
def call_reports() -> Iterator[list[CallReport]]:
    """Yields the reports of the block's own calls that succeed, and of no other thread's.

    TFF's contexts return a call's result and nothing else, so its report comes back this way.
    """
    own: list[CallReport] = []
    token = _askers.set((*_askers.get(), own))
    try:
        yield own
    finally:
        _askers.reset(token)


def hand_back(report: CallReport) -> None:
    for reports in _askers.get():
        reports.append(report)
