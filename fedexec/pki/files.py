"""Writes the folders of members and authorities."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from fedexec import atomic_files
from fedexec.errors import ArgumentError
from fedexec.pki.certificates import KEY_FILE

AUTHORITY_KEY_FILE = "ca-key.pem"


def check_new(folder: Path, *names: str) -> None:
    for name in (AUTHORITY_KEY_FILE, KEY_FILE, *names):
        if os.path.lexists(folder / name):
            raise ArgumentError(
                f"{folder / name} exists, and keys are never overwritten. Choose a new folder."
            )


def write_new(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes all the files or none, and never beside another key."""
    check_new(folder, *files)
    written = []
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, content in files.items():
            mode = 0o600 if name in (AUTHORITY_KEY_FILE, KEY_FILE) else 0o644
            descriptor = os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            written.append(folder / name)
            with open(descriptor, "wb") as file:
                file.write(content)
    except OSError as error:
        for path in written:
            path.unlink()
        raise ArgumentError(f"Cannot write to {folder}: {error.strerror}.") from None


def replace(folder: Path, files: Mapping[str, bytes]) -> None:
    """For files that are no secret. A running member sees each of them whole."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, content in files.items():
            with atomic_files.replacing(folder / name) as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(content)
    except OSError as error:
        raise ArgumentError(f"Cannot write to {folder}: {error.strerror}.") from None


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
