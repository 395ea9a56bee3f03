"""`Cohort`, through which a researcher asks for statistics."""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from fedexec.data.request import TableName
from fedexec.errors import ArgumentError
from fedexec.privacy.settings import Privacy
from fedexec.site_stats.expressions import CLIENT, Expression
from fedexec.stats import counts, description, models, parsing, survival, table1
from fedexec.stats.columns import settle
from fedexec.stats.features import Features
from fedexec.stats.fit import Fit
from fedexec.stats.notes import label
from fedexec.stats.query import Query
from fedexec.stats.weights import PropensityWeights, weighted
from fedexec.validation import Model

Weights = str | PropensityWeights | None
Strata = str | Sequence[str] | None


class _Options(Model):
    table: TableName
    secure: bool


class Cohort:
    """Some clients' rows, which stay where they are.

    Its methods block, and run on the current federation. Wherever one takes a number's column, an
    expression will do, and a row is left out if its value is missing. A result shows below itself
    what a site with `min_people` withheld or grouped.

    These arguments mean the same in every method:

    - `by` and `strata` take a category, a condition or "client". `strata` may be a list.
    - `weights` is an expression, or a fit's `propensity_weights()`. A row of weight 0 is left out.
    - `entry` is the time after which a row is at risk, on the clock of `duration`.
    - `cov_type` is "nonrobust", "HC0", "HC1" or "cluster", which is by person. By default it is
      "cluster" if anybody has several rows, "HC0" with weights, and otherwise "nonrobust".

    Args:
        clients: Their IDs.
        columns: From a name to `float`, `bool`, `datetime.date` or a list of levels. By default,
            the columns that the clients' sites share.
        where: A condition on the rows, as "age >= 18 and stage in ['II', 'III']".
        table: Which of the sites' tables has the rows. A site's only table needs no name.
        secure: Has the sites mask their sums, so that only the total over three or more is seen.

    Raises:
        ArgumentError: If an argument is wrong.
        DataError: If the sites disagree on a column; from a method, if the cohort is empty or a
            site's data does not fit.
        PolicyError: From a method, if a site's rules refuse it.
        ComputationError: From a model that has no answer, with the reason.
    """

    def __init__(
        self,
        clients: Iterable[str],
        columns: Mapping[str, Any] | None = None,
        *,
        where: str | None = None,
        table: str | None = None,
        secure: bool = False,
    ) -> None:
        is_list = isinstance(clients, Iterable) and not isinstance(clients, str)
        self._clients = list(clients) if is_list else []
        if not self._clients or not all(isinstance(client, str) for client in self._clients):
            raise ArgumentError("clients must be a list of IDs, such as federation.client_ids.")
        ((commonest, count),) = collections.Counter(self._clients).most_common(1)
        if count > 1:
            raise ArgumentError(f"clients lists {commonest!r} twice.")
        options = _Options(table=table, secure=secure)
        self._table, self._secure = options.table, options.secure
        self._kinds = settle(self._clients, columns, self._table)
        if CLIENT in self._kinds:
            raise ArgumentError(f"A column cannot be called {CLIENT}. Pass columns= without it.")
        self._where_text, self._where = where, None
        if where is not None:
            self._where = self._condition(where)

    def subset(self, where: str) -> Cohort:
        """The rows that also meet a condition. An approval of this cohort covers them."""
        more, narrower = self._condition(where), copy.copy(self)
        narrower._where_text, narrower._where = where, more
        if self._where is not None:
            narrower._where_text = f"({self._where_text}) and ({where})"
            narrower._where = ["and", self._where, more]
        return narrower

    def __len__(self) -> int:
        """Its rows. Raises `PolicyError` if a site withholds some."""
        return self._query("describe").answer(counts.length)

    def __bool__(self) -> bool:
        """Or `if cohort:` would ask the sites."""
        return True

    def flow(self, conditions: Sequence[str] | Mapping[str, str]) -> pd.DataFrame:
        """How many rows each condition has `removed`, in order, and how many are `remaining`.

        Args:
            conditions: What a row must meet to stay, as in `where`. A mapping gives them labels.
        """
        return self._query("histogram").answer(counts.flow, conditions)

    def describe(self, by: str | None = None, *, weights: Weights = None) -> pd.DataFrame:
        """A row for each column, and one such as `sex=female` for each level, with its share.

        Quartiles are pandas', unless a site groups values. With weights they are statsmodels', and
        a column `weight` has the sum of those that `count` counts.

        Args:
            by: It adds an outer level to the columns.
        """
        return weighted(self._query("describe"), weights).answer(description.describe, by)

    def table1(self, by: str | None = None, weights: Weights = None) -> pd.DataFrame:
        """A paper's first table, as text: overall and by group, with standardised differences."""
        return weighted(self._query("describe"), weights).answer(table1.table1, by)

    def histogram(
        self, column: str, bins: Iterable[Any], *, privacy: Privacy | None = None
    ) -> pd.Series:
        """Counts by interval. `bins` are the edges, and the last bin includes its upper one.

        The edges for a date are dates, and those for the days between two may be timedeltas.

        Args:
            privacy: Has each site clip every person's counts and add noise. The counts are then
                estimates: floats, divided by the sampling rate, which may be negative.
        """
        query = self._query("histogram")
        value = parsing.parse(column, query.names, "column")
        return counts.histogram(query, column, value, bins, privacy)

    def glm(
        self,
        formula: str,
        family: str = "gaussian",
        *,
        weights: Weights = None,
        cov_type: str | None = None,
        random: str | None = None,
    ) -> Fit:
        """Fits a "gaussian", "binomial" or "poisson" model, such as "ill ~ age * sex".

        Args:
            random: "client" gives each a random intercept, as lme4 does. Weights are then numbers
                of trials, or precisions, and errors are "nonrobust".
        """
        if random is not None and isinstance(weights, PropensityWeights):
            raise ArgumentError(
                "With random=, weights are trials or precisions, and propensity weights would get "
                'wrong errors. Add "+ client" to the formula instead.'
            )
        query = weighted(self._query("glm"), weights)
        return Fit(query.answer(models.fit_glm, formula, family, cov_type, random), weights)

    def cox(
        self,
        formula: str,
        *,
        duration: str,
        event: str,
        strata: Strata = None,
        entry: str | None = None,
        weights: Weights = None,
        cov_type: str | None = None,
    ) -> Fit:
        """Fits proportional hazards, with Efron's ties.

        Args:
            formula: A right-hand side, such as "age + sex".
            strata: Each of their levels has a baseline hazard of its own. Except with "client", the
                sites share sums for each time of an event. A site with `min_people` shares none,
                and has a baseline of its own.
        """
        query = weighted(self._followed("cox", duration, event, entry), weights)
        return Fit(query.answer(models.fit_cox, formula, strata, cov_type), weights)

    def kaplan_meier(
        self,
        duration: str,
        event: str,
        *,
        by: str | None = None,
        times: Iterable[Any] | None = None,
        entry: str | None = None,
        weights: Weights = None,
    ) -> survival.SurvivalCurves:
        """By time: `at_risk`, `events`, `survival`, and its 95% interval. The counts are of rows.

        It also has `.plot()` and `.median_survival()`.

        Args:
            by: It adds an outer level to the index.
            times: Where to read the curve. `events` are then those since the time before.
        """
        query = weighted(self._followed("kaplan_meier", duration, event, entry), weights)
        return query.answer(survival.kaplan_meier, by, times)

    def log_rank(
        self, duration: str, event: str, *, by: str, strata: Strata = None, entry: str | None = None
    ) -> survival.LogRank:
        """Tests whether the levels of a category, or the clients, differ in survival.

        Args:
            strata: People are compared within their levels. With "client" no time leaves a site,
                and the test is exact under `min_people` too.
        """
        query = self._followed("log_rank", duration, event, entry)
        return query.answer(survival.log_rank, by, strata)

    def features(
        self, x: Sequence[str], y: str, *, holdout: float = 0.2, seed: int = 0
    ) -> Features:
        """Makes `train` and `test` for `fedexec.learning`, with each person on one side.

        Numbers are filled in with the training side's mean, and standardised. A category becomes
        one-hot, and all 0 where it is missing; as `y`, it becomes its level's position.
        """
        return Features(self._query("features"), x, y, holdout, seed)

    def __repr__(self) -> str:
        where = "" if self._where_text is None else f" where {self._where_text}"
        where = f" in {self._table}" * (self._table is not None) + where
        return label(f"<Cohort of {len(self._clients)} clients{where}: {', '.join(self._kinds)}>")

    def _asks_for(self) -> tuple[dict[str, Any], Expression, str | None]:
        """For `Federation.propose`."""
        kinds = {n: list(map(str, k)) if isinstance(k, list) else k for n, k in self._kinds.items()}
        return kinds, self._where, self._table

    def _query(self, statistic: str) -> Query:
        return Query(statistic, self._clients, self._kinds, self._where, self._table, self._secure)

    def _condition(self, where: str) -> Expression:
        value = parsing.parse(where, self._query("describe").names, "where")
        return parsing.as_condition(value, "where")

    def _followed(self, statistic: str, duration: str, event: str, entry: str | None) -> Query:
        query = self._query(statistic)

        def length(text: str, what: str) -> Expression:
            value = parsing.parse(text, query.names, what)
            if value.kind in ("date", "boolean"):
                raise ArgumentError(
                    f"{what} must be a length of time, but {label(text)} is a {value.kind}. For "
                    'the days between two dates, write "last_seen - enrolled".'
                )
            return parsing.as_number(value, what)

        outcome = length(duration, "duration")
        ended = parsing.as_number(parsing.parse(event, query.names, "event"), "event")
        late = None if entry is None else length(entry, "entry")
        return query.about(outcome=outcome, event=ended, entry=late)
