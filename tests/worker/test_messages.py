"""What a worker that keeps its errors at home tells, and how others' text is shown."""

import errno
import json
import os

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.cli.main import main
from fedexec.errors import facts
from fedexec.graphs import failures
from fedexec.policy.audit import AuditLog, Entry
from fedexec.policy.consent.study import Store
from fedexec.policy.ledger import Ledger
from fedexec.policy.rules import Budget
from tests.stacks import mapped

WIPE = "\x1b[2J\u202e"
LEVELS = ["plain", f"odd{WIPE}"]
SECRET = 41_237


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("messages")
    (data := folder / "north").mkdir()
    rows = [f"{SECRET},{LEVELS[row % 2]}" for row in range(6)]
    (data / "ward.csv").write_text("\n".join(["x,arm", *rows]))
    columns = {"x": {"type": "number"}, "arm": {"type": "category", "levels": LEVELS}}
    (dictionary := folder / "dictionary").write_text(json.dumps({"version": 1, "columns": columns}))
    options = {"dictionary": dictionary, "share_errors": False, "state_dir": folder / "state"}
    with fedexec.LocalCluster([data], audit_log=folder / "audit", **options) as started:
        yield started


@pytest.fixture
def federation(cluster):
    with fedexec.connect(cluster.addresses) as connected:
        yield connected


@pytest.mark.parametrize("keras", [tf.keras, keras_3], ids=["keras2", "keras3"])
def test_the_text_of_our_own_check_leaves_the_site(federation, keras):
    def model_fn():
        rnn = keras.layers.SimpleRNN(1, stateful=True)
        return keras.Sequential([keras.Input([3, 1], batch_size=4), rnn])

    examples = tf.data.Dataset.from_tensor_slices((tf.ones([7, 3, 1]), tf.ones([7, 1])))
    process = fedexec.learning.build_fed_avg(
        model_fn,
        data=examples.element_spec,
        loss=keras.losses.MeanSquaredError(),
        batch_size=4,
        shuffle=False,
    )
    with pytest.raises(fedexec.ComputationError, match="every batch must have 4 examples"):
        process.next(process.initialize(), [examples])


def test_nothing_that_is_computed_leaves_with_it(federation):
    examples = fedexec.client_dataset({"x": tf.int32})

    def told(check):
        @tff.tensorflow.computation(np.str_)
        def read(client_id):
            x = examples(client_id).take(1).get_single_element()["x"]
            with tf.control_dependencies([check(x)]):
                return tf.identity(x)

        with pytest.raises(fedexec.ComputationError) as caught:
            mapped(read)(["ward"])
        assert str(SECRET) not in str(caught.value)
        return str(caught.value)

    def chosen(x):
        texts = [tf.constant(f"fedexec says: {SECRET - n}") for n in range(20)]
        return tf.debugging.Assert(x < 0, [tf.stack(texts)[x - SECRET]])

    assert "It's too large." in told(lambda x: failures.check(x < 0, "It's too large.", x))
    assert "op Assert" in told(
        lambda x: tf.debugging.Assert(x < 0, ["fedexec says: " + tf.as_string(x)])
    )
    assert "op Assert" in told(chosen)


def assert_spelled_out(text):
    assert "\x1b" not in text and "\u202e" not in text
    assert r"\x1b[2J" in text or r"\u001b[2J" in text


def test_a_schema_keeps_its_levels_and_spells_them_out(federation):
    schema = federation.schema()
    arm = schema[schema.column == "arm"]
    assert arm.levels.tolist() == [LEVELS]
    for shown in (schema, arm, schema.levels, schema.iloc[1], schema.explode("levels")):
        assert_spelled_out(str(shown))
        assert_spelled_out(shown.to_string())


def test_a_review_spells_out_a_researchers_text(cluster, federation, capsys):
    cohort = fedexec.stats.Cohort(["ward"], {"arm": LEVELS}, where=f"arm == {LEVELS[1]!r}")
    proposal = federation.propose({WIPE: cohort}, title=WIPE, purpose=WIPE)
    assert cohort.describe() is not None
    state = ["--state-dir", str(cluster.workers[0].state_dir)]
    assert main(["review", "reject", proposal.id, "--note", WIPE, *state]) == 0
    capsys.readouterr()
    for words in (["list"], ["show", proposal.id], ["audit"]):
        assert main(["review", *words, *state]) == 0
        assert_spelled_out("".join(capsys.readouterr()))
    assert_spelled_out(proposal.notes()["north"])
    assert_spelled_out(proposal._repr_html_())
    with pytest.raises(fedexec.PolicyError) as caught:
        cohort.describe()
    assert_spelled_out(str(caught.value))
    assert main(["review", "approve", proposal.id, *state]) == 0


def test_an_error_spells_out_what_it_quotes():
    assert_spelled_out(str(fedexec.DataError(f"The sites disagree on {WIPE}.")))


def full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_is_named_to_the_researcher(tmp_path, monkeypatch):
    ledger, log = Ledger(tmp_path), AuditLog(tmp_path / "audit")
    charge = fedexec.Privacy(1, 5), Budget(epsilon=9, delta=1e-6)
    ledger.charge(*charge)
    monkeypatch.setattr(os, "fsync", full)
    for write in (
        lambda: ledger.charge(*charge),
        lambda: log.write(Entry(None, "", "call")),
        lambda: Store(tmp_path).note_worker_paths({}),
    ):
        with pytest.raises(fedexec.PolicyError) as caught:
            write()
        assert "No space left on device" in facts(caught.value).message
        assert "restore" not in facts(caught.value).message
    assert ledger.read().sums == 1


def test_a_command_names_a_full_disk_in_one_line(tmp_path, monkeypatch, capsys):
    (table := tmp_path / "all.csv").write_text("x\n1\n2\n")
    monkeypatch.setattr(os, "mkdir", full)
    words = f"data split {table} --out {tmp_path}/sites --sites 1 --clients 1"
    assert main(words.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "No space left on device" in line
