"""Where a closed worker keeps its state unless it is told, and how `review` finds that folder."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shlex
from pathlib import Path

import platformdirs

from fedexec.display import printable
from fedexec.errors import ArgumentError
from fedexec.policy.consent.study import Store, Unreadable
from fedexec.worker.worker_options import WorkerOptions


def data_set(options: WorkerOptions) -> str:
    """Names a worker's data, the same from any working folder and on any port.

    Approvals and ledgers are about data. So the worker's own name is part of this only where
    nothing else tells what it reads.
    """
    paths = [options.data] if options.data else () if options.has_data else options.allow_read
    words = sorted(map(os.path.realpath, paths))
    if options.sheet is not None:
        words += ["--sheet", options.sheet]
    if options.loader is not None:
        words += ["--loader", options.loader]
    if _needs_name(options) and options.name:
        words += ["--name", options.name]
    return shlex.join(words)


def with_state(options: WorkerOptions) -> WorkerOptions:
    """Gives a closed worker its state folder, which exists afterwards, and its audit log."""
    if not options.closed:
        return options
    folder = Path(options.state_dir or _default(options))
    audit_log = options.audit_log or folder / "audit.jsonl"
    options = options.replace(state_dir=folder, audit_log=audit_log)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ArgumentError(
            f"Cannot make the state folder {folder}: {error.strerror}. Give a --state-dir that "
            "the worker may write to, and that lasts."
        ) from None
    return options


def find() -> str:
    """The folder of this user's only closed worker. Raises `ArgumentError` for none or several."""
    folders = sorted(path for path in _home().glob("*") if path.is_dir())
    if len(folders) == 1:
        return str(folders[0])
    if not folders:
        raise ArgumentError(
            f"No worker keeps its state in {_home()}. Give the --state-dir that it printed when it "
            "started, or set FEDEXEC_STATE_DIR."
        )
    lines = [
        printable(f"  --state-dir {shlex.quote(str(f))}  # {last_data_set(f) or '?'}", keep="")
        for f in folders
    ]
    raise ArgumentError("\n".join(["There are several workers. Add one of these:", *lines]))


def last_data_set(folder: str | Path) -> str | None:
    with contextlib.suppress(Unreadable):
        return Store(folder).worker_paths().get("data")
    return None


def _home() -> Path:
    return platformdirs.user_state_path("fedexec").absolute()


def _needs_name(options: WorkerOptions) -> bool:
    """Whether no path tells what it reads."""
    return options.loader is not None or (options.has_data and options.data is None)


def _default(options: WorkerOptions) -> Path:
    if _needs_name(options) and options.name is None:
        reader = "--loader" if options.loader else "query"
        raise ArgumentError(
            f"One {reader} may read several sites' data, and each needs its own approvals. Give "
            "this worker a --name, or a --state-dir."
        )
    folder = _folder_of(options)
    is_new = options.data and options.dictionary and options.name and not folder.exists()
    if is_new and (earlier := _folder_of(options.replace(data=None))).exists():
        raise ArgumentError(
            f"With only queries, {options.name!r} kept its approvals and its ledger in {earlier}. "
            "To go on with them, pass that as --state-dir."
        )
    return folder


def _folder_of(options: WorkerOptions) -> Path:
    data = data_set(options)
    label = options.name if _needs_name(options) else Path(shlex.split(data)[0]).stem
    digest = hashlib.sha256(os.fsencode(data)).hexdigest()[:12]
    return _home() / "-".join([*re.findall("[A-Za-z0-9]+", (label or "")[:40]), digest])
