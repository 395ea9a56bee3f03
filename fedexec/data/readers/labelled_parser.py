"""The program that parses one file of Stata, SPSS or SAS for `labelled.py`."""

from __future__ import annotations

import dataclasses
import datetime
import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyreadstat

from fedexec.data.batches import LABELS, Header
from fedexec.data.convert.levels import level_key
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, check_limit, describe, reading
from fedexec.data.readers import formats
from fedexec.data.readers.formats import as_text, require_inside
from fedexec.data.readers.labelled import REFUSED
from fedexec.data.request import Field

_STATA_START, _STATA_END = b"<stata_dta>", b"</stata_dta>"
_TRANSPORT_RECORD_BYTES = 80
_DAY_SECONDS = 86_400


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
    columns = [_as_shown(_column(frame[n], stored_as[n]), shown_as[n], extension) for n in names]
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


class _Calendar(NamedTuple):
    """The formats of dates and of dates with a time, and how many units of each make a day."""

    start: datetime.date
    dates: str
    date_units: int
    moments: str
    moment_units: int


_STATA = _Calendar(datetime.date(1960, 1, 1), "%-?t?d.*", 1, "%-?t[cC].*", 1000 * _DAY_SECONDS)
_SPSS = _Calendar(
    datetime.date(1582, 10, 14),
    "[AEJS]?DATE|MOYR|QYR|WKYR",
    _DAY_SECONDS,
    "DATETIME|YMDHMS",
    _DAY_SECONDS,
)
_SAS = _Calendar(
    datetime.date(1960, 1, 1),
    "DATE|(WEEK|WORD)DAT[EX]|(DDMMYY|MMDDYY|YYMMDD|YYMM|MMYY|YYQR?)[BCDNPS]?|(B|E|IS)8601DA|"
    "MONYY|YYMON|JULIAN|JULDAY|DAY|DOWNAME|WEEKDAY|(YY)?WEEK[UVW]|MONTH|MONNAME|QTRR?|YEAR|"
    "H(EB)?DATE|MINGUO|NENGO|NLDATE[A-Z]*|[A-Z]{3}DF(DD|DE|DN|DWN|MN|MY|WDX|WKX)",
    1,
    "DATETIME|(DATE|MDY)AMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|(B|E|IS)8601(D[NTXZ]|LX)|"
    "NLDATM[A-Z]*|[A-Z]{3}DFDT",
    _DAY_SECONDS,
)
_CALENDARS = {".dta": _STATA, ".sav": _SPSS, ".zsav": _SPSS, ".sas7bdat": _SAS, ".xpt": _SAS}


def _as_shown(column: pa.Array, shown_as: str | None, extension: str) -> pa.Array:
    """Dates or timestamps, if the display format shows them. Otherwise the column itself.

    pyreadstat knows only the commonest formats, and would leave the rest counted from 1960 or 1582.
    """
    calendar = _CALENDARS[extension]
    start = (calendar.start - datetime.date(1970, 1, 1)).days

    def is_among(names: str) -> bool:
        return re.fullmatch(rf"({names})[\d.]*", shown_as or "", re.IGNORECASE) is not None

    def since_1970(units: int) -> pa.Array:
        return pc.add(column.cast(pa.float64()), float(start * units))

    if is_among(calendar.dates):
        days = pc.floor(pc.divide(since_1970(calendar.date_units), calendar.date_units))
        return days.cast(pa.int32()).cast(pa.date32())
    if is_among(calendar.moments):
        factor = 10**6 * _DAY_SECONDS // calendar.moment_units
        micros = pc.round(pc.multiply(since_1970(calendar.moment_units), factor))
        return micros.cast(pa.int64()).cast(pa.timestamp("us"))
    return column
