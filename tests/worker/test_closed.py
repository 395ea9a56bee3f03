"""A worker that can read data is closed, says who a person is, and has one state folder."""

import hashlib
import itertools
import json
import re
import shlex
import stat
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.policy.consent.review import Review
from fedexec.policy.rules import Policy, PolicyFile
from fedexec.worker.state_folders import with_state
from fedexec.worker.worker_options import WorkerOptions
from harness.processes import PATIENCE, wait_for
from tests.consent.sites import command
from tests.privacy.site import AMPLE, private_sum
from tests.security.sites import IDS, INTEGERS, summed, total, totals, write_data

DEFAULTS = Policy(approved=frozenset(), aggregates_only=True, min_people=5)
WARDS = {"east": [1, 2, 3], "west": [10, 20, 30]}
KEPT = Path(__file__).with_name("kept")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """For this process and for the workers of `start`."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    write_data(tmp_path / "clinic", WARDS)
    return tmp_path


@pytest.fixture
def start(launcher, home, cleanup):
    """Runs `fedexec worker` with these words, in a folder, until it listens or ends."""
    numbers = itertools.count()

    def started(words, folder=home):
        log, argv = home / f"{next(numbers)}.log", ["worker", "--port", "0", *shlex.split(words)]
        variables = {"HOME": str(home), "XDG_STATE_HOME": str(home / "xdg")}
        function = "tests.service.launchers:with_variables"
        worker = launcher.start(function, argv, variables, str(folder), log=log)
        cleanup.callback(worker.kill)
        found = wait_for(
            lambda: re.search(r"listening on (\S+)\n", worker.output) or worker.exit_code(), words
        )
        if isinstance(found, re.Match):
            worker.address = found[1]
            state = re.search(r"Its state is in (.*)", worker.output)
            worker.state = state and Path(state[1])
        return worker

    return started


def connect(worker, **options):
    return fedexec.connect([worker.address], timeout=PATIENCE, **options)


def approve(federation, programs, *flags):
    done = command("review", "approve", federation.propose(programs, title="A study").id, *flags)
    assert done.code == 0, done.err


def refused_by(rule):
    return pytest.raises(fedexec.PolicyError, match=f"rule {rule} refuses")


def audited(path):
    lines = map(json.loads, path.read_text().splitlines())
    return [(line["outcome"], line["rule"]) for line in lines if line["event"] == "call"]


@pytest.mark.parametrize("rpc_mode", ["STREAMING", "REQUEST_REPLY"])
def test_no_file_is_read_until_the_site_approves_and_all_is_audited(start, home, rpc_mode):
    worker = start("--data clinic --person row")
    size = summed(lambda ward: tf.strings.length(tf.io.read_file(ward + ".csv")))
    whole = tff.tensorflow.computation(lambda ward: tf.io.read_file(ward + ".csv"), np.str_)
    copies = tff.federated_computation(lambda ids: tff.federated_map(whole, ids), IDS)
    with connect(worker) as proposing, connect(worker, rpc_mode=rpc_mode):
        with refused_by("approved"):
            size(list(WARDS))
        approve(proposing, [size, copies])
        assert size(list(WARDS)) == sum(f.stat().st_size for f in (home / "clinic").iterdir())
        with refused_by("aggregates_only"):
            copies(list(WARDS))
        with refused_by("min_people"):
            size(["east"])
    assert audited(worker.state / "audit.jsonl") == [
        ("refused", "approved"),
        ("ok", None),
        ("refused", "aggregates_only"),
        ("refused", "min_people"),
    ]
    assert stat.S_IMODE(worker.state.stat().st_mode) == 0o700
    assert '{"aggregates_only": true, "approved": [], "min_people": 5}' in worker.output
    assert "Each row is one person\n" in worker.output
    assert command("review", "list").err == ""


def test_a_worker_that_can_read_only_further_folders_is_closed_too(start, home):
    size = summed(lambda _: tf.strings.length(tf.io.read_file(str(home / "clinic/east.csv"))))
    with connect(start("--allow-read clinic")), refused_by("approved"):
        size(["any"])


@pytest.mark.parametrize("words", ["", "--data clinic --unrestricted"])
def test_other_workers_run_anything_and_keep_nothing(start, home, words):
    with connect(start(words)):
        assert tff.federated_computation(lambda each: each, INTEGERS)([1, 2]) == [1, 2]
    assert not (home / "xdg").exists()


def test_a_policy_changes_only_the_rules_that_it_names(start, home):
    def rule(**rules):
        (home / "policy").write_text(json.dumps({"version": 1, **rules}))

    rule(min_clients=1)
    with connect(start("--data clinic --person row --policy policy")):
        with refused_by("approved"):
            total(["east"])
        rule(approved="all")
        with refused_by("min_people"):
            total(["east"])
        rule(approved="all", min_people=3)
        assert total(["east"]) == 6
        with refused_by("aggregates_only"):
            totals(["east"])
        rule(approved="all", min_people=False, aggregates_only=False)
        assert totals(list(WARDS)) == [6, 60]


def test_the_kept_policy_that_names_every_default_as_off_opens():
    kept = PolicyFile(str(KEPT / "policy-v1-off.json"), knows_callers=False, closed=True)
    assert kept.current() == Policy()


@pytest.mark.parametrize("rules", ['"approved": false', '"approved": "none"', '"min_people": 0'])
def test_no_other_word_switches_a_rule_off(rules):
    with pytest.raises(ValueError, match="must be"):
        Policy.parse(f'{{"version": 1, {rules}}}'.encode())


def test_review_knows_from_the_kept_note_that_its_worker_is_closed():
    assert Review(str(KEPT / "closed-v1"), None, None).rules() == DEFAULTS


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "--person row if .*--person client if .*--person COLUMN"),
        ("--dictionary nobody", "say who a person is"),
        ("--dictionary visits --person row", "its person is 'id', and --person is 'row'"),
        ("--unrestricted --policy few", "min_people needs to know who a person is"),
        ("--unrestricted --policy budget", "budget needs to know who a person is"),
        ("--person row --loader a:b", "--name, or a --state-dir"),
        ("--person row --allow-read ~", "--state-dir is inside --data or --allow-read"),
        ("--person row --data clinik", "must name a folder or a file"),
    ],
)
def test_a_worker_does_not_start_on_a_guess(start, home, words, message):
    columns = {"value": {"type": "number"}}
    for name, content in {
        "nobody": {"columns": columns},
        "visits": {"person": "id", "columns": columns},
        "few": {"min_people": 5},
        "budget": {"budget": {"epsilon": 1, "delta": 1e-6}},
    }.items():
        (home / name).write_text(json.dumps({"version": 1, **content}))
    worker = start(words if "--data" in words else f"--data clinic {words}")
    assert worker.exit_code() == 1
    assert re.search(message, worker.output)
    assert not (home / "xdg").exists()


@pytest.mark.parametrize("words", ["", "--dictionary columns"])
def test_a_worker_does_not_start_without_its_person_column(start, home, words):
    (home / "columns").write_text('{"version": 1, "columns": {"value": {"type": "number"}}}')
    worker = start(f"--data clinic --person rows {words}")
    assert worker.exit_code() == 1
    told = "'east' has no column 'rows'.*'value'.*--person row if .*--person client if .*COLUMN"
    assert re.search(told, worker.output)


@pytest.mark.parametrize(("name", "text"), [("a.parquet", "?"), ("a.csv", ""), ("a.json", "[]")])
def test_no_other_fault_of_the_data_keeps_it_from_starting(start, home, name, text):
    (home / "clinic" / name).write_text(text)
    worker = start("--data clinic --person id")
    assert "Each ID in the column 'id' is one person" in worker.output
    with connect(worker) as federation:
        approve(federation, total)
        with pytest.raises(fedexec.DataError, match="names as --person"):
            total(["east"])
    wait_for(lambda: "The file has no column 'id'" in worker.output, "the detail in the log")
    assert "The file's column is" not in worker.output


@pytest.mark.parametrize("person", ["client", "id"])
def test_one_patients_visits_are_one_person(start, home, person):
    (home / "patients").mkdir()
    for number in range(5):
        (home / f"patients/{number}.csv").write_text("id,value\n" + f"{number},{number}\n" * 7)
    with connect(start(f"--data patients --person {person}")) as federation:
        approve(federation, total)
        assert total(federation.client_ids) == 7 * (1 + 2 + 3 + 4)
        with refused_by("min_people"):
            total(federation.client_ids[1:])


@pytest.mark.parametrize("person", ["client", "id"])
def test_under_a_budget_one_patients_visits_weigh_as_one(start, home, person):
    (home / "ada.csv").write_text("id,a\n" + "7,1\n" * 200)
    (home / "policy").write_text(json.dumps({"version": 1, "approved": "all", "budget": AMPLE}))
    worker = start(f"--data ada.csv --person {person} --policy policy")
    assert command("review", "budget", "--start").code == 0
    with connect(worker):
        noised = private_sum(fedexec.Privacy(clip_norm=1, noise_multiplier=1))(["ada"])
    assert abs(noised - 1) < 10


def test_no_graph_opens_the_files_that_hold_peoples_ids(start):
    size = summed(lambda ward: tf.strings.length(tf.io.read_file(ward + ".csv")))
    with connect(start("--data clinic --person value --unrestricted")):
        with pytest.raises(fedexec.PolicyError, match="may not open its files"):
            size(["east"])
        with pytest.raises(fedexec.DataError, match="no study may read"):
            total(["east"])


def test_each_data_set_has_one_folder_from_anywhere_and_review_finds_it(start, home):
    assert "No worker keeps its state" in command("review", "list").err
    for site in ("a's", "b"):
        write_data(home / site / "clinic", WARDS)
    first = start("--data clinic --person row")
    with connect(first) as federation:
        approve(federation, total)
    others = [start("--data clinic --person row", home / site) for site in ("a's", "b")]
    assert len({worker.state for worker in (first, *others)}) == 3
    with connect(others[0]), refused_by("approved"):
        total(list(WARDS))

    first.kill()
    (home / "link").symlink_to(home / "clinic")
    with connect(start("--data=~/b/../link --person row --name new", home / "b")):
        assert total(list(WARDS)) == 66

    _, *choices = command("review", "list").err.splitlines()
    (own,) = [line for line in choices if line.endswith(f"# {home / 'clinic'}")]
    assert len(choices) == 3
    assert "approved" in command("review", "list", *shlex.split(own, comments=True)).out


def test_a_path_means_one_place_and_other_data_in_a_folder_is_noticed(start, home):
    (home / "policy").write_text('{"version": 1}')
    flags = "--person row --state-dir=~/state --audit-log=~/log --policy=~/policy"
    worker = start(f"--data ../clinic {flags}", write_data(home / "elsewhere", WARDS))
    with connect(worker) as federation:
        approve(federation, total, "--state-dir=~/state")
        assert total(list(WARDS)) == 66
    assert (worker.state, audited(home / "log")) == (home / "state", [("ok", None)])
    assert Review(str(worker.state), None, None).rules() == DEFAULTS
    assert "last served" not in worker.output
    assert "last served" in start(f"--data elsewhere {flags}").output


def test_a_cluster_rehearses_a_real_site_outside_the_home_folder(home):
    with (
        fedexec.LocalCluster(["~/clinic"], unrestricted=False) as cluster,
        fedexec.connect(cluster.addresses) as federation,
    ):
        with refused_by("approved"):
            total(list(WARDS))
        approve(federation, total, "--state-dir", cluster.workers[0].state_dir)
        cluster.workers[0].restart()
        assert total(list(WARDS)) == 66
    assert not Path(cluster.workers[0].state_dir).exists()
    assert not (home / "xdg").exists()


def test_the_name_of_a_state_folder_never_changes(home):
    options = with_state(WorkerOptions(data="/nowhere/clinic a.csv"))
    digest = hashlib.sha256(b"'/nowhere/clinic a.csv'").hexdigest()[:12]
    assert options.state_dir == str(home / f"xdg/fedexec/clinic-a-{digest}")
