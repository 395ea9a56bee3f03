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
    rows = rows.assign(zeros=[0.0, -0.0] * 6, coded=[9.99e30, *np.arange(11) / 7])
    table = spread(rows).describe()
    assert_like_pandas(table, rows, ["lone", "tiny", "coded"])
    assert table.loc["zeros", FIELDS[1:]].tolist() == [0] * 5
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
        ("seen >= 2024-10-15", "Write a date as"),
        ("15/10/2024 < seen + 1", "Write a date as"),
        ("stamp in [2024-10-15]", "is arithmetic"),
        ("seen >= 2024-01-05", "a date in quotes"),
        ("seen > age", "cannot be compared with age"),
        ("seen > '2024-10-15 08:00+02:00'", "without a time zone"),
        ("age > '40'", "Text stands only for a level or a date"),
        ("stage in ['I', None]", "stage is None"),
        pytest.param("f(" + "-" * 900 + "1)", "Cannot read where", id="deep"),
        ("age > 10**400", "not a finite number"),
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
        (lambda: cohort.histogram("age", ["0", "1"]), "Text and dates are not numbers"),
        (lambda: cohort.histogram("age", [False, True]), "or more numbers"),
        (lambda: cohort.histogram("age", [0, 10**5000]), "that a float can hold"),
        (lambda: cohort.histogram("age", pd.date_range("2020", periods=3)), "dates are not"),
        (lambda: cohort.histogram("days", np.array([0, 9], "m8[D]")), "timedeltas are only"),
        (lambda: cohort.histogram("seen", [2020, 2021, np.inf]), "or more dates"),
        (lambda: cohort.histogram("seen", [20200101, 20210101]), "or more dates"),
        (lambda: cohort.histogram("seen", pd.date_range("2020", periods=2, tz="UTC")), "time zone"),
        (lambda: cohort.kaplan_meier("days", "died", times=["365"]), "times must be"),
        (lambda: cohort.kaplan_meier("days", "died", times=[pd.Timedelta(days=9)]), "timedeltas"),
        (lambda: cohort.features(["age"], "ill", holdout=10**400), "holdout"),
        (lambda: cohort.glm("age ~ 1").conf_int("0.05"), "alpha must be a number"),
        (lambda: cohort.describe(by=["sex", "ill"]), "the name of one category"),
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


@pytest.mark.parametrize(
    "spell", [lambda e: e, lambda e: e.date, np.array, lambda e: e.astype(str)]
)
def test_a_dates_bins_are_dates(cohort, spell):
    edges = pd.date_range("2020-01-01", periods=3, freq="YS")
    counts = cohort.histogram("seen", spell(edges))
    assert counts.tolist() == [(TRIAL.seen < "2021").sum(), TRIAL.seen.between(*edges[1:]).sum()]
    assert counts.index[0] == pd.Interval(*edges[:2], "left")


def test_the_days_between_two_dates_take_timedeltas(cohort):
    days, weeks = "seen - '2020-01-01'", pd.to_timedelta([0, 10, 20], "W")
    assert cohort.histogram(days, weeks).tolist() == cohort.histogram(days, [0, 70, 140]).tolist()
    by_week, by_day = (cohort.kaplan_meier(days, "died", times=t) for t in (weeks, [0, 70, 140]))
    np.testing.assert_array_equal(by_week, by_day)


def test_a_column_called_client_is_not_taken_for_the_clients(ward):
    cohort = ward(TRIAL[["client", "days", "died"]])
    for ask in (
        lambda: cohort.describe(by="client"),
        lambda: cohort.cox("days", duration="days", event="died", strata="client"),
    ):
        with pytest.raises(ArgumentError, match="could mean the clients, or the column"):
            ask()
    counts = cohort.describe(by='Q("client")').loc["days"].xs("count", level=1)
    assert counts.to_dict() == TRIAL.client.value_counts().to_dict()


def test_a_sites_text_reaches_no_terminal(ward):
    from matplotlib.figure import Figure

    name, levels = "arm", np.where(TRIAL.ill, "a\x1b[31m\u202e", "b\xa0\x9bc")
    cohort = ward(TRIAL[["days", "died"]].assign(**{name: levels}))
    fit = cohort.glm("days ~ arm")
    curves = cohort.kaplan_meier("days", "died", by=name, times=[9])
    with pytest.raises(ArgumentError) as raised:
        cohort.histogram(name, [0, 1])
    views = [fit, fit.params, fit.summary().to_string(), fit._repr_html_(), curves]
    views += [cohort.describe(), cohort.describe(by=name), cohort.features([name], "died")]
    views += [raised.value, curves.plot(Figure().add_subplot()).get_legend().texts[0].get_text()]
    views += [Cohort(CLIENTS[1:2], {"age\x1b[2J": float})]
    for view in map(str, views):
        assert not set(view) & set("\x1b\x9b\u202e")
        assert r"\x1b[" in view or r"\x9b" in view
    assert curves.index[1][0] == "b\xa0\\x9bc"
