"""`len`, `flow` and `table1` against pandas on the pooled rows, and tables in a manuscript."""

import io
import itertools

import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.weightstats import DescrStatsW

from fedexec import ArgumentError, PolicyError
from fedexec.stats import Cohort
from tests.stats.study import CLIENTS, TRIAL

STAGES = ["I", "II", "III", "IV"]
COLUMNS = {"age": float, "weight": float, "dose": float, "ill": bool}
COLUMNS |= {"sex": ["female", "male"], "stage": STAGES}


@pytest.fixture
def closed(sites):
    for site in sites:
        site.rule(min_people=5)


def difference(groups, name):
    """Austin's standardised difference, or Yang and Dalton's, as the mean over pairs of groups."""
    moments = []
    for rows in groups:
        rows = rows.dropna(subset=name)
        if COLUMNS[name] is float:
            mean = np.average(rows[name], weights=rows.w)
            moments.append(([mean], np.atleast_2d(np.cov(rows[name], aweights=rows.w))))
        else:
            levels = sorted(pd.concat(groups)[name].dropna().unique())[1:]
            p = np.array([np.average(rows[name] == each, weights=rows.w) for each in levels])
            moments.append((p, np.diag(p) - np.outer(p, p)))
    pairs = itertools.combinations(moments, 2)
    gaps = [(np.subtract(a, b), (s + t) / 2) for (a, s), (b, t) in pairs]
    return np.mean([(gap @ np.linalg.solve(spread, gap)) ** 0.5 for gap, spread in gaps])


def test_len_counts_rows(cohort):
    assert len(cohort) == len(TRIAL)
    assert len(cohort.subset("weight > 70")) == (TRIAL.weight > 70).sum()
    assert len(nobody := cohort.subset("age > 200")) == 0
    assert nobody


def test_len_refuses_a_count_from_which_a_site_withheld(closed, spread):
    cohort = spread(pd.DataFrame({"x": range(120)}))
    assert len(cohort) == 120
    with pytest.raises(PolicyError, match="the cohort has more than 100 rows"):
        len(cohort.subset("x < 103"))


def test_flow_removes_each_row_once_and_a_missing_value_fails(cohort):
    conditions = {"Adults": "age >= 30", "Heavy": "weight > 70", "Early": "stage != 'III'"}
    met = [TRIAL.age >= 30, TRIAL.weight > 70, TRIAL.stage.isin(["I", "II"])]
    remaining = [len(TRIAL), *np.logical_and.accumulate(met).sum(1)]
    table = cohort.flow(conditions)
    assert table.index.tolist() == ["all", *conditions]
    assert table.remaining.tolist() == remaining
    assert table.removed.tolist() == [0, *-np.diff(remaining)]
    assert len(cohort.subset(" and ".join(conditions.values()))) == remaining[-1]
    assert cohort.flow([]).to_numpy().tolist() == [[0, len(TRIAL)]]
    assert cohort.flow(["age > 200", "age > 1"]).remaining.tolist() == [len(TRIAL), 0, 0]
    for wrong in ("age > 3", ["age"], [3], None, ["age > 3"] * 31):
        with pytest.raises(ArgumentError, match="condition"):
            cohort.flow(wrong)


def test_a_small_step_of_a_flow_hides_only_a_neighbour_and_costs_nothing_later(closed, spread):
    """The last site has nobody for the first step, and two people for the third."""
    reason = np.resize([0, 1, 2, 3, 4, 4], 1200)
    reason[1000:] = np.repeat([1, 2, 3, 4], [40, 2, 30, 128])
    cohort = spread(pd.DataFrame({"reason": reason}))
    table = cohort.flow([f"reason != {step}" for step in range(4)])
    remaining = [(reason >= step).sum() for step in range(5)]
    assert table.remaining.iloc[[0, 1, 2, 4]].tolist() == [*remaining[:3], remaining[4]]
    assert table.to_csv().splitlines()[2:] == [
        "reason != 0,167,1033",
        "reason != 1,207,826",
        "reason != 2,,",
        f"reason != 3,,{remaining[4]}",
    ]
    assert "removed by reason != 2 (at least 167)" in str(table)
    assert "removed by reason != 0" not in str(table)
    assert len(cohort.subset("reason == 4")) == remaining[4]


def test_a_flow_whose_end_is_hidden_gives_the_steps_before(closed, spread):
    """The last site loses only two people in all."""
    reason = np.resize([0, 1, 2, 2], 1200)
    reason[1000:] = np.repeat([1, 2], [2, 198])
    table = spread(pd.DataFrame({"reason": reason})).flow(["reason != 0", "reason != 1"])
    np.testing.assert_array_equal(table, [[0, 1200], [250, 950], [np.nan, np.nan]])


@pytest.mark.parametrize(
    ("by", "weights"), [("sex", None), ("sex", "dose"), ("stage", None), ("client", "dose")]
)
def test_table1(federation, by, weights):
    table = Cohort(CLIENTS, COLUMNS).table1(by, weights)
    known = TRIAL.dropna(subset=by).assign(w=TRIAL.dose if weights else 1)
    groups, digits = dict(list(known.groupby(by))), int(bool(weights))
    assert table.columns.tolist() == ["Overall", *groups, "SMD"]
    for name, rows in {"Overall": known, **groups}.items():
        cells, weighed = table[name], rows.dropna(subset="weight")
        assert cells["n", "rows"] == str(len(rows))
        assert cells["weight", "missing"] == str(len(rows) - len(weighed))
        own = DescrStatsW(weighed.weight, weighed.w)
        spread = np.cov(weighed.weight, aweights=weighed.w) ** 0.5
        assert cells["weight", "mean (SD)"] == f"{own.mean:.1f} ({spread:.1f})"
        quartiles = (DescrStatsW(rows.age, rows.w) if weights else rows.age).quantile
        median = "{:.1f} [{:.1f}, {:.1f}]".format(*quartiles([0.5, 0.25, 0.75]))
        assert cells["age", "median [Q1, Q3]"] == median
        ill = rows.w[rows.ill].sum()
        assert cells["ill", "n (%)"] == f"{ill:.{digits}f} ({100 * ill / rows.w.sum():.1f})"
        if by != "stage":
            late, staged = rows.w[rows.stage == "III"].sum(), rows.w[rows.stage.notna()].sum()
            assert cells["stage", "III, n (%)"] == f"{late:.{digits}f} ({100 * late / staged:.1f})"
    for name in COLUMNS.keys() - {by}:
        assert table.SMD[name].tolist()[0] == f"{difference(list(groups.values()), name):.3f}"
    assert ("stage", "IV, n (%)") not in table.index
    lacking = [f"Left out, for lack of stage: {TRIAL.stage.isna().sum()} rows."] * (by == "stage")
    assert table.attrs.get("notes", []) == lacking


def test_table1_says_how_many_lack_a_weight(federation):
    table = Cohort(CLIENTS, COLUMNS).table1(weights="weight")
    assert table.columns.tolist() == ["Overall"]
    assert table.Overall["n"].tolist() == [str(TRIAL.weight.count()), f"{TRIAL.weight.sum():.1f}"]
    assert f"lack of a weight above 0: {TRIAL.weight.isna().sum()} rows" in str(table)


def test_table1_of_dates(cohort):
    table = cohort.table1("age > 50")
    days = (TRIAL.seen - pd.Timestamp(0)).dt.days
    ends = [np.datetime64(int(each), "D") for each in days.quantile([0.5, 0.25, 0.75])]
    assert table.Overall["seen"].to_dict() == {"median [Q1, Q3]": "{} [{}, {}]".format(*ends)}
    groups = days.groupby(TRIAL.age > 50)
    expected = abs(groups.mean().diff().iloc[1]) / groups.var().mean() ** 0.5
    assert table.SMD["seen"].tolist() == [f"{expected:.3f}"]


def test_table1_without_variance(ward):
    arm = np.arange(70) % 3 == 0
    rows = {"arm": arm, "same": 0.1, "apart": 0.1 + arm, "never": False, "only": "one"}
    rows |= {"twin": ~arm, "half": np.where(arm, np.nan, 2.0), "w": np.linspace(0.3, 9, 70)}
    for weights in (None, "w"):
        table = ward(pd.DataFrame(rows)).table1("arm", weights)
        found = table.SMD.groupby(level=0).first()[list(rows)[1:-1]]
        assert found.tolist() == ["0.000", "inf", "0.000", "0.000", "inf", "–"]
        assert table.loc[("same", "mean (SD)"), "True"] == "0.1 (0.0)"
        assert table.loc["half", "True"].tolist() == ["–", "–", "24"]


def test_table1_at_a_closed_site_has_a_dash_for_what_is_withheld(closed, ward):
    stage = np.repeat(["I", "II", "III"], [140, 58, 2])
    rows = pd.DataFrame({"arm": np.resize(["a", "b"], 200), "stage": stage})
    rows["age"] = np.random.default_rng(0).uniform(40, 70, 200)
    table = ward(rows).table1("arm")
    assert table.loc["stage", "a"].tolist() == ["70 (70.0)", "–", "–"]
    assert table.loc["stage", "SMD"].tolist() == ["–", "", ""]
    ages = rows.age[rows.arm == "b"]
    assert table.loc[("age", "mean (SD)"), "b"] == f"{ages.mean():.1f} ({ages.std():.1f})"
    assert "A site withheld these counts" in table._repr_html_()


def test_counts_stay_whole_beside_a_withheld_one(closed, ward):
    cohort = ward(pd.DataFrame({"dose": np.repeat([1.5, 2.5, 3.5], [160, 38, 2])}))
    counts = cohort.histogram("dose", [1, 2, 3, 4])
    assert counts.dtype == float
    table = counts.to_frame()
    views = [str(counts), counts.to_csv(), counts.to_markdown(), counts.to_string()]
    views += [str(table), table.to_csv(), table.to_html(), table._repr_html_()]
    for view in views:
        assert "160" in view
        assert "160." not in view
    assert "0.8" in (counts / 200).to_csv()


def test_tables_go_into_a_manuscript(federation):
    cohort = Cohort(CLIENTS, COLUMNS)
    table = cohort.table1("sex").drop("dose")
    text = {"dtype": str, "keep_default_na": False, "index_col": [0, 1]}
    assert pd.read_csv(io.StringIO(table.to_csv()), **text).equals(pd.DataFrame(table))
    lines = [line.strip("|").split("|") for line in table.to_markdown().splitlines()[2:]]
    expected = [[", ".join(name), *cells] for name, *cells in table.itertuples()]
    assert [[cell.strip() for cell in line] for line in lines] == expected
    assert r"P>\|z\|" in cohort.glm("age ~ dose").summary().round(2).to_markdown()


def test_table1_is_shown_whole(federation):
    table = Cohort(CLIENTS, COLUMNS).table1("client").drop("dose")
    with pd.option_context("display.max_rows", 4, "display.max_columns", 2):
        for view in (str(table), table._repr_html_()):
            assert all(cell in view for cell in table.to_numpy().flat)


def test_latex_is_escaped(federation):
    latex = Cohort(CLIENTS, COLUMNS).table1("sex").drop("dose").to_latex()
    assert latex.count("%") == latex.count(r"\%") == 4
    assert "multirow" not in latex
    slope = np.polyfit(TRIAL.dose, TRIAL.age, 1)[0]
    summary = Cohort(CLIENTS, COLUMNS).glm("age ~ dose").summary()
    assert f"dose & {round(slope, 2)} &" in summary.round(2).to_latex()
