"""From a method's arguments to a fitted model, which can be fitted again and can predict."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from fedexec.errors import ArgumentError
from fedexec.site_stats.expressions import CLIENT, Expression
from fedexec.site_stats.request import FAMILIES
from fedexec.stats import cox, estimates, glm
from fedexec.stats.estimates import Estimate
from fedexec.stats.formulas import Design, Formula
from fedexec.stats.notes import label
from fedexec.stats.query import Query

_RATIOS = {"binomial": "odds ratio", "poisson": "rate ratio", None: "hazard ratio"}
_BY_SITE = (
    "Each site has a baseline hazard of its own, since one for all would need people's times."
)


@dataclasses.dataclass(frozen=True)
class Model:
    """`versions` has each client's digest at the time of the fit."""

    title: str
    query: Query
    design: Design
    estimate: Estimate
    versions: dict[str, str | None]

    @property
    def family(self) -> str | None:
        """None for Cox's model."""
        return self.query.fixed.get("family")

    @property
    def ratio(self) -> str | None:
        """What the exponential of a coefficient is."""
        return _RATIOS.get(self.family)

    def score(self, *, offset: bool = True) -> Expression:
        """The linear predictor. It is missing for a level that the fit has not seen."""
        factors, tree = self.query.fixed["factors"], ["linear", 0.0]
        for coefficient, product in zip(self.estimate.coefficients.tolist(), self.design.products):
            parts = [
                factors[i].value if level is None else ["==", factors[i].value, level]
                for i, level in product
            ]
            tree += [coefficient, functools.reduce(lambda a, b: ["*", a, b], parts or [1])]
        if offset and self.query.fixed.get("offset", 0) != 0:
            tree += [1, self.query.fixed["offset"]]
        return ["given", ["and", *self.design.seen.values()], tree] if self.design.seen else tree


def estimate(query: Query, design: Design, cov_type: str | None) -> Estimate:
    method = glm.estimate if query.statistic == "glm" else cox.estimate
    return method(query, design, cov_type)


def fit_glm(query: Query, text: Any, family: Any, cov_type: Any, random: Any) -> Model:
    if not isinstance(family, str) or family not in FAMILIES:
        raise ArgumentError(f"family must be one of {', '.join(FAMILIES)}, not {family!r}.")
    formula, title = Formula(text, query.names), f"{family.capitalize()} model {text}"
    if formula.response is None:
        raise ArgumentError('The formula needs a response, as in "ill ~ age + sex".')
    if random is not None:
        _check_random(query, formula, random, cov_type)
        query, title = query.about(random=True), f"{title}, with a random intercept for each client"
    fields = {"outcome": formula.response, "offset": formula.offset, "family": family}
    query = query.about(factors=formula.factors, terms=formula.terms, **fields)
    query = estimates.with_errors(query, cov_type)
    return _fitted(title, query, formula, formula.design(query), cov_type)


def _check_random(query: Query, formula: Formula, random: Any, cov_type: Any) -> None:
    if not isinstance(random, str) or random != "client":
        raise ArgumentError(f'random must be "client", not {random!r}.')
    query.divider(random, "random")
    if len(query.clients) < 2:
        raise ArgumentError('random="client" needs two clients or more.')
    alone = [formula.factors[term[0]].value for term in formula.terms if len(term) == 1]
    if ["column", CLIENT] in alone:
        raise ArgumentError(
            'Take either random="client" or the term client, which leaves it nothing.'
        )
    if cov_type not in (None, "nonrobust"):
        raise ArgumentError(
            'With random="client", errors come from the model. For robust ones, add "+ client" to '
            "the formula instead."
        )


def fit_cox(query: Query, text: Any, strata: Any, cov_type: Any) -> Model:
    formula = Formula(text, query.names)
    if formula.response is not None or formula.offset != 0:
        raise ArgumentError('cox takes only a right-hand side, without offset, as in "age + sex".')
    query = query.within(strata).about(factors=formula.factors, terms=formula.terms)
    query = estimates.with_errors(query, cov_type)
    # The baseline hazard stands for an intercept, so a category loses its first level.
    design = formula.design(query, force_intercept=True)
    if not (design := design.only(list(map(bool, design.products)))).names:
        raise ArgumentError("cox needs at least one term.")
    layers, legend = [strata] if isinstance(strata, str) else list(strata or ()), []
    if any(len(term) > 1 for term in formula.terms):
        absorbed = cox.absorbed(query, formula, design)
        if (layers or query.header.guarded) and absorbed.any() and not absorbed.all():
            legend = [f"The strata stand for {', '.join(design.only(absorbed).names)}."]
            design = design.only(~absorbed)
    model = _fitted("", query, formula, design, cov_type)
    model.estimate.legend += legend
    if query.header.guarded and not query.fixed["by_client"]:
        layers.append("site")
        model.estimate.notes.append(_BY_SITE)
    within = f", stratified by {' and '.join(dict.fromkeys(layers))}" if layers else ""
    return dataclasses.replace(model, title=f"Cox model {text}{within}")


def _fitted(title: str, query: Query, formula: Formula, design: Design, cov_type: Any) -> Model:
    found = estimate(query, design, cov_type)
    found.notes[:0] = formula.notes
    if formula.references:
        found.legend.insert(0, f"Reference levels: {'; '.join(formula.references)}")
    digests = query.ask("versions").astype(np.int64)
    versions = {label(c): f"{d:012x}" if d else None for c, d in zip(query.clients, digests)}
    return Model(title, query, design, found, versions)
