"""The manual's page, the examples and the benchmark."""

import contextlib
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.metrics import roc_auc_score

from benchmarks import glm
from examples import heart_disease
from tests.learning.test_notebooks import Kernel, accuracy, printed, shown
from tests.stats.test_by_client import reml

pytestmark = pytest.mark.slow
NAMES = heart_disease.COLUMNS.split(",")


def samples(page):
    """Each block of Python, and the output that follows it."""
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    return re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", text, re.S)


def test_the_manual_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    try:
        for code, output in samples("statistics.md"):
            exec(code, names)
            assert capsys.readouterr().out.split() == output.split()
    finally:
        names["federation"].close()
        names["cluster"].close()
    assert names["metrics"]["num_examples"] > 600


def test_the_rules_page_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names, shown_on_page = {}, [pair for pair in samples("rules.md") if pair[1]]
    assert len(shown_on_page) == 2
    for code, output in shown_on_page:
        exec(code, names)
        assert capsys.readouterr().out.split() == output.split()


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The survival notebook, once it has run.

    Any two sets of people behind its figures are the same or far apart. So no site withholds
    anybody, whatever its secret key, and only grouped times and quartiles are approximate.
    """
    with contextlib.closing(Kernel(tmp_path_factory.mktemp("study"))) as kernel:
        kernel.run_example("survival_study.ipynb", logs="A proposal of the coordinator")
        yield kernel


@pytest.fixture(scope="module")
def patients(study):
    files = map(Path, study.value("list(map(str, files))"))
    rows = pd.concat([pd.read_csv(f).assign(client=f.stem) for f in files], ignore_index=True)
    return rows.assign(chemo=(rows.arm == "chemotherapy") * 1)


@pytest.fixture(scope="module")
def included(patients):
    rows = patients[(patients.age < 80) & patients.stage.isin(["II", "III"])]
    chance = smf.logit("chemo ~ age + sex + diabetes + stage + client", rows).fit(disp=0).predict()
    share = rows.chemo.mean()
    return rows.assign(weight=np.where(rows.chemo, share / chance, (1 - share) / (1 - chance)))


def numbers(kernel, table):
    return np.array(kernel.value(f"np.asarray({table}, float).astype(str).tolist()"), float)


def test_the_study_has_one_proposal_to_closed_sites_and_draws_each_figure_once(study):
    assert shown(study.outputs[study.cell(".propose(")], "text/plain")[0].count("pending") == 3
    review = printed(study.outputs[study.cell('"approve"')])
    assert "Groups of fewer than 5 people are withheld" in review
    images = [len(shown(study.outputs[cell], "image/png")) for cell in study.cells]
    assert images == [cell.count(".plot(") for cell in study.cells]


def test_the_studys_flow_and_tables(study, patients, included):
    young = patients[patients.age < 80]
    remaining = [len(patients), len(young), young.stage.count(), len(included)]
    assert study.value("flow.remaining.tolist()") == remaining
    for table, weight in {"table_1": 1, "weighted_table_1": included.weight}.items():
        rows = included.assign(weight=weight).query("chemo == 1")
        mean = np.average(rows.age, weights=rows.weight)
        spread = np.cov(rows.age, aweights=rows.weight) ** 0.5
        assert (
            study.value(f"{table}.chemotherapy['age', 'mean (SD)']") == f"{mean:.1f} ({spread:.1f})"
        )
        assert study.value(f"{table}.chemotherapy['cea', 'missing']") == str(rows.cea.isna().sum())
    assert study.value("float(table_1.SMD['stage'].iloc[0])") > 0.5
    assert study.value("max(float(each or 0) for each in weighted_table_1.SMD)") < 0.1


def test_the_studys_curves(study, included):
    for arm, rows in included.groupby("arm"):
        exact = sm.SurvfuncRight(rows.years, rows.died, freq_weights=rows.weight)
        times, survival = numbers(study, f"curves.loc['{arm}'].survival[:6.0].reset_index()").T
        expected = np.interp(times, exact.surv_times, exact.surv_prob)
        np.testing.assert_allclose(survival, expected, atol=0.02)
        median = numbers(study, f"medians.loc['{arm}', 'median']")
        assert np.interp(median, exact.surv_times, exact.surv_prob) == pytest.approx(0.5, abs=0.02)


def test_the_studys_hazard_ratios(study, included):
    def fit(formula, rows):
        options = {"status": rows.died.to_numpy(), "strata": rows.client.to_numpy()}
        found = smf.phreg(f"years ~ {formula}", rows, ties="efron", **options).fit()
        place = found.model.exog_names.index("chemo")
        return found.params[place], found.bse[place], found.conf_int()[place]

    complete, formula = included.dropna(), "chemo + age + sex + diabetes + stage + np.log(cea)"
    crude, weighted, adjusted = numbers(study, "table_2")
    for ours, text, rows in ((crude, "chemo", included), (adjusted, formula, complete)):
        coefficient, _, interval = fit(text, rows)
        np.testing.assert_allclose(ours, [len(rows), *np.exp([coefficient, *interval])], rtol=1e-6)
    assert crude[2] > 0.85
    assert weighted[2] < 0.7 < weighted[3] < 1
    assert adjusted[2] < 0.7 < adjusted[3] < 1
    assert numbers(study, "proportional.p").min() > 0.05
    own, errors = np.transpose([fit(formula, rows)[:2] for _, rows in complete.groupby("client")])
    forest = numbers(study, "by_site.summary(TERM)[['coef', 'std err']]")
    np.testing.assert_allclose(forest, [*zip(own, errors), reml(own, errors**2)[:2]], rtol=1e-6)


def test_the_studys_validation(study, included):
    rows = included.dropna().assign(y=lambda rows: (rows.died & (rows.years <= 3)) * 1)
    for name, own in rows.groupby("client"):
        formula = "y ~ chemo + age + sex + diabetes + stage + np.log(cea)"
        score = smf.logit(formula, rows.drop(own.index)).fit(disp=0).predict(own, which="linear")
        slope = sm.Logit(own.y, sm.add_constant(score)).fit(disp=0).params.iloc[1]
        (intercept,) = sm.Logit(own.y, np.ones(len(own)), offset=score).fit(disp=0).params
        columns = ["rows", "concordance", "calibration_slope", "calibration_intercept"]
        np.testing.assert_allclose(
            numbers(study, f"table_3.loc['{name}', {columns}]"),
            [len(own), roc_auc_score(own.y, score), slope, intercept],
            rtol=1e-6,
        )


def run_heart_disease_study(folder, work, monkeypatch):
    """Checks Table 1 and the odds ratios against the pooled files, and returns the accuracy."""
    monkeypatch.setenv("HEART_DISEASE_FOLDER", str(folder))
    files = sorted(Path(folder).glob("processed.*.data"))
    rows = pd.concat(pd.read_csv(file, names=NAMES, na_values="?") for file in files)
    rows["disease"], rows["pain"] = (rows.num > 0) * 1, 4 - rows.cp.clip(lower=2)
    fit = smf.logit("disease ~ I(age / 10) + C(sex) + C(pain)", rows).fit(disp=False)
    with contextlib.closing(Kernel(work)) as kernel:
        kernel.run_example("heart_disease_study.ipynb")
        cholesterol = kernel.value("table_1.loc['cholesterol', ['count', 'mean']].tolist()")
        assert cholesterol == pytest.approx(
            rows.chol[rows.chol > 0].agg(["count", "mean"]).tolist()
        )
        odds = kernel.value("odds['odds ratio'].tolist()")
        assert odds == pytest.approx(np.exp(fit.params).tolist(), rel=1e-6)
        assert "withheld" in shown(kernel.outputs[kernel.cell("histogram(")], "text/plain")[0]
        assert len(shown(kernel.outputs[kernel.cell("fit.plot()")], "image/png")) == 1
        return accuracy(kernel.outputs[kernel.cell("learning.train(")])


def test_the_heart_disease_study_on_made_up_hospitals(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    for hospital, count in zip(heart_disease.HOSPITALS, [300, 250, 120, 200]):
        table = pd.DataFrame(random.normal(130, 20, [count, 14]).round(), columns=NAMES)
        table["age"] = random.normal(54, 9, count).round().clip(21, 79)
        table[["sex", "exang", "cp"]] = random.integers([0, 0, 1], [2, 2, 5], [count, 3]) * 1.0
        table["num"] = random.integers(2, size=count) * random.integers(1, 5, count)
        table["oldpeak"] = (random.normal(size=count) + 3 * (table.num > 0)).round(1)
        table["ca"] = table.loc[:9, "thalach"] = np.nan
        table.loc[: {"switzerland": count, "va": 40}.get(hospital, -1), "chol"] = 0
        table.to_csv(tmp_path / f"processed.{hospital}.data", header=False, index=False, na_rep="?")
    assert run_heart_disease_study(tmp_path, tmp_path, monkeypatch) > 0.85


def test_the_benchmark(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["glm", "--rows", "2000", "--repeats", "1"])
    glm.main()
    assert capsys.readouterr().out.splitlines()[-1].startswith("| Weighted linear")
