"""Words a cohort, or one question, for the person who decides on it. It needs no TensorFlow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from fedexec.policy.consent.wording import Finding, quoted
from fedexec.policy.rules import Policy
from fedexec.site_stats import words
from fedexec.site_stats.request import MODELS, OVER_TIME, WEIGHTED

_KINDS = {"number": "a number", "date": "a date", "boolean": "yes or no"}
_MOST_LEVELS = 20
_METHODS = {
    "describe": "a table of the columns, such as a paper's Table 1. Counts, means, spreads and "
    "quartiles leave.",
    "histogram": "the count in each bin leaves.",
    "glm": "linear, logistic and Poisson regression. The levels of its categories leave, and at "
    "each step of the fit, sums of products of its terms, and for robust errors the spread of its "
    "residuals. To test a model, totals of its predictions and outcomes leave. So does a code for "
    "each client that shows only whether its data has changed.",
    "cox": "regression on the time to an event. The same leaves as for a regression, and totals "
    "that show whether an effect changes over time.",
    "kaplan_meier": "survival curves. Times leave, and how many had the event or left at each.",
    "log_rank": "a test of whether groups differ in survival. The same leaves as for a survival "
    "curve, or only totals if it compares within each client.",
    "features": "the means and spreads by which a model's inputs are scaled leave. Training that "
    "model is a program, which needs approval as such.",
}


def render(description: dict[str, Any], policy: Policy) -> Finding:
    """Takes what `describe_cohort` gave, and the rules that are in force."""
    asked, question = description["statistics"], description["question"]
    methods = [name for name in asked if policy.budget is None or name == "histogram"]
    least = policy.min_people or 1
    sections: dict[str, Iterable[str]] = {
        "The question": [question] if question else [],
        "Warnings": _cautions(methods, least, policy),
        "What it reads": _reads(description),
        "The methods, and what each lets leave": _methods(asked, methods, policy),
        "What it keeps at this site": ["Nothing of the researcher's."],
        "How this site's rules protect people": _safeguards(methods, least, policy),
        "What the researcher can still choose after approval": _choices(methods, question),
    }
    return Finding.of("Statistics, which this site's own code works out from its rows.", sections)


def kind_of_column(kind: str | list[str]) -> str:
    """Takes a type, or a category's levels."""
    if not isinstance(kind, list):
        return _KINDS.get(kind, kind)
    more = f" and {len(kind) - _MOST_LEVELS} more" * (len(kind) > _MOST_LEVELS)
    return f"one of {', '.join(map(repr, kind[:_MOST_LEVELS]))}{more}"


def _reads(description: dict[str, Any]) -> Iterator[str]:
    table = description.get("table")
    yield "These columns:" if table is None else f"These columns of the table {quoted(table)}:"
    for name, kind in description["columns"].items():
        yield f"\t{words.column(name)}: {kind_of_column(kind)}"
    yield f"Only the rows where {description['where']}" if description["where"] else "All rows."


def _methods(asked: list[str], running: list[str], policy: Policy) -> Iterator[str]:
    for name in running:
        leaves = _METHODS.get(name, "sums of what the question names leave.")
        yield f"{name}: {leaves}" + " Noise is added first." * (policy.budget is not None)
    if refused := [name for name in asked if name not in running]:
        yield f"Refused for as long as this site has a budget: {', '.join(refused)}."


def _cautions(methods: list[str], least: int, policy: Policy) -> Iterator[str]:
    if policy.budget is not None:
        yield "Under this site's budget, only a histogram with noise runs, and each is charged."
    elif least > 1:
        yield (
            "Many questions together, or a formula built for it, can still tell of one person. "
            "The site's audit log has each question."
        )
    else:
        yield (
            "Without the rule min_people, nothing is withheld. One person's values can leave, in a "
            "small group or as the difference between two answers."
        )
        if set(methods) & set(OVER_TIME):
            yield "The exact time of each event can leave."
        if "cox" in methods:
            yield "cox sends sums for each time of an event, which can be one person's values."
        if set(methods) & set(MODELS):
            yield "To test a model across sites, single people's predictions and outcomes leave."


def _safeguards(methods: list[str], least: int, policy: Policy) -> Iterator[str]:
    if least == 1 or policy.budget is not None:
        return
    yield f"Groups of fewer than {least} people are withheld, as are people who stand out."
    if set(WEIGHTED) & set(methods):
        yield "Weights and predictions are worked out here, and leave only within sums."
    if {"kaplan_meier", "log_rank"} & set(methods):
        yield f"Survival times leave only for groups of at least {least} people."
    if "cox" in methods:
        yield "For cox, only totals over the whole period leave, and not when anyone had the event."
    yield (
        f"The site remembers its answers to this researcher, so that no two differ by fewer than "
        f"{least} people."
    )


def _choices(methods: list[str], question: str | None) -> Iterator[str]:
    yield "Which clients take part, and how often to ask."
    if question is None:
        yield "Any subgroup of these rows, by a further condition on these columns."
        yield "Any formula, weight or grouping by these columns or by client that the methods take."
    if "histogram" in methods:
        yield "The bins of a histogram, which may also count whom each of some conditions excludes."
    if {"glm", "cox"} & set(methods):
        yield "The coefficients at which a model's sums are taken."
