"""A cohort's columns, from its user or from the sites' schemas."""

from __future__ import annotations

import datetime
import difflib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from fedexec._tff import tff
from fedexec.coordinator.factories import RemoteExecutorFactory
from fedexec.coordinator.site_questions import ask_schema
from fedexec.data.convert.levels import first_twins
from fedexec.data.request import table_meant
from fedexec.errors import ArgumentError, DataError
from fedexec.site_stats.expressions import CLIENT
from fedexec.site_stats.request import MAX_LEVELS
from fedexec.transport.connection import Connection

# "number", "date", "boolean", or a category's levels.
Kind = str | list
_KINDS = {float: "number", int: "number", bool: "boolean", datetime.date: "date"}


def settle(clients: Sequence[str], given: Any, table: str | None = None) -> dict[str, Kind]:
    """Raises `DataError` if the clients' sites disagree about one of the columns."""
    if given is None:
        return _shared(_of_table(_schema(clients), table))
    if not isinstance(given, Mapping) or not given or not all(isinstance(n, str) for n in given):
        raise ArgumentError(
            'columns must map names to types, as in {"age": float, "sex": ["female", "male"]}.'
        )
    kinds = {name: _kind(name, value) for name, value in given.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "These sites share no schema")
        schema = _of_table(_schema(clients), table)
    _refuse([_difference(schema[schema["column"] == name], "unit") for name in kinds])
    return kinds


def kind_of(name: Any, kinds: Mapping[str, Kind]) -> Kind:
    if not isinstance(name, str) or name not in kinds:
        names = [each for each in kinds if each != CLIENT]
        if nearest := difflib.get_close_matches(str(name), names):
            hint = f"Do you mean {' or '.join(nearest)}?"
        else:
            hint = f"It has {', '.join(names[:20])}{' and more' * (len(names) > 20)}."
        raise ArgumentError(f"The cohort has no column {name!r}. {hint}")
    return kinds[name]


def _kind(name: str, value: Any) -> Kind:
    if isinstance(value, type) and value in _KINDS:
        return _KINDS[value]
    levels = list(value) if isinstance(value, (list, tuple, range)) else []
    if not 0 < len(set(map(str, levels))) == len(levels) <= MAX_LEVELS:
        raise ArgumentError(
            f"columns[{name!r}] must be float, bool, datetime.date or a list of up to "
            f"{MAX_LEVELS} different levels, not {value!r}."
        )
    if twins := first_twins(map(str, levels)):
        raise ArgumentError(f"In columns[{name!r}], no file could tell {twins} apart. Keep one.")
    return levels


def _schema(clients: Sequence[str]) -> pd.DataFrame:
    """Of the workers that hold these clients."""
    factory = getattr(tff.framework.get_context_stack().current, "executor_factory", None)
    if not isinstance(factory, RemoteExecutorFactory):
        raise ArgumentError("A cohort needs workers. Call fedexec.connect first.")
    catalogue, wanted = factory.catalogue, set(clients)

    def held_by(worker: Connection) -> set[str]:
        ids = catalogue.clients_of(worker)
        return wanted.intersection([*ids, *(f"{worker.name}/{bare}" for bare in ids)])

    # A client that nobody is known to hold may be new since the last call.
    all_known = not wanted.difference(*map(held_by, catalogue.workers))
    catalogue.refresh(only_if_changed=all_known)
    holders = list(filter(held_by, catalogue.workers))
    # If nobody holds them, the first call says so, and names the nearest IDs.
    return ask_schema(catalogue, holders)


def _of_table(schema: pd.DataFrame, table: str | None) -> pd.DataFrame:
    for worker, rows in schema.groupby("worker", sort=False):
        try:
            table_meant(table, list(dict.fromkeys(rows["table"])))
        except DataError as error:
            raise DataError(f"At {worker}: {error}") from None
    return schema if table is None else schema[schema["table"] == table]


def _shared(schema: pd.DataFrame) -> dict[str, Kind]:
    kinds: dict[str, Kind] = {}
    workers, differences, remarks = set(schema["worker"]), [], []
    for name, rows in schema.groupby("column", sort=False):
        if lacking := workers - set(rows["worker"]):
            where = ", ".join(sorted(lacking))
            remarks += [f"The cohort leaves out {name}, which is not at {where}."]
            continue
        # An empty column has no type. Text at a small site may be a category, and 0 and 1 booleans.
        types = set(rows["type"]) - {None}
        types = {min(types)} if types in ({"category", "text"}, {"boolean", "number"}) else types
        differences += [_difference(rows, "type") if len(types) > 1 else None]
        differences += [_difference(rows, "unit")]
        declared = [levels for levels in rows["levels"] if levels]
        if types == {"category"} and declared:
            kinds[name] = list(max(declared, key=len))
            if difference := _difference(rows, "levels"):
                if all(set(levels) <= set(kinds[name]) for levels in declared):
                    remarks += [f"{difference}. The cohort takes {kinds[name]}."]
                else:
                    differences.append(difference)
        elif (kind := min(types, default="")) in _KINDS.values():
            kinds[name] = kind
    for remark in remarks:
        warnings.warn(remark, RuntimeWarning, stacklevel=4)  # The line that makes the cohort.
    _refuse(differences)
    if not kinds:
        raise ArgumentError(
            'The sites share no columns. Name them, as in Cohort(clients, {"age": float}), or ask '
            "the sites for --dictionary or --share-schema."
        )
    return kinds


def _difference(rows: pd.DataFrame, field: str) -> str | None:
    holders: dict[Any, list[str]] = {}
    for worker, value in zip(rows["worker"], rows[field]):
        if value is not None:
            version = str(sorted(value)) if field == "levels" else value
            holders.setdefault(version, []).append(worker)
    if len(holders) < 2:
        return None
    versions = "; ".join(f"{value} at {', '.join(names)}" for value, names in holders.items())
    return f"The sites disagree on the {field} of {rows['column'].iloc[0]}: {versions}"


def _refuse(differences: Sequence[str | None]) -> None:
    if found := list(filter(None, differences)):
        raise DataError(
            f"{'. '.join(found)}. Have the sites' dictionaries agree, or pass columns= with the "
            "other columns."
        )
