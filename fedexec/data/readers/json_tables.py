"""The ways in which pandas, R and LEAF lay out a table in one JSON document."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from fedexec.data.batches import name_key
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, Unread

_USER = "user"


def records(document: Any, options: DataOptions) -> Iterable[Any]:
    """The document's rows. An object that is laid out in none of these ways is one row."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or not document:
        return [document]
    if "users" in document and isinstance(document.get("user_data"), dict):
        return _leaf(document["user_data"], options)
    data = document.get("data")
    if isinstance(data, list) and isinstance(document.get("columns"), list):
        return _under_names(document["columns"], data)
    if isinstance(data, list) and data and all(isinstance(row, dict) for row in data):
        return data
    members = list(document.values())
    if not all(isinstance(member, dict) for member in members):
        return [document]
    labels = members[0].keys()
    by_column = all(member.keys() == labels for member in members) and _is_index(labels)
    if by_column and _is_index(document):
        raise Fault('its rows cannot be told from its columns. Save it with orient="records".')
    if by_column:
        return ({name: cells[label] for name, cells in document.items()} for label in labels)
    return members if _is_index(document) else [document]


def doubts(document: Any) -> tuple[Fault, ...]:
    """Says so if an object that is taken for one row may be a table."""
    if not isinstance(document, dict) or len(document) < 2 or "columns" in document:
        return ()
    members = list(document.values())
    if all(isinstance(member, list) for member in members):
        alike = len(set(map(len, members))) == 1 and len(members[0]) > 1
    elif all(isinstance(member, dict) for member in members):
        indexed = _is_index(document) or _is_index(members[0])
        alike = not indexed and all(member.keys() == members[0].keys() for member in members)
    else:
        return ()
    reason = (
        "it is read as one row, but may be a whole table. Save a table as an array of objects, "
        'as pandas does with orient="records", and a single row as .jsonl.'
    )
    return (Unread(reason),) if alike else ()


def _is_index(labels: Iterable[str]) -> bool:
    return all(map(str.isdecimal, labels))


def _under_names(names: list[Any], rows: list[Any]) -> Iterator[dict[str, Any]]:
    names = list(map(str, names))
    if len(set(names)) < len(names):
        raise Fault("several columns have the same name. Rename one.")
    for number, cells in enumerate(rows, 1):
        if not isinstance(cells, list) or len(cells) != len(names):
            raise Fault(f"it should be a list of {len(names)} values. Complete it.", row=number)
        yield dict(zip(names, cells))


def _leaf(users: dict[str, Any], options: DataOptions) -> Iterator[dict[str, Any]]:
    if len(users) > 1 and name_key(options.client_column or "") != _USER:
        raise Fault(
            "it is in LEAF's format, and holds several users. Give this file alone to the worker "
            f"or to `fedexec data split`, with --client-column {_USER}."
        )
    for user, columns in users.items():
        lists = isinstance(columns, dict) and all(isinstance(c, list) for c in columns.values())
        if not lists or len(set(map(len, columns.values()))) > 1:
            raise Fault(
                "it is in LEAF's format, but a user's lists, such as x and y, differ in length. "
                "Give each one value for each example.",
                detail=f"The user is {user!r}.",
            )
        for cells in zip(*columns.values()):
            yield {**dict(zip(columns, cells)), _USER: user}
