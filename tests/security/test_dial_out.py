"""`fedexec worker --join` and `fedexec.listen`."""

import contextlib
import dataclasses
import socket
import threading

import portpicker
import psutil
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

import fedexec
from fedexec import ArgumentError, PolicyError, WorkerUnavailableError
from fedexec.pki.folders import Membership
from fedexec.transport.channels import addresses, proxies
from fedexec.transport.dial_out.dialling import DialError
from fedexec.transport.dial_out.listener import Listener
from fedexec.transport.dial_out.messages import SETTINGS
from harness.processes import PATIENCE, wait_for
from tests.hub.members import ask, member, run
from tests.security.sites import VALUES, add_up, secure_total, total, write_data


@pytest.fixture
def address():
    return f"127.0.0.1:{portpicker.pick_unused_port()}"


@pytest.fixture
def start_site(run_worker, issue, address, tmp_path):
    def start(name, *flags, **certificate):
        data = tmp_path / name
        if not data.exists():
            write_data(data, VALUES[name])
        folder = issue(name, "worker", hosts=[], **certificate)
        flags = ["--unrestricted", *flags]
        process = run_worker("--join", address, "--data", data, "--certs", folder, *flags)
        process.wait_for_output(f"joining {address}")
        return process

    return start


def test_sites_that_open_no_port_serve_one_notebook_after_another(start_site, address, certs):
    processes = [start_site(name) for name in ("west", "south", "north")]
    for _ in range(2):
        with fedexec.listen(address, workers=3, certs=certs, timeout=PATIENCE) as federation:
            assert list(federation.workers) == ["north", "south", "west"]
            assert total(federation.client_ids) == 6420
            assert federation.last_call.round_trips == 1
            assert secure_total(["bo", "di", "flo"]) == 937
    for process in processes:
        states = [each.status for each in psutil.Process(process.pid).net_connections("inet")]
        assert psutil.CONN_LISTEN not in states


def test_a_restarted_worker_gets_its_place_back_and_a_stranger_none(start_site, address, certs):
    north = start_site("north")
    with fedexec.listen(address, workers=1, certs=certs, timeout=PATIENCE) as federation:
        north.kill()
        wait_for(lambda: not federation.workers["north"].alive, "the loss to be noticed")
        start_site("south").wait_for_output("places are taken")
        start_site("north")
        assert total(["ada"]) == 3
        assert federation.client_ids == ["ada", "bo", "cy"]


@pytest.mark.slow
def test_min_clients_starts_without_a_site_that_comes_later(start_site, address, certs):
    start_site("north")
    with pytest.warns(RuntimeWarning, match="has not dialled in"):
        federation = fedexec.listen(address, workers=2, certs=certs, timeout=5, min_clients=1)
    with federation:
        start_site("west")
        wait_for(lambda: "flo" in federation.client_ids, "the late site")
        assert total(["ada", "flo"]) == 903


@pytest.mark.parametrize("rpc_mode", ["STREAMING", "REQUEST_REPLY"])
def test_loopback_needs_no_certificates(run_worker, address, rpc_mode):
    for _ in range(2):
        run_worker("--join", address)
    with fedexec.listen(address, workers=2, timeout=PATIENCE, rpc_mode=rpc_mode) as federation:
        assert add_up([1, 2, 3]) == 6
        assert len(federation.last_call.workers) == 2


@pytest.mark.slow
def test_certificates_are_checked_whichever_end_dials(start_site, address, certs, issue):
    start_site("north")
    for options, message in [
        ({}, "'north' has a certificate, and the coordinator has none"),
        ({"certs": issue("lab", "coordinator", by="foreign")}, "certificate of 'north' is foreign"),
    ]:
        with pytest.raises(WorkerUnavailableError, match=message):
            fedexec.listen(address, workers=1, timeout=4, **options)
    with pytest.raises(ArgumentError, match="role 'worker'"):
        fedexec.listen(address, workers=1, certs=issue("south", "worker"))
    elsewhere = issue("lab", "coordinator", hosts=["elsewhere"])
    with pytest.raises(PolicyError, match="wrongly named"):
        fedexec.listen(address, workers=1, certs=elsewhere, timeout=PATIENCE)


def test_a_claim_without_the_key_does_not_take_a_place(start_site, address, certs, issue):
    south = dataclasses.replace(member(issue("south", "worker")).own, key=member(certs).own.key)

    def is_turned_away():
        with pytest.raises(DialError) as error:
            ask(address, Membership(south), wants="wait", worker="south")
        return "lacks its key" in str(error.value)

    def call_then_start():
        wait_for(is_turned_away, "the listener")
        start_site("north")

    caller = threading.Thread(target=call_then_start)
    caller.start()
    with fedexec.listen(address, workers=1, certs=certs, timeout=PATIENCE) as federation:
        caller.join()
        assert list(federation.workers) == ["north"]
        with pytest.raises(DialError, match="only workers may dial a coordinator"):
            ask(address, member(certs), wants="call", worker="north")


def test_a_web_page_cannot_join(address):
    async def dial():
        await connect(f"ws://{address}", origin="https://page.invalid", proxy=None, **SETTINGS)

    with contextlib.closing(Listener(address, 1, None)), pytest.raises(InvalidStatus, match="403"):
        run(dial())


def test_a_taken_port_is_an_error():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(ArgumentError, match="taken"),
    ):
        fedexec.listen(f"127.0.0.1:{taken.getsockname()[1]}", workers=1)


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="This machine has no IPv6")
def test_listening_on_every_ipv6_address_takes_ipv4_workers_too(start_site, address, certs):
    start_site("north")
    everywhere = f"[::]:{addresses.split(address)[1]}"
    with fedexec.listen(everywhere, workers=1, certs=certs, timeout=PATIENCE):
        assert total(["ada"]) == 3


@pytest.mark.parametrize(
    ("no_proxy", "coordinator", "direct"),
    [
        ("10.0.0.0/8", "10.1.2.3:8470", True),
        ("lab.invalid, 10.1.2.9/24", "10.1.2.3:8470", True),
        ("fd00::/8", "[fd00::7]:8470", True),
        ("fd00:0::7", "[fd00::7]:8470", True),
        ("lab.invalid:8470", "lab.invalid:8470", True),
        (".invalid", "lab.invalid:8470", True),
        ("10.0.0.0/8,fd00::/8,10.0/x", "192.0.2.1:8470", False),
        ("10.0.0.0/8", "lab.invalid:8470", False),
        ("lab.invalid:443", "lab.invalid:8470", False),
    ],
)
def test_no_proxy_takes_ranges_and_ports(monkeypatch, no_proxy, coordinator, direct):
    monkeypatch.setenv("https_proxy", "proxy.invalid:3128")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert proxies.https_proxy(coordinator) == (None if direct else "http://proxy.invalid:3128")
