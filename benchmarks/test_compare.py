"""The comparison runs from end to end, on made-up images. It times nothing."""

import dataclasses

import numpy as np
import psutil
import pytest

from benchmarks.compare import chart, entrant, race, report
from benchmarks.compare.contenders import CONTENDERS, Contender
from benchmarks.compare.workloads import Course, Workload, fashion_mnist, scaled

TINY = Workload("tiny", clients=3, examples=8, batch_size=2, units=(8,), filters=(2,), spread=4)
LABELS = np.arange(18) % 2
EXAMPLES = np.random.default_rng(0).integers(100, size=(18, 784)) + 150 * LABELS[:, None], LABELS


@pytest.fixture
def course(tmp_path):
    return Course.lay_out(tmp_path, TINY, (EXAMPLES[0].astype(np.uint8), LABELS))


@pytest.mark.slow
def test_the_floor_and_fedexec_do_the_same_work_and_less_work_is_noticed(course):
    test = scaled((EXAMPLES[0].astype(np.uint8), LABELS), np.arange(18))
    before = psutil.Process().children(recursive=True)
    results = race.race(course, ["floor", "fedexec"], test, turns=1, turn_seconds=0)
    assert set(psutil.Process().children(recursive=True)) <= set(before)
    assert results["fedexec"].same_loss
    assert results["fedexec"].median("round_trips") == 1
    ratio = results["fedexec"].median() / results["floor"].median()
    assert f"{ratio:.2f} (" in report.ratios("fedexec", {"tiny": results})
    chart.draw({"tiny": results}, course.folder / "chart.svg")
    assert "fedexec, stock process" in (course.folder / "chart.svg").read_text()

    assert report.under_the_floor({"tiny": {"floor": results["floor"]}}) == []
    (quickest,) = results["floor"].turns.values()
    halved = {0: [dataclasses.replace(each, seconds=each.seconds / 2) for each in quickest]}
    faster = {**results, "fedexec": dataclasses.replace(results["fedexec"], turns=halved)}
    assert "fedexec beats the floor" in report.under_the_floor({"tiny": faster})[0]

    np.savez(course.folder / "fedexec.npz", *course.initial_weights())
    race.judge(course, results, test)
    assert report.details("tiny", results).count("differs") == 1


def test_a_contender_that_fails_shows_its_log(course):
    failure = pytest.raises(entrant.ContenderFailed, match="No module named .*absent")
    with failure, entrant.Entrant(Contender("Absent", "absent:run"), course):
        pass


def test_flower_and_pfl_do_not_run_outside_a_network_namespace(monkeypatch, tmp_path, course):
    monkeypatch.setattr(entrant, "_python", lambda _: tmp_path)
    monkeypatch.setattr(entrant, "can_isolate", lambda: False)
    for name in ("flower-simulation", "flower-grpc", "pfl", "pfl-processes"):
        assert "network namespace" in entrant.reason_to_skip(CONTENDERS[name], course)
    assert entrant.reason_to_skip(CONTENDERS["floor"], course) is None


def test_missing_data_says_how_to_get_it(tmp_path):
    with pytest.raises(SystemExit, match="dataset-fashion-mnist"):
        fashion_mnist(tmp_path, "train")
