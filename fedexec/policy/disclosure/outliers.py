"""Finds the few people on whom a sum over many would rest: by value, by term, or by weight."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from fedexec.site_stats import residuals
from fedexec.site_stats.request import Product, Request
from fedexec.site_stats.rows import Rows, count_people, positions_by

# The share of a sum from which one person stands out, and that from which a few do.
_OF_VALUES, _OF_WEIGHTS = (0.95, 0.999), (0.75, 0.95)
_MOST_LEVERAGE = 0.999
# A row with less than this share of the mean weight is as good as left out.
_SLIGHT = 0.01
# The share of a yes-or-no response's variance that a step must leave. With less, its predictions
# are a cut through the cohort, which no rule has looked at.
_LEAST_DOUBT = 0.01


class Few(NamedTuple):
    """Fewer than `least` people, who have up to `most_rows` each."""

    least: int
    most_rows: int


def unusual(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """1 for a row that lacks the value which half of its group or more have, and otherwise 0."""
    found = np.zeros(len(values), int)
    for own in _parts(groups):
        differs = values[own] != _middle(values[own])
        if 2 * np.count_nonzero(differs) <= len(differs):
            found[own] = differs
    return found


def slight(weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """A mask of the rows that hardly count in their group."""
    totals, sizes = np.bincount(groups, weights)[groups], np.bincount(groups)[groups]
    return weights * sizes < _SLIGHT * totals


def by_value(
    values: np.ndarray,
    groups: np.ndarray,
    people: np.ndarray,
    few: Few,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """A mask of the people who account for nearly all of their group's spread, also by weight."""
    found = []
    for own in _parts(groups):
        distances = np.abs(values[own] / 2 - _middle(values[own]) / 2)
        squares = (distances / (distances.max() or 1)) ** 2
        found += _heaviest(squares, people[own], few, _OF_VALUES)
        if weights is not None:
            found += _heaviest(squares * weights[own], people[own], few, _OF_VALUES)
    return np.isin(people, np.array(found, np.uint64))


def by_weight(weights: np.ndarray, groups: np.ndarray, people: np.ndarray, few: Few) -> np.ndarray:
    """A mask of the people who carry most of their group's weight."""
    found = []
    for own in _parts(groups):
        found += _heaviest(weights[own], people[own], few, _OF_WEIGHTS)
    return np.isin(people, np.array(found, np.uint64))


def by_terms(rows: Rows, design: list[Product], few: Few) -> tuple[np.ndarray, int]:
    """A mask of a few people whom some mix of the terms tells from all others, and the rank."""
    size = len(design)
    centres = sum(chunk.matrix(design).sum(1) for chunk in rows.chunks(size)) / len(rows)

    def centred(some: Rows) -> np.ndarray:
        return some.matrix(design, centres)

    products = sum((x @ x.T for x in map(centred, rows.chunks(size))), np.zeros((size, size)))
    scales = np.sqrt(np.maximum(np.diag(products), 1e-300))
    strengths, directions = np.linalg.eigh(products / np.outer(scales, scales))
    kept = strengths > 1e-11
    whitening = (directions[:, kept] / np.sqrt(strengths[kept])).T / scales

    def scores(some: Rows) -> np.ndarray:
        """Over all the rows, each of these has the length 1, at right angles to the others."""
        return np.vstack([whitening @ centred(some), np.full(len(some), len(rows) ** -0.5)])

    leverage = np.concatenate([(scores(chunk) ** 2).sum(0) for chunk in rows.chunks(size)])
    found = []
    if leverage.max() * few.most_rows * few.least > 1:
        own = pd.Series(leverage).groupby(rows.people).sum().nlargest(8 * few.least)
        shares = [(x := scores(rows[rows.people == person])) @ x.T for person in own.index]
        # Of a few who have a direction to themselves, one has a good part of it.
        for share in itertools.compress(shares, own * few.least > 1):
            alike = np.argsort([-np.vdot(share, other) for other in shares])[: few.least - 1]
            parts, axes = np.linalg.eigh(sum(shares[place] for place in alike))
            if parts[-1] > _MOST_LEVERAGE:
                found += [
                    own.index[p] for p in alike if axes[:, -1] @ shares[p] @ axes[:, -1] > 1e-3
                ]
    return np.isin(rows.people, np.array(found, np.uint64)), 1 + int(kept.sum())


def by_pairs(
    tables: Sequence[np.ndarray], others: Sequence[np.ndarray], people: np.ndarray, least: int
) -> np.ndarray:
    """A mask of the people who are in two cells that only a few are both in.

    A table has each row's cell, or -1. Two cells of the `others` make no pair.
    """
    if not tables:
        return np.zeros(len(people), bool)
    numbers = pd.factorize(people)[0]

    def members(some: Sequence[np.ndarray]) -> sparse.csr_array:
        blocks = []
        for cells in some:
            places = numbers[cells >= 0], cells[cells >= 0]
            shape = numbers.max() + 1, cells.max() + 1
            blocks.append(sparse.coo_array((np.ones(len(places[0]), int), places), shape))
        return sparse.hstack(blocks, "csr").sign()

    first, second = members(tables), members([*tables, *others])
    shared = first.T @ second
    shared.data = 1 * (shared.data < least)
    shared.eliminate_zeros()
    return (first @ shared).multiply(second).sum(1)[numbers] > 0


def on_a_few(weights: np.ndarray, people: np.ndarray, few: Few) -> bool:
    """Whether the mean of these weights would tell of a few people's."""
    one = np.zeros(len(people), int)
    others = count_people(people[unusual(weights, one) > 0])
    return bool(
        0 < others < few.least
        or by_value(weights, one, people, few).any()
        or by_weight(weights, one, people, few).any()
    )


def weight_on_few(
    rows: Rows, request: Request, parameters: np.ndarray, cells: Iterable[np.ndarray], few: Few
) -> bool:
    """Whether a model's step would rest on a few people: in all, or in a cell of some term."""
    size, is_glm = len(request.design), request.statistic == "glm"
    if not len(rows) or (request.step == "glm" and parameters[-1]):
        return False
    if request.step == "scores":
        with np.errstate(all="ignore"):
            scores, owners = residuals.parts(rows, request, parameters)
        if any(_heaviest(each**2, owners, few, _OF_VALUES) for each in scores):
            return True
    if is_glm and request.family == "gaussian":
        return False
    centres, coefficients = np.split(parameters[: 2 * size], 2)
    with np.errstate(all="ignore"):
        parts = [coefficients @ c.matrix(request.design, centres) for c in rows.chunks(size)]
        linear = np.concatenate(parts) + rows.offset
    if not np.isfinite(linear).all():
        return True
    logarithms = [linear]
    if is_glm and request.family == "binomial":
        rest = np.log1p(np.exp(-np.abs(linear)))
        yes, no = np.minimum(linear, 0) - rest, np.minimum(-linear, 0) - rest
        logarithms = [yes, no, yes + no]
        of_yes, of_no, of_both = (np.log(_relative(x).mean()) + x.max() for x in logarithms)
        if of_both < np.log(_LEAST_DOUBT) + of_yes + of_no:
            return True
    if request.weights is not None:
        logarithms = list(np.array(logarithms) + np.log(rows.weight))
    checked: list[tuple[np.ndarray | slice, tuple[float, float]]] = [(slice(None), _OF_WEIGHTS)]
    checked += [(own, _OF_VALUES) for numbers in cells for own in positions_by(numbers)]
    return any(
        _heaviest(_relative(each[own]), rows.people[own], few, shares)
        for each in logarithms
        for own, shares in checked
    )


def _relative(logarithms: np.ndarray) -> np.ndarray:
    """The numbers themselves, over the largest."""
    return np.exp(logarithms - logarithms.max())


def _parts(groups: np.ndarray) -> Sequence[np.ndarray | slice]:
    """Where each group's rows are. A slice copies nothing."""
    return positions_by(groups) if groups.any() or not len(groups) else [slice(None)]


def _middle(values: np.ndarray) -> float:
    """The median, but always one of the values."""
    return np.partition(values, len(values) // 2)[len(values) // 2]


def _heaviest(
    weights: np.ndarray, people: np.ndarray, few: Few, shares: tuple[float, float]
) -> list[int]:
    """The fewest people who have that share of the weights, unless they are `least`, or half."""
    if weights.max() * few.most_rows * few.least <= shares[0] * weights.sum():
        return []
    numbers, names = pd.factorize(people)
    own = np.bincount(numbers, weights)
    count = min(few.least - 1, (len(own) - 1) // 2)
    top = np.argpartition(-own, count)[:count]
    top = top[np.argsort(-own[top])]
    enough = np.cumsum(own[top]) > np.where(np.arange(count), shares[1], shares[0]) * own.sum()
    return names[top[: enough.argmax() + 1]].tolist() if enough.any() else []
