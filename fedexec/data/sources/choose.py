"""Checks the data options, and picks the source that they describe."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from fedexec.data.data_options import FILE_OPTIONS, ROW, DataOptions, person_column
from fedexec.data.dictionary import LAYOUT, DictionaryFile, is_person_column
from fedexec.data.faults import located
from fedexec.data.readers import formats
from fedexec.data.readers.formats import is_table
from fedexec.data.readers.header import given_columns
from fedexec.data.sources.client_column import CutFile
from fedexec.data.sources.described import DescribedSource
from fedexec.data.sources.files import Folder, SingleFile, data_table
from fedexec.data.sources.people import PeopleSource
from fedexec.data.sources.query import Pins, QuerySource
from fedexec.data.sources.source import Place, Source
from fedexec.errors import ArgumentError

# A file called .xls may be text, so what is for CSV files is for those too.
_APPLIES_TO = {
    "csv_decimal": ((formats.DELIMITED,), "CSV files"),
    "sheet": (("excel",), "workbooks"),
    "image_folders": ((), "folders of images"),
    "encoding": (
        (*formats.GRIDS, "json_records", "labelled"),
        "CSV, JSON, Stata, SPSS and SAS files",
    ),
}


def data_path(options: DataOptions) -> Path | None:
    """The absolute path of `--data`, which keeps its own name if it is a link."""
    if options.data is None:
        return None
    path = Path(options.data)
    if not (path.is_dir() or path.is_file()):
        raise ArgumentError(
            f"--data must name a folder or a file, but {options.data!r} is neither."
        )
    return path


def dictionary_files(options: DataOptions) -> list[DictionaryFile]:
    """Raises `ArgumentError` unless they fit together, and fit the flags."""
    if is_person_column(options.client_column, options.person):
        raise ArgumentError(
            "--person is the --client-column, whose values coordinators see. Cut the file by "
            "another column, or pass --person client."
        )
    root = data_path(options)
    if root and any(Path(p).resolve().is_relative_to(root.resolve()) for p in options.dictionary):
        raise ArgumentError("--dictionary is inside --data, where it would be data. Move it out.")
    files = [DictionaryFile(path, options) for path in options.dictionary]
    if len(files) > 1:
        _check_several(files, options)
    tables = [file.first for file in files]
    if any(table.sql is None for table in tables) and not (root or options.loader):
        raise ArgumentError("--dictionary needs --data, unless its table is a query.")
    if tables and all(table.sql for table in tables):
        unused = () if any(table.images for table in tables) else ("data",)
        for flag in ("loader", *FILE_OPTIONS, *unused):
            if getattr(options, flag):
                raise ArgumentError(f"Each table is a query, so leave out {options.spell(flag)}.")
    return files


def _check_several(files: Sequence[DictionaryFile], options: DataOptions) -> None:
    for flag in LAYOUT:
        if getattr(options, flag):
            raise ArgumentError(
                f"With several tables, {options.spell(flag)} could be for any. Make it the key "
                f'"{flag}" in the dictionaries of those that it is for.'
            )
    names = [file.first.table for file in files]
    has_files = any(file.first.file for file in files)
    root = data_path(options)
    paths = [
        _inside(root.resolve(), f.first.file).resolve() for f in files if root and f.first.file
    ]
    for inner, outer in itertools.permutations(paths, 2):
        if outer in inner.parents:
            raise ArgumentError(
                f"The table in {outer} would include {inner.name}, which is another. Give each "
                "table a file or a folder of its own."
            )
    kinds = {file.first.kind_of_person for file in files}
    for file, name in zip(files, names):
        if name is None or names.count(name) > 1:
            lacks = 'a name of its own, as in "table": "visits"'
        elif has_files and not file.first.is_located:
            lacks = 'a "file", since --data holds other tables too'
        elif len(kinds) > 1 and not person_column(file.first.person):
            lacks = (
                'a "person" like the others\', or one person would count as two. Name a column of '
                "the same IDs in each dictionary"
            )
        else:
            continue
        raise ArgumentError(f"The site has several tables, so {file.path} needs {lacks}.")


def open_source(
    options: DataOptions, file: DictionaryFile | None, name: str | None, cut_bytes: int, pins: Pins
) -> Source:
    """One table. `cut_bytes` is the memory in which to keep it, if it has a client column."""
    if file is None:
        person, stored = options.person, _stored(options, None, name, cut_bytes)
        return stored if person is None or person == ROW else PeopleSource(stored, person)
    if file.first.sql is None:
        stored = _stored(options, file, name, cut_bytes)
    else:
        root = data_path(options)
        place = Place(root.resolve(), root.resolve()) if root and root.is_dir() else None
        if file.first.images and place is None:
            raise ArgumentError(f"{file.path} names images, so --data must be their folder.")
        column, limits = options.client_column, options.limits()
        stored = QuerySource(file.first, column, name or "", place, limits, cut_bytes, pins)
    return DescribedSource(stored, file, options.limits())


def _stored(
    options: DataOptions, file: DictionaryFile | None, name: str | None, cut_bytes: int
) -> Source:
    inner = file.first.file if file else None  # It is read as `--data` itself would be.
    path, root = data_path(options), None
    given_columns(options)
    if options.loader is not None:
        given = [options.spell(option) for option in LAYOUT if getattr(options, option)]
        if given or inner:
            option = given[0] if given else "the dictionary's file"
            raise ArgumentError(f"--loader reads its own data, so leave out {option}.")
        from fedexec.data.sources.loader import Loader

        return Loader(options.loader)
    if path is None:
        raise ArgumentError("Say where the data is, with --data or --loader.")
    if inner is not None:
        path = _inside(root := path.resolve(), inner)
    if path.is_dir() and options.client_column is None and not (inner and is_table(path)):
        with located(None, path.name):
            return Folder(path.resolve(), options, file.names_images if file else lambda: False)
    if path.is_dir() and not is_table(path):
        raise ArgumentError(
            "--client-column cuts a single file or a folder of parts, but "
            f"{repr(inner) if inner else '--data'} names another folder."
        )
    check_file_options(path, options)
    if options.client_column is None:
        return SingleFile(path, options, name, root)
    return CutFile(
        formats.as_text(path.name),
        functools.partial(data_table, path, options, root),
        lambda: [path, *(path.rglob("*") if path.is_dir() else ())],
        options.client_column,
        cut_bytes,
    ).checked()


def _inside(root: Path, inner: str) -> Path:
    path = root / inner.replace("\\", "/")
    if not (root.is_dir() and os.path.exists(path) and formats.is_inside(path, root)):
        raise ArgumentError(
            f"A dictionary's file is {inner!r}, and there is none such inside --data. Give its "
            "path from that folder, which it may not leave, even by a link."
        )
    return path


def check_file_options(path: Path, options: DataOptions) -> None:
    """Refuses the options that a single file's format has no use for."""
    given_columns(options)
    for option in FILE_OPTIONS:
        if not getattr(options, option) or path.is_dir():
            continue
        readers, kinds = _APPLIES_TO.get(option, (formats.GRIDS, "CSV and Excel files"))
        with located(None, path.name):
            if formats.reader_for(path, formats.DELIMITED) not in readers:
                raise ArgumentError(f"{options.spell(option)} is for {kinds}, not {path.name!r}.")
