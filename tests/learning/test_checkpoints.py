"""Checkpoints: what a resumed run is, and what kills, full disks and damage cannot take away."""

import contextlib
import json
import shutil
import stat
import sys
import zipfile
from pathlib import Path

import pytest
import tensorflow_federated as tff

import fedexec
from fedexec import atomic_files
from fedexec.learning import train
from fedexec.learning.loop import checkpoint_folder, checkpoint_format
from tests.learning import study

pytestmark = pytest.mark.usefixtures("federation")

BITS = [2**bit for bit in range(10)]
# Written by format 2, after `run(101, seed=1)`. Never write it anew.
KEPT = Path(__file__).parent / "format_2"


@pytest.fixture
def run(tally, tmp_path):
    def run(rounds, checkpoint_dir=tmp_path, **options):
        options = {"clients_per_round": 3, "evaluate": float, "evaluate_every": 2, **options}
        return train(tally, BITS, rounds=rounds, checkpoint_dir=checkpoint_dir, **options)

    return run


def assert_same_run(actual, expected):
    assert actual.state == expected.state
    assert actual.to_dataframe().equals(expected.to_dataframe())


def saved_rounds(folder):
    return sorted(int(path.stem.removeprefix("round-")) for path in folder.glob("*.checkpoint"))


def description(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("run.json"))


def test_a_resumed_run_is_the_same_run_and_its_secret_seed_stays_private(run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    run(3)
    resumed = run(7)

    latest = tmp_path / "round-000007.checkpoint"
    assert_same_run(resumed, run(7, checkpoint_dir=None, seed=description(latest)["seed"]))
    assert stat.S_IMODE(latest.stat().st_mode) == 0o600
    assert saved_rounds(tmp_path) == [5, 6, 7]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_finished_run_is_returned_without_another_round(run):
    finished = run(3)
    assert_same_run(run(3, evaluate=lambda weights: 1 / 0, evaluate_every=1), finished)
    with pytest.raises(fedexec.ArgumentError, match="3 rounds, more than the 2") as refusal:
        run(2)
    assert_same_run(refusal.value.history, finished)


def test_a_run_interrupted_in_an_evaluation_keeps_its_whole_history(run):
    def interrupt(weights):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(4, seed=1, evaluate=interrupt)
    assert_same_run(run(4), run(4, checkpoint_dir=None, seed=1))


def test_whatever_is_on_disk_at_any_line_of_a_save_resumes(run, tmp_path):
    """A kill leaves what the folder holds at that instant, without the buffers in memory."""
    folder, instants = tmp_path / "run", []
    watched = {module.__file__ for module in (atomic_files, checkpoint_folder, checkpoint_format)}

    def photograph(frame, event, argument):
        if frame.f_code.co_filename not in watched:
            return None
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        if files not in instants:
            instants.append(files)
        return photograph

    run(3, folder, seed=1)
    tracer = sys.gettrace()
    sys.settrace(photograph)
    try:
        run(4, folder)
    finally:
        sys.settrace(tracer)

    expected = run(5, checkpoint_dir=None, seed=1)
    assert sum(".partial" in files for files in instants) >= 3
    for index, files in enumerate(instants):
        (copy := tmp_path / str(index)).mkdir()
        for name, content in files.items():
            (copy / name).write_bytes(content)
        assert_same_run(run(5, copy), expected)
        assert not (copy / ".partial").exists()


def test_a_full_disk_is_reported_and_loses_no_earlier_checkpoint(run, tmp_path):
    run(3, seed=1)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    (tmp_path / ".partial").symlink_to("/dev/full")

    with pytest.raises(fedexec.FedexecError, match="Round 4 cannot be saved.*No space left"):
        run(5)

    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert_same_run(run(5), run(5, checkpoint_dir=None, seed=1))


def test_a_damaged_checkpoint_is_reported_and_set_aside(run, tmp_path):
    expected = run(5, seed=1)
    latest = tmp_path / "round-000005.checkpoint"
    latest.write_bytes(latest.read_bytes()[:-100])

    with pytest.warns(UserWarning, match="round-000005.checkpoint is damaged.* from round 4"):
        assert_same_run(run(5), expected)
    assert latest.with_suffix(".damaged").exists()


def test_when_all_are_damaged_the_run_does_not_quietly_start_again(run, tmp_path):
    run(3)
    for path in tmp_path.glob("*.checkpoint"):
        path.write_bytes(b"")
    with pytest.raises(fedexec.FedexecError, match="There is no earlier one"):
        run(4)
    assert saved_rounds(tmp_path) == [1, 2, 3]


def test_no_altered_byte_gives_another_state(run, tally, tmp_path):
    run(2)
    path, state_type = tmp_path / "round-000002.checkpoint", tally.state_type.member
    sound, expected = path.read_bytes(), checkpoint_format.read(path, state_type, None)
    for position, byte in enumerate(sound):
        path.write_bytes(sound[:position] + bytes([byte ^ 0x0E]) + sound[position + 1 :])
        with contextlib.suppress(checkpoint_format.DamagedCheckpointError):
            assert checkpoint_format.read(path, state_type, None) == expected


def test_a_folder_in_use_is_refused(run):
    with pytest.raises(fedexec.ArgumentError, match="another run is using it"):
        run(2, evaluate=lambda weights: run(1))
    assert len(run(2).to_dataframe()) == 2


def test_another_seed_or_state_type_or_format_is_refused(run, plain, tmp_path):
    run(1, seed=1)
    with pytest.raises(fedexec.ArgumentError, match="another seed than 2"):
        run(2, seed=2)
    with pytest.raises(fedexec.ArgumentError, match="another model, optimizer or aggregator"):
        train(plain, study.CLIENTS, rounds=2, checkpoint_dir=tmp_path)

    with zipfile.ZipFile(tmp_path / "round-000002.checkpoint", "w") as archive:
        archive.writestr("run.json", json.dumps({"format": 5}))
    with pytest.raises(fedexec.ArgumentError, match="has format 5.*Upgrade fedexec"):
        run(3)
    assert saved_rounds(tmp_path) == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:checkpoint_dir holds a run")
def test_a_long_history_is_written_once_and_format_2_still_opens(run, tmp_path):
    shutil.copytree(KEPT, tmp_path, dirs_exist_ok=True)
    first = tmp_path / "rounds-to-000100.history"
    written = first.stat().st_ino, first.stat().st_mtime_ns
    run(202)

    assert (first.stat().st_ino, first.stat().st_mtime_ns) == written
    assert len(description(tmp_path / "round-000202.checkpoint")["rows"]) == 2
    frame = run(202).to_dataframe()
    assert frame["round"].tolist() == list(range(1, 203))
    totals = frame["drawn"].cumsum()
    study.assert_close(frame["loss"], 1 / (1 + totals), 1e-8)

    first.write_bytes(b"")
    with pytest.warns(UserWarning, match="lacks the metrics of rounds 1 to 100"):
        history = run(202)
    assert history.weights == totals.iloc[-1]
    assert history.to_dataframe()["drawn"].notna().sum() == 102


def test_a_state_of_another_process_is_refused(run, plain):
    with pytest.raises(fedexec.ArgumentError, match="not a state of this process"):
        run(1, state=plain.initialize())


def test_a_private_aggregators_state_is_saved(tmp_path):
    process = study.build(aggregator=tff.learning.dp_aggregator(0.1, clients_per_round=6))
    saved = train(process, study.CLIENTS, rounds=2, checkpoint_dir=tmp_path)
    loaded = train(process, study.CLIENTS, rounds=2, checkpoint_dir=tmp_path)

    study.assert_identical(loaded.state, saved.state)
    assert repr(loaded.state.aggregator) != repr(process.initialize().aggregator)
    resumed = train(process, study.CLIENTS, rounds=3, checkpoint_dir=tmp_path)
    rerun = train(process, study.CLIENTS, rounds=1, state=saved.state)
    assert resumed.state.round == rerun.state.round == 3
    assert (resumed.weights.trainable[0] != rerun.weights.trainable[0]).any(), "Noise is repeated."
