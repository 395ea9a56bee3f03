"""Asks the sites which columns they have, and what they have spent of their privacy budgets."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import pandas as pd

from fedexec.coordinator.catalogue import Catalogue, patiently
from fedexec.errors import PolicyError, WorkerUnavailableError, facts
from fedexec.frames import SiteFrame
from fedexec.transport.connection import Connection
from fedexec.transport.streaming.client import StreamingConnection
from fedexec.transport.streaming.conversation import Traffic
from fedexec.transport.streaming.protocol_pb2 import Message, SchemaColumn

_SILENT = (
    "These sites share no schema: {}. A site shares one with --dictionary or --share-schema, "
    'unless rpc_mode is "REQUEST_REPLY".'
)
_BUDGETED = "These sites share no schema: {}. A site with a privacy budget needs --dictionary."
_UNREACHABLE = "These workers cannot be reached, so their columns are left out: {}."


def ask_schema(catalogue: Catalogue, only: Sequence[Connection] = ()) -> pd.DataFrame:
    workers = only or catalogue.workers
    answers = catalogue.ask(_columns, workers)
    rows = []
    left_out: dict[str, list[str]] = {}
    for worker in workers:
        if isinstance(answer := answers.get(worker, _SILENT), str):
            left_out.setdefault(answer, []).append(worker.name)
        else:
            for c in answer:
                told = [each or None for each in (c.type, c.unit, list(c.levels))]
                rows.append((worker.name, c.table or None, c.name, *told))
    for message, names in left_out.items():
        warnings.warn(message.format(", ".join(names)), RuntimeWarning, stacklevel=3)
    # As objects, or pandas would put NaN for None.
    header = ["worker", "table", "column", "type", "unit", "levels"]
    return SiteFrame(rows, columns=header, dtype=object)


def _columns(worker: StreamingConnection) -> Sequence[SchemaColumn] | str:
    """A worker's columns, or the warning that says why there are none."""

    def request() -> Sequence[SchemaColumn] | str:
        conversation = worker.conversation()
        if not conversation.hello.shares_schema:
            return _SILENT if conversation.hello.has_data else ()
        return conversation.request(Message(schema={}), (), Traffic()).message.schema.columns

    try:
        return patiently(worker, request)
    except WorkerUnavailableError:
        return _UNREACHABLE
    except PolicyError as error:
        if facts(error).rule == "budget":
            return _BUDGETED
        raise


def ask_budgets(catalogue: Catalogue) -> pd.DataFrame:
    answers = catalogue.ask(_budget, catalogue.workers)
    if silent := [worker.name for worker in catalogue.workers if answers.get(worker) is None]:
        warnings.warn(
            f"These workers are left out: {', '.join(silent)}. They cannot be reached, or "
            'rpc_mode is "REQUEST_REPLY".',
            RuntimeWarning,
            stacklevel=3,
        )
    rows = [(worker.name, *answer) for worker, answer in answers.items() if answer is not None]
    return pd.DataFrame(rows, columns=["worker", "epsilon", "delta", "spent"])


def _budget(worker: StreamingConnection) -> tuple[float, ...] | None:
    def request() -> Message:
        return worker.conversation().request(Message(budget={}), (), Traffic()).message

    try:
        budget = patiently(worker, request).budget
    except WorkerUnavailableError:
        return None
    return budget.epsilon, budget.delta, budget.spent
