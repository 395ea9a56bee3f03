"""A person is one person to a site's rules, whichever table shows them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec import PolicyError
from fedexec.stats import Cohort
from tests.data.reading import write
from tests.data.tables import declare
from tests.privacy.site import IDS, private_sum, total_of_a

KEPT = Path(__file__).with_name("kept") / "answers-v1-tables.sqlite"
PEOPLE = pd.DataFrame({"id": range(200), "place": range(200)})
PEOPLE["a"] = np.random.default_rng(0).normal(5000, 900, 200)
VISITS = pd.concat([PEOPLE.assign(visit=n, ward=ward) for n, ward in enumerate(["east", "west"])])
EXACT = fedexec.Privacy(clip_norm=1, noise_multiplier=0)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    few = PEOPLE[:3]
    tables = {"people": PEOPLE, "visits": VISITS, "few": few, "same": few.assign(ward="east")}
    # Each ward's own are fewer than those whom they share, and together they are more.
    wards = [PEOPLE[:4].assign(ward=ward) for ward in ("east", "west")]
    tables["shared"] = pd.concat(wards)
    tables["own"] = PEOPLE[4:10].assign(ward=["east", "west"] * 3)
    tables["others"] = PEOPLE[3:6].assign(ward="east")
    dictionaries = []
    for name, rows in tables.items():
        write(folder / f"north/{name}.csv", rows.to_csv(index=False))
        numbers = rows.columns.drop(["id", "ward"], errors="ignore")
        cut = "ward" if "ward" in rows else None
        dictionaries.append(declare(folder, name, *numbers, client_column=cut))
    options = {"policy": write(folder / "policy", '{"version": 1}'), "state_dir": folder / "state"}
    with fedexec.LocalCluster(
        folder / "north", dictionary=dictionaries, threads=1, **options
    ) as up:
        yield folder, up.addresses


@pytest.fixture
def rule(site):
    """Sets the site's rules. It has forgotten its earlier answers."""
    folder, addresses = site
    (folder / "state/answers.sqlite").unlink(missing_ok=True)

    def set_rules(**rules):
        (folder / "policy").write_text(json.dumps({"version": 1, **rules}))
        return federation

    with fedexec.connect(addresses) as federation:
        yield set_rules


def counted(table, where):
    cohort = Cohort(["north", "east", "west"], table=table, where=where)
    return cohort.describe().loc["a", "count"]


@pytest.mark.parametrize(("visits", "each"), [("visit >= 0", 2), ("visit == 1", 1)])
def test_figures_from_two_tables_do_not_differ_by_one_person(rule, visits, each):
    rule(min_people=5)
    assert counted("people", "place >= 0") == 200
    assert counted("visits", f"place >= 1 and {visits}") <= 195 * each
    assert counted("visits", f"place >= 50 and {visits}") == 150 * each
    assert counted("people", "place >= 50") == 150
    assert counted("people", "place >= 51") <= 145
    assert counted("visits", f"place >= 100 and {visits}") == 100 * each
    assert counted("people", "place >= 101") <= 95


def test_a_fit_knows_another_tables_rows_from_its_own(rule):
    rule()
    people, visits = (Cohort(["north", "east", "west"], table=t) for t in ("people", "visits"))
    fit = people.glm("a ~ place")
    flattered = ["flatter" in str(fit.validate(each).attrs["notes"]) for each in (people, visits)]
    assert flattered == [True, False]


def test_rows_of_two_tables_are_different_people(tmp_path, start_cluster):
    for name, count in {"men": 198, "women": 200}.items():
        write(tmp_path / f"south/{name}.csv", PEOPLE[:count].to_csv(index=False))
    tables = [declare(tmp_path, name, "a", "place", person="row") for name in ("men", "women")]
    policy = write(tmp_path / "policy", '{"version": 1, "min_people": 5}')
    cluster = start_cluster(tmp_path / "south", dictionary=tables, policy=policy, threads=1)

    def count(table, where=None):
        return Cohort(["south"], table=table, where=where).describe().loc["a", "count"]

    with fedexec.connect(cluster.addresses):
        assert (count("men"), count("women")) == (198, 200)
        assert count("women", "place >= 1") <= 195


def test_a_kept_record_knows_the_people_of_another_table(site, rule):
    """It is of one answer about all of the table people."""
    rule(min_people=5)
    (site[0] / "state").mkdir(exist_ok=True)
    shutil.copy(KEPT, site[0] / "state/answers.sqlite")
    assert counted("visits", "place >= 1") <= 2 * 195


def test_a_person_whom_a_call_reads_in_two_tables_counts_once(rule):
    def total(second):
        one, other = (fedexec.client_dataset({"a": tf.float32}, table=t) for t in ("few", second))

        @tff.tensorflow.computation(np.str_)
        def own(client):
            is_north = tf.equal(client, "north")
            return tf.cond(
                is_north, lambda: total_of_a(one(client)), lambda: total_of_a(other(client))
            )

        summed = tff.federated_computation(
            lambda ids: tff.federated_sum(tff.federated_map(own, ids)), IDS
        )
        return summed(["north", "east"])

    rule(min_people=5)
    assert total("others") == pytest.approx(PEOPLE.a[:6].sum())
    with pytest.raises(PolicyError, match="needs 5 people"):
        total("same")


def test_each_table_of_a_call_needs_enough_people_of_its_own(rule):
    def totals(*tables):
        read = [fedexec.client_dataset({"a": tf.float32}, table=table) for table in tables]
        own = tff.tensorflow.computation(lambda c: [total_of_a(each(c)) for each in read], np.str_)
        summed = tff.federated_computation(
            lambda ids: tff.federated_sum(tff.federated_map(own, ids)), IDS
        )
        return summed(["east", "west"])

    rule(min_people=5)
    assert totals("own", "visits") == pytest.approx([PEOPLE.a[4:10].sum(), VISITS.a.sum()])
    with pytest.raises(PolicyError, match="needs 5 people"):
        totals("own", "shared")


def test_a_private_sum_clips_a_person_in_any_table_and_one_budget_pays(rule):
    rule()
    visits = fedexec.client_dataset({"a": tf.float32}, table="visits")
    assert private_sum(EXACT, examples=visits)(["north", "east", "west"]) == pytest.approx(200)

    federation = rule(budget={"epsilon": 1.2, "delta": 1e-6})
    privacy = fedexec.Privacy(clip_norm=1, noise_multiplier=5)
    cohorts = [Cohort(federation.client_ids, table=table) for table in ("people", "visits")]
    assert cohorts[0].histogram("a", [0, 10**4], privacy=privacy).sum() == pytest.approx(
        200, abs=40
    )
    with pytest.raises(PolicyError, match="rule budget refuses this: the site has spent"):
        cohorts[1].histogram("a", [0, 10**4], privacy=privacy)
