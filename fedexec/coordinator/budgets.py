"""Asks the sites what they have spent of their privacy budgets."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import pandas as pd

from fedexec.concurrency.threads import run_all
from fedexec.coordinator.catalogue import MOST_ASKED_AT_ONCE
from fedexec.errors import WorkerUnavailableError
from fedexec.transport.connection import Connection
from fedexec.transport.streaming.client import StreamingConnection
from fedexec.transport.streaming.conversation import Traffic
from fedexec.transport.streaming.protocol_pb2 import Message


def ask_budgets(workers: Sequence[Connection]) -> pd.DataFrame:
    answers = dict(zip(workers, run_all(_ask, workers, MOST_ASKED_AT_ONCE)))
    if silent := [worker.name for worker, answer in answers.items() if answer is None]:
        warnings.warn(
            f"These workers are left out: {', '.join(silent)}. They cannot be reached, or "
            'rpc_mode is "REQUEST_REPLY".',
            RuntimeWarning,
            stacklevel=3,
        )
    rows = [(worker.name, *answer) for worker, answer in answers.items() if answer is not None]
    return pd.DataFrame(rows, columns=["worker", "epsilon", "delta", "spent"])


def _ask(worker: Connection) -> tuple[float, ...] | None:
    if not isinstance(worker, StreamingConnection):
        return None
    try:
        budget = worker.conversation().request(Message(budget={}), (), Traffic()).message.budget
    except WorkerUnavailableError:
        return None
    return budget.epsilon, budget.delta, budget.spent
