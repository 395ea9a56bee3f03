"""Checks the data options, and picks the source that they describe."""

from __future__ import annotations

from pathlib import Path

from fedexec.data.faults import located
from fedexec.data.options import DataOptions
from fedexec.data.readers import formats
from fedexec.data.readers.grid import given_columns
from fedexec.data.sources.folder import Folder
from fedexec.data.sources.single_file import SingleFile
from fedexec.data.sources.source import Source
from fedexec.errors import ArgumentError


def data_path(options: DataOptions) -> Path | None:
    """The absolute path of `--data`, which keeps its own name if it is a link."""
    if options.data is None:
        return None
    path = Path(options.data).expanduser().absolute()
    if not options.data or not (path.is_dir() or path.is_file()):
        raise ArgumentError(
            f"--data must name a folder or a file, but {str(options.data)!r} is neither."
        )
    return path


def choose_source(options: DataOptions, *, name: str | None, cache_bytes: int) -> Source:
    """Raises `ArgumentError` for bad options, and `DataError` if the clients cannot be listed."""
    path = data_path(options)
    given_columns(options)
    about_text = options.csv_columns is not None or options.csv_missing is not None
    if options.loader is not None:
        if about_text or options.client_column is not None:
            raise ArgumentError(
                "--loader reads its own data, so leave out --client-column, --csv-columns and "
                "--csv-missing."
            )
        from fedexec.data.sources.loader import Loader

        return Loader(options.loader)
    if path is None:
        raise ArgumentError("Say where the data is, with --data or --loader.")
    if path.is_dir():
        if options.client_column is not None:
            raise ArgumentError("--client-column cuts a single file, but --data names a folder.")
        with located(None, path.name):
            return Folder(path.resolve(), options)
    if about_text and formats.reader_for(path, formats.DELIMITED) not in formats.GRIDS:
        raise ArgumentError(
            f"--csv-columns and --csv-missing are for CSV and Excel files, not {path.name!r}."
        )
    if options.client_column is not None:
        from fedexec.data.sources.cut_file import CutFile

        return CutFile(path, options, options.client_column, cache_bytes // 2)
    return SingleFile(path, options, name)
