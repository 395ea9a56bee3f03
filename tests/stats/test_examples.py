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

from benchmarks import glm
from examples import heart_disease, survival
from tests.learning.test_notebooks import Kernel, accuracy, shown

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


def test_survival(capsys):
    survival.main()
    output, random = capsys.readouterr().out, np.random.default_rng(0)
    parts = [survival.make_patients(*each, random) for each in survival.HOSPITALS.values()]
    rows = pd.concat(parts, keys=range(3))
    x, strata = np.column_stack([rows.arm == "drug", rows.age]), rows.index.get_level_values(0)
    expected = sm.PHReg(rows.days, x, rows.died, strata=strata, ties="efron").fit()
    assert "The sites grouped people's times" in output
    assert output.endswith(f"hazard ratio {np.exp(expected.params[0]):.3f}\n")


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
    assert capsys.readouterr().out.splitlines()[-1].startswith("| 2,000 |")
