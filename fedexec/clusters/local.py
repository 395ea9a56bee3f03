"""Worker processes on this machine."""

from __future__ import annotations

import dataclasses
import difflib
import numbers
import os
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Union

from fedexec.clusters.local_worker import LocalWorker
from fedexec.display import html_table, release_outputs
from fedexec.errors import ArgumentError
from fedexec.limits import Limits
from fedexec.transport.addresses import ClusterAddress
from fedexec.worker.options import WorkerOptions

_Path = Union[str, os.PathLike]
# A Unix socket's path ends at 107 bytes, and gRPC reads it as a URI.
_FIT_FOR_SOCKETS = re.compile(r"[\w./-]{1,70}", re.ASCII)
_NETWORK_OPTIONS = ("host", "port", "insecure", "join")


class LocalCluster:
    """Starts real worker processes, and returns once they are listening.

    They listen on Unix sockets in a private folder. They end on `close`, when nothing refers to
    the cluster any more, or when this process dies. What they print is printed here too.

    Args:
        data: A list of paths, one for each worker; or one path that all of them share.
        workers: How many to start, unless `data` is a list. The default is one.
        **worker_options: The flags of `fedexec worker`, as in `threads=2`.

    Attributes:
        workers: The processes, each with `pid`, `log_path` and `restart()`.

    Raises:
        ArgumentError: If an option is wrong, or a worker cannot use its data.
    """

    def __init__(
        self,
        data: _Path | Sequence[_Path] | None = None,
        *,
        workers: int | None = None,
        **worker_options: Any,
    ) -> None:
        release_outputs(LocalCluster)
        paths = _paths(data, workers)
        settings = _settings(worker_options)
        settings.setdefault("share_errors", True)
        settings.setdefault("threads", -(-len(os.sched_getaffinity(0)) // len(paths)))
        one_source = isinstance(data, (str, os.PathLike)) or (data is None and "loader" in settings)
        if len(paths) > 1 and one_source:
            settings.setdefault("shared", True)
        if "name" in settings and len(paths) > 1:
            raise ArgumentError(
                "Workers cannot share a name. Leave it out: each is named after its data."
            )
        fit = _FIT_FOR_SOCKETS.fullmatch(tempfile.gettempdir())
        folder = Path(tempfile.mkdtemp(prefix="fedexec-", dir=None if fit else "/tmp"))
        self.workers: list[LocalWorker] = []
        closed = threading.Event()
        relay = threading.Thread(
            target=_relay, args=(self.workers, closed), name="fedexec-output", daemon=True
        )
        relay.start()
        self._finalizer = weakref.finalize(
            self, _end, self.workers, folder, closed, relay, os.getpid()
        )
        try:
            for index, (path, name) in enumerate(zip(paths, _names(paths))):
                own = {**settings, "data": path, "host": f"unix:{folder}/{index}.sock"}
                if (
                    "state_dir" in own
                    and data is not None
                    and not (one_source or own.get("shared"))
                ):
                    # Two sites may each have a client of the same name.
                    own["state_dir"] = os.path.join(own["state_dir"], name)
                options = WorkerOptions(**own)
                self.workers.append(
                    LocalWorker(options.name or name, options, folder / f"{index}.log")
                )
            for worker in self.workers:
                worker._wait_until_ready()
        except BaseException:
            self.close()
            raise

    @property
    def addresses(self) -> list[str]:
        """What to pass to `connect`. The federation then keeps this cluster alive."""
        return [ClusterAddress(worker.address, self) for worker in self.workers]

    def close(self) -> None:
        """Ends the workers, and removes their sockets and logs."""
        self._finalizer()

    def __enter__(self) -> LocalCluster:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LocalCluster {self.workers}>"

    def _repr_html_(self) -> str:
        rows = [(w.name, w.pid, w._state, w._options.data or "") for w in self.workers]
        return html_table(("worker", "pid", "state", "data"), rows)

    def _relay_output(self) -> None:
        for worker in self.workers:
            worker._relay_output()


def _paths(data: Any, workers: int | None) -> list[str | None]:
    if workers is not None and not (_is_whole(workers) and 1 <= workers <= Limits.workers):
        raise ArgumentError(
            f"workers must be a whole number from 1 to {Limits.workers}, not {workers!r}."
        )
    if data is None:
        return [None] * (workers or 1)
    try:
        single = isinstance(data, (str, os.PathLike))
        paths = [os.path.abspath(path) for path in ([data] * (workers or 1) if single else data)]
    except TypeError:
        raise ArgumentError(
            f"data must be a path or a list of paths, not {data!r}. For a number of workers, write "
            "LocalCluster(workers=2)."
        ) from None
    if not paths or workers not in (None, len(paths)):
        raise ArgumentError(f"A list of data needs one path for each worker, but has {len(paths)}.")
    for path in paths:
        if not os.path.exists(path):
            raise ArgumentError(f"There is no data at {path!r}. Check the path.")
    return list(paths)


def _is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _names(paths: Sequence[str | None]) -> list[str]:
    stems = [Path(path).stem if path else "worker" for path in paths]
    stems = [stem if stem and stem.isprintable() else "worker" for stem in stems]
    if len(set(stems)) == len(stems) and paths[0]:
        return stems
    return [f"{stem}-{index}" for index, stem in enumerate(stems)]


def _settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Takes the forms that come naturally in Python: paths, lists, a mapping of limits."""
    fields = {field.name: field for field in dataclasses.fields(WorkerOptions)}
    settings = {}
    for name, value in given.items():
        if name in _NETWORK_OPTIONS:
            raise ArgumentError(f"A LocalCluster listens on Unix sockets, so it takes no {name}.")
        if name not in fields:
            close = difflib.get_close_matches(name, fields, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "See: fedexec worker --help."
            raise ArgumentError(f"Workers have no option {name!r}. {hint}")
        default = fields[name].default
        if value is None:
            continue
        if isinstance(value, Mapping):
            value = [f"{key}={number}" for key, number in value.items()]
        several = [str(part) for part in (value if isinstance(value, (list, tuple)) else [value])]
        if isinstance(default, tuple):
            settings[name] = several
        elif isinstance(default, bool) or "type" in fields[name].metadata:
            kind = fields[name].metadata.get("type", bool)
            if not (_is_whole(value) if kind is int else isinstance(value, kind)):
                raise ArgumentError(f"{name} must be of type {kind.__name__}, not {value!r}.")
            settings[name] = kind(value)
        else:
            settings[name] = ",".join(several)
    return settings


def _relay(workers: Sequence[LocalWorker], closed: threading.Event) -> None:
    while not closed.wait(0.1):
        for worker in workers:
            worker._relay_output()


def _end(
    workers: Sequence[LocalWorker],
    folder: Path,
    closed: threading.Event,
    relay: threading.Thread,
    owner: int,
) -> None:
    if os.getpid() != owner:  # A forked child is exiting.
        return
    closed.set()
    for worker in workers:
        worker._kill()
    if relay is not threading.current_thread():
        relay.join(5)
        for worker in workers:
            worker._relay_output()
    shutil.rmtree(folder, ignore_errors=True)
