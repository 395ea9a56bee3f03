"""What a statistic asks of a client. Its JSON form is part of the protocol."""

from __future__ import annotations

import json
import math
from typing import Annotated, Literal, Self

from pydantic import Field, Strict, model_validator

from fedexec.data.request import Share, TableName
from fedexec.errors import ArgumentError
from fedexec.site_stats.expressions import CLIENT, Expression, columns_in, is_condition, is_filled
from fedexec.validation import Count, Model, Whole, must_be

STATISTIC_SERVICE = "data/statistic/1"
FEATURES_SERVICE = "data/features/1"

FAMILIES = ("gaussian", "binomial", "poisson")
MAX_REQUEST_BYTES = 2**20
MAX_TERMS = 500
MAX_LEVELS = 1000
MAX_CURVES = 10**6

_OF_MODELS = (
    *("distinct", "sums", "scores", "versions"),
    *("own_pairs", "event_times", "event_scores", "shared_pairs"),
)
# The steps that each of `Cohort`'s methods may ask for.
STEPS = {
    "describe": ("sums", "ranks"),
    "histogram": ("bins",),
    "glm": (*_OF_MODELS, "glm", "laplace", "responses"),
    "cox": (*_OF_MODELS, "own_cox", "risk_sets", "shared_scores", "at_times"),
    "kaplan_meier": ("event_times", "at_times", "carried"),
    "log_rank": ("event_times", "at_times", "own_log_rank"),
    "features": ("sums",),
}
MODELS, OVER_TIME = ("glm", "cox"), ("cox", "kaplan_meier", "log_rank")
# The steps in which the sites have their times of events in common.
BY_TIME = (
    *("event_times", "at_times", "carried"),
    *("risk_sets", "shared_scores", "event_scores", "shared_pairs"),
)
_IN_GROUPS = ("describe", "kaplan_meier", "log_rank")
WEIGHTED = ("describe", "kaplan_meier", *MODELS)
# The fields that may change from one step of a question to the next.
_OF_THE_STEP = (
    *("step", "design", "length", "times", "clients", "robust", "clustered", "trend"),
    "goes_on",
)
_Levels = Annotated[list[str], Field(min_length=1, max_length=MAX_LEVELS)]
_Kind = Annotated[Literal["number", "date", "boolean"] | _Levels, must_be("a type or its levels")]
# Factors, by their positions. With a level, a factor stands for whether it has that level.
Product = list[Annotated[tuple[int, float | None], Strict(False)]]


class Factor(Model):
    """Of a `category`, only the level that a row has is used."""

    value: Expression
    category: bool = False


class Request(Model):
    """One step of a question. Raises `ArgumentError` if it is malformed or past a limit.

    Every step states the whole question, so that a site withholds the same people from each.

    Attributes:
        table: None is the site's only one.
        goes_on: Whether it follows another step, and so wants the rows that a query gave that one.
        columns: For each column that is read: "number", "date", "boolean", or its levels.
        factors: What is summed up, or what a model's terms are made of.
        terms: A model's, each as the positions of the factors that it multiplies.
        group: A category or a condition, by whose levels the rows are divided.
        each_client: Whether they are divided by client instead.
        strata: Others, within whose levels times are compared.
        by_client: Whether times are compared only within each client.
        outcome: A model's response, a duration, or the label of features.
        event: Whether a duration ended in the event.
        entry: The time after which a row is at risk.
        weights: What each row counts for. One of weight 0 is left out.
        random: Whether each client has a random intercept.
        held_out: Which side of `holdout` is read, if there is one.
        design: What each of a model's coefficients multiplies.
        length: How many bins, times, slots or parts of a range there are.
        times: How many times there are, in a step whose `length` is of its slots.
        clients: How many there are, if each must know its place among them. Each then has only its
            part of the step's parameters, after that place and the place of that part.
        robust: Whether a model's errors come from its residuals, for which more leaves a site.
        clustered: Whether those are added up by person first.
        trend: Whether Cox's terms are also multiplied by the share who have had the event by then:
            at the site itself, or as a table at the end of the parameters gives it.
    """

    statistic: str
    step: str
    columns: dict[str, _Kind]
    table: TableName = None
    where: Expression = None
    factors: list[Factor] = []
    terms: list[list[int]] = []
    group: Expression = None
    each_client: bool = False
    strata: list[Expression] = []
    by_client: bool = False
    outcome: Expression = None
    event: Expression = None
    entry: Expression = None
    weights: Expression = None
    offset: Expression = 0
    family: str = "gaussian"
    random: bool = False
    holdout: Share | None = None
    seed: Whole = 0
    held_out: bool = False
    design: list[Product] = []
    length: Count = 1
    times: Count = 1
    clients: Count = 1
    robust: bool = False
    clustered: bool = False
    trend: Literal["own", "shared"] | None = None
    goes_on: bool = False

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        statistic, is_model = self.statistic, self.statistic in MODELS
        if max(len(self.design), len(self.terms)) > MAX_TERMS:
            most = max(len(self.design), len(self.terms))
            raise ArgumentError(f"A model may have {MAX_TERMS} terms, not {most}.")
        used = set(columns_in(self.trees))
        sound = (
            self.step in STEPS.get(statistic, ())
            and used <= {CLIENT, *self.columns}
            and CLIENT not in self.columns
            and all(map(self.levels, self._dividers))
            and (self.group is not None) + self.each_client <= (statistic in _IN_GROUPS)
            and (self.clients == 1 or self.tells_clients or self.step == "versions")
            and (self.weights is None or statistic in WEIGHTED)
            and (self.entry is None or statistic in OVER_TIME)
            and (self.trend is None or statistic == "cox")
            and (self.random or self.step != "laplace")
            and (not self.random or self.step != "own_pairs")
            and None not in [self.offset, *(factor.value for factor in self.factors)]
            and (not self.random or statistic == "glm")
            and (self.step not in ("own_pairs", "event_scores", "shared_pairs") or self.factors)
            and (not (self.strata or self.by_client) or statistic in ("cox", "log_rank"))
            and (self.event is not None) == (statistic in OVER_TIME)
            and (self.outcome is not None or statistic not in (*MODELS, *OVER_TIME))
            and (not self.by_client or self.step not in BY_TIME)
            and (self.step not in ("scores", "shared_scores") or (self.robust and self.design))
            and (statistic != "histogram" or len(self.factors) == 1)
            and (self._is_sound_model() if is_model else not self.terms and not self.design)
            and (is_model or all(self.levels(f.value) for f in self.factors if f.category))
            and (self.offset == 0 or statistic == "glm")
            and self.family in FAMILIES
        )
        if not sound:
            raise ValueError("its parts do not fit together")
        if self.groups * self.layers > MAX_CURVES:
            raise ArgumentError(f"Groups times strata may be {MAX_CURVES:,} at most. Use fewer.")
        return self

    def _is_sound_model(self) -> bool:
        """A site checks the terms, so the design may hold nothing that they do not."""
        categories = {index for index, factor in enumerate(self.factors) if factor.category}
        terms = [set(), *map(set, self.terms)]

        def belongs(product: Product) -> bool:
            used = {index for index, _ in product}
            return (
                len(used) == len(product)
                and all((level is None) != (index in categories) for index, level in product)
                and any(term - categories <= used <= term for term in terms)
            )

        return set().union(*terms) == set(range(len(self.factors))) and all(
            map(belongs, self.design)
        )

    def levels(self, value: Expression) -> int:
        """How many levels it has, if it is a category or a condition. Otherwise 0."""
        if is_filled(value) and not isinstance(value[2], list) and (known := self.levels(value[3])):
            return max(known, int(value[2]) + 1) if value[2] in range(known + 1) else 0
        is_column = isinstance(value, list) and value[0] == "column"
        kind = self.columns.get(value[1]) if is_column else None
        return len(kind) if isinstance(kind, list) else 2 * is_condition(value, self.columns)

    @property
    def needed(self) -> list[Expression]:
        """A row is left out if the value of one of these is missing."""
        factors = [factor.value for factor in self.factors if self._needs_all]
        trees = [self.outcome, self.event, self.offset, *factors, *self._dividers]
        return [tree for tree in (*trees, self.entry, self.weights) if tree is not None]

    @property
    def _dividers(self) -> list[Expression]:
        return self.strata if self.group is None else [self.group, *self.strata]

    @property
    def trees(self) -> list[Expression]:
        factors = [factor.value for factor in self.factors if not self._needs_all]
        return [*self.needed, *factors, 1 if self.where is None else self.where]

    @property
    def tells_clients(self) -> bool:
        """Whether a figure may be about one client."""
        return self.each_client or CLIENT in columns_in(self.trees)

    @property
    def is_by_time(self) -> bool:
        return self.step in BY_TIME or self.trend == "shared"

    @property
    def _needs_all(self) -> bool:
        return self.statistic not in ("describe", "features")

    @property
    def groups(self) -> int:
        if self.each_client:
            return self.clients
        return 1 if self.group is None else self.levels(self.group)

    @property
    def layers(self) -> int:
        """How many strata there are."""
        return math.prod(map(self.levels, self.strata))

    @property
    def values(self) -> list[Product]:
        """What a step sums up: a model's design, or each number and each level of a category."""
        if self.statistic in MODELS:
            return self.design
        if self.step == "ranks":
            return [[(i, None)] for i, factor in enumerate(self.factors) if not factor.category]
        everyone: list[Product] = [[]] if self.statistic == "describe" else []
        return everyone + [
            [(index, level)]
            for index, factor in enumerate(self.factors)
            for level in (range(self.levels(factor.value)) if factor.category else [None])
        ]

    @property
    def question(self) -> str:
        """As JSON, all that is the same in each of its steps."""
        return json.dumps(self.model_dump(exclude={*_OF_THE_STEP}, exclude_defaults=True))

    def in_table(self, name: str | None) -> Request:
        """With the name that the site has for the table that it means."""
        return self if name == self.table else self.model_copy(update={"table": name})

    def to_json(self) -> str:
        """Without the defaults, so that a new field changes no program's fingerprint."""
        text = json.dumps(self.model_dump(exclude_defaults=True))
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
