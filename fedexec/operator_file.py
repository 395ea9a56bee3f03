"""A file with a site's rules, which its operator may edit while the worker runs."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from fedexec.errors import ArgumentError, PolicyError, facts
from fedexec.validation import Model, explain

T = TypeVar("T")
M = TypeVar("M", bound=Model)


class OperatorFile(Generic[T]):
    """Raises `ArgumentError` if the file is wrong to begin with.

    Args:
        parse: Raises `ValueError`, with what to fix.
        kind: What the operator calls the file.
        closed: What coordinators are told while it is wrong.
    """

    def __init__(self, path: str, parse: Callable[[bytes], T], kind: str, closed: str) -> None:
        self._path = Path(path).absolute()
        self._parse, self._kind, self._closed = parse, kind, closed
        self._latest: tuple[bytes, T] | None = None
        try:
            self.current()
        except PolicyError as error:
            raise ArgumentError(facts(error).detail) from None

    def current(self) -> T:
        """Raises `PolicyError` while the file is wrong or missing: an old one is no fallback."""
        try:
            # The content decides, since an edit need not change the file's time or size.
            content, latest = self._path.read_bytes(), self._latest
            if latest is None or content != latest[0]:
                latest = self._latest = (content, self._parse(content))
            return latest[1]
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            detail = f"Cannot use the {self._kind} {self._path}: {cause}."
            raise PolicyError(self._closed, _detail=detail) from None


def parse_versioned(model: type[M], content: bytes, version: int) -> M:
    """Reads a JSON object, whose "version" is not among the model's keys.

    Raises `ValueError`, with what to fix.
    """
    try:
        given = json.loads(content, object_pairs_hook=once_each)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8: save it in that encoding") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"it is not JSON: {error}") from None
    if not isinstance(given, dict) or "version" not in given:
        raise ValueError(f'it must be an object that begins {{"version": {version}, ...')
    if type(found := given.pop("version")) is not int or found != version:
        raise ValueError(f"its version is {found!r}, and this fedexec reads {version}")
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise ValueError(explain(error, show=json.dumps)) from None


def once_each(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name in members:
            raise ValueError(f"{name!r} stands twice")
        members[name] = value
    return members
