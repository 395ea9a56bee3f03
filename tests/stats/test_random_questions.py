"""Random expressions and formulas, on columns with gaps, against pandas and statsmodels.

pandas' nullable columns are the reference for what is missing.
"""

import operator

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

from fedexec.stats import Cohort

COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
COMPARISONS |= {"==": operator.eq, "!=": operator.ne}
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}
COLUMNS = {name: {"type": "number"} for name in ("x", "µ", "count", "y")}
COLUMNS |= {"ill": {"type": "boolean"}, "stage": {"type": "category", "levels": ["I", "II", "III"]}}
COLUMNS |= {"admitted": {"type": "date"}, "left": {"type": "date"}}
START = pd.Timestamp("2024-10-10")


def make_rows(random, size=400):
    rows = {name: pd.array(random.normal(size=size).round(2)) for name in ("x", "µ")}
    rows |= {"count": pd.array(random.poisson(2, size) * 1.0, "Float64")}
    rows |= {
        "y": pd.array(random.exponential(size=size)),
        "ill": pd.array(random.random(size) < 0.4),
    }
    rows |= {"stage": pd.array(random.choice(["I", "II", "III"], size), "string")}
    rows["admitted"] = START + pd.to_timedelta(random.integers(240, size=size), "h")
    rows["left"] = rows["admitted"] + pd.to_timedelta(random.integers(72, size=size), "h")
    rows = pd.DataFrame(rows).mask(random.random((size, len(rows))) < 0.06)
    return rows.assign(
        id=random.integers(size // 3, size=size) if random.integers(2) else rows.index
    )


class Writer:
    """Each method returns an expression's text, and its value in each row."""

    def __init__(self, random, rows):
        self.random, self.rows = random, rows

    def pick(self, choices):
        return list(choices)[self.random.integers(len(choices))]

    def number(self, depth):
        kind = self.pick(["column", "stay"] + ["arithmetic", "log", "if", "truth"] * (depth > 0))
        if kind == "column":
            return (name := self.pick(["x", "µ", "count"])), self.rows[name]
        if kind == "stay":
            stay = (self.rows.left - self.rows.admitted) / pd.Timedelta(days=1)
            return "(left - admitted)", stay.astype("Float64")
        (a, first), (b, second) = self.number(depth - 1), self.number(depth - 1)
        if kind == "arithmetic":
            sign = self.pick(ARITHMETIC)
            return f"({a} {sign} {b})", ARITHMETIC[sign](first, second)
        if kind == "log":
            logarithm = np.log(first.where((first > 0).fillna(False), 1)).mask(first.isna())
            return f"(log({a}) if {a} > 0 else 0)", logarithm
        test, truth = self.condition(depth - 1)
        if kind == "truth":
            return f"({test} + {a})", truth.astype("Float64") + first
        return f"({a} if {test} else {b})", first.where(truth.fillna(False), second).mask(
            truth.isna()
        )

    def condition(self, depth):
        kinds = ["ill", "level", "day", "gap", "compare"] + ["and", "or", "not"] * 2 * (depth > 0)
        kind, rows, sign = self.pick(kinds), self.rows, self.pick(COMPARISONS)
        if kind == "ill":
            return "ill", rows.ill
        if kind == "level":
            levels = self.pick([["I"], ["II", "III"], ["I", "III"]])
            found = rows.stage.isin(levels).astype("boolean").mask(rows.stage.isna())
            return self.pick(
                [(f"(stage in {levels})", found), (f"(stage not in {levels})", ~found)]
            )
        if kind == "day":
            day = START + pd.Timedelta(days=self.pick(range(2, 8)))
            found = COMPARISONS[sign](rows.admitted.dt.normalize(), day).astype("boolean")
            return f"(admitted {sign} '{day.date()}')", found.mask(rows.admitted.isna())
        if kind in ("gap", "compare"):
            text, value = self.number(depth - 1)
            if kind == "compare":
                limit = self.pick([0, 1, 2])
                return f"({text} {sign} {limit})", COMPARISONS[sign](value, limit)
            gap = value.isna().astype("boolean")
            return self.pick([(f"({text} is None)", gap), (f"({text} is not None)", ~gap)])
        (a, first), (b, second) = self.condition(depth - 1), self.condition(depth - 1)
        if kind == "not":
            return f"(not {a})", ~first
        return f"({a} {kind} {b})", first & second if kind == "and" else first | second

    def until(self, is_usable, make):
        return next(found for found in iter(make, None) if is_usable(found[1]))

    def mixed(self, least, depth=2):
        """A condition that is true in that many rows, and false in 60."""
        return self.until(
            lambda truth: truth.sum() >= least and (~truth).sum() >= 60,
            lambda: self.condition(depth),
        )

    def varied(self):
        return self.until(lambda v: v.count() > 250 and v.nunique() > 20, lambda: self.number(2))


def check_histogram(cohort, kept, writer):
    (text, value), edges = writer.number(3), [-np.inf, -1, 0, 1, 2.5, np.inf]
    expected = np.histogram(value[kept].dropna().to_numpy(float), edges)[0]
    assert cohort.histogram(text, edges).tolist() == expected.tolist(), text


def check_curve(cohort, kept, writer):
    (duration, days), (event, died) = writer.varied(), writer.mixed(60)
    table = pd.DataFrame({"days": days.abs(), "died": died})[kept].dropna().astype(float)
    if table.died.nunique() == 2:
        curve = cohort.kaplan_meier(f"abs({duration})", event)
        expected = sm.SurvfuncRight(table.days, table.died)
        np.testing.assert_allclose(curve.index, expected.surv_times, err_msg=duration)
        np.testing.assert_allclose(curve.survival, expected.surv_prob, err_msg=event)


def check_model(cohort, kept, writer):
    rows, family = writer.rows, writer.pick(["gaussian", "binomial", "poisson"])
    responses = {"gaussian": ("y", rows.y), "poisson": ("count", rows["count"])}
    parts = {"r": responses.get(family) or writer.mixed(100), "a": writer.varied()}
    parts["b"] = writer.mixed(100)
    shape = writer.pick(["{a} + {b}", "{a} * {b}", "{b} + stage", "0 + stage + {b}:{a}"])
    shape = "{r} ~ " + shape
    formula = shape.format(**{name: f"I({text})" for name, (text, _) in parts.items()})
    table = {name: value for name, (_, value) in parts.items() if f"{{{name}}}" in shape}
    table |= {"id": rows.id, **({"stage": rows.stage} if "stage" in shape else {})}
    table = pd.DataFrame(table)[kept].dropna()
    kinds = {"r": float, "a": float, "b": bool, "stage": object}
    table = table.astype({name: kinds[name] for name in kinds.keys() & set(table)})
    model = smf.glm(
        shape.format(r="r", a="a", b="b"), table, family=getattr(sm.families, family.title())()
    )
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": table.id}}
    is_sound = np.linalg.matrix_rank(model.exog) == model.exog.shape[1] and table.b.nunique() == 2
    if not is_sound or ("stage" in table and table.stage.nunique() < 3):
        return 0
    with np.errstate(all="ignore"):
        expected = model.fit(tol=1e-13, **clustered if table.id.duplicated().any() else {})
    if not expected.converged or np.abs(expected.params).max() > 8:  # Separation.
        return 0
    fit = cohort.glm(formula, family)
    assert fit.nobs == len(table), formula
    found = [fit.params, fit.bse]
    np.testing.assert_allclose(found, [expected.params, expected.bse], 1e-5, 1e-8, err_msg=formula)
    return 1


def check_seed(sites, seed):
    """Returns how many models it has compared."""
    random = np.random.default_rng(seed)
    writer, models = Writer(random, rows := make_rows(random)), 0
    # A person's rows may be in two clients, but are at one site.
    places = 2 * (rows.id % 2) + random.integers(2, size=len(rows))
    for place, part in rows.groupby(places):
        sites[place // 2].hold(f"random-{place}", part)
    for site in sites:
        site.declare(COLUMNS)
    for _ in range(3):
        where, truth = writer.mixed(200, depth=3)
        cohort = Cohort([f"random-{place}" for place in range(4)], where=where)
        kept = truth.fillna(False).astype(bool)
        check_histogram(cohort, kept, writer)
        check_curve(cohort, kept, writer)
        models += check_model(cohort, kept, writer)
    return models


@pytest.mark.filterwarnings("ignore:::statsmodels")
def test_random_questions(federation, sites):
    assert sum(check_seed(sites, seed) for seed in range(4)) >= 8
