"""What a statistic asks of a client. Its JSON form is part of the protocol."""

from __future__ import annotations

import json
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedexec.data.request import Share
from fedexec.errors import ArgumentError
from fedexec.site_stats.expressions import Expression, columns_in
from fedexec.validation import Count, Model, Whole, must_be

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
_Levels = Annotated[list[str], Field(min_length=1, max_length=MAX_LEVELS)]
_Kind = Annotated[Literal["number", "date", "boolean"] | _Levels, must_be("a type or its levels")]


class Request(Model):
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
    columns: dict[str, _Kind]
    where: Expression = None
    needs: list[str] = []
    values: list[Expression] = []
    group: str | None = None
    outcome: Expression = None
    event: Expression = None
    offset: Expression = 0
    family: str = "gaussian"
    length: Count = 1
    holdout: Share | None = None
    seed: Whole = 0
    held_out: bool = False

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        optional = [part for part in (self.where, self.outcome, self.event) if part is not None]
        used = {*columns_in([*self.values, self.offset, *optional]), *self.needs}
        has_outcome = (
            self.step not in ("sums", "ranks", "bins", "distinct") or self.event is not None
        )
        sound = (
            self.step in STEPS.get(self.statistic, ())
            and used <= self.columns.keys()
            and (self.group is None or self.group in self.needs)
            and (self.group is None or self.columns[self.group] not in ("number", "date"))
            and (self.outcome is not None or not has_outcome)
            and (self.event is not None or not has_outcome or self.step == "glm")
            and (self.step != "bins" or len(self.values) == 1)
            and self.family in FAMILIES
        )
        if not sound:
            raise ValueError("its parts do not fit together")
        if self.statistic in ("glm", "cox") and len(self.values) > MAX_TERMS:
            raise ArgumentError(f"A model may have {MAX_TERMS} terms, not {len(self.values)}.")
        return self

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
        _check_size(text)
        return cls.received(text, "this request for a statistic", "fedexec.stats")


def _check_size(text: str | bytes) -> None:
    if len(text) > MAX_REQUEST_BYTES:
        raise ArgumentError(
            f"A request for a statistic may take {MAX_REQUEST_BYTES:,} bytes. Use fewer columns."
        )
