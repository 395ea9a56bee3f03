"""Mutual TLS, between real workers and coordinators."""

import concurrent.futures
import datetime
import json
import types

import grpc
import pytest

import fedexec
from fedexec import ArgumentError, PolicyError, WorkerUnavailableError
from fedexec.pki import certificates
from fedexec.pki.folders import read_certificate
from fedexec.policy.guard import Caller, Guard, Setup
from fedexec.transport.channels import addresses
from fedexec.transport.channels.addresses import open_channel
from fedexec.worker.worker_options import WorkerOptions
from tests.security.other_authority import write_members
from tests.security.sites import add_up, secure_total, total, write_data

both_protocols = pytest.mark.parametrize("rpc_mode", ["STREAMING", "REQUEST_REPLY"])


def files(folder):
    return [(folder / name).read_bytes() for name in ("ca.pem", "key.pem", "cert.pem")]


@both_protocols
def test_a_call_runs_over_tls(connect, north, rpc_mode):
    connect(north, rpc_mode=rpc_mode)
    assert total(["ada", "bo"]) == 33
    assert north.audited()[-1]["coordinator"] == "lab"


@both_protocols
def test_a_missing_certificate_is_named_at_either_end(connect, north, start_worker, rpc_mode):
    with pytest.raises(WorkerUnavailableError, match="missing here. Pass certs="):
        connect(north, certs=None, rpc_mode=rpc_mode)
    with pytest.raises(WorkerUnavailableError, match="is missing.*--certs"):
        connect(start_worker("plain"), rpc_mode=rpc_mode)


@both_protocols
def test_a_foreign_certificate_is_named(connect, north, issue, rpc_mode):
    with pytest.raises(WorkerUnavailableError, match="is foreign"):
        connect(north, certs=issue("lab", "coordinator", by="foreign"), rpc_mode=rpc_mode)


@pytest.mark.parametrize(
    ("role", "options", "message"),
    [
        ("worker", {"days": -0.5}, "its certificate expired on"),
        ("worker", {"hosts": ["elsewhere"]}, "wrongly named.*elsewhere.*not '127.0.0.1'"),
        ("coordinator", {}, "has the role 'coordinator'"),
    ],
)
def test_a_servers_bad_certificate_is_named(connect, cleanup, issue, role, options, message):
    authority, key, certificate = files(issue("a", role, **options))
    server = grpc.server(cleanup.enter_context(concurrent.futures.ThreadPoolExecutor(1)))
    credentials = grpc.ssl_server_credentials([(key, certificate)], authority, True)
    port = server.add_secure_port("127.0.0.1:0", credentials)
    server.start()
    cleanup.callback(lambda: server.stop(0).wait())
    with pytest.raises(WorkerUnavailableError, match=message):
        connect(types.SimpleNamespace(address=f"127.0.0.1:{port}"))


@both_protocols
@pytest.mark.parametrize("kind", ["worker", "foreign", "expired", "none", "good"])
def test_the_worker_itself_refuses_a_bad_certificate(north, issue, certs, kind, rpc_mode):
    """A channel of the user's own passes by the checks at the coordinator."""
    folder = {
        "worker": lambda: issue("south", "worker"),
        "foreign": lambda: issue("lab", "coordinator", by="foreign"),
        "expired": lambda: issue("lab", "coordinator", days=-0.5),
    }.get(kind, lambda: certs)()
    own = [] if kind == "none" else files(folder)[1:]
    credentials = grpc.ssl_channel_credentials(files(certs)[0], *own)
    with open_channel(north.address, credentials) as channel:
        if kind == "good":
            with fedexec.connect([channel], rpc_mode=rpc_mode):
                assert add_up([1, 2]) == 3
        else:
            with pytest.raises(WorkerUnavailableError):
                fedexec.connect([channel], timeout=0.5, rpc_mode=rpc_mode)


def test_a_workers_folder_is_no_coordinators(connect, north, issue):
    with pytest.raises(ArgumentError, match="role 'worker', not 'coordinator'"):
        connect(north, certs=issue("south", "worker"))


def test_both_ends_warn_of_expiry(connect, start_worker, issue):
    worker = start_worker("a", "--certs", issue("a", "worker", days=10))
    assert "expires on" in worker.process.output
    with pytest.warns(RuntimeWarning, match="expires on"):
        connect(worker, certs=issue("lab", "coordinator", days=10))


def test_a_connection_does_not_outlive_its_certificate(issue, certs, monkeypatch):
    gate = Guard(Setup(certs=str(issue("a", "worker"))))
    caller = Caller("", read_certificate(certs / "cert.pem"))
    gate.admit(caller)
    later = certificates.now() + datetime.timedelta(days=1000)
    monkeypatch.setattr(certificates, "now", lambda: later)
    with pytest.raises(PolicyError, match="expired on"):
        gate.admit(caller)


def test_another_authority_needs_the_policy_to_name_coordinators(connect, start_worker, tmp_path):
    site, lab, other_site = write_members(tmp_path, "site", "lab", "other-site")
    policy, data = tmp_path / "policy.json", write_data(tmp_path / "data", {"ada": [4]})
    policy.write_text('{"version": 1}')
    worker = start_worker("site", "--certs", site, "--policy", policy, "--data", data)
    with pytest.raises(PolicyError, match="rule coordinators.*must name it"):
        connect(worker, certs=lab)

    policy.write_text(json.dumps({"version": 1, "coordinators": ["lab"], "min_secure_workers": 1}))
    connect(worker, certs=lab)
    assert secure_total(["ada"]) == 4
    with pytest.raises(PolicyError, match="does not name 'other-site'"):
        connect(worker, certs=other_site)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "Add --certs"),
        (["--join", "lab.invalid:8470"], "Add --certs"),
        (["--certs", "x", "--insecure"], "not both"),
        (["--certs", ""], "is empty"),
        (["--certs", "docs/certs", "--data", "docs"], "any computation could read it"),
        (["--certs", "nowhere"], "is missing"),
        (["--join", "127.0.0.1:1", "--port", "5"], "opens no port"),
    ],
)
def test_a_worker_does_not_start_unprotected(run_worker, flags, message):
    process = run_worker(*flags)
    assert process.wait() == 1
    assert message in process.output


def test_a_key_is_out_of_reach_however_its_path_is_spelled(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for folder in ("data", "certs"):
        (tmp_path / folder).mkdir()
    (tmp_path / "certs/key.pem").symlink_to(tmp_path / "data/key.pem")
    for data, certs in [
        ("~/data", f"{tmp_path}/data/certs"),
        (f"{tmp_path}/data", "~/data/certs"),
        (f"{tmp_path}/data", f"{tmp_path}/certs"),
    ]:
        with pytest.raises(ArgumentError, match="any computation could read it"):
            WorkerOptions(data=data, certs=certs)


def test_a_coordinator_does_not_leave_the_machine_unprotected(north, monkeypatch):
    assert not any(map(addresses.is_local_host, ["clinic.invalid", "0.0.0.0"]))
    # So that a broken guard would still reach nothing but this machine.
    monkeypatch.setattr(addresses, "is_local_host", lambda host: host == "127.0.0.1")
    afar = f"localhost:{north.port}"
    with pytest.raises(ArgumentError, match="Pass certs="):
        fedexec.connect([afar])
    with pytest.raises(ArgumentError, match="Pass certs="):
        fedexec.listen(afar, workers=1)
    with pytest.raises(ArgumentError, match="Pass certs="):
        fedexec.listen(north.address, workers=1, dial=[afar])
