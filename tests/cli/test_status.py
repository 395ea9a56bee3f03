"""`fedexec status`."""

import concurrent.futures
import json
import subprocess
import sys

import grpc
import pytest
import tensorflow as tf

import fedexec
from fedexec.transport.streaming import framing
from fedexec.transport.streaming.protocol_pb2 import Message
from harness.processes import PATIENCE
from tests.service.watched import held_calls


@pytest.fixture
def status(command):
    """Returns the exit status, and the JSON for each worker."""

    def ask(*arguments):
        patient = () if "--timeout" in arguments else ("--timeout", PATIENCE)
        code, output = command("status", "--json", *patient, *arguments)
        report = json.loads(output)
        assert report["version"] == 1
        return code, report["workers"]

    return ask


@pytest.fixture
def impostor(cleanup):
    """A gRPC server that answers a greeting with these frames, or with None does not know it."""

    def start(frames):
        server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
        if frames is not None:
            methods = {
                framing.METHOD: grpc.stream_stream_rpc_method_handler(lambda *_: iter(frames))
            }
            server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(framing.SERVICE, methods)]
            )
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        cleanup.callback(lambda: server.stop(0).wait())
        return f"127.0.0.1:{port}"

    return start


def greeting(**fields):
    return framing.WHOLE + Message(hello=fields).SerializeToString()


def test_it_shows_versions_clients_and_load(start_worker, site_folders, gate, status):
    flags = ["--data", site_folders[0], "--allow-read", gate.path, "--limit", "running_calls=1"]
    idle, busy = start_worker("idle"), start_worker("busy", *flags[2:])
    north = start_worker("north", *flags)
    with held_calls(busy, gate, 3):
        code, workers = status(north.address, busy.address, idle.address)
    assert code == 0
    assert workers[0] == {
        "address": north.address,
        "state": "up",
        "name": "north",
        "version": fedexec.__version__,
        "tensorflow_version": tf.__version__,
        "clients": 2,
        "running_calls": 0,
        "waiting_calls": 0,
        "problem": None,
    }
    loads = [(w["name"], w["running_calls"], w["waiting_calls"]) for w in workers[1:]]
    assert loads == [("busy", 1, 2), ("idle", 0, 0)]


def test_one_worker_that_is_down_fails_the_command(north, start_worker, command):
    gone = start_worker("gone")
    gone.process.kill()
    code, output = command("status", north.address, gone.address)
    header, first, second, _, problem = output.splitlines()
    assert code == 1
    assert header.split()[:3] == ["ADDRESS", "STATE", "NAME"]
    versions = [fedexec.__version__, tf.__version__]
    assert first.split() == [north.address, "up", "north", *versions, "2", "0", "0"]
    assert second.split() == [gone.address, "down", *"------"]
    assert first.index("north") == header.index("NAME")
    assert problem.startswith(f"{gone.address}: It cannot be reached. Check that it is running")


def test_a_frozen_worker_is_down(north, status):
    north.process.freeze()
    code, (worker,) = status(north.address, "--timeout", 0.3)
    assert (code, worker["state"]) == (1, "down")
    assert "has not answered within 0.3 s" in worker["problem"]


def test_certificates_and_policy_apply(start_worker, north, members, tmp_path, status):
    (tmp_path / "policy").write_text('{"version": 1, "coordinators": ["lab"]}')
    guarded = start_worker("safe", "--certs", members / "north", "--policy", tmp_path / "policy")
    assert status(guarded.address, "--certs", members / "lab")[0] == 0
    for arguments, state, problem in (
        ([guarded.address], "down", "Pass --certs."),
        ([guarded.address, "--certs", members / "other"], "refused", "does not name 'other'"),
        ([north.address, "--certs", members / "lab"], "down", "does not speak TLS"),
    ):
        code, (worker,) = status(*arguments)
        assert (code, worker["state"]) == (1, state) and problem in worker["problem"]


@pytest.mark.parametrize(
    ("frames", "state", "problem"),
    [
        (None, "down", "not a fedexec worker"),
        ([], "down", "hung up"),
        ([b"\xff"], "down", "unexpected kind"),
        ([greeting(protocol=1)], "incompatible", "with protocol 1, and this is fedexec"),
    ],
)
def test_other_servers_are_not_up(impostor, status, frames, state, problem):
    code, (worker,) = status(impostor(frames))
    assert (code, worker["state"]) == (1, state) and problem in worker["problem"]


def test_a_workers_text_cannot_steer_the_terminal(impostor, command):
    address = impostor([greeting(protocol=2, name="a\x1b[2Jb", version="1\nup")])
    _, output = command("status", address)
    assert r"a\x1b[2Jb  1\nup" in output and len(output.splitlines()) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["clinic"], "Write HOST:PORT"),
        (["unix:absent", "--timeout", "nan"], "--timeout must be seconds above 0"),
        (["unix:absent", "--certs", "no-such-folder"], "cert.pem is missing"),
    ],
)
def test_mistakes_are_named(command, arguments, message):
    code, output = command("status", *arguments)
    assert code == 1 and message in output


def test_another_machine_needs_certs_or_insecure(north, command, status, monkeypatch):
    monkeypatch.setattr("fedexec.transport.channels.addresses.is_local_host", lambda host: False)
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    code, output = command("status", north.address)
    assert code == 1 and "Pass --certs, or on a network that you trust, --insecure." in output
    assert status(north.address, "--insecure")[0] == 0


def test_it_does_not_load_tensorflow(north):
    program = (
        "import sys; from fedexec.cli.main import main; "
        "sys.exit(main(sys.argv[1:]) or 'tensorflow' in sys.modules)"
    )
    command = [sys.executable, "-c", program, "status", north.address, "--timeout", "100"]
    assert subprocess.run(command, timeout=PATIENCE).returncode == 0
