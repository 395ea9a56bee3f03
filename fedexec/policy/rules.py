"""A site's rules, from a JSON file that is read again whenever it changes."""

from __future__ import annotations

import dataclasses
import json
import re
from typing import Any

from fedexec.errors import PolicyError, facts
from fedexec.operator_file import OperatorFile, check_names, versioned_object

VERSION = 1
STATISTICS = ("describe", "histogram", "glm", "cox", "kaplan_meier", "log_rank", "features")
_CLOSED = "The site's policy file is wrong, so the worker refuses everything until it is fixed."
_FINGERPRINT = re.compile(r"v1-[0-9a-f]{64}")


@dataclasses.dataclass(frozen=True)
class Budget:
    epsilon: float
    delta: float


@dataclasses.dataclass(frozen=True)
class Policy:
    """None stands for a rule that the file leaves out."""

    coordinators: frozenset[str] | None = None
    aggregates_only: bool = False
    min_clients: int | None = None
    approved: frozenset[str] | None = None
    min_secure_workers: int | None = None
    min_people: int | None = None
    statistics: frozenset[str] | None = None
    budget: Budget | None = None

    @classmethod
    def parse(cls, content: bytes) -> Policy:
        """Raises `ValueError`, with what to fix. Nothing is guessed: a guess could open a door."""
        rules = versioned_object(content, VERSION)
        del rules["version"]
        rules.pop("comment", None)
        check_names(rules, [field.name for field in dataclasses.fields(cls)], "rule")
        return cls(**{name: _checked(name, value) for name, value in rules.items()})


def _budget(value: Any) -> Budget:
    has_both = isinstance(value, dict) and value.keys() == {"epsilon", "delta"}
    numbers = has_both and all(type(number) in (int, float) for number in value.values())
    if not (numbers and 0 <= value["epsilon"] <= 1e9 and 0 < value["delta"] < 1):
        raise ValueError(
            'budget must be like {"epsilon": 8, "delta": 1e-6}, with epsilon from 0 to 1e9 and '
            f"delta between 0 and 1, not {json.dumps(value)}"
        )
    return Budget(float(value["epsilon"]), float(value["delta"]))


def _checked(name: str, value: Any) -> Any:
    if name == "budget":
        return _budget(value)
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
        if name == "statistics" and item not in STATISTICS:
            raise ValueError(f"there is no statistic {item!r}: choose from {', '.join(STATISTICS)}")
    return frozenset(value)


class PolicyFile:
    """Raises `ArgumentError` if the file is wrong to begin with. Without a path, nothing is ruled.

    Args:
        knows_callers: Whether coordinators prove who they are.
    """

    def __init__(self, path: str | None, *, knows_callers: bool) -> None:
        self._knows_callers = knows_callers
        self._file = None if path is None else OperatorFile(path, self._parse, "policy", _CLOSED)

    def current(self) -> Policy:
        """Raises `PolicyError` while the file is wrong or missing."""
        return Policy() if self._file is None else self._file.current()

    def _parse(self, content: bytes) -> Policy:
        policy = Policy.parse(content)
        if policy.coordinators is not None and not self._knows_callers:
            raise ValueError("coordinators needs --certs, without which nobody has a name")
        return policy


def refusal(rule: str, reason: str, fingerprint: str | None = None, more: str = "") -> PolicyError:
    suffix = f" The computation's fingerprint is {fingerprint}." if fingerprint else ""
    error = PolicyError(f"The site's rule {rule} refuses this: {reason}.{suffix}{more}")
    facts(error).rule = rule
    return error
