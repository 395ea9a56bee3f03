"""How well a model predicts: its concordance and its calibration.

Each figure is a small model of the outcome on the score, which the sites work out for themselves.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import stats

from fedexec.errors import DataError
from fedexec.site_stats.request import Factor, Product
from fedexec.stats import models, newton
from fedexec.stats.by_client import at_each, attempt, by_note, cause_in, of_one_version
from fedexec.stats.description import as_counts
from fedexec.stats.formulas import INTERCEPT, Design
from fedexec.stats.models import Model
from fedexec.stats.notes import WholeFrame, noted, people_withheld, rows_counted, rows_left_out
from fedexec.stats.query import Query, grid_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Pairs across sites take a few numbers for each event.
MOST_SHARED_ROWS = 250_000
_GROUPS, _ROWS_PER_GROUP = 10, 100
_OWN_ROWS = "These are the rows that the model was fitted to, so the figures flatter it."
_WITHIN = "The overall concordance compares people only within each site."
_POOLED = "What was observed is approximate: a site pooled groups that have only a few cases."
_COLUMNS = [
    *("rows", "observed", "expected", "concordance"),
    *("calibration_slope", "slope_lower", "slope_upper"),
    *("calibration_intercept", "intercept_lower", "intercept_upper"),
]
# A row's figures, and its notes.
_Part = tuple[dict[str, float], list[str]]


class Validation(WholeFrame):
    """A row for each client, and one for all.

    Attributes:
        calibration: For a `glm`, the `weight`, `observed` and `expected` mean in groups of rising
            score. Otherwise None.
    """

    _metadata = ["calibration"]
    calibration: pd.DataFrame | None

    def plot(self) -> Figure:
        """Draws each client's figures, and for a `glm` the observed against the expected."""
        from fedexec.stats.plots import plot_validation  # matplotlib is in an extra.

        return plot_validation(self, self.calibration)


def validate(model: Model, cohort: Query) -> Validation:
    cohort.require(model.query.columns, "To validate this model, the cohort")
    query = dataclasses.replace(cohort, fixed=model.query.fixed).about(random=False)
    work = functools.partial(_validate, model, query)
    return of_one_version(_on_score(query, model, offset=True), "own_pairs", work)


def _validate(model: Model, query: Query) -> Validation:
    # The whole comes first, since a site withholds least from the first question.
    overall = _figures(model, query)
    own = {} if query.secure else at_each(query, functools.partial(_figures, model))
    clients = len(query.clients if query.secure else own)
    table = pd.DataFrame([part[0] for part in (*own.values(), overall)], [*own, "overall"])
    table = table.reindex(columns=_COLUMNS if model.family else [_COLUMNS[0], *_COLUMNS[3:7]])
    if table.isna().all(axis=None):
        raise DataError(" ".join(dict.fromkeys(overall[1])))
    table["rows"] = as_counts(rows := table["rows"].to_numpy(), np.isnan(rows))
    is_own = query.has_rows_of(model.query)
    notes = [_OWN_ROWS] * is_own + [_WITHIN] * (_WITHIN in overall[1] and clients > 1)
    said = {name: part[1] for name, part in own.items()}
    if len(own) != 1:
        said.setdefault("overall", []).extend(note for note in overall[1] if note != _WITHIN)
    notes += by_note(said)
    groups = attempt(query, _in_groups, model, clients) if model.family else None
    if isinstance(groups, str):
        notes.append(f"There is no calibration curve. {cause_in(groups)}")
        groups = None
    result = Validation(table)
    result.attrs, result.calibration = {"notes": notes}, groups
    return result


def _figures(model: Model, query: Query) -> _Part:
    """One that has no answer spoils no other."""
    figures: dict[str, float] = {}
    notes = []
    methods = {"concordance": _concordance, "slope": _slope, "intercept": _intercept}
    methods["observed mean"] = _means
    failed: dict[str, list[str]] = {}
    for name, method in list(methods.items())[: None if model.family else 2]:
        if isinstance(found := attempt(query, method, model), str):
            failed.setdefault(cause_in(found), []).append(name)
        else:
            figures |= found[0]
            notes += found[1]
    for cause, names in failed.items():
        notes.append(f"No {' or '.join(names) if figures else 'figures'}. {cause}")
    return figures, notes


def _on_score(query: Query, model: Model, *, offset: bool) -> Query:
    """With `offset`, the score includes it."""
    terms = [[0]] if model.family is None else [[], [0]]
    query = query.about(factors=[Factor(value=model.score(offset=offset))], terms=terms)
    return query.about(offset=0) if offset else query


def _concordance(query: Query, model: Model) -> _Part:
    query = _on_score(query, model, offset=True)
    concordant, comparable = query.ask("own_pairs")
    header, notes = query.header, people_withheld(query.header) + rows_counted(query.header)
    if query.only is None and len(query.clients) > 1 and not query.fixed.get("by_client"):
        if header.guarded or header.used > MOST_SHARED_ROWS:
            notes.append(_WITHIN)
        else:
            concordant, comparable = _shared_pairs(query)
    figures: dict[str, float] = {"rows": header.used}
    if not query.has_rows_of(model.query):
        notes += rows_left_out(header, "a value or a level that the fit has seen")
    if model.family == "poisson" and model.query.fixed["offset"] != 0:
        return figures, [*notes, "Counts over different exposures have no concordance."]
    if comparable <= 1e-12 * header.weight_squares:
        return figures, [*notes, "No two rows can be compared by their outcomes."]
    return figures | {"concordance": concordant / comparable}, notes


def _shared_pairs(query: Query) -> tuple[float, float]:
    if not (times := query.distinct("event_times")):
        return 0, 0
    grid = np.concatenate([grid_of(own, layer) for layer, own in times.items()])
    scores = query.distinct("event_scores", [grid], times=len(grid))
    places = np.repeat(list(scores), list(map(len, scores.values())))
    events = np.column_stack([grid[places], np.concatenate(list(scores.values()))])
    weight, lower, every = query.ask("shared_pairs", [events], length=len(events)).T
    return weight @ lower, weight @ every


def _last_term(query: Query, model: Model, design: Design, name: str) -> _Part:
    # With weights, a fit's errors are plain only where those are numbers of trials.
    has_trials = query.fixed.get("weights") is not None and model.estimate.cov_type == "nonrobust"
    found = models.estimate(query, design, "nonrobust" if has_trials else None)
    value, reach = found.coefficients[-1], stats.norm.ppf(0.975) * found.errors[-1]
    if abs(value) < 1e-7 * reach:  # As on the fit's own rows, but for rounding.
        value = 0.0
    figures = {f"{name}_lower": value - reach, f"{name}_upper": value + reach}
    return {f"calibration_{name}": value, **figures}, people_withheld(found.header)


def _slope(query: Query, model: Model) -> _Part:
    design = Design([INTERCEPT, "the score"], [[], [(0, None)]], ["", ""])
    design = design.only([model.family is not None, True])
    return _last_term(_on_score(query, model, offset=False), model, design, "slope")


def _intercept(query: Query, model: Model) -> _Part:
    query = query.about(factors=[], terms=[[]], offset=model.score())
    return _last_term(query, model, Design([INTERCEPT], [[]], [""]), "intercept")


def _means(query: Query, model: Model) -> _Part:
    query = query.about(factors=[], terms=[[]], offset=model.score())
    figures = _responses(query, [[]]).iloc[0][["observed", "expected"]].to_dict()
    return figures, people_withheld(query.header)


def _responses(query: Query, groups: list[Product]) -> pd.DataFrame:
    """For each: its weight, its mean response, and the mean that the offset predicts."""
    weight, observed, expected = query.ask("responses", [np.zeros(2 * len(groups))], design=groups)
    if query.header.concentrated:
        raise newton.on_a_few()
    return pd.DataFrame(
        {"weight": weight, "observed": observed / weight, "expected": expected / weight}
    )


def _in_groups(query: Query, model: Model, clients: int) -> pd.DataFrame:
    """The cuts are where a normal score would have its quantiles. Real ones are people's scores."""
    scored, score = _on_score(query, model, offset=True), model.score()
    centre = scored.means(design=[[(0, None)]])
    mean, squares = (x.item() for x in scored.sums(centre, design=[[(0, None)]]).moments(centre))
    # A site with `min_people` withholds from groups that are small there.
    header, sites = scored.header, max(min(scored.header.guarded, clients), 1)
    count = int(np.clip(header.used // (sites * _ROWS_PER_GROUP), 3, _GROUPS))
    cuts = mean + (squares / header.weight) ** 0.5 * stats.norm.ppf(np.arange(1, count) / count)
    group = Factor(value=["bin", score, *np.unique(cuts).tolist()], category=True)
    query = query.about(factors=[group], terms=[[0]], offset=score)
    groups: list[Product] = [[(0, level)] for level in query.distinct("distinct")[0].tolist()]
    table = _responses(query, groups)
    return noted(table, [_POOLED] * bool(query.header.grouped) + people_withheld(query.header))
