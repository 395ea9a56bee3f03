"""What a statistic asks of a client. Its JSON form is part of the protocol."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from fedexec.errors import ArgumentError
from fedexec.site_stats.expressions import Expression, columns_in

STATISTIC_SERVICE = "data/statistic/1"
FEATURES_SERVICE = "data/features/1"

FAMILIES = ("gaussian", "binomial", "poisson")
MAX_REQUEST_BYTES = 2**20
MAX_TERMS = 500
MAX_LEVELS = 1000

# The steps that each of `Cohort`'s methods may ask for.
STEPS = {
    "describe": ("sums", "ranks"),
    "histogram": ("bins",),
    "glm": ("distinct", "sums", "glm"),
    "cox": ("distinct", "sums", "risk_sets", "own_cox"),
    "kaplan_meier": ("distinct", "at_times", "intervals"),
    "log_rank": ("distinct", "at_times"),
    "features": ("sums",),
}


@dataclasses.dataclass(frozen=True)
class Request:
    """One step of a statistic. Raises `ArgumentError` if it is malformed or past a limit.

    Attributes:
        columns: For each column that is read: "number", "date", "boolean", or its levels.
        needs: The columns without whose value a row is left out.
        values: What is summed up, or a model's terms.
        group: A category or a boolean, by whose levels the rows are divided.
        outcome: A model's response, or a duration.
        event: Whether a duration ended in the event.
        length: How many bins, times or slots there are.
        held_out: Which side of `holdout` is read, if there is one.
    """

    statistic: str
    step: str
    columns: dict[str, Any]
    where: Expression = None
    needs: list[str] = dataclasses.field(default_factory=list)
    values: list[Expression] = dataclasses.field(default_factory=list)
    group: str | None = None
    outcome: Expression = None
    event: Expression = None
    offset: Expression = 0
    family: str = "gaussian"
    length: int = 1
    holdout: float | None = None
    seed: int = 0
    held_out: bool = False

    def __post_init__(self) -> None:
        optional = [part for part in (self.where, self.outcome, self.event) if part is not None]
        used = {*columns_in([*self.values, self.offset, *optional]), *self.needs}
        has_outcome = (
            self.step not in ("sums", "ranks", "bins", "distinct") or self.event is not None
        )
        sound = (
            self.step in STEPS[self.statistic]
            and type(self.needs) is type(self.values) is list
            # A list would be compared row by row, and so choose rows by their position.
            and type(self.held_out) is bool
            and all(map(_is_kind, self.columns.values()))
            and used <= self.columns.keys()
            and (self.group is None or self.columns[self.group] not in ("number", "date"))
            and (self.group is None or self.group in self.needs)
            and (self.outcome is not None or not has_outcome)
            and (self.event is not None or not has_outcome or self.step == "glm")
            and (self.step != "bins" or len(self.values) == 1)
            and self.family in FAMILIES
            and type(self.length) is type(self.seed) is int
            and self.length > 0
            and (self.holdout is None or 0 < self.holdout < 1)
        )
        if not sound:
            raise ArgumentError(_NOT_UNDERSTOOD)
        if self.statistic in ("glm", "cox") and len(self.values) > MAX_TERMS:
            raise ArgumentError(f"A model may have {MAX_TERMS} terms, not {len(self.values)}.")

    @property
    def groups(self) -> int:
        if self.group is None:
            return 1
        return 2 if self.columns[self.group] == "boolean" else len(self.columns[self.group])

    def to_json(self) -> str:
        text = json.dumps(vars(self))
        _check_size(text)
        return text

    @classmethod
    def from_json(cls, text: bytes) -> Request:
        """Checks a request that came from the network."""
        _check_size(text)
        try:
            return cls(**json.loads(text))
        except ArgumentError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise ArgumentError(_NOT_UNDERSTOOD) from None


_NOT_UNDERSTOOD = (
    "The worker does not understand this request for a statistic. Make it with fedexec.stats, "
    "from the worker's version of fedexec."
)


def _is_kind(kind: Any) -> bool:
    if isinstance(kind, list):
        return 0 < len(kind) <= MAX_LEVELS and all(isinstance(level, str) for level in kind)
    return kind in ("number", "date", "boolean")


def _check_size(text: str | bytes) -> None:
    if len(text) > MAX_REQUEST_BYTES:
        raise ArgumentError(
            f"A request for a statistic may take {MAX_REQUEST_BYTES:,} bytes. Use fewer columns."
        )
