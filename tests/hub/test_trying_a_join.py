"""`fedexec doctor --join`, with each step broken in turn."""

import re
import socket

import portpicker
import pytest

from fedexec.transport.channels import addresses, proxies, tls
from fedexec.transport.dial_out import messages
from fedexec.transport.dial_out.listener import Listener
from harness.processes import PATIENCE
from tests.consent.sites import command
from tests.hub import launchers


@pytest.fixture
def examine(ours):
    """Returns the steps that passed, the one that failed, and all that was said."""
    north = ours.issue("north", "worker")

    def run(address, certs=north):
        done = command("doctor", "--join", address, *(["--certs", certs] if certs else []))
        passed, failed = (re.findall(rf"^{v:5}(.{{11}})", done.out, re.M) for v in ("ok", "FAIL"))
        assert done.code == len(failed) and "hunter" not in done.out + done.err
        return " ".join(" ".join(passed).split()), "".join(failed).strip(), done.out

    return run


@pytest.fixture
def hospital(monkeypatch):
    monkeypatch.setattr(addresses, "is_local_host", launchers.is_local_host)

    def has(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    has(no_proxy="*")
    return has


def test_every_step_passes_for_a_worker_and_for_a_researcher(examine, hub, lab):
    assert examine(hub.url)[:2] == ("name port outer TLS WebSocket certificate", "")
    assert examine(hub.url.replace("wss", "ws"), lab)[:2] == ("name port WebSocket certificate", "")
    assert "has joined" not in hub.output


def test_the_name(examine, hospital, monkeypatch):
    def unknown(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    passed, failed, said = examine("wss://hub.invalid/fedexec")
    assert (passed, failed) == ("", "name") and "$https_proxy" in said


def test_the_port_and_what_is_behind_it(examine, monkeypatch):
    assert examine(f"wss://127.0.0.1:{portpicker.pick_unused_port()}")[:2] == ("name", "port")
    monkeypatch.setattr(messages, "OPENING_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert examine(f"wss://{address}")[:2] == ("name port", "outer TLS")
        assert examine(address)[:2] == ("name port", "WebSocket")


def test_a_hubs_own_certificate_for_another_host(examine, start_hub, ours):
    _, failed, said = examine(start_hub(ours.issue("hub", "hub", ["elsewhere.invalid"])).url)
    assert failed == "outer TLS" and "Check the URL's host" in said


def test_the_certificate(examine, hub, hub_certs, ours, foreign, tmp_path):
    plain = hub.url.replace("wss", "ws")
    for certs, words in [
        (foreign.issue("north", "worker"), "is foreign"),
        (tmp_path / "nowhere", "is missing"),
        (None, "Add --certs"),
    ]:
        _, failed, said = examine(plain, certs)
        assert failed == "certificate" and words in said
    ours.revoke("north", hub_certs)
    passed, failed, said = examine(hub.url)
    assert (passed, failed) == ("name port outer TLS WebSocket", "certificate")
    assert "was revoked" in said and "make a new key" in said


def test_a_coordinator_that_listens_keeps_its_place_free(examine, hub, cleanup):
    listener = Listener(address := f"127.0.0.1:{portpicker.pick_unused_port()}", 1, None)
    cleanup.callback(listener.close)
    assert examine(address, None)[:2] == ("name port WebSocket certificate", "")
    assert listener.slots[0].key is None
    assert "Join its HOST:PORT" in examine(f"ws://{address}")[2]
    assert "Join its URL" in examine(f"127.0.0.1:{hub.port}")[2]


def test_the_outer_tls_and_the_path(examine, hub, front, hospital):
    passed, failed, said = examine(front.url)
    assert (passed, failed) == ("name port", "outer TLS") and "$SSL_CERT_FILE" in said
    hospital(**front.trust)
    assert examine(front.url)[1] == ""
    assert "answers 404" in examine(f"{front.url}-hub")[2]
    hub.kill()
    passed, failed, said = examine(front.url)
    assert (passed, failed) == ("name port outer TLS", "WebSocket") and "answers 502" in said


def test_the_proxy(examine, front, proxy, hospital):
    hospital(**front.trust, **proxy.variables)
    assert examine(front.url)[:2] == ("proxy outer TLS WebSocket certificate", "")
    assert "allows its port" in examine("wss://localhost:1/fedexec")[2]
    for setting, words in [
        (f"127.0.0.1:{proxy.port}", "the right login"),
        (f"http://al:hunter3@127.0.0.1:{proxy.port}", "the right login"),
        (f"http://al:hunter2@127.0.0.1:{portpicker.pick_unused_port()}", "Check its address"),
        (f"ftp://al:hunter2@127.0.0.1:{proxy.port}", "cannot be used"),
        ("http://al:hunter2/@127.0.0.1:1", "cannot be used"),
    ]:
        hospital(https_proxy=setting)
        passed, failed, said = examine(front.url)
        assert (passed, failed) == ("", "proxy") and words in said


def test_a_dialled_workers_certificate_is_fetched_through_the_proxy(hub, proxy, hospital):
    hospital(**proxy.variables)
    assert tls.certificate_at(f"localhost:{hub.port}", None, PATIENCE).name == "hub"
    assert f"CONNECT localhost:{hub.port}" in proxy.log.read_text()
    hospital(https_proxy=f"http://al:hunter3@127.0.0.1:{proxy.port}")
    with pytest.raises(OSError, match="the proxy cannot be used"):
        tls.certificate_at(f"localhost:{hub.port}", None, PATIENCE)
    hospital(https_proxy="http://al:hunter2/@127.0.0.1:1")
    with pytest.raises(OSError, match=r"cannot be used: InvalidURL$"):
        tls.certificate_at(f"localhost:{hub.port}", None, PATIENCE)


@pytest.mark.parametrize("scheme", ["", "https://", "socks5://"])
def test_a_proxy_that_grpc_ignores_is_not_asked_for_the_certificate(hub, hospital, scheme):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        hospital(https_proxy=f"{scheme}127.0.0.1:{unused.getsockname()[1]}", no_proxy="")
        assert tls.certificate_at(f"localhost:{hub.port}", None, PATIENCE).name == "hub"
        assert proxies.hint(f"localhost:{hub.port}") == ""
