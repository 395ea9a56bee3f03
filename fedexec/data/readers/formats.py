"""Which entries of a folder are data, what they are called, and which reader each calls for."""

from __future__ import annotations

import contextlib
import functools
import gzip
import importlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fedexec.concurrency import cancellation
from fedexec.data.batches import Batch, with_late_columns
from fedexec.data.data_options import DataOptions
from fedexec.data.faults import Fault, Unread
from fedexec.data.request import Field

# A reader is a module of this package with a function `read(path, options, fields)`. It is
# imported when first needed, since some load TensorFlow or an extra.
DELIMITED = "delimited"
GRIDS = (DELIMITED, "excel")
# Those whose rows name their own columns.
KEYED = ("json_records", "tfrecord")

# Stata's, SPSS's and SAS's, each with the function of pyreadstat that reads it.
LABELLED = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}

_COMPRESSIBLE = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt", ".data", ".dat"], DELIMITED),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json_records"),
    **dict.fromkeys([".tfrecord", ".tfrecords", ".tfrec"], "tfrecord"),
}
_READERS = {
    **_COMPRESSIBLE,
    **{f"{extension}.gz": reader for extension, reader in _COMPRESSIBLE.items()},
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "excel"),
    ".npz": "npz",
    **dict.fromkeys(LABELLED, "labelled"),
}
# Spark and pandas put the name of Parquet's own compression beside its extension.
_CODEC = r"\.(snappy|gz|gzip|zstd|lz4|lz4raw|lz4hadoop|br|brotli)"
_PARQUET = re.compile(rf"(?i)(?<=.)({_CODEC}\.parquet|\.parquet\.(snappy|gzip|zstd))$")
_PICTURES = r"\.(png|jpe?g|jpe|jfif|mpo|tiff?|bmp|dib|gif|webp|p[bgpn]m)"
NIFTI, DICOM = "NIfTI", "DICOM"
# Only the first two are read. The others are named in the error.
_OTHER_IMAGES = {
    **dict.fromkeys([".nii", ".nii.gz"], NIFTI),
    **dict.fromkeys([".dcm", ".dcm.gz", ".dicom", ".ima"], DICOM),
    **dict.fromkeys([".mgh", ".mgz"], "FreeSurfer's"),
    **dict.fromkeys([".mnc", ".mnc.gz"], "MINC"),
    **dict.fromkeys([".par", ".rec"], "PAR/REC"),
    **dict.fromkeys([".head", ".brik", ".brik.gz"], "AFNI's"),
    **dict.fromkeys([".gii", ".gii.gz"], "GIFTI"),
    **dict.fromkeys([".nrrd", ".nhdr"], "NRRD"),
    **dict.fromkeys([".mha", ".mhd"], "MetaImage"),
    **dict.fromkeys([".hdr", ".img"], "Analyze or NIfTI"),
    **dict.fromkeys([".svs", ".ndpi", ".mrxs"], "a whole slide's"),
    **dict.fromkeys([".jp2", ".j2k"], "JPEG 2000"),
    **dict.fromkeys([".heic", ".heif", ".avif"], "HEIF"),
}
IMAGE_NAME = rf"(?i)({_PICTURES}|{'|'.join(map(re.escape, _OTHER_IMAGES))})$"
_OTHERS = {
    **_OTHER_IMAGES,
    **dict.fromkeys([".rds", ".rdata", ".rda"], "R's"),
    **dict.fromkeys([".h5", ".hdf5"], "HDF5"),
    **{".feather": "Feather", ".orc": "ORC", ".avro": "Avro", ".pkl": "pickle", ".pdf": "PDF"},
    **{".npy": "NumPy's .npy", ".mat": "MATLAB's", ".edf": "EDF", ".zip": "ZIP"},
}
_SQLITE = "SQLite"
# DICOM's first 128 bytes are free, and may be those of a TIFF. Old files lack them.
_SIGNATURES = {
    DICOM: re.compile(
        rb"(?s).{128}DICM\x02\0|\x02\0\0\0UL\x04\0"
        rb"|\x08\0[\x05\x08\x16]\0(CS|UI|[\x02-\x40]\0\0\0[A-Z1])"
    ),
    NIFTI: re.compile(rb"(?s).{344}n[+i]1\0|.{4}n[+i]2\0\r\n"),
    "HEIF": re.compile(rb"(?s).{4}ftyp(hei[cx]|mif1|avif)"),
    _SQLITE: re.compile(rb"SQLite format 3\0"),
}
# What operating systems, editors, downloads and people leave beside data.
_STRAY = re.compile(
    r"""(\.|~\$).*
    | .*(~|\.(tmp|temp|bak|swp|part|partial|crdownload|lnk|sas7bcat)|:zone\.identifier)
    | (read[-_ ]?me|licen[cs]e|changelog)(\.\w+)? | read[-_ ]?me[-_ .].*\.(md|txt|rst|pdf|docx?)
    | (eh)?thumbs\.db | desktop\.ini | icon\r | _success | __macosx | __pycache__ | @eadir
    | dicomdir | lost\+found | \$recycle\.bin | system\ volume\ information""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_PART = re.compile(r"part[-._]\d|[0-9a-f]{32}-\d|[^=]+=")


def split_extension(name: str) -> tuple[str, str]:
    """Returns a file's name less its extension, and the extension in lower case."""
    if compressed := _PARQUET.search(name):
        return name[: compressed.start()], ".parquet"
    dot = name.rfind(".")
    if name[dot:].lower() == ".gz" and name.rfind(".", 0, dot) > 0:
        dot = name.rfind(".", 0, dot)
    return (name[:dot], name[dot:].lower()) if dot > 0 else (name, "")


def is_known(name: str) -> bool:
    return split_extension(name)[1] in _READERS


def catalogs(path: Path) -> list[Path]:
    """Where SAS may keep a file's labels, the likelier first."""
    if path.suffix.lower() != ".sas7bdat":
        return []
    return [path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")]


def is_image(name: str) -> bool:
    return re.search(IMAGE_NAME, name) is not None


def is_picture(name: str) -> bool:
    return re.search(f"(?i){_PICTURES}$", name) is not None


def is_dicom(path: str) -> bool:
    """Such a file often has no extension. Opens none that is called like a picture or a table."""
    if is_picture(path) or is_known(os.path.basename(path)):
        return False
    return other_format(Path(path)) == DICOM


@contextlib.contextmanager
def unzipped(path: str | Path) -> Iterator[Any]:
    """Opens a file, which may be gzipped whatever it is called."""
    with open(path, "rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file


def other_format(path: Path) -> str | None:
    """The name of a file's format, if that is known, and is neither a table's nor a picture's."""
    if path.is_file():
        with contextlib.suppress(OSError), path.open("rb") as file:
            head = file.read(348)
            if found := [name for name, mark in _SIGNATURES.items() if mark.match(head)]:
                return found[0]
    return _OTHERS.get(split_extension(path.name)[1])


def reader_for(path: Path, default: str | None = None) -> str:
    other = other_format(path)
    reader = None if other else _READERS.get(split_extension(path.name)[1], default)
    if other in (NIFTI, DICOM):
        raise Unread(
            f"it is {other}, and no table. Put images in a folder, as in CLIENT/train/LABEL/1.dcm, "
            "or name them in a table."
        )
    if other == _SQLITE:
        raise Unread(
            'it is an SQLite database. In place of --data, give a --dictionary whose "sql" is a '
            'query, and whose "database" names a variable that holds sqlite:///PATH.'
        )
    if reader is None:
        raise Unread(
            f"fedexec does not read this format{f', which is {other}' if other else ''}. Save it "
            "as .csv, .tsv, .xlsx, .parquet, .jsonl, .npz or .tfrecord, or open it with your own "
            "TensorFlow ops."
        )
    return reader


def read(
    path: Path, reader: str, options: DataOptions, fields: Sequence[Field] | None
) -> Iterator[Batch]:
    """Yields a file's rows, with at least the columns that `fields` need."""
    stored = functools.partial(read_stored, path, reader, options)
    return with_late_columns(stored, fields) if reader in KEYED else stored(fields)


def read_stored(
    path: Path, reader: str, options: DataOptions, fields: Sequence[Field] | None
) -> Iterator[Batch]:
    """The same, but where rows name their own columns, a batch has only those that they name."""
    if not path.is_file() and path.exists():  # Opening a pipe would block for ever.
        raise Fault("it is not a regular file. Put the data itself there.")
    for batch in importlib.import_module(f"{__package__}.{reader}").read(path, options, fields):
        cancellation.current().check()
        yield batch


def is_stray(name: str) -> bool:
    return _STRAY.fullmatch(name) is not None


def list_entries(folder: str | Path) -> dict[str, tuple[str, ...]]:
    """From each name, less its extension, to the entries that have it. Opens no file."""
    entries: dict[str, tuple[str, ...]] = {}
    with os.scandir(folder) as listing:
        for entry in listing:
            if not is_stray(entry.name):
                whole = _is_folder(entry) and not (is_known(entry.name) and is_table(entry.path))
                stem = as_text(entry.name if whole else split_extension(entry.name)[0])
                entries[stem] = (*entries.get(stem, ()), entry.name)
    return entries


def is_table(folder: str | Path) -> bool:
    """Whether a folder is one table in parts, and not a folder of splits or of clients."""
    try:
        names = [name for name in os.listdir(folder) if not is_stray(name)]
    except OSError:
        return False
    names = [name for name in names if name != "metadata.json" and name[0] != "_"]
    if is_known(os.path.basename(folder)):
        return not any(name.partition(".")[0].casefold() in ("train", "test") for name in names)
    return bool(names) and all(map(_PART.match, names))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A loop of links is one client's fault, and shows when it is read.
        return False


def as_text(name: str) -> str:
    """A file's name in a form that can be sent, even if its bytes are not UTF-8."""
    return name if name.isascii() else os.fsencode(name).decode("utf-8", "backslashreplace")


def is_inside(path: str | Path, root: Path) -> bool:
    # With a separator at the end of each, since /data-2 does not lie in /data.
    return os.path.join(os.path.realpath(path), "").startswith(os.path.join(root, ""))


def require_inside(path: str | Path, root: Path, name: str) -> None:
    if not is_inside(path, root):
        raise Fault("it is a link that leads out of --data. Move the data inside.", file=name)
