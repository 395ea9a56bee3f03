"""Cohorts, tables and histograms, against pandas on the pooled rows."""

import datetime

import numpy as np
import pandas as pd
import pytest

from fedexec import ArgumentError, DataError
from fedexec.stats import Cohort
from tests.stats.study import CLIENTS, COLUMNS, NUMBERS, TRIAL

FIELDS = ["count", "mean", "std", "25%", "50%", "75%"]


def assert_like_pandas(table, rows, columns):
    expected = rows[columns].astype(float).describe().T[FIELDS]
    np.testing.assert_allclose(table.loc[columns, FIELDS], expected, rtol=1e-9)
    assert table.loc[columns, "missing"].tolist() == rows[columns].isna().sum().tolist()


def test_describe(cohort):
    table = cohort.describe()
    assert list(table) == ["count", "missing", "mean", "std", "25%", "50%", "75%"]
    rows = TRIAL.assign(seen=(TRIAL.seen - pd.Timestamp(0)).dt.days)
    assert_like_pandas(table, rows, [*NUMBERS, "ill", "died", "seen"])
    assert table.loc["weight", "50%"] == TRIAL.weight.median()
    assert table.loc["stage", ["count", "missing"]].tolist() == [522, 18]
    for level in ["I", "II", "III", "IV"]:
        count = (TRIAL.stage == level).sum()
        assert table.loc[f"stage={level}", "count"] == count
        assert table.loc[f"stage={level}", "mean"] == pytest.approx(count / 522)


@pytest.mark.parametrize("by", ["stage", "ill", "client"])
def test_describe_by(federation, by):
    columns = {"weight": float, "ill": bool, "stage": ["I", "II", "III", "IV"]}
    table = Cohort(CLIENTS, columns).describe(by=by)
    for level, rows in TRIAL.groupby(by):
        assert_like_pandas(table[level], rows, ["weight"])
    if by == "stage":
        assert table["IV"].loc["weight"].fillna(-1).tolist() == [0, 0, -1, -1, -1, -1, -1]


def test_describe_by_its_only_column(federation):
    assert Cohort(CLIENTS, {"ill": bool}).describe(by="ill").shape == (0, 14)


def test_describe_of_constant_single_and_extreme_values(spread):
    rows = pd.DataFrame(
        {"same": 0.1, "lone": [3.5] + [np.nan] * 11, "tiny": np.arange(12) * -1e-30}
    )
    table = spread(rows).describe()
    assert_like_pandas(table, rows, ["lone", "tiny"])
    assert table.loc["same", FIELDS[1:]].tolist() == [0.1, 0, 0.1, 0.1, 0.1]


def test_histogram(cohort):
    edges = [20, 30.5, 60, 89]
    counts = cohort.histogram("age", edges)
    assert counts.tolist() == np.histogram(TRIAL.age, edges)[0].tolist()
    assert counts.index[1] == pd.Interval(30.5, 60, "left")
    assert cohort.histogram("weight", [-np.inf, 75, np.inf]).sum() == TRIAL.weight.count()


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (
            "age >= 40 and stage in ['II', 'III']",
            (TRIAL.age >= 40) & TRIAL.stage.isin(["II", "III"]),
        ),
        ("log(visits) > 1 and visits > 0", TRIAL.visits > 2),
        ("stage != 'I'", TRIAL.stage.isin(["II", "III"])),
        ("not weight > 70 or ill", (TRIAL.weight <= 70) | TRIAL.ill),
        ("weight is None and 30 < age <= 60", TRIAL.weight.isna() & TRIAL.age.between(31, 60)),
        ("'2021-01-01' <= seen and -dose * 2 < -1", (TRIAL.seen >= "2021") & (TRIAL.dose > 0.5)),
    ],
)
def test_where(federation, where, expected):
    counts = Cohort(CLIENTS, where=where).histogram("age", [0, 100])
    assert counts.sum() == expected.sum()


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("agee > 1", "no column 'agee'. Do you mean age"),
        ("bmi > 1", "no column 'bmi'. It has age, dose"),
        ("age = 60", "== for equality"),
        ("visits == 1 & age > 60", "conditions in parentheses"),
        ("weight.notna()", "is None"),
        ("sex == 'F'", "no level 'F'"),
        ("stage > 'I'", "no order"),
        ("age", "needs a condition"),
        ("age >", "Cannot read where"),
        ("seen > 2020", "Write a date as"),
        ("__import__('os').getpid() > 0", "Cannot use"),
        ("not " * 60 + "ill", "nested 50 deep"),
    ],
)
def test_a_wrong_condition(federation, where, message):
    with pytest.raises(ArgumentError, match=message):
        Cohort(CLIENTS, where=where)


def test_only_a_row_that_no_other_condition_shuts_out_is_an_error(federation):
    adults = Cohort(CLIENTS, where="age >= 40")
    assert adults.subset("1 / (age - 30) > 0").histogram("age", [0, 99]).sum() > 0
    with pytest.raises(DataError, match="'/' of age is not a finite"):
        adults.subset("1 / (age - 50) > 0").histogram("age", [0, 99])


def test_wrong_arguments(cohort):
    for call, message in [
        (lambda: Cohort("ada"), "list of IDs"),
        (lambda: cohort.features(["age", "ill"], "ill"), "x has ill, which is y"),
        (lambda: Cohort(["ada", "ada"]), "'ada' twice"),
        (lambda: Cohort(CLIENTS, {"age": str}), "must be float, bool"),
        (lambda: cohort.histogram("age", 10), "rising list"),
        (lambda: cohort.histogram("age", [2, 1]), "rising list"),
        (lambda: cohort.histogram("sex", [0, 1]), "sex is a category"),
        (lambda: cohort.describe(by="age"), "by must be a category"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            call()


def test_an_empty_cohort(federation):
    empty = Cohort(CLIENTS, {"age": float, "seen": datetime.date}, where="age > 200")
    for call in (empty.describe, lambda: empty.describe("client"), lambda: empty.glm("age ~ 1")):
        with pytest.raises(DataError, match="empty: no row meets"):
            call()


def test_a_value_outside_the_levels_is_not_dropped(federation):
    with pytest.raises(DataError, match="'stage': it holds a value that is not among") as raised:
        Cohort(["cy"], {"stage": ["I", "II"]}).describe()
    assert raised.value.client_id == "cy"
    assert "III" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "column", "message"),
    [
        ("age", {"type": "text"}, "type of age: number at north, south; text at west"),
        ("dose", {"type": "number", "unit": "g"}, "unit of dose: mg at north; g at west"),
        ("sex", {"type": "category", "levels": ["f", "m"]}, r"levels of sex: .*'m'\] at west"),
    ],
)
def test_sites_that_disagree(federation, sites, name, column, message):
    sites[0].declare({**COLUMNS, "dose": {"type": "number", "unit": "mg"}})
    sites[2].declare({**COLUMNS, name: column})
    with pytest.raises(DataError, match=message):
        Cohort(CLIENTS)
    Cohort(["ada", "cy"])
    Cohort(CLIENTS, {"weight": float})
    if name == "dose":
        with pytest.raises(DataError, match=message):
            Cohort(CLIENTS, {"dose": float})


def test_a_level_or_a_column_that_one_site_lacks(federation, sites):
    sites[2].declare({"stage": {"type": "category", "levels": ["II", "I"]}})
    with pytest.warns(RuntimeWarning) as warned:
        table = Cohort(CLIENTS).describe()
    text = " ".join(str(warning.message) for warning in warned)
    assert "leaves out age, which is not at west" in text
    assert "levels of stage" in text
    assert table["count"][1:4].tolist() == TRIAL.stage.value_counts().sort_index().tolist()
