"""`RayCluster` on a Ray that it starts itself."""

import gc
import ipaddress
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from grpc_health.v1 import health_pb2, health_pb2_grpc

import fedexec
from fedexec.pki import authority
from fedexec.transport.channels.addresses import open_channel
from harness.processes import PATIENCE, wait_for
from tests.clusters.on_ray.leftovers import others
from tests.service import study

pytestmark = pytest.mark.timeout(600)


def folders():
    return {
        *Path("/tmp").glob("fedexec-*/driver.log"),
        *Path(tempfile.gettempdir()).glob("fedexec-*"),
    }


@pytest.fixture(scope="class")
def cluster(site_folders):
    before = others(), folders()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("A_USERS_VARIABLE", "kept")
        with fedexec.RayCluster(site_folders, workers=2, threads=1) as started:
            yield started
    wait_for(lambda: others() <= before[0], "Ray's processes to end")
    assert folders() <= before[1]


@pytest.fixture
def federation(cluster):
    with fedexec.connect(cluster.addresses, timeout=PATIENCE) as connected:
        yield connected


def raylet():
    (found,) = [process for process in others() if process.name() == "raylet"]
    return found


class TestOneCluster:
    @pytest.mark.usefixtures("new_pythons")  # The launcher would count as left over.
    def test_the_weights_are_those_of_a_local_cluster(self, cluster, site_folders):
        process = study.build_process(batch_size=2, epochs=2)
        with fedexec.connect(cluster.addresses) as federation:
            assert {n: w.client_ids for n, w in federation.workers.items()} == study.CLIENTS
            on_ray = study.train(process, rounds=3)
            whole_batches = study.train(study.build_process(), rounds=2)
        with (
            fedexec.LocalCluster(site_folders, threads=1) as local,
            fedexec.connect(local.addresses),
        ):
            np.testing.assert_array_equal(on_ray, study.train(process, rounds=3))
        np.testing.assert_allclose(whole_batches, study.descend(rounds=2), rtol=1e-5)

    def test_prints_reach_the_caller_and_the_log(self, cluster, federation, capsys):
        @tff.tensorflow.computation(np.int32)
        def shout(number):
            tf.print("the number is", number)
            return number

        @tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
        def everywhere(numbers):
            return tff.federated_map(shout, numbers)

        assert everywhere([7, 8]) == [7, 8]
        heard = []
        wait_for(
            lambda: heard.append(capsys.readouterr().err) or "".join(heard).count("\n") == 2,
            "both prints",
        )
        lines = sorted("".join(heard).splitlines())
        assert lines == ["[north] the number is 7", "[south] the number is 8"]
        assert cluster.workers[0].log_path.read_text() == "the number is 7\n"

    def test_workers_turn_away_whoever_lacks_the_certificate(self, cluster, tmp_path):
        bare = cluster.workers[0].address
        with pytest.raises(fedexec.WorkerUnavailableError, match="needs a certificate"):
            fedexec.connect([bare])
        authority.create(tmp_path / "other")
        authority.issue(tmp_path / "other", "lab", "coordinator", (), tmp_path / "lab")
        with pytest.raises(fedexec.WorkerUnavailableError, match="foreign"):
            fedexec.connect([bare], certs=tmp_path / "lab")
        with open_channel(bare) as channel, pytest.raises(grpc.RpcError):
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)

    def test_no_key_stays_on_disk(self, cluster):
        assert not list(cluster.workers[0].log_path.parent.rglob("*key.pem"))
        assert not list(Path(tempfile.gettempdir()).glob("fedexec-*/*key.pem"))

    def test_a_new_ray_listens_only_on_loopback(self, cluster):
        listening = [c for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN]
        assert len(listening) > 4
        exposed = [
            (psutil.Process(c.pid).cmdline()[:3], c.laddr)
            for c in listening
            if not ipaddress.ip_address(c.laddr.ip.removeprefix("::ffff:")).is_loopback
        ]
        assert exposed == []

    def test_a_new_ray_has_a_home_of_its_own_and_workers_have_the_users(self, cluster):
        home = Path(raylet().environ()["HOME"])
        assert home != Path.home() and (home / "ray_bootstrap_config.yaml").read_text() == ""
        variables = psutil.Process(cluster.workers[0].pid).environ()
        assert (variables["HOME"], variables["A_USERS_VARIABLE"]) == (str(Path.home()), "kept")
        assert "RAY_AUTH_TOKEN" not in os.environ

    def test_a_new_ray_needs_its_token(self, cluster):
        (flag,) = [part for part in raylet().cmdline() if part.startswith("--gcs-address=")]
        ask = "import ray, sys; ray._raylet.GcsClient(sys.argv[1]).internal_kv_get(b'k', timeout=9)"
        command = [sys.executable, "-c", ask, flag.partition("=")[2]]
        token = {k: v for k, v in raylet().environ().items() if k.startswith("RAY_AUTH")}
        assert subprocess.run(command, env={**os.environ, **token}).returncode == 0
        without = subprocess.run(command, capture_output=True, text=True)
        assert without.returncode != 0 and "token" in without.stderr.lower()

    @pytest.mark.parametrize("victim", ["worker", "actor"])
    def test_ray_restarts_what_dies_and_the_federation_follows(self, cluster, federation, victim):
        worker = cluster.workers[0]
        old = psutil.Process(worker.pid)
        (old if victim == "worker" else old.parent()).send_signal(signal.SIGKILL)
        wait_for(lambda: old not in others(), "the old worker to end")
        assert study.count_examples(study.IDS) == 4 + 5 + 6
        assert worker.pid != old.pid
        assert federation.workers["north"].address == worker.address

    def test_restart_returns_with_a_new_worker(self, cluster, federation):
        worker = cluster.workers[1]
        old = worker.pid
        worker.restart()
        assert worker.pid != old and psutil.pid_exists(worker.pid) and not psutil.pid_exists(old)
        assert study.count_examples(["patient-cy"]) == 6
        assert repr(cluster).count("running") == 2 and "<td>south</td>" in cluster._repr_html_()

    def test_last_of_all_a_ray_that_has_crashed_is_named(self, cluster):
        addresses = cluster.addresses
        raylet().parent().kill()
        wait_for(lambda: repr(cluster).count("ended") == 2, "the cluster to notice")
        wait_for(lambda: not psutil.pid_exists(cluster.workers[0].pid), "the worker to end")
        with pytest.raises(fedexec.WorkerUnavailableError, match="Ray has stopped"):
            fedexec.connect(addresses[:1], timeout=0.5)


def test_a_worker_that_cannot_start_says_why_and_leaves_nothing(tmp_path):
    before = others(), folders()
    with pytest.raises(fedexec.ArgumentError, match="did not start.*no-such-policy"):
        fedexec.RayCluster(workers=1, policy=tmp_path / "no-such-policy.json")
    wait_for(lambda: others() <= before[0], "Ray's processes to end")
    assert folders() <= before[1]


def test_gpus_that_the_machine_lacks_are_an_error_and_not_a_wait():
    with pytest.raises(fedexec.ArgumentError, match="need 500 GPUs"):
        fedexec.RayCluster(workers=2, num_gpus=250)


def test_a_cluster_ends_when_nothing_refers_to_it():
    before = others()
    cluster = fedexec.RayCluster(workers=1)
    addresses, worker = cluster.addresses, cluster.workers[0]
    del cluster
    gc.collect()
    assert psutil.pid_exists(worker.pid)
    del addresses
    wait_for(lambda: others() <= before, "Ray's processes to end")
    with pytest.raises(fedexec.FedexecError, match="closed"):
        worker.restart()


def test_a_cluster_ends_when_its_program_is_killed():
    before = others(), folders()
    program = "import fedexec; c = fedexec.RayCluster(workers=1); print('up', flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        assert process.stdout.readline() == b"up\n"
        process.kill()
    wait_for(lambda: others() <= before[0], "Ray's processes to end")
    assert folders() <= before[1]
