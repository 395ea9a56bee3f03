"""What each row counts for. A weight is an expression, which each site works out for itself."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedexec.errors import ArgumentError
from fedexec.site_stats.expressions import Expression, columns_in
from fedexec.stats import parsing
from fedexec.stats.columns import Kind
from fedexec.stats.models import Model
from fedexec.stats.notes import label
from fedexec.stats.query import Query

ESTIMANDS = ("ate", "att", "overlap")


@dataclasses.dataclass(frozen=True, repr=False)
class PropensityWeights:
    """What `Fit.propensity_weights` returns, for any `weights=`. It holds no row's weight."""

    tree: Expression
    kinds: Mapping[str, Kind]
    words: str

    def __repr__(self) -> str:
        return f"<{self.words}>"


def from_propensity(model: Model, estimand: Any, stabilized: Any) -> PropensityWeights:
    if not isinstance(estimand, str) or estimand not in ESTIMANDS:
        raise ArgumentError(f"estimand must be one of {', '.join(ESTIMANDS)}, not {estimand!r}.")
    if not isinstance(stabilized, (bool, np.bool_)):
        raise ArgumentError(f"stabilized must be True or False, not {stabilized!r}.")
    if model.family != "binomial" or model.estimate.has_shares or model.query.fixed.get("random"):
        raise ArgumentError(
            "propensity_weights needs a binomial fit without random=, whose response is 0 or 1, as "
            'in glm("I(arm == \'drug\') ~ age + client", "binomial").'
        )
    treated, share = model.query.fixed["outcome"], float(model.estimate.response)

    def by_arm(of_untreated: float, of_treated: float) -> Expression:
        return ["linear", of_untreated, of_treated - of_untreated, treated]

    # The odds against a row's own treatment. A site checks each part for people who stand out.
    odds = ["exp", ["*", by_arm(1, -1), model.score()]]
    tree = {
        "ate": ["+", 1, odds],
        "att": ["+", treated, ["*", by_arm(1, 0), odds]],
        "overlap": ["-", 1, ["**", ["+", 1, odds], -1]],
    }[estimand]
    if stabilized:  # Each arm's total weight is then in proportion to its size.
        scale = share if estimand == "att" else 1
        tree = ["*", by_arm((1 - share) / scale, share / scale), tree]
    kinds = {name: model.query.names[name] for name in columns_in([tree])}
    words = f"{'stabilized ' if stabilized else ''}propensity weights ({estimand})"
    return PropensityWeights(tree, kinds, words)


def weighted(query: Query, weights: Any) -> Query:
    if weights is None:
        return query
    if isinstance(weights, PropensityWeights):
        query.require(weights.kinds, "With these weights, the cohort")
        return query.about(weights=weights.tree)
    if not isinstance(weights, str):
        raise ArgumentError(
            'weights must be an expression, such as "1 / chance", or a fit\'s '
            "propensity_weights(). The rows stay at their sites, so each works its weights "
            "out itself."
        )
    value = parsing.parse(weights, query.names, "weights")
    if value.kind == "date":
        raise ArgumentError(f"weights must be a number, but {label(weights)} is a date.")
    return query.about(weights=parsing.as_number(value, "weights"))


def in_words(weights: str | PropensityWeights) -> str:
    return weights.words if isinstance(weights, PropensityWeights) else label(weights)
