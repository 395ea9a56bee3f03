"""Asks the sites which columns they have."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import pandas as pd

from fedexec.concurrency.threads import run_all
from fedexec.coordinator.catalogue import MOST_ASKED_AT_ONCE
from fedexec.errors import PolicyError, WorkerUnavailableError, facts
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


def ask_schema(workers: Sequence[Connection]) -> pd.DataFrame:
    rows = []
    left_out: dict[str, list[str]] = {}
    for worker, answer in zip(workers, run_all(_ask, workers, MOST_ASKED_AT_ONCE)):
        if isinstance(answer, str):
            left_out.setdefault(answer, []).append(worker.name)
        else:
            rows += [
                (worker.name, c.name, c.type, c.unit or None, list(c.levels) or None)
                for c in answer
            ]
    for message, names in left_out.items():
        warnings.warn(message.format(", ".join(names)), RuntimeWarning, stacklevel=3)
    # As objects, or pandas would put NaN for None.
    return pd.DataFrame(rows, columns=["worker", "column", "type", "unit", "levels"], dtype=object)


def _ask(worker: Connection) -> Sequence[SchemaColumn] | str:
    """A worker's columns, or the warning that says why there are none."""
    if not isinstance(worker, StreamingConnection):
        return _SILENT
    try:
        conversation = worker.conversation()
        if not conversation.hello.shares_schema:
            return _SILENT if conversation.hello.has_data else ()
        return conversation.request(Message(schema={}), (), Traffic()).message.schema.columns
    except WorkerUnavailableError:
        return _UNREACHABLE
    except PolicyError as error:
        if facts(error).rule == "budget":
            return _BUDGETED
        raise
