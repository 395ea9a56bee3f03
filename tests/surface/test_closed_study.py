"""A paper's analyses at three sites that are started as the README says, under one approval."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import tensorflow as tf
from statsmodels.duration.survfunc import survdiff

import fedexec
from fedexec.cli.main import main
from harness.processes import PATIENCE
from tests.surface.test_manual import commands, with_changes

SIZES = {"north": 700, "south": 500, "west": 300}
COLUMNS = {"age": float, "nodes": float, "size": ["small", "medium", "large"]}
COLUMNS |= {"arm": ["control", "drug"], "days": float, "died": bool}
FORMULAS = ["died ~ arm", "died ~ arm + age + size", "died ~ arm * age + log1p(nodes)"]
YEARS = 365 * np.arange(1, 7)


def make_women():
    """Two are under 25, and two at the last site have a large tumour."""
    random, size = np.random.default_rng(0), sum(SIZES.values())
    rows = pd.DataFrame({"site": np.repeat(list(SIZES), list(SIZES.values()))})
    rows["age"] = [22, 24, *random.integers(25, 90, size - 2)]
    rows["nodes"] = random.poisson(3, size)
    rows["size"] = random.choice(COLUMNS["size"], size, p=[0.5, 0.35, 0.15])
    rows.loc[(rows.site == "west") & (rows["size"] == "large"), "size"] = "medium"
    rows["arm"] = random.choice(COLUMNS["arm"], size)
    rows.loc[size - 2 :, "size"] = "large"
    risk = np.exp(0.01 * (rows.age - 55) + 0.1 * rows.nodes - 0.4 * (rows.arm == "drug"))
    death, lost = random.exponential(2500 / risk), random.uniform(500, 4000, size)
    return rows.assign(days=np.ceil(np.minimum(death, lost)), died=death < lost)


@pytest.fixture
def sites(run_worker, tmp_path, monkeypatch):
    """From each worker's address to its state folder."""
    monkeypatch.chdir(tmp_path)
    for command in commands("docs/certificates.md", "certs"):
        assert main([word.replace("clinic-a.example", "127.0.0.1") for word in command]) == 0
    (command,), processes = commands("README.md", "worker"), []
    for site, rows in make_women().groupby("site"):
        Path(site).mkdir()
        rows.drop(columns="site").to_csv(f"{site}/{site}.csv", index=False)
        changes = {"/srv/clinic": str(tmp_path / site), "0.0.0.0": "127.0.0.1"}
        changes["clinic-certs"] = str(tmp_path / "clinic-certs")
        processes.append(run_worker(*(with_changes(w, changes) for w in command[1:]), "--port", 0))
    found = {}
    for process in processes:
        process.wait_for_output("listening on ")
        address = re.search(r"listening on (\S+)", process.output)[1]
        found[address] = re.search(r"Its state is in (.*)", process.output)[1]
    return found


def test_nothing_then_a_whole_study_then_nothing(sites, cleanup):
    federation = cleanup.enter_context(fedexec.connect(list(sites), certs="my-certs"))
    clients, women = federation.client_ids, make_women().query("age >= 25")
    cohort = fedexec.stats.Cohort(clients, COLUMNS, where="age >= 25")
    features = cohort.features(["age", "nodes", "arm"], "died")
    process = fedexec.learning.build_fed_avg(
        lambda: tf.keras.Sequential([tf.keras.Input([4]), tf.keras.layers.Dense(1, "sigmoid")]),
        data=features.train,
        loss=tf.keras.losses.BinaryCrossentropy(),
    )
    follow_up = {"duration": "days", "event": "died"}
    study = {
        "table": lambda: cohort.describe(by="arm"),
        **{text: lambda text=text: cohort.glm(text, "binomial") for text in FORMULAS},
        "subgroup": lambda: cohort.subset("age >= 60").glm("died ~ arm + nodes", "binomial"),
        "curves": lambda: cohort.kaplan_meier(**follow_up, by="arm", times=YEARS),
        "log-rank": lambda: cohort.log_rank(**follow_up, by="arm"),
        "log-rank by client": lambda: cohort.log_rank(**follow_up, by="arm", strata="client"),
        "cox": lambda: cohort.cox("arm + age", **follow_up),
        "cox by client": lambda: cohort.cox("arm + nodes", **follow_up, strata="client"),
        "training": lambda: process.next(process.initialize(), clients).metrics,
    }

    def assert_nothing_runs(message):
        for ask in study.values():
            with pytest.raises(fedexec.PolicyError, match=message):
                ask()

    def review(verb):
        for folder in sites.values():
            assert main(["review", verb, proposal.id, "--state-dir", folder]) == 0

    assert_nothing_runs(r"has not approved it.*propose\(")
    proposal = federation.propose([cohort, process], title="The drug and survival")
    review("approve")
    assert set(proposal.wait(PATIENCE).values()) == {"approved"}
    found = {name: ask() for name, ask in study.items()}
    review("revoke")
    assert_nothing_runs("revoked its approval")

    for arm, rows in women.groupby("arm"):
        table = found["table"][arm]
        assert table.loc["age", ["count", "mean"]].tolist() == pytest.approx(
            [len(rows), rows.age.mean()]
        )
        assert np.isnan(table.loc["size=large", "count"])
        curve = sm.SurvfuncRight(rows.days, rows.died)
        yearly = curve.surv_prob[np.searchsorted(curve.surv_times, YEARS, "right") - 1]
        np.testing.assert_allclose(found["curves"].survival[arm], yearly, atol=0.03)
    pooled = women.assign(died=1 * women.died)
    for name, formula, rows in [
        (FORMULAS[0], FORMULAS[0], pooled),
        (FORMULAS[2], "died ~ arm * age + np.log1p(nodes)", pooled),
        ("subgroup", "died ~ arm + nodes", pooled.query("age >= 60")),
    ]:
        expected = smf.logit(formula, rows).fit(disp=False)
        np.testing.assert_allclose(found[name].params, expected.params, rtol=1e-6)
        assert found[name].notes == []
    assert len(women) - 50 < found[FORMULAS[1]].nobs < len(women)
    assert "withheld some people" in repr(found[FORMULAS[1]])
    drug, layers = (women.arm == "drug").to_numpy(), pd.factorize(women.site)[0]
    times = women.days.to_numpy(), women.died.to_numpy()
    assert found["log-rank"].statistic == pytest.approx(survdiff(*times, drug)[0], rel=0.1)
    assert found["log-rank by client"] == pytest.approx(survdiff(*times, drug, strata=layers))
    for name, other in (("cox", women.age), ("cox by client", women.nodes)):
        x = np.column_stack([drug, other])
        expected = sm.PHReg(times[0], x, times[1], strata=layers, ties="efron").fit()
        np.testing.assert_allclose(found[name].params, expected.params, rtol=1e-6)
    assert found["training"]["num_examples"] == pytest.approx(0.8 * len(women), rel=0.05)

    for folder in sites.values():
        lines = [json.loads(line) for line in Path(folder, "audit.jsonl").read_text().splitlines()]
        ran = [line for line in lines if line["event"] == "call" and line["outcome"] == "ok"]
        assert {line["study"] for line in ran} == {proposal.id}
