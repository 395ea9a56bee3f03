"""Every step of a statistic sees the same version of the rows."""

import itertools
import os
import signal

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import fedexec
from fedexec import DataError
from fedexec.site_stats.request import Factor
from fedexec.stats import Cohort
from fedexec.stats.query import Query
from tests.stats.study import TRIAL

OLD = TRIAL[["id", "age", "days", "died", "sex"]]
# The same values in each column, and so the same counts and means.
NEW = OLD.assign(age=OLD.age.to_numpy()[::-1], days=np.roll(OLD.days, 1))
QUESTIONS = {
    "describe": lambda cohort: cohort.describe(by="sex"),
    "glm": lambda cohort: cohort.glm("died ~ age", "binomial").summary(),
    "cox": lambda cohort: cohort.cox("age", duration="days", event="died").summary(),
    "kaplan_meier": lambda cohort: cohort.kaplan_meier("days", "died"),
    "log_rank": lambda cohort: cohort.log_rank("days", "died", by="sex"),
    "features": lambda cohort: cohort.features(["age"], "died").transform(OLD),
}


def after_steps(monkeypatch, action):
    """Calls `action` with the number of each step that has been answered."""
    send, numbers = Query._send, itertools.count()

    def sending(*arguments):
        answer = send(*arguments)
        action(next(numbers))
        return answer

    monkeypatch.setattr(Query, "_send", sending)


@pytest.mark.parametrize(
    ("name", "rules"), [*((name, {}) for name in QUESTIONS), ("cox", {"min_people": 5})]
)
def test_a_file_that_is_corrected_between_steps(ward, sites, monkeypatch, name, rules):
    sites[0].rule(**rules)
    cohort, ask, last = ward(OLD), QUESTIONS[name], 1 * (name in ("glm", "cox", "describe"))
    after_steps(monkeypatch, lambda n: n == last and sites[0].hold(cohort._clients[0], NEW))
    found = ask(cohort)
    np.testing.assert_array_equal(found, ask(cohort))
    assert not np.array_equal(found, ask(ward(OLD)), equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["table1", "validate"])
def test_a_result_of_several_parts_is_of_one_version(ward, sites, monkeypatch, name):
    """The file changes after each of the steps in turn."""
    cohort = ward(OLD)
    fit, client = cohort.glm("days ~ age"), cohort._clients[0]
    ask = {
        "table1": lambda: cohort.table1(by="sex").to_csv(),
        "validate": lambda: fit.validate().to_csv(),
    }[name]
    with monkeypatch.context() as patch:
        after_steps(patch, (steps := []).append)
        whole = {ask()}
    sites[0].hold(client, OLD[:-40])
    whole.add(ask())
    assert len(whole) == 2
    for last in steps[:: max(1, len(steps) // 6)]:
        sites[0].hold(client, OLD)
        with monkeypatch.context() as patch:
            after_steps(patch, lambda n, last=last: n == last and sites[0].hold(client, OLD[:-40]))
            assert ask() in whole


def test_the_clients_own_fits_are_of_one_version(ward, sites, monkeypatch):
    fit = ward(OLD).glm("days ~ age")
    (client,), send, numbers = fit.data_versions.keys(), Query._send, itertools.count()

    def sending(query, request, parts):
        if request.step == "versions" and next(numbers) == 1:  # After the client's own fit.
            sites[0].hold(client, NEW)
        return send(query, request, parts)

    monkeypatch.setattr(Query, "_send", sending)
    expected = smf.ols("days ~ age", NEW).fit().params
    np.testing.assert_allclose(fit.by_client().estimates.loc[client], expected)


def test_rows_that_never_rest(ward, sites, monkeypatch):
    cohort = ward(OLD)
    after_steps(
        monkeypatch, lambda n: sites[0].hold(cohort._clients[0], OLD.assign(age=OLD.age + n + 1))
    )
    with pytest.raises(DataError, match="rows changed during glm, in each of 3 attempts"):
        cohort.glm("days ~ age")


def test_a_version_tells_nothing_of_the_rows(ward, sites):
    def version(cohort):
        query = cohort._query("describe").about(factors=[Factor(value=["column", "age"])])
        query.means()
        return query.header.version

    cohort = ward(OLD)
    assert version(cohort) == version(cohort) != version(cohort.subset("age > 0"))
    sites[1].hold("twin", OLD)
    sites[0].hold("twin", OLD)
    try:
        twins = [Cohort([f"{site}/twin"], {"age": float}) for site in ("north", "south")]
        assert version(twins[0]) != version(twins[1])
    finally:
        for site in sites[:2]:
            (site.data / "twin.csv").unlink()


def versions(clients, where=None, levels=("female", "male")):
    cohort = Cohort(clients, {"age": float, "days": float, "sex": list(levels)}, where=where)
    return cohort.glm("days ~ age + sex").data_versions


@pytest.mark.parametrize("rules", [{}, {"min_people": 5}])
def test_a_clients_version_changes_with_its_rows_and_nothing_else(federation, sites, rules):
    north, clients = sites[0], ["still", "moving"]
    north.rule(**rules)
    north.hold("still", OLD[:200])
    north.hold("moving", OLD[200:])
    first = versions(clients)
    north.hold("moving", OLD[200:].sample(frac=1, random_state=0))
    if rules:
        north.process.kill()
        north.start()
    assert versions(clients[::-1]) == first
    north.hold("moving", OLD[200:].assign(age=OLD.age + (OLD.index == 300)))
    assert [versions(clients)[name] == first[name] for name in clients] == [True, False]


def test_a_clients_version_tests_no_guess_at_its_rows(federation, sites):
    sites[0].rule(min_people=5)
    for site, client in zip(sites, ["guessed", "guess"]):
        site.hold(client, OLD)
    sites[0].hold("copy", OLD)
    sites[0].hold("pair", OLD[:2].assign(id=[9000, 9001]))
    found = versions(["guessed", "guess", "copy", "pair"])
    assert (len(set(found.values())), found["pair"]) == (4, None)
    # Neither a condition nor the order of levels that nobody has can ask whether a row is there.
    assert versions(["guessed"], "age > 30")["guessed"] == found["guessed"]
    one, other = (versions(["guessed"], None, ["female", "male", *two]) for two in ("xy", "yx"))
    assert one != other


LOADER = """
import pandas as pd

def client_ids():
    return ["ward"]

def load(client_id, split):
    return pd.read_csv({path!r}).sample(frac=1)
"""


def test_a_loader_may_shuffle_and_a_replica_may_be_lost(tmp_path, monkeypatch):
    OLD.to_csv(path := tmp_path / "rows.csv", index=False)
    (tmp_path / "shuffling.py").write_text(LOADER.format(path=str(path)))
    monkeypatch.syspath_prepend(tmp_path)
    with (
        fedexec.LocalCluster(workers=2, loader="shuffling") as cluster,
        fedexec.connect(cluster.addresses, timeout=2),
    ):

        def disturb(step):
            if step == 1:
                NEW.to_csv(path, index=False)
            elif step == 3:
                os.kill(cluster.workers[0].pid, signal.SIGKILL)

        cohort = Cohort(["ward"], {"age": float, "days": float})
        after_steps(monkeypatch, disturb)
        with pytest.warns(RuntimeWarning, match="other workers ran all the clients"):
            fit = cohort.glm("days ~ age")
    pd.testing.assert_series_equal(fit.params, smf.ols("days ~ age", NEW).fit().params)
