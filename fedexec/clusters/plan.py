"""Turns a cluster's arguments into a name and options for each of its workers."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from fedexec.errors import ArgumentError
from fedexec.limits import Limits
from fedexec.machine import usable_cores
from fedexec.validation import Count, Model, must_be
from fedexec.worker.worker_options import WorkerOptions

_Path = str | os.PathLike
Data = _Path | Sequence[_Path | None] | None
_NETWORK_OPTIONS = ("host", "port", "insecure", "join")
_MOST = Limits().workers


class _Size(Model):
    workers: (
        Annotated[Count, must_be(f"a whole number from 1 to {_MOST}", lambda n: n <= _MOST)] | None
    )


def plan_workers(
    data: Data, workers: int | None, given: Mapping[str, Any], *, here: bool = True
) -> dict[str, WorkerOptions]:
    """With `here`, the workers will share this machine's files and cores."""
    paths, settings = _paths(data, workers), _settings({**given, "dictionary": None})
    dictionaries = _dictionaries(given.get("dictionary"), len(paths))
    for wanted in filter(None, paths if here else ()):
        if not os.path.exists(wanted):
            raise ArgumentError(f"There is no data at {wanted!r}. Check the path.")
    settings.setdefault("unrestricted", True)
    settings.setdefault("share_errors", True)
    settings.setdefault("share_schema", data is not None or "loader" in settings)
    settings.setdefault("threads", -(-usable_cores() // len(paths)) if here else 1)
    same_queries = bool(dictionaries[0]) and len(set(dictionaries)) == 1
    has_sites = data is not None or any(dictionaries)
    one_source = isinstance(data, (str, os.PathLike)) or (
        data is None and ("loader" in settings or same_queries)
    )
    if len(paths) > 1 and one_source:
        settings.setdefault("shared", True)
    if settings.get("shared") and len(set(dictionaries)) > 1:
        raise ArgumentError("Workers that serve the same data must have the same dictionary.")
    if "name" in settings and len(paths) > 1:
        raise ArgumentError(
            "Workers cannot share a name. Leave it out: each is named after its data."
        )
    planned = {}
    for path, name, dictionary in zip(paths, _names(paths), dictionaries):
        own = WorkerOptions(**{**settings, "data": path, "dictionary": dictionary})
        if own.state_dir is not None and has_sites and not (one_source or own.shared):
            # Two sites may each have a client of the same name.
            own = own.replace(state_dir=os.path.join(own.state_dir, name))
        planned[settings.get("name", name)] = own
    return planned


def _paths(data: Any, workers: int | None) -> list[str | None]:
    workers = _Size(workers=workers).workers
    if data is None:
        return [None] * (workers or 1)
    try:
        single = isinstance(data, (str, os.PathLike))
        paths = [
            None if path is None else os.path.abspath(os.path.expanduser(path))
            for path in ([data] * (workers or 1) if single else data)
        ]
    except TypeError:
        raise ArgumentError(
            f"data must be a path or a list of paths, not {data!r}. For a number of workers, write "
            "workers=2."
        ) from None
    if not paths or workers not in (None, len(paths)):
        raise ArgumentError(f"A list of data needs one path for each worker, but has {len(paths)}.")
    return list(paths)


def _dictionaries(given: Any, workers: int) -> list[tuple[str, ...]]:
    """Those of each worker's tables."""

    def is_list(value: Any) -> bool:
        return isinstance(value, (list, tuple))

    each = list(given) if is_list(given) else [given] * workers
    each = [each] if workers == 1 and len(each) > 1 else each
    each = [own if is_list(own) else [own] * (own is not None) for own in each]
    are_paths = all(isinstance(path, (str, os.PathLike)) and path for own in each for path in own)
    if len(each) != workers or not are_paths:
        raise ArgumentError(
            f"dictionary must be a file's path, or a list with a path, a list of paths or None for "
            f"each of the {workers} workers, not {given!r}."
        )
    return [tuple(os.path.abspath(os.path.expanduser(path)) for path in own) for own in each]


def _names(paths: Sequence[str | None]) -> list[str]:
    stems = [Path(path).stem if path else "worker" for path in paths]
    stems = [stem if stem and stem.isprintable() else "worker" for stem in stems]
    if len(set(stems)) == len(stems) and paths[0]:
        return stems
    return [f"{stem}-{index}" for index, stem in enumerate(stems)]


def _settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Takes the forms that come naturally in Python: paths, lists, a mapping of limits."""
    settings: dict[str, Any] = {}
    for name, value in given.items():
        if name in _NETWORK_OPTIONS:
            raise ArgumentError(
                f"A cluster chooses where its workers listen, so it takes no {name}."
            )
        if name not in WorkerOptions.model_fields:
            settings[name] = value  # For `WorkerOptions` to refuse.
        elif value is not None:
            if isinstance(value, Mapping):
                value = [f"{key}={number}" for key, number in value.items()]
            parts = list(map(str, value if isinstance(value, (list, tuple)) else [value]))
            # Any other list where one value belongs is for `WorkerOptions` to refuse.
            text = ",".join(parts) if name == "csv_columns" or len(parts) == 1 else value
            forms: dict[type, Any] = {tuple: parts, str: text}
            settings[name] = forms.get(WorkerOptions.kind(name), value)
    return settings
