"""`RayCluster` on a Ray of several nodes that was there before it."""

import socket
import tempfile

import psutil
import pytest

import fedexec
from fedexec.clusters import ray_worker
from harness.processes import PATIENCE, wait_for
from tests.clusters.on_ray.leftovers import others
from tests.service import study

pytestmark = pytest.mark.timeout(600)
NODE = {"object_store_memory": 80 * 2**20, "num_cpus": 2, "num_gpus": 1}


@pytest.fixture(scope="module")
def ray():
    return pytest.importorskip("ray")


@pytest.fixture(scope="module")
def nodes(ray):
    """A head without resources, and two nodes that each claim a GPU."""
    from ray.cluster_utils import Cluster

    before = others()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder)
        head = {**NODE, "num_cpus": 0, "num_gpus": 0, "include_dashboard": False}
        started = Cluster(initialize_head=True, head_node_args=head)
        try:
            for host in ("127.0.0.2", "127.0.0.3"):
                started.add_node(node_ip_address=host, **NODE)
            ray.init(started.address, runtime_env={"env_vars": {"FROM_THE_JOB": "yes"}})
            yield started
        finally:
            ray.shutdown()
            started.shutdown()
    wait_for(lambda: others() <= before, "Ray's processes to end")


def free(ray):
    available = ray.available_resources()
    return available.get("CPU", 0), available.get("GPU", 0)


def test_workers_hold_what_they_ask_for_and_give_it_back(ray, nodes, site_folders):
    with fedexec.RayCluster(site_folders, num_cpus=1, num_gpus=0.25) as cluster:
        wait_for(lambda: free(ray) == (2, 1.5), "Ray to count the requests")
        hosts = {address.rpartition(":")[0] for address in cluster.addresses}
        assert hosts == {"127.0.0.2", "127.0.0.3"}
        variables = psutil.Process(cluster.workers[0].pid).environ()
        assert (variables["FROM_THE_JOB"], variables["CUDA_VISIBLE_DEVICES"]) == ("yes", "0")
    wait_for(lambda: free(ray) == (4, 2), "Ray to take the resources back")
    assert ray.get(ray.put("still here")) == "still here"


def test_a_request_that_no_node_can_meet_says_so(nodes, monkeypatch, capsys):
    monkeypatch.setattr(ray_worker, "_START_SECONDS", 3)
    monkeypatch.setattr(ray_worker, "_REMINDER_SECONDS", 1)
    with pytest.raises(fedexec.WorkerUnavailableError, match="may lack the CPUs"):
        fedexec.RayCluster(workers=1, threads=64)
    assert "Still waiting for worker worker-0" in capsys.readouterr().err


def test_a_path_is_checked_where_the_worker_runs(nodes, tmp_path):
    with pytest.raises(fedexec.ArgumentError, match="did not start.*nowhere"):
        fedexec.RayCluster(tmp_path / "nowhere")


def test_a_worker_moves_when_its_node_dies(ray, nodes, site_folders, monkeypatch):
    ray.shutdown()
    monkeypatch.setenv("RAY_ADDRESS", nodes.address)
    with (
        fedexec.RayCluster(site_folders) as cluster,
        fedexec.connect(cluster.addresses, timeout=PATIENCE),
    ):
        assert study.count_examples(study.IDS) == 4 + 5 + 6
        # Not the other node: on one machine, a driver belongs to the node that was started last.
        (worker,) = [each for each in cluster.workers if each.address.startswith("127.0.0.2:")]
        (node,) = [each for each in nodes.worker_nodes if each.node_ip_address == "127.0.0.2"]
        nodes.remove_node(node, allow_graceful=False)
        wait_for(lambda: worker.address.startswith("127.0.0.3:"), "the worker to move")
        assert study.count_examples(study.IDS) == 4 + 5 + 6


def test_a_ray_that_does_not_answer_is_named(ray, monkeypatch):
    ray.shutdown()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(fedexec.WorkerUnavailableError, match="No Ray answers at RAY_ADDRESS"):
            fedexec.RayCluster(workers=1)
