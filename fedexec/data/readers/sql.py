"""Runs a site's own query, read-only. No error from here holds the database's URL."""

from __future__ import annotations

import concurrent.futures
import contextlib
import datetime
import decimal
import functools
import importlib.util
import os
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import pyarrow as pa

from fedexec.concurrency import cancellation
from fedexec.concurrency.threads import start_thread
from fedexec.data.batches import from_objects, rows_per_batch
from fedexec.data.convert.spelling import to_text
from fedexec.data.faults import Fault, check_limit
from fedexec.errors import ArgumentError
from fedexec.limits import Limits

CONNECT_SECONDS = 10
_FIRST_ROWS = 16
# Or a lost machine would hold up the table until query_seconds, even once it is back.
_KEEPALIVE = {"keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 3}


class _Kind(NamedTuple):
    """Each driver here takes one statement at a time, so no query can end its own transaction."""

    dialect: str
    driver: str
    read_only: str


_POSTGRESQL = _Kind("postgresql", "psycopg", "SET TRANSACTION READ ONLY")
_MYSQL = _Kind("mysql", "pymysql", "SET SESSION TRANSACTION READ ONLY")
_SQLITE = _Kind("sqlite", "pysqlite", "PRAGMA query_only = ON")
_KINDS = {
    **dict.fromkeys(("postgresql", "postgres"), _POSTGRESQL),
    **dict.fromkeys(("mysql", "mariadb"), _MYSQL),
    "sqlite": _SQLITE,
}


class Database:
    """Raises `ArgumentError` unless the variable holds a URL that it can use. Connects to nothing.

    Attributes:
        file: Where it is, if it is SQLite's.
    """

    def __init__(self, variable: str) -> None:
        _require("sqlalchemy")
        import sqlalchemy

        url = _parsed(variable)
        name, _, driver = url.drivername.partition("+")
        if (kind := _KINDS.get(name)) is None:
            raise ArgumentError(
                f"{variable} names a database of the kind {name!r}, in which fedexec cannot make "
                "sure that a query only reads. Use PostgreSQL, MySQL, MariaDB or SQLite, or save "
                "the table as a file."
            )
        if driver not in ("", kind.driver):
            raise ArgumentError(f"{variable} names the driver {driver!r}. Use {name}:// alone.")
        self._kind, self._secrets = kind, _secrets(url)
        self.file: Path | None = None
        settings: dict[str, Any] = {"poolclass": sqlalchemy.NullPool}
        if kind is _SQLITE:
            if not url.database or url != url.create(url.drivername, database=url.database):
                raise ArgumentError(f"{variable} must name only a file, as sqlite:////srv/a.db.")
            self.file = Path(url.database).absolute()
            uri = f"{self.file.as_uri()}?mode=ro"
            settings["creator"] = functools.partial(sqlite3.connect, uri, uri=True)
        else:
            _require(kind.driver)
            waits = {"connect_timeout": CONNECT_SECONDS}
            waits |= _KEEPALIVE if kind is _POSTGRESQL else {}
            settings["connect_args"] = {k: v for k, v in waits.items() if k not in url.query}
        try:
            url = url.set(drivername=f"{kind.dialect}+{kind.driver}")
            self._engine = sqlalchemy.create_engine(url, **settings)
        except Exception:
            raise _malformed(variable) from None

    def read(self, query: str, limits: Limits) -> pa.Table:
        """Raises a `Fault`, by `query_seconds` at the latest, even if the driver never returns."""
        stop, end = cancellation.Cancellation(), time.monotonic() + limits.query_seconds
        job = start_thread(self._fetch, query, limits, stop)
        try:
            while not concurrent.futures.wait([job], 0.1).done:
                cancellation.current().check()
                if time.monotonic() > end:
                    raise Fault(
                        "the site's database has not answered within the limit query_seconds of "
                        f"{limits.query_seconds}. Try again, or raise it with --limit "
                        "query_seconds=N."
                    )
            return job.result()
        finally:
            stop.cancel()
            del job  # An error's traceback holds this frame.

    def _fetch(self, query: str, limits: Limits, stop: cancellation.Cancellation) -> pa.Table:
        reason = "the site's database cannot be reached, or refuses the worker. Ask the site."
        try:
            with self._engine.connect() as connection:
                reason = "the site's query has failed. `fedexec data check` at the site says why."
                driver: Any = connection.connection.driver_connection
                with stop.calling(functools.partial(start_thread, self._interrupt, driver)):
                    connection.exec_driver_sql(self._kind.read_only)
                    # Without parameters, a % or a : in the text is only that.
                    plain = {"stream_results": True, "no_parameters": True}
                    with connection.exec_driver_sql(query, execution_options=plain) as result:
                        try:
                            return _collected(result, limits, stop)
                        except Exception:
                            if self._kind is _MYSQL:
                                self._abandon(driver, result.cursor)
                            raise
        except Fault:
            raise
        except Exception as error:
            cause = getattr(error, "orig", error)
            detail = f"{type(cause).__name__}: {cause}"
        for secret in self._secrets:
            detail = detail.replace(secret, "***")
        raise Fault(reason, detail=detail[:2000])  # Out here, it has no driver's error as context.

    def _interrupt(self, driver: Any) -> None:
        if self._kind is _POSTGRESQL:
            driver.cancel_safe()
        elif self._kind is _SQLITE:
            driver.interrupt()
        else:
            with self._engine.connect() as other:
                other.exec_driver_sql(f"KILL QUERY {driver.thread_id()}")

    def _abandon(self, driver: Any, cursor: Any) -> None:
        """PyMySQL closes a cursor by reading the rest of its rows, up to the error of a kill."""
        with contextlib.suppress(Exception):
            self._interrupt(driver)
            cursor.close()


def _require(module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f"This table's query needs {module}, which is in the extra `sql`. Run:\n\n"
            "    pip install sqlalchemy 'psycopg[binary]' pymysql",
            name=module,
        )


def _parsed(variable: str) -> Any:
    import sqlalchemy

    if not (text := os.environ.get(variable, "").strip()):
        raise ArgumentError(
            f"A dictionary's database is the variable {variable}, which is not set. Give it the "
            "database's URL."
        )
    try:
        url = sqlalchemy.make_url(text)
    except Exception:
        raise _malformed(variable) from None
    # A slip can put some of a password into the host or the database's name, which errors quote.
    quoted = "" if url.get_backend_name() == "sqlite" else f"{url.host}{url.database}"
    after_password = "" if url.password is None else text.split(":", 2)[2].partition("@")[2]
    if "@" in quoted + after_password or "=" in quoted:
        raise _malformed(variable)
    return url


def _malformed(variable: str) -> ArgumentError:
    return ArgumentError(
        f"{variable} does not hold a URL like postgresql://USER:PASSWORD@HOST:PORT/DATABASE. In a "
        "password, write @ as %40 and % as %25."
    )


def _secrets(url: Any) -> list[str]:
    # A user's name may be the password too, and an & in one makes its end look like an option.
    given = [url.password, *(f"{mark}{url.username}{mark}" for mark in "\"'")]
    if any("passw" in key.lower() for key in url.query):
        given += [*url.query.values(), *(f'"{key}"' for key in url.query)]
    texts = [str(each) for each in given if each]
    return sorted({*texts, *(quote(text, safe="") for text in texts)}, key=len, reverse=True)


def _collected(result: Any, limits: Limits, stop: cancellation.Cancellation) -> pa.Table:
    names, count, nbytes = list(result.keys()), _FIRST_ROWS, 0
    columns: list[list[pa.Array]] = [[] for _ in names]
    while rows := result.fetchmany(count):
        stop.check()
        for parts, cells in zip(columns, zip(*rows)):
            parts.append(_column(cells))
        size = sum(parts[-1].nbytes for parts in columns)
        check_limit(limits, "row_bytes", size // len(rows), "the size of a row")
        check_limit(limits, "expanded_bytes", nbytes := nbytes + size, "the query's result")
        count = min(2 * count, rows_per_batch(size // len(rows), len(names)))
    return pa.Table.from_arrays(list(map(_joined, columns)), names)


def _column(cells: Sequence[Any]) -> pa.Array:
    kinds = set(map(type, cells)) - {type(None)}
    if kinds == {datetime.datetime}:  # As the clock showed it, like a file's.
        cells = [cell and cell.replace(tzinfo=None) for cell in cells]
    elif not (kinds <= {bool, int, float} or kinds in ({str}, {bytes}, {datetime.date})):
        cells = list(map(_spelled, cells))
    column = from_objects(cells)
    return column.cast(pa.large_string()) if column.type == pa.string() else column


def _spelled(cell: Any) -> Any:
    if isinstance(cell, decimal.Decimal):  # Its last zeros are its type's: 17.000 is the ID 17.
        text = format(cell, "f")
        return text.rstrip("0").rstrip(".") if "." in text else text
    return cell if cell is None or isinstance(cell, float) else str(cell)


def _joined(parts: Sequence[pa.Array]) -> pa.ChunkedArray:
    """In SQLite each cell has a type of its own. Where they differ they become text, as in CSV."""
    kinds = {part.type for part in parts} - {pa.null()}
    if len(kinds) > 1:
        return pa.chunked_array([to_text(part) for part in parts], pa.large_string())
    kind = kinds.pop() if kinds else pa.large_string()
    return pa.chunked_array([part.cast(kind) for part in parts], kind)
