"""`LocalCluster`."""

import gc
import os
import re
import signal
import stat
import tempfile

import numpy as np
import psutil
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.clusters.plan import plan_workers
from harness.processes import PATIENCE, wait_for
from tests.end_to_end.failures import programs
from tests.end_to_end.failures.programs import expected, summarise

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("new_pythons")]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@tff.federated_computation(tff.FederatedType(np.str_, tff.CLIENTS))
def say(texts):
    @tff.tensorflow.computation(np.str_)
    @tf.function
    def printed(text):
        tf.print(text, end="")
        return 1

    return tff.federated_sum(tff.federated_map(printed, texts))


def test_a_cluster_from_its_start_through_a_restart_to_its_end(
    tmp_path, gates, gate, connect, sites, in_background, capsys, monkeypatch
):
    awkward = tmp_path / "50% of a?folder"
    awkward.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(awkward))
    monkeypatch.chdir(gates)
    site = programs.write_site(awkward / "north", programs.SITES["north"])
    connect(sites[0])  # Its `with` block puts the tests' own context back.
    cluster = fedexec.LocalCluster([site], allow_read=".", limit={"clients": 3})
    (worker,) = cluster.workers
    folder, first = worker.log_path.parent, psutil.Process(worker.pid)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert first.net_connections("inet") == []
    federation = fedexec.connect(cluster.addresses, timeout=PATIENCE)
    del cluster
    gc.collect()

    assert federation.workers["north"].client_ids == ["ann", "art"]
    with pytest.raises(fedexec.PolicyError, match="clients of 3"):
        say(["a"] * 4)
    assert say(["listening on nothing\nhalf a line"]) == 1
    assert "[north] listening on nothing\n" in capsys.readouterr().err

    monkeypatch.chdir(awkward)
    worker.restart()
    assert has_ended(first)
    assert summarise(gate.path, ["ann", "art"]) == expected(["ann", "art"])
    assert "[north] half a line\n" in capsys.readouterr().err
    assert "half a line" in worker.log_path.read_text()

    second = psutil.Process(worker.pid)
    federation.close()  # It was all that referred to the cluster.
    gc.collect()
    assert has_ended(second)
    assert not folder.exists()
    with pytest.raises(fedexec.FedexecError, match="cluster is closed"):
        worker.restart()


def test_workers_end_when_their_coordinator_is_killed(launcher, tmp_path, cleanup):
    owner = launcher.start(
        "tests.end_to_end.failures.coordinators:own_a_cluster", log=tmp_path / "log"
    )
    cleanup.callback(owner.kill)
    owner.wait_for_output("ready\n")
    found = re.search(r"started (\d+) (\d+) (.*) ready", owner.output)
    worker, bystander = psutil.Process(int(found[1])), psutil.Process(int(found[2]))
    cleanup.callback(bystander.send_signal, signal.SIGKILL)
    owner.kill()
    wait_for(lambda: has_ended(worker), "the worker to end")
    assert not os.path.exists(found[3])


def test_what_each_form_of_data_starts(tmp_path):
    north, south, twin = [tmp_path / name for name in ("north", "south", "other/north")]
    for path in (north, south, twin):
        path.mkdir(parents=True)

    def summary(data=None, workers=None, **options):
        planned = plan_workers(data, workers, options)
        return {name: (each.data, each.shared) for name, each in planned.items()}

    assert summary() == {"worker-0": (None, False)}
    assert summary(workers=np.int64(2)) == {"worker-0": (None, False), "worker-1": (None, False)}
    assert summary(north) == {"north": (str(north), False)}
    assert summary(north, workers=2) == {f"north-{i}": (str(north), True) for i in range(2)}
    assert summary([north, south]) == {"north": (str(north), False), "south": (str(south), False)}
    assert list(summary([north, twin])) == ["north-0", "north-1"]
    assert [shared for _, shared in summary(workers=2, loader="a:b").values()] == [True, True]
    given = {"state_dir": tmp_path / "state", "csv_columns": ["x", "y"]}
    options = plan_workers([north, south], None, given)["south"]
    assert (options.state_dir, options.csv_columns) == (str(tmp_path / "state/south"), "x,y")
    assert options.share_errors


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"data": 2}, "write workers=2"),
        ({"data": []}, "one path for each worker"),
        ({"data": ["."], "workers": 2}, "one path for each worker"),
        ({"data": "no-such-folder"}, "no data at .*no-such-folder"),
        ({"workers": 0}, "from 1 to"),
        ({"workers": 2, "name": "twin"}, "cannot share a name"),
        ({"data": ["."], "state_dir": ["a", "b"]}, "state-dir must be a path"),
        ({"thread": 2}, "no option 'thread': write threads"),
        ({"threads": "2"}, "must be a whole number"),
        ({"threads": 0}, "at least 1"),
        ({"port": 1}, "takes no port"),
        ({"limit": {"client": 1}}, "no limit 'client'"),
    ],
)
def test_a_wrong_option_is_an_error(options, reason):
    with pytest.raises(fedexec.ArgumentError, match=reason):
        fedexec.LocalCluster(**options)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_worker_that_cannot_start_says_why_and_leaves_nothing(workers):
    def traces():
        return {*os.listdir(tempfile.gettempdir()), *psutil.Process().children()}

    before = traces()
    with pytest.raises(fedexec.ArgumentError, match="(?s)worker-0 did not start.*no-such-folder"):
        fedexec.LocalCluster(workers=workers, allow_read="no-such-folder")
    assert traces() <= before
