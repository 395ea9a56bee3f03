"""Health, metrics and the log, as an operator's tools see them."""

import re
import signal
import socket
from pathlib import Path

import grpc
import psutil
import pytest
import tensorflow as tf
from grpc_health.v1 import health_pb2, health_pb2_grpc

import fedexec
from fedexec.pki.folders import Credentials
from fedexec.transport.channels import tls
from fedexec.transport.channels.addresses import open_channel
from harness.processes import PATIENCE, wait_for
from tests.service import study
from tests.service.watched import get, held_calls, metrics_port

ASK, ANSWER = health_pb2.HealthCheckRequest(), health_pb2.HealthCheckResponse
NORTH = study.CLIENTS["north"]


def check_health(address, credentials=None):
    with open_channel(address, credentials) as channel:
        return health_pb2_grpc.HealthStub(channel).Check(ASK, timeout=PATIENCE).status


def listening(process):
    connections = psutil.Process(process.pid).net_connections()
    return {tuple(c.laddr) for c in connections if c.status == psutil.CONN_LISTEN}


def test_a_busy_worker_is_healthy_until_it_is_told_to_stop(start_worker, gate):
    worker = start_worker("busy", "--allow-read", gate.path, "--limit", "running_calls=1")
    with open_channel(worker.address) as channel, held_calls(worker, gate, 2):
        metrics = worker.metrics()
        assert (metrics["fedexec_running_calls"], metrics["fedexec_waiting_calls"]) == (1, 1)
        assert metrics["fedexec_coordinators"] == 1
        assert check_health(worker.address) == ANSWER.SERVING
        assert worker.get("/healthz") == (200, "ok\n")
        changes = health_pb2_grpc.HealthStub(channel).Watch(ASK, timeout=PATIENCE)
        assert next(changes).status == ANSWER.SERVING
        worker.process.signal(signal.SIGTERM)
        assert next(changes).status == ANSWER.NOT_SERVING
        assert worker.get("/healthz") == (503, "shutting down\n")
        changes.cancel()
    assert worker.process.wait() == 0


def test_under_certificates_only_the_http_probe_needs_none(start_worker, members):
    worker = start_worker("north", "--certs", members / "north")
    lab = tls.for_channel(Credentials.load(members / "lab", "coordinator"))
    assert check_health(worker.address, lab) == ANSWER.SERVING
    with pytest.raises(grpc.RpcError):
        check_health(worker.address)
    assert worker.get("/healthz")[0] == 200


def test_a_worker_that_dials_out_can_be_probed(launcher, tmp_path, cleanup):
    absent = cleanup.enter_context(socket.socket())
    absent.bind(("127.0.0.1", 0))
    argv = ["worker", "--join", f"127.0.0.1:{absent.getsockname()[1]}", "--metrics-port", "0"]
    process = launcher.start("harness.workers:serve", argv, {}, log=tmp_path / "log")
    cleanup.callback(process.kill)
    port = metrics_port(process)
    assert get(port, "/healthz")[0] == 200
    assert listening(process) == {("127.0.0.1", port)}


def test_metrics_and_log_lines_count_each_call_and_name_no_client(start_worker, site_folders):
    worker = start_worker("north", "--data", site_folders[0], "--limit", "clients=2")
    wrong = fedexec.client_dataset({"absent": tf.float32})
    with fedexec.connect([worker.address]) as federation:
        received = 0
        for clients, examples in ((NORTH, 9), (NORTH[:1], 4)):
            assert study.count_examples(clients) == examples
            received += federation.last_call.bytes_received
        with pytest.raises(fedexec.DataError):
            study.counter_of(wrong)(NORTH)
        with pytest.raises(fedexec.PolicyError):
            study.count_examples(NORTH * 2)
    metrics = worker.metrics()
    outcomes = {"ok": 2, "failed": 1, "refused": 1, "cancelled": 0}
    assert {name: metrics[f"fedexec_calls_total {name}"] for name in outcomes} == outcomes
    assert (metrics["fedexec_clients_run_total"], metrics["fedexec_clients"]) == (3, 2)
    assert metrics["fedexec_call_seconds_count"] == 4 and metrics["fedexec_call_seconds_sum"] > 0
    assert metrics["fedexec_sent_bytes_total"] == received
    assert metrics[f"fedexec_worker_info {fedexec.__version__}"] == 1
    assert all(name.startswith("fedexec_") for name in metrics)
    assert "patient" not in worker.get("/metrics")[1]

    pattern = r"\] call coordinator='.+' clients=(\d+) seconds=[\d.]+ bytes_sent=\d+ outcome=(.+)"
    lines = re.findall(pattern, worker.process.output)
    assert lines[:3] == [("2", "ok"), ("1", "ok"), ("2", "failed DataError")]
    assert [outcome for _, outcome in lines[3:]] == ["refused PolicyError"]


def test_probes_and_scrapes_leave_the_log_alone(north):
    before = north.process.output
    with socket.create_connection(("127.0.0.1", metrics_port(north.process))) as rude:
        rude.sendall(b"\x16\x03nonsense\r\n\r\n")
    assert [north.get(path)[0] for path in ("/metrics?a=b", "/healthz", "/")] == [200, 200, 404]
    assert north.process.output == before


def test_a_scraper_can_ask_for_one_metric(north):
    status, page = north.get("/metrics?name[]=fedexec_clients")
    assert (status, re.findall(r"^fedexec_.*", page, re.MULTILINE)) == (
        200,
        ["fedexec_clients 2.0"],
    )


def test_the_manual_lists_every_metric(north):
    page = (Path(__file__).parents[2] / "docs/deployment.md").read_text()
    served = set(re.findall(r"^# TYPE (\S+)", north.get("/metrics")[1], re.MULTILINE))
    own = {name for name in served if not name.startswith("fedexec_process_")}
    assert own == set(re.findall(r"^\| `(fedexec_\w+)`", page, re.MULTILINE)) != served


@pytest.mark.parametrize(("flag", "host"), [("0", "127.0.0.1"), ("127.0.0.2:0", "127.0.0.2")])
def test_metrics_are_on_loopback_unless_told_otherwise(start_worker, flag, host):
    worker = start_worker("plain", "--metrics-port", flag)
    port = metrics_port(worker.process)
    assert (host, port) in listening(worker.process)
    assert get(port, "/metrics", host)[0] == 200


def test_a_taken_metrics_port_stops_the_worker(north, launcher, tmp_path):
    argv = ["worker", "--port", "0", "--metrics-port", str(metrics_port(north.process))]
    process = launcher.start("harness.workers:serve", argv, {}, log=tmp_path / "second")
    assert process.wait() == 1
    assert "already in use. Choose another --metrics-port" in process.output


def test_a_coordinator_that_has_left_is_not_counted(north):
    with fedexec.connect([north.address]):
        assert north.metrics()["fedexec_coordinators"] == 1
    wait_for(lambda: north.metrics()["fedexec_coordinators"] == 0, "the stream to end")
