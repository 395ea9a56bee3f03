"""Serves the one query that TFF's `SqlClientData` makes, without running anybody's SQL.

The op `SqlDataset` is never allowed, since SQL can write files. It becomes a request to the site,
which takes the client and the split out of the query's text, and looks them up itself.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sqlite3
from pathlib import Path

from fedexec._tff import tf
from fedexec.concurrency import cancellation
from fedexec.errors import DataError, PolicyError
from fedexec.graphs import site_calls
from fedexec.graphs.nodes import AttrValue, add_node, bodies, first_result, types_attr
from fedexec.graphs.safety import check
from fedexec.graphs.safety.files import FileAccess

OP = "SqlDataset"
_SERVICE = "sql/1"
_SELECT = "SELECT serialized_example_proto FROM examples WHERE client_id = "
_QUERY = re.compile(f"{_SELECT}'([^']*)'(?: and split_name ='([^']*)')?")


def as_requests(serialized: bytes) -> bytes:
    if OP.encode() not in serialized:
        return serialized
    graph, text = check.parse(serialized), tf.string.as_datatype_enum
    for nodes, in_function in bodies(graph):
        for node in [node for node in nodes if node.op == OP]:
            rows = add_node(
                nodes,
                f"{node.name}/fedexec_rows",
                site_calls.OP,
                node.input[1:],
                token=AttrValue(s=(site_calls.TOKEN_PREFIX + _SERVICE).encode()),
                Tin=types_attr([text, text]),
                Tout=types_attr([text]),
            )
            node.op = "TensorSliceDataset"
            node.input[:] = [first_result(rows, in_function)]
            node.attr["Toutput_types"].CopyFrom(types_attr([text]))
            node.attr.pop("output_types", None)
    return graph.SerializeToString()


def services(access: FileAccess | None, *, has_policy: bool = False) -> site_calls.SiteServices:
    """With `access` of None, any database may be read."""
    return {_SERVICE: _refuse if has_policy else functools.partial(_examples, access)}


def _refuse(*_: tf.Tensor) -> list[tf.Tensor]:
    raise PolicyError(
        "A worker with rules does not read SqlClientData, whose clients it cannot count. Read "
        "its own with fedexec.client_dataset."
    )


def _examples(access: FileAccess | None, database: tf.Tensor, query: tf.Tensor) -> list[tf.Tensor]:
    if (match := _QUERY.fullmatch(query.numpy().decode(errors="replace"))) is None:
        raise PolicyError(
            "A computation may run no SQL but that of tff.simulation.datasets.SqlClientData. Make "
            "the SqlDataset outside it, and pass it as an argument."
        )
    path = os.fsdecode((database if access is None else access.open(database)[0]).numpy())
    names = [name for name in match.groups() if name is not None]
    statement = f"{_SELECT}?" + " AND split_name = ?" * (len(names) - 1)
    call = cancellation.current()
    try:
        uri = f"{Path(path).absolute().as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
            connection.text_factory = bytes
            connection.set_progress_handler(lambda: call.cancelled, 100_000)
            rows = [example for (example,) in connection.execute(statement, names)]
        return [tf.constant(rows, tf.string, [len(rows)])]
    except (sqlite3.Error, TypeError, ValueError) as error:
        call.check()
        raise DataError(
            "The database of a SqlClientData cannot be read where this computation runs. Put it "
            "there, or pass the clients' datasets in place of their IDs.",
            _detail=f"{path}: {error}",
        ) from None
