"""An approval opens the tables that its review names, and no others."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec import DataError, PolicyError
from fedexec.data.request import DATASET_SERVICE, Field, Request
from fedexec.graphs.site_calls import site_call
from fedexec.stats import Cohort
from tests.consent.sites import command, refusal
from tests.data.reading import write
from tests.data.tables import declare

KEPT = Path(__file__).with_name("kept") / "tables-v2"
IDS = tff.FederatedType(np.str_, tff.CLIENTS)
SIZES = {"a": 20, "b": 30}


def summed(work):
    each = tff.tensorflow.computation(work, np.str_)
    return tff.federated_computation(
        lambda ids: tff.federated_sum(tff.federated_map(each, ids)), IDS
    )


def counter(table=None):
    examples = fedexec.client_dataset({"v": tf.float32}, table=table)
    return summed(lambda client: examples(client).reduce(0, lambda count, _: count + 1))


@summed
def count_b_in_disguise(client):
    field = Field(name="v", dtype="float32", shape=(), columns=("v",))
    text = Request(fields=[field], table="b").to_json()
    request = tf.strings.join([text[:-3], tf.strings.substr(client, 0, 0), text[-3:]])
    (variant,) = site_call(DATASET_SERVICE, [request, client], [tf.variant])
    return tf.raw_ops.DatasetCardinality(input_dataset=tf.ensure_shape(variant, []))


class Site:
    """A closed site, whose state outlasts its workers."""

    def __init__(self, folder, start_worker, cleanup):
        self._folder, self._start, self._cleanup = folder, start_worker, cleanup
        self.state, self.policy = folder / "state", write(folder / "policy", '{"version": 1}')
        for name, size in SIZES.items():
            rows = pd.DataFrame({"id": range(size), "v": range(size)})
            write(folder / f"data/{name}.csv", rows.to_csv(index=False))

    def serve(self, *tables):
        """Without any, it has the file a.csv, and no name for it."""
        flags = ["--data", self._folder / "data"]
        flags += [f"--dictionary={declare(self._folder, name)}" for name in tables]
        if not tables:
            flags = ["--data", self._folder / "data/a.csv", "--person", "id"]
        flags += ["--state-dir", self.state, "--policy", self.policy, "--threads", 1]
        (self._folder / "north-1.log").unlink(missing_ok=True)  # It has the last worker's port.
        worker = self._start("north", *flags, closed=True)
        return self._cleanup.enter_context(fedexec.connect([worker.address]))

    def approve(self, proposal):
        """Returns what the operator was shown."""
        shown = command("review", "show", proposal.id, "--state-dir", self.state).out
        assert command("review", "approve", proposal.id, "--state-dir", self.state).code == 0
        return " ".join(shown.split())

    def last_line(self):
        return json.loads((self.state / "audit.jsonl").read_text().splitlines()[-1])


@pytest.fixture
def site(tmp_path, start_worker, cleanup):
    return Site(tmp_path, start_worker, cleanup)


def cohort(table=None):
    return Cohort(["north"], {"v": float}, table=table)


def test_an_approval_stays_with_its_table_while_the_sites_tables_change(site):
    default, of_a, of_b = counter(), counter("a"), counter("b")
    federation = site.serve("a")
    proposal = federation.propose([cohort(), default, of_a, count_b_in_disguise], title="First")
    shown = site.approve(proposal)
    assert 'These columns of the table "a": - v' in shown
    assert 'These columns of the table "a", of the split "train": "v"' in shown
    assert 'Any columns that it chooses while it runs, of the tables "a".' in shown
    assert len(cohort()) == len(cohort("a")) == of_a(["north"]) == default(["north"]) == 20
    assert site.last_line()["tables"] == ["a"]
    rules = {"version": 1, "approved": proposal.fingerprints}
    site.policy.write_text(json.dumps(rules))

    federation = site.serve("a", "b")
    assert len(cohort("a")) == of_a(["north"]) == 20
    assert "has not approved" in refusal(len, cohort("b"))
    for program in (of_b, count_b_in_disguise):
        assert "has not approved" in refusal(program, ["north"])
    for attempt in (lambda: default(["north"]), lambda: federation.propose(default, title="No")):
        with pytest.raises(DataError, match="several tables. Choose from 'a', 'b'"):
            attempt()

    federation = site.serve("b")
    assert "has not approved" in refusal(len, cohort())
    assert "has not approved" in refusal(default, ["north"])
    with pytest.raises(PolicyError, match="had other tables"):
        federation.propose([cohort(), default, of_a, count_b_in_disguise], title="First")
    assert 'the table "b"' in site.approve(federation.propose([cohort(), default], title="Second"))
    assert len(cohort()) == default(["north"]) == 30


def test_a_study_has_one_id_whatever_the_table_is_called_but_not_one_approval(site):
    program = counter()
    proposal = site.serve().propose([cohort(), program], title="A study")
    assert "the table" not in site.approve(proposal)
    assert len(cohort()) == program(["north"]) == 20 and "tables" not in site.last_line()

    federation = site.serve("b")
    assert "has not approved" in refusal(len, cohort())
    assert "has not approved" in refusal(program, ["north"])
    (site.state / f"consent/{proposal.id}.study.json").unlink()  # Its decision is left behind.
    again = federation.propose([cohort(), program], title="A study")
    assert (again.id, again.status()) == (proposal.id, {"north": "pending"})


def test_both_sides_are_told_what_the_site_lacks(site, tmp_path):
    def told(*programs):
        proposal = federation.propose(list(programs), title="A study")
        (note,) = proposal.notes().values()
        shown = site.approve(proposal)
        assert note in shown.replace(" - ", " ") and ("cannot run" in shown) == bool(note)
        return note.split(", so what asks for that cannot run here.")[:-1]

    examples = fedexec.client_dataset({"V": tf.float32, "x": tf.float32})
    of_x = summed(lambda client: examples(client).reduce(0, lambda count, _: count + 1))
    settings = fedexec.client_metadata({"size": tf.int32})
    of_metadata = summed(lambda client: settings(client)["size"])

    federation = site.serve("a")
    of_w = Cohort(["north"], {"v": float, "w": float})
    assert told(cohort(), counter("a"), count_b_in_disguise) == []
    with pytest.warns(RuntimeWarning, match='At .*: The site has no table "b"'):
        assert told(cohort("a"), counter("b")) == ['The site has no table "b"']
    assert told(of_w, of_x) == ['The site\'s table "a" has no column "w", "x"']
    assert told(of_metadata) == ["The site has a dictionary, which hides its clients' metadata"]
    assert len(cohort("a")) == 20
    declare(tmp_path, "a", "v", "w")
    assert told(of_w) == []

    federation = site.serve()  # Its columns are not known, and may not be told.
    assert told(cohort("c"), of_x, of_metadata) == ['The site has no table "c"']


def test_a_kept_study_of_a_table_still_runs_and_no_graph_opens_a_file(site):
    shutil.copytree(KEPT, site.state)
    federation = site.serve("a", "b")
    assert len(cohort("a")) == 20
    assert "has not approved" in refusal(len, cohort("b"))
    size = summed(lambda _: tf.strings.length(tf.io.read_file("b.csv")))
    site.approve(federation.propose(size, title="A file"))
    assert "a graph may not open its files" in refusal(size, ["north"])
