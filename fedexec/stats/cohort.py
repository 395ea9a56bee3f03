"""`Cohort`, through which a researcher asks for statistics."""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from fedexec.errors import ArgumentError
from fedexec.privacy.settings import Privacy
from fedexec.site_stats.expressions import Expression
from fedexec.stats import description, parsing, survival
from fedexec.stats.columns import settle
from fedexec.stats.features import Features
from fedexec.stats.fit import Fit
from fedexec.stats.models import fit_cox, fit_glm
from fedexec.stats.notes import label
from fedexec.stats.query import Query


class Cohort:
    """Some clients' rows, which stay where they are.

    Its methods block, and run on the current federation. Wherever one takes a number's column, an
    expression will do, and a row is left out if its value is missing. A result shows below itself
    what a site with `min_people` withheld or grouped.

    Args:
        clients: Their IDs.
        columns: From a name to `float`, `bool`, `datetime.date` or a list of levels. By default,
            the columns that the clients' sites share.
        where: A condition on the rows, as "age >= 18 and stage in ['II', 'III']".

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
    ) -> None:
        is_list = isinstance(clients, Iterable) and not isinstance(clients, str)
        self._clients = list(clients) if is_list else []
        if not self._clients or not all(isinstance(client, str) for client in self._clients):
            raise ArgumentError("clients must be a list of IDs, such as federation.client_ids.")
        ((commonest, count),) = collections.Counter(self._clients).most_common(1)
        if count > 1:
            raise ArgumentError(f"clients lists {commonest!r} twice.")
        self._kinds = settle(self._clients, columns)
        self._where_text, self._where = where, None
        if where is not None:
            self._where = parsing.as_condition(parsing.parse(where, self._kinds, "where"), "where")

    def subset(self, where: str) -> Cohort:
        """The rows that also meet a condition. An approval of this cohort covers them."""
        more = parsing.as_condition(parsing.parse(where, self._kinds, "where"), "where")
        narrower = copy.copy(self)
        narrower._where_text, narrower._where = where, more
        if self._where is not None:
            narrower._where_text = f"({self._where_text}) and ({where})"
            narrower._where = ["and", self._where, more]
        return narrower

    def describe(self, by: str | None = None) -> pd.DataFrame:
        """A row for each column, and one such as `sex=female` for each level, with its share.

        Quartiles are pandas', unless a site groups values.

        Args:
            by: A category or "client", which adds an outer level to the columns.
        """
        return self._query("describe").answer(description.describe, by)

    def histogram(
        self, column: str, bins: Iterable[Any], *, privacy: Privacy | None = None
    ) -> pd.Series:
        """Counts by interval. `bins` are the edges, and the last bin includes its upper one.

        The edges for a date are dates, and those for the days between two may be timedeltas.

        Args:
            privacy: Has each site clip every person's counts and add noise. The counts are then
                estimates: floats, divided by the sampling rate, which may be negative.
        """
        value = parsing.parse(column, self._kinds, "column")
        return description.histogram(self._query("histogram"), column, value, bins, privacy)

    def glm(self, formula: str, family: str = "gaussian") -> Fit:
        """Fits a "gaussian", "binomial" or "poisson" model, such as "ill ~ age * sex".

        As in `cox`, errors are clustered by person if anybody has several rows.
        """
        return self._query("glm").answer(fit_glm, formula, family)

    def cox(self, formula: str, *, duration: str, event: str, strata: str | None = None) -> Fit:
        """Fits proportional hazards, with Efron's ties.

        Args:
            formula: A right-hand side, such as "age + sex".
            strata: A category or "client", each of whose levels has a baseline hazard of its own.
                Except with "client", the sites share sums for each time of an event. A site with
                `min_people` shares none, and has a baseline of its own.
        """
        return self._followed("cox", duration, event).answer(fit_cox, formula, strata)

    def kaplan_meier(
        self,
        duration: str,
        event: str,
        *,
        by: str | None = None,
        times: Iterable[Any] | None = None,
    ) -> pd.DataFrame:
        """By time: `at_risk`, `events`, `survival`, and its 95% interval. `.plot()` draws it.

        Args:
            by: A category or "client", which adds an outer level to the index.
            times: Where to read the curve. `events` are then those since the time before.
        """
        query = self._followed("kaplan_meier", duration, event)
        return query.answer(survival.kaplan_meier, by, times)

    def log_rank(
        self, duration: str, event: str, *, by: str, strata: str | None = None
    ) -> survival.LogRank:
        """Tests whether the levels of a category, or the clients, differ in survival.

        Args:
            strata: A category or "client", within whose levels people are compared. With "client"
                no time leaves a site, and the test is exact under `min_people` too.
        """
        return self._followed("log_rank", duration, event).answer(survival.log_rank, by, strata)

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
        return label(f"<Cohort of {len(self._clients)} clients{where}: {', '.join(self._kinds)}>")

    def _asks_for(self) -> tuple[dict[str, Any], Expression]:
        """For `Federation.propose`."""
        kinds = {n: list(map(str, k)) if isinstance(k, list) else k for n, k in self._kinds.items()}
        return kinds, self._where

    def _query(self, statistic: str) -> Query:
        return Query(statistic, self._clients, self._kinds, self._where)

    def _followed(self, statistic: str, duration: str, event: str) -> Query:
        length = parsing.parse(duration, self._kinds, "duration")
        if length.kind in ("date", "boolean"):
            raise ArgumentError(
                f"duration must be a length of time, but {label(duration)} is a {length.kind}. For "
                'the days between two dates, write "last_seen - enrolled".'
            )
        ended = parsing.as_number(parsing.parse(event, self._kinds, "event"), "event")
        outcome = parsing.as_number(length, "duration")
        return self._query(statistic).about(outcome=outcome, event=ended)
