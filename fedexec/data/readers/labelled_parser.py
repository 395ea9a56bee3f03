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

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyreadstat

from fedexec.data.batches import LABELS, Header
from fedexec.data.convert.levels import level_key
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, check_limit, describe, reading
from fedexec.data.readers import formats
from fedexec.data.readers.apart import REFUSED
from fedexec.data.readers.formats import as_text, require_inside
from fedexec.data.request import Field

_STATA_START, _STATA_END = b"<stata_dta>", b"</stata_dta>"
_TRANSPORT_RECORD_BYTES = 80
_DAY_SECONDS = 86_400
# The months that began after a leap second.
_AFTER_LEAP_SECONDS = (
    "1972-07 1973-01 1974-01 1975-01 1976-01 1977-01 1978-01 1979-01 1980-01 1981-07 1982-07 "
    "1983-07 1985-07 1988-01 1990-01 1991-01 1992-07 1993-07 1994-07 1996-01 1997-07 1999-01 "
    "2006-01 2009-01 2012-07 2015-07 2017-01"
)
_TRANSPORT_MEMBER = re.compile(rb"HEADER RECORD\*{7}MEMB(ER|V8) +HEADER RECORD")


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
    if extension == ".xpt" and _count_members(path) > 1:
        raise Fault("it holds several tables. Export each to a file of its own.")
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
    named = dict(about.variable_to_label)
    if _CALENDARS[extension] is _SAS:
        named = {name: _sas_name(shown) for name, shown in named.items()}
        label_sets = {_sas_name(shown): labels for shown, labels in label_sets.items()}
    schema = [
        pa.field(name, column.type, metadata=_labels(label_sets.get(named.get(name, ""))))
        for name, column in zip(names, columns)
    ]
    return pa.Table.from_arrays(columns, schema=pa.schema(schema))


def _count_members(path: Path) -> int:
    """The library would read the later ones as rows of the first."""
    with open(path, "rb") as file:
        blocks = iter(lambda: file.read(2**14 * _TRANSPORT_RECORD_BYTES), b"")
        return sum(len(_TRANSPORT_MEMBER.findall(block)) for block in blocks)


def _sas_name(format_: str) -> str:
    """A column's format may add a width to the name in the catalogue, as in `$a8.`."""
    return format_.upper().rstrip("0123456789.")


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
    # The library has widened it, so that 99.9 would no longer be spelled so.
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
    "DATE|(WEEK|WORD)DAT[EX]|(DDMMYY|MMDDYY|YYMMDD|YYMM|MMYY|YYQR?)[BCDNPS]?|(B|E|IS|ND)8601DA|"
    "MONYY|YYMON|JULIAN|JULDAY|DAY|DOWNAME|WEEKDAY|(YY)?WEEK[UVW]|MONTH|MONNAME|QTRR?|YEAR|"
    "YYQZ|PDJUL[GI]|XYYMMDD|JDATE(YMDW?|MDW?|MON|QRW|QTR|SEM|SMW|WK|YM)|H(EB)?DATE|MINGUO|"
    "J?NENGO[WT]?|NLDATE[A-Z]*|[A-Z]{3}DF(DD|DE|DN|DWN|MN|MY|WDX|WKX)",
    1,
    "DATETIME|(DATE|MDY)AMPM|DT(DATE|MONYY|WKDATX|WEEK[UVW]|YEAR|YYQC)|"
    "(B|E|IS|ND)8601(D[NTXZ]|LX)|"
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

    if calendar is _STATA and (period := re.match(r"%-?t([whqm])", shown_as or "")):
        return _first_days(column, period[1])
    if calendar is _STATA and is_among("%-?tb.*"):  # Only its own calendar's file has their dates.
        return pc.binary_join_element_wise("business day", column.cast(pa.string()), " ")
    if is_among(calendar.dates):
        days = pc.floor(pc.divide(since_1970(calendar.date_units), calendar.date_units))
        return days.cast(pa.int32()).cast(pa.date32())
    if is_among(calendar.moments):
        factor = 10**6 * _DAY_SECONDS // calendar.moment_units
        micros = pc.round(pc.multiply(since_1970(calendar.moment_units), factor))
        if re.match("%-?tC", shown_as or ""):
            micros = _without_leap_seconds(micros)
        return micros.cast(pa.int64()).cast(pa.timestamp("us"))
    return column


def _first_days(periods: pa.Array, letter: str) -> pa.Array:
    """Stata counts half years, quarters, months and weeks from 1960. A year has 52 weeks."""
    in_a_year = {"h": 2, "q": 4, "m": 12, "w": 52}[letter]
    counts = pc.floor(periods.cast(pa.float64()).fill_null(0)).to_numpy().astype(np.int64)
    years, within = np.divmod(counts, in_a_year)
    months = np.datetime64("1960-01") + 12 * years + within * (12 // in_a_year)
    days = months.astype("datetime64[D]") + 7 * within * (letter == "w")
    return pa.array(days, mask=periods.is_null().to_numpy(zero_copy_only=False))


def _without_leap_seconds(micros: pa.Array) -> pa.Array:
    """Stata's %tC counts them, and no other clock does."""
    midnights = np.array(_AFTER_LEAP_SECONDS.split(), "datetime64[us]").astype(np.int64)
    starts = midnights + 10**6 * np.arange(len(midnights))
    passed = np.searchsorted(starts, micros.to_numpy(zero_copy_only=False), side="right")
    return pc.subtract(micros, pa.array(10.0**6 * passed))


if __name__ == "__main__":
    main()
