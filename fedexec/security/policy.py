"""A site's rules, from a JSON file that is read again whenever it changes."""

from __future__ import annotations

import dataclasses
import difflib
import json
import re
from pathlib import Path
from typing import Any

from fedexec.errors import ArgumentError, PolicyError

VERSION = 1
_FINGERPRINT = re.compile(r"v1-[0-9a-f]{64}")


@dataclasses.dataclass(frozen=True)
class Policy:
    """None stands for a rule that the file leaves out."""

    coordinators: frozenset[str] | None = None
    aggregates_only: bool = False
    min_clients: int | None = None
    approved: frozenset[str] | None = None
    min_secure_workers: int | None = None

    @classmethod
    def parse(cls, content: bytes) -> Policy:
        """Raises `ValueError`, with what to mend. Nothing is guessed: a guess could open a door."""
        try:
            rules = json.loads(content, object_pairs_hook=_without_repeats)
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ValueError(f"it is not JSON: {error}") from None
        if not isinstance(rules, dict) or "version" not in rules:
            raise ValueError(f'it must be an object that begins {{"version": {VERSION}, ...')
        if type(version := rules.pop("version")) is not int or version != VERSION:
            raise ValueError(f"its version is {version!r}, and this fedexec reads {VERSION}")
        known = [field.name for field in dataclasses.fields(cls)]
        for name in rules:
            if name not in known:
                nearest = difflib.get_close_matches(name, known, n=1) or known
                raise ValueError(f"there is no rule {name!r}: write {' or '.join(nearest)}")
        return cls(**{name: _checked(name, value) for name, value in rules.items()})


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    rules: dict[str, Any] = {}
    for name, value in pairs:
        if name in rules:
            raise ValueError(f"{name!r} stands twice")
        rules[name] = value
    return rules


def _checked(name: str, value: Any) -> Any:
    if name == "aggregates_only":
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be true or false, not {json.dumps(value)}")
        return value
    if name.startswith("min_"):
        if type(value) is not int or value < 1:
            raise ValueError(f"{name} must be a whole number from 1, not {json.dumps(value)}")
        return value
    if not isinstance(value, list) or not all(isinstance(item, str) and item for item in value):
        raise ValueError(f"{name} must be a list of strings, not {json.dumps(value)}")
    for item in value:
        if name == "approved" and not _FINGERPRINT.fullmatch(item):
            raise ValueError(f"{item!r} is not a fingerprint: copy all of it from the refusal")
    return frozenset(value)


class PolicyFile:
    """Raises `ArgumentError` if the file is wrong to begin with. Without a path, nothing is ruled.

    Args:
        knows_callers: Whether coordinators prove who they are.
    """

    def __init__(self, path: str | None, *, knows_callers: bool) -> None:
        self._path = None if path is None else Path(path).absolute()
        self._knows_callers = knows_callers
        self._latest: tuple[bytes | None, Policy] = (None, Policy())
        try:
            self.current()
        except PolicyError as error:
            raise ArgumentError(error._detail) from None

    def current(self) -> Policy:
        """Raises `PolicyError` while the file is wrong or missing: an old policy is no fallback."""
        if self._path is None:
            return self._latest[1]
        try:
            # The content decides, since an edit need not change the file's time or size.
            content, latest = self._path.read_bytes(), self._latest
            if content != latest[0]:
                latest = self._latest = (content, self._parse(content))
            return latest[1]
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise PolicyError(
                "The site's policy file is wrong, so the worker refuses everything until it is "
                "mended.",
                _detail=f"Cannot use the policy {self._path}: {cause}.",
            ) from None

    def _parse(self, content: bytes) -> Policy:
        policy = Policy.parse(content)
        if policy.coordinators is not None and not self._knows_callers:
            raise ValueError("coordinators needs --certs, without which nobody has a name")
        return policy


def refusal(rule: str, reason: str, fingerprint: str | None = None) -> PolicyError:
    suffix = f" The computation's fingerprint is {fingerprint}." if fingerprint else ""
    error = PolicyError(f"The site's rule {rule} refuses this: {reason}.{suffix}")
    error._rule = rule
    return error
