"""Cuts one data set into folders that workers can serve."""

from __future__ import annotations

import csv
import dataclasses
import math
import os
import shutil
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from fedexec.data.batches import Batch, from_objects, is_bytes, is_text, name_key, plain
from fedexec.data.consistent_read import read_steadily
from fedexec.data.convert import cells, numerals, shapes
from fedexec.data.convert.spelling import client_ids, to_text
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, located, quote
from fedexec.data.readers import formats
from fedexec.data.readers.formats import is_stray, is_table
from fedexec.data.readers.parts import PartsFolder
from fedexec.data.sources.choose import check_file_options
from fedexec.data.sources.files import data_table
from fedexec.data.sources.source import Table
from fedexec.errors import ArgumentError, DataError

_LONGEST_NAME_BYTES = 255


@dataclass(frozen=True)
class Plan:
    """The flags of `fedexec data split` that say who gets what: `clients` or `client_column`."""

    sites: int
    clients: int | None = None
    client_column: str | None = None
    label: str | None = None
    alpha: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.sites < 1:
            raise ArgumentError(f"--sites must be at least 1, not {self.sites}.")
        if self.clients is not None and self.clients < self.sites:
            raise ArgumentError(
                f"--clients counts those of all the sites, so it must be at least {self.sites}."
            )
        if (self.label is None) != (self.alpha is None):
            raise ArgumentError("--label and --alpha go together, as in --label y --alpha 0.5.")
        if self.label is not None and self.clients is None:
            raise ArgumentError("--client-column decides each row's client, so leave out --label.")
        if self.alpha is not None and not 0 < self.alpha < math.inf:
            raise ArgumentError(f"--alpha must be a number above 0, not {self.alpha}.")
        if self.seed < 0:
            raise ArgumentError(f"--seed must be 0 or more, not {self.seed}.")


def split(options: DataOptions, plan: Plan, out: Path) -> dict[str, dict[str, int]]:
    """Returns each site's clients, with their numbers of rows. On an error nothing is written."""
    path = Path(options.data or "")
    if not (path.is_file() or is_table(path)):
        raise ArgumentError(f"There is no file {options.data!r} to split. Check the path.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ArgumentError(f"--out must be a new or empty folder, but {str(out)!r} is neither.")
    check_file_options(path, options)
    options = options.replace(client_column=plan.client_column)
    whole = read_steadily(
        None, lambda: data_table(path, options), lambda t: _read_whole(t, plan.client_column)
    )
    random = np.random.default_rng(plan.seed)
    extension, write = _writer_for(path, options)
    with located(None, path.name):
        ids, owners = _deal(whole, plan, extension, random)
    if len(ids) < plan.sites:
        raise ArgumentError(
            f"{len(ids)} clients are too few for {plan.sites} sites. Lower --sites."
        )
    rows = _rows_by_owner(owners)
    order = np.arange(len(ids)) if plan.clients else random.permutation(len(ids))
    sites = dict(zip(_numbered("site", plan.sites), np.array_split(order, plan.sites)))
    try:
        for site, clients in sites.items():
            (out / site).mkdir(parents=True)
            for client in clients:
                write(whole.table.take(rows[client]), out / site / f"{ids[client]}{extension}")
    except BaseException as error:
        for site in sites:
            shutil.rmtree(out / site, ignore_errors=True)
        if isinstance(error, (OSError, pa.ArrowException)):
            raise DataError(f"Cannot write to {str(out)!r}: {error}") from error
        raise
    return {site: {ids[c]: len(rows[c]) for c in clients} for site, clients in sites.items()}


def _read_whole(table: Table, client_column: str | None) -> Batch:
    batches = [batch for batch in table.read(None) if len(batch.rows)]
    if not batches:
        raise Fault("it has no rows to deal out.")
    batches = [_with_decimal_points(batch, client_column) for batch in batches]
    tables = [batch.table for batch in batches]
    if all(other.schema == tables[0].schema for other in tables):
        joined = pa.concat_tables(tables)
    else:  # In JSON Lines both the keys and their types may change along the file.
        names = dict.fromkeys(name for part in tables for name in part.column_names)
        complete = [batch.with_columns(names) for batch in batches]
        every = ([cell for b in complete for cell in b.column(name).to_pylist()] for name in names)
        joined = pa.table(dict(zip(names, map(from_objects, every))))
    rows = np.concatenate([batch.rows for batch in batches])
    return Batch(joined.combine_chunks(), rows)


def _with_decimal_points(batch: Batch, client_column: str | None) -> Batch:
    """A client's few rows may not show what `1,234` means, as the whole file does."""
    columns, names = list(map(plain, batch.table.columns)), batch.table.column_names
    for position, (name, column) in enumerate(zip(names, columns)):
        if not is_text(column) or name_key(name) == name_key(client_column or ""):
            continue
        if not numerals.has_doubtful(column):
            continue
        parsed = cells.respell(column, batch, name)
        if 2 * parsed.unreadable.sum() < len(column):
            batch.refuse(parsed.ambiguous, cells.mark_complaint(batch), name)
        marked = pc.match_substring_regex(column, "[.,]")
        columns[position] = pc.if_else(marked, pc.coalesce(parsed.text, column), column)
    table = pa.Table.from_arrays(columns, schema=batch.table.schema)
    return dataclasses.replace(batch, table=table)


def _deal(
    whole: Batch, plan: Plan, extension: str, random: np.random.Generator
) -> tuple[list[str], np.ndarray]:
    """Returns the clients' IDs, and each row's position among those."""
    if plan.client_column is not None:
        encoded = client_ids(whole, plan.client_column).dictionary_encode()
        ids, owners = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
        for number, client_id in enumerate(ids):
            if not _is_file_name(client_id + extension):
                raise Fault(
                    "the ID cannot be a file's name. Change it, or serve the file as it is with "
                    "`fedexec worker --client-column`.",
                    row=int(whole.rows[(owners == number).argmax()]),
                    column=plan.client_column,
                    detail=f"The cell holds {quote(client_id)}.",
                )
        return ids, owners
    clients, count = plan.clients or 0, len(whole.rows)
    if count < clients:
        raise ArgumentError(f"{count} rows are too few for {clients} clients. Lower --clients.")
    if plan.label is None or plan.alpha is None:
        return _numbered("client", clients), random.permutation(count) % clients
    with whole.about(plan.label):
        names = pc.utf8_trim_whitespace(to_text(whole.column(plan.label))).fill_null("")
    labels = names.dictionary_encode().indices.to_numpy()
    return _numbered("client", clients), _with_label_skew(labels, clients, plan.alpha, random)


def _is_file_name(name: str) -> bool:
    fits = len(os.fsencode(name)) <= _LONGEST_NAME_BYTES
    return fits and "/" not in name and "\0" not in name and not is_stray(name)


def _numbered(kind: str, count: int) -> list[str]:
    return [f"{kind}-{number:0{len(str(count))}}" for number in range(1, count + 1)]


def _with_label_skew(
    labels: np.ndarray, clients: int, alpha: float, random: np.random.Generator
) -> np.ndarray:
    """Draws the clients' shares of each label from a symmetric Dirichlet distribution."""
    owners = np.empty(len(labels), np.int64)
    for rows in _rows_by_owner(labels):
        counts = random.multinomial(len(rows), random.dirichlet(np.full(clients, alpha)))
        owners[rows] = random.permutation(np.repeat(np.arange(clients), counts))
    # A client without rows could not train, so each takes one from the largest.
    sizes = np.bincount(owners, minlength=clients)
    held = _rows_by_owner(owners)
    for empty in np.flatnonzero(sizes == 0):
        largest = sizes.argmax()
        sizes[largest] -= 1
        owners[held[largest][sizes[largest]]] = empty
    return owners


def _rows_by_owner(owners: np.ndarray) -> list[np.ndarray]:
    """For each number from 0, the positions that have it, in order."""
    return np.split(owners.argsort(kind="stable"), np.bincount(owners).cumsum()[:-1])


def _writer_for(path: Path, options: DataOptions) -> tuple[str, Callable[[pa.Table, Path], None]]:
    """The extension and the function for the rows of a table."""
    if path.is_dir():
        reader = PartsFolder(path.resolve(), path.resolve(), options).reader
    else:
        reader = formats.reader_for(path, formats.DELIMITED)
    if reader in formats.GRIDS:
        return ".csv", _write_csv
    return (".npz", _write_npz) if reader == "npz" else (".parquet", _write_parquet)


def _write_csv(table: pa.Table, path: Path) -> None:
    # Arrow's writer would put every cell in quotes, the numbers too.
    with open(path, "x", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(table.column_names)
        writer.writerows(zip(*(column.to_pylist() for column in table.columns)))


def _write_npz(table: pa.Table, path: Path) -> None:
    # np.savez would take an array named "file" for its own argument.
    with zipfile.ZipFile(path, "x") as archive:
        for name, column in zip(table.column_names, table.columns):
            nested = shapes.unnest(plain(column))
            values = nested.values.to_numpy(zero_copy_only=False)
            if is_text(nested.values) or is_bytes(nested.values):
                values = values.astype(str if is_text(nested.values) else bytes)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values.reshape(len(column), *nested.shapes[0]), allow_pickle=False)


def _write_parquet(table: pa.Table, path: Path) -> None:
    with open(path, "xb") as file:
        parquet.write_table(table.replace_schema_metadata(), file)
