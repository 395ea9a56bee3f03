"""The program that parses one file of Stata, SPSS or SAS for `labelled.py`."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyreadstat

from fedexec.data.batches import LABELS, Header
from fedexec.data.convert.levels import level_key
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, check_limit, describe, reading
from fedexec.data.readers import formats
from fedexec.data.readers.labelled import REFUSED
from fedexec.data.readers.labelled_dates import as_shown
from fedexec.data.request import Field
from fedexec.data.sources.entries import as_text, require_inside

_STATA_START, _STATA_END = b"<stata_dta>", b"</stata_dta>"
_TRANSPORT_RECORD_BYTES = 80


def main() -> None:
    path, encoding, limit, columns = json.load(sys.stdin)
    fields = None if columns is None else list(map(Field.any, columns))
    try:
        table = _parse(Path(path), DataOptions(data=path, encoding=encoding, limit=limit), fields)
    except Fault as fault:
        print(json.dumps(dataclasses.asdict(fault)))
        sys.exit(REFUSED)
    with pa.ipc.new_stream(sys.stdout.buffer, table.schema) as writer:
        writer.write_table(table)


def _parse(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> pa.Table:
    with reading("a file of Stata, SPSS or SAS"):
        try:
            return _read_table(path, options, fields)
        except (UnicodeError, pyreadstat.ReadstatError) as error:
            if not isinstance(error, UnicodeError) and "encoding" not in str(error):
                raise
            reason = "its text is not in the encoding that was expected. Name it with --encoding."
            raise Fault(reason, detail=describe(error)) from error


def _read_table(path: Path, options: DataOptions, fields: Sequence[Field] | None) -> pa.Table:
    extension = path.suffix.lower()
    load = getattr(pyreadstat, formats.LABELLED[extension])
    _, about = load(str(path), metadataonly=True, encoding=options.encoding)
    names = Header(about.column_names).select(fields)
    row_bytes = sum(max(8, about.variable_storage_width.get(name) or 0) for name in names)
    # Some files do not count their rows, so one more than fits is read to tell.
    most = options.limits().expanded_bytes // max(1, row_bytes) + 1
    what = "the size of the columns, unpacked,"
    check_limit(options.limits(), "expanded_bytes", (about.number_rows or 0) * row_bytes, what)
    # The library makes the file's own missing codes NaN.
    frame, _ = load(
        str(path),
        usecols=names,
        row_limit=min(most, 2**31 - 1),
        encoding=options.encoding,
        disable_datetime_conversion=True,
    )
    check_limit(options.limits(), "expanded_bytes", len(frame) * row_bytes, what)
    if len(frame) < (about.number_rows or 0) or _is_cut_short(path):
        raise ValueError("The file ends too early.")
    label_sets = dict(about.value_labels)
    for catalog in filter(Path.is_file, reversed(formats.catalogs(path))):
        require_inside(catalog, path.parent.resolve(), as_text(catalog.name))
        label_sets.update(pyreadstat.read_sas7bcat(str(catalog), options.encoding)[1].value_labels)
    stored_as, shown_as = about.readstat_variable_types, about.original_variable_types
    columns = [as_shown(_column(frame[n], stored_as[n]), shown_as[n], extension) for n in names]
    schema = [
        pa.field(
            name, column.type, metadata=_labels(label_sets.get(about.variable_to_label.get(name)))
        )
        for name, column in zip(names, columns)
    ]
    return pa.Table.from_arrays(columns, schema=pa.schema(schema))


def _is_cut_short(path: Path) -> bool:
    """The library would not notice lost rows of a transport file, or lost labels of Stata's."""
    size = path.stat().st_size
    with open(path, "rb") as file:
        if file.read(len(_STATA_START)) == _STATA_START:
            file.seek(size - len(_STATA_END))
            return file.read() != _STATA_END
    return path.suffix.lower() == ".xpt" and size % _TRANSPORT_RECORD_BYTES != 0


def _column(values: pd.Series, stored_as: str) -> pa.Array:
    column = pa.array(values, from_pandas=True)
    # Widened, 99.9 would no longer be spelled so.
    is_single = stored_as == "float" and pa.types.is_floating(column.type)
    return column.cast(pa.float32()) if is_single else column


def _labels(labels: Mapping[Any, str] | None) -> dict[bytes, str] | None:
    if not labels:
        return None
    return {LABELS: json.dumps({level_key(str(code)): label for code, label in labels.items()})}
