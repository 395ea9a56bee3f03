"""Which figures a model lets out, and whom they could show."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from fedexec.policy.disclosure import outliers
from fedexec.policy.disclosure.arithmetic import Arithmetic, Number
from fedexec.policy.disclosure.withholding import Cells, Withholding
from fedexec.site_stats import survival
from fedexec.site_stats.request import MAX_TERMS, MODELS, Request
from fedexec.site_stats.rows import Rows

PEOPLE_PER_TERM = 3


class Model:
    """Its `tables` and `checks`, for `Withholding.settle`.

    A log-rank test by client is one too, since like Cox's model it sends nothing about any time.
    """

    def __init__(
        self, request: Request, rows: Rows, withholding: Withholding, arithmetic: Arithmetic
    ) -> None:
        self._request, self._rows = request, dataclasses.replace(rows, columns={})
        self._withholding, self._arithmetic = withholding, arithmetic
        index, everyone = np.arange(len(rows)), arithmetic.everyone
        self._by_term = [term_cells(rows, request, term) for term in request.terms]
        self._divisions = list(filter(np.any, self._by_term))
        self._slopes = [
            Number(functools.reduce(lambda a, b: ["*", a, b], values), groups)
            for term, groups in zip(request.terms, self._by_term)
            if (values := [f.value for i in term if not (f := request.factors[i]).category])
        ]
        # Where a number has a slope in each cell, its sum over that cell's cases leaves.
        self._sloped = [everyone, *(each.groups for each in self._slopes if each.groups.any())]
        # A model is clustered if anybody has several rows, so this site need not wait to be told.
        has_repeats = withholding.count(index) < len(rows)
        self._is_robust = request.statistic in MODELS and (request.robust or has_repeats)

        numbers, weighed = list(self._slopes), [everyone, *self._divisions]
        if request.statistic == "glm":
            numbers += [Number(request.outcome, groups, True) for groups in self._sloped]
            numbers += [Number(request.offset, everyone)]
        numbers = arithmetic.with_parts(numbers, index)
        if request.event is not None:
            numbers += arithmetic.parts_of_time(index)
        numbers += arithmetic.weights(weighed, index)
        if request.weights is not None and request.event is not None:
            weighed += [rows.event.astype(int)]
        elif request.weights is not None:  # A sum over the cases leaves, and one of logarithms.
            weighed += [outliers.unusual(rows.outcome, everyone)]
            if request.family == "gaussian":
                numbers += [Number(["log", request.weights], everyone)]
        self._numbers = numbers
        self.checks = [*arithmetic.checks(numbers, weighed), self._by_terms, self._by_pairs]
        if request.strata or request.by_client or request.entry:
            self.checks.append(self._by_risk_sets)

    def tables(self, index: np.ndarray) -> Iterator[Cells]:
        rows, withholding, least = self._rows, self._withholding, self._withholding.least
        whole = self._arithmetic.everyone[index]
        yield Cells(whole, rows.group[index])
        yield from (Cells(whole, groups[index]) for groups in self._divisions)
        yield from self._arithmetic.tables(self._numbers, index)
        # No total of the events leaves, to set beside other sets'.
        for groups in self._sloped if self._request.event is not None else ():
            ended = rows.event[index].astype(int) - 1
            yield Cells(groups[index], ended, [0], kind=withholding.secret.number("events"))
        if self._is_robust:  # Clustered errors less plain ones are about those with several rows.
            several = pd.Series(rows.people[index]).duplicated(keep=False).to_numpy()
            yield Cells(whole, several - 1, kind=withholding.secret.number("repeats"))
        if self._request.random:  # Each client has a part, and only those of one size blend.
            clients = rows.client[index]
            sizes = withholding.people_in(index, clients)[clients]
            yield Cells(whole, np.where(sizes < least, sizes, least + clients))

    def _by_terms(self, index: np.ndarray) -> tuple[str, np.ndarray]:
        rows, request = self._rows, self._request
        design = [
            [(i, rows.factors[i][row] if request.factors[i].category else None) for i in term]
            for term, groups in zip(request.terms, self._by_term)
            for row in index[np.unique(groups[index], return_index=True)[1]]
        ]
        if len(design) <= 2 * MAX_TERMS:
            kept = rows[self._arithmetic.chosen(index)]
            alone, rank = outliers.by_terms(kept, design, self._withholding.few)
            if self._withholding.count(index) >= PEOPLE_PER_TERM * rank:
                return "stands_out", alone
        return "many_terms", np.ones(len(index), bool)

    def _by_pairs(self, index: np.ndarray) -> tuple[str, np.ndarray]:
        """The information has a sum over the people who are in both of any two cells.

        It is of their predictions, hazards, weights or residuals. Stand-ins for those would not do,
        since the gradients of two steps show the true sum. In a plain linear model it is only a
        count, unless a number of more than two values goes with one of the cells.
        """
        request, summed = self._request, []
        counted = [groups[index] for groups in self._divisions]
        for value, groups, *_ in self._slopes:
            values, own = self._arithmetic.values(value, index), groups[index]
            if np.all((is_top := values == values.max()) | (values == values.min())):
                counted.append(2 * own + is_top)
            else:  # Those who have 0, or the usual value, can be taken out of the sum.
                adding = values != 0, outliers.unusual(values, own) > 0
                tables = (np.where(each, own, -1) for each in adding)
                summed += [cells for cells in tables if np.ptp(cells)]
        is_linear = request.statistic == "glm" and request.family == "gaussian"
        if not is_linear or self._is_robust or request.weights is not None:
            summed, counted = summed + counted, []
        people, least = self._rows.people[index], self._withholding.least
        return "small_group", outliers.by_pairs(summed, counted, people, least)

    def _by_risk_sets(self, index: np.ndarray) -> tuple[str, np.ndarray]:
        """Strata and entries can leave all but a few events alone in their risk sets."""
        count = self._withholding.count(index[survival.compared(self._rows[index], self._request)])
        return "few_outcomes", np.full(len(index), 0 < count < self._withholding.least)


def term_cells(rows: Rows, request: Request, term: Sequence[int]) -> np.ndarray:
    """A number for each row, which stands for its levels of the term's categories."""
    numbers = np.zeros(len(rows), int)
    for index in term:
        if request.factors[index].category:
            levels, names = pd.factorize(rows.factors[index])
            numbers = pd.factorize(numbers * len(names) + levels)[0]
    return numbers
