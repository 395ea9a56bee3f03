"""Dictionaries that name their tables, and a SQLite database for them."""

import contextlib
import json
import sqlite3

from tests.data.reading import write


def declare(folder, name, *numbers, **keys):
    """Writes NAME.json, for NAME.csv unless there is a query. A key that is None is left out."""
    place = {"database": "CLINIC_URL"} if "sql" in keys else {"file": f"{name}.csv"}
    columns = {column: {"type": "number"} for column in numbers or ["v"]}
    keys = {"version": 1, "table": name, **place, "person": "id", "columns": columns, **keys}
    return write(
        folder / f"{name}.json", json.dumps({k: v for k, v in keys.items() if v is not None})
    )


def execute(path, script):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
