"""What strangers and members can make a hub hold."""

import asyncio
import contextlib
import re
import socket
from pathlib import Path

import pytest
from websockets.exceptions import ConnectionClosed

from fedexec.transport.dial_out import dialling
from fedexec.transport.dial_out.dialling import DialError
from fedexec.transport.dial_out.messages import MESSAGE_BYTES
from harness.hub import Hub
from harness.processes import PATIENCE, wait_for
from tests.hub.members import ask, dialled, line, member, refusal, run
from tests.service.watched import get

WAIT = {"wants": "wait", "worker": "north"}


@pytest.fixture
def north(ours):
    return member(ours.issue("north", "worker"))


@pytest.fixture
def knock(cleanup):
    def connected(hub):
        return cleanup.enter_context(socket.create_connection(("127.0.0.1", hub.port), PATIENCE))

    return connected


def metric(hub, name):
    page = get(hub.metrics_port, "/metrics")[1]
    return float(re.search(rf"^fedexec_hub_{name} (\S+)", page, re.M)[1])


def wait_until_dropped(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(2**16):
            pass


@pytest.mark.parametrize("first", [b"", b"\x16\x03\x01", b"GET / HTTP/1.1\r\n"])
def test_a_stranger_that_stalls_is_dropped(start_hub, knock, first):
    hub = start_hub(callers__OPENING_SECONDS=0.2)
    (stranger := knock(hub)).sendall(first)
    stranger.settimeout(8)  # The library's own limits are longer.
    wait_until_dropped(stranger)
    assert metric(hub, "strangers") == 0


def test_a_stranger_that_talks_too_much_is_dropped(start_hub, knock):
    hub = start_hub(callers__OPENING_SECONDS=600)
    (stranger := knock(hub)).settimeout(8)
    with contextlib.suppress(ConnectionError):
        stranger.sendall(b"GET / HTTP/1.1\r\n" + (b"X: " + b"x" * 8000 + b"\r\n") * 9)
    wait_until_dropped(stranger)
    assert metric(hub, "strangers") == 0


def test_strangers_do_not_keep_a_member_out(start_hub, knock, lab):
    hub = start_hub(callers__STRANGERS=3, callers___SPARED_SECONDS=0)
    strangers = [knock(hub) for _ in range(10)]
    for stranger in strangers[:7]:
        wait_until_dropped(stranger)
    assert metric(hub, "strangers") == 3
    assert ask(hub.url, member(lab), wants="list").workers == ()


def test_a_crowd_waits_its_turn(start_hub, knock, lab):
    hub = start_hub(callers__STRANGERS=1, callers___SPARED_SECONDS=600)
    first = knock(hub)
    wait_until_dropped(knock(hub))
    assert metric(hub, "strangers") == metric(hub, "refused_total") == 1
    first.close()
    wait_for(lambda: metric(hub, "strangers") == 0, "the first to leave")
    assert ask(hub.url, member(lab), wants="list").workers == ()


def test_other_machines_must_speak_tls(launcher, hub_certs, lab, tmp_path, cleanup):
    class Afar:
        def start(self, _, *arguments, log):
            return launcher.start("tests.hub.launchers:with_every_caller_afar", *arguments, log=log)

    cleanup.callback((hub := Hub(tmp_path, hub_certs, Afar())).kill)
    assert "does not answer" in refusal(hub.url.replace("wss", "ws"), member(lab), wants="list")
    assert "does not speak TLS" in hub.output
    assert ask(hub.url, member(lab), wants="list").workers == ()


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ({"hub__PAIR_LINES": 2}, "2 connections to a worker"),
        ({"switchboard__MEMBER_CONNECTIONS": 3}, "a member may have 3 connections"),
    ],
)
def test_a_member_has_only_so_many_connections(start_hub, north, lab, limit, message):
    hub, researcher = start_hub(**limit), member(lab)

    async def crowd():
        async with contextlib.AsyncExitStack() as held:
            rung, _ = await held.enter_async_context(dialled(hub.url, north, **WAIT))
            for _ in range(2):
                await held.enter_async_context(line(hub.url, researcher, north, rung))
            call = dialled(hub.url, researcher, wants="call", worker="north")
            one_more = call if "hub__PAIR_LINES" in limit else dialled(hub.url, north, wants="try")
            with pytest.raises(DialError, match=message):
                await one_more.__aenter__()

    for _ in range(2):  # What is closed no longer counts.
        run(crowd())
        wait_for(lambda: metric(hub, "lines") + metric(hub, "workers") == 0, "them to be closed")


def test_a_reader_that_takes_nothing_holds_up_the_sender_and_is_dropped(start_hub, north, lab):
    hub = start_hub(splice__STALL_SECONDS=1)

    async def flood():
        async with (
            dialled(hub.url, north, **WAIT) as (rung, _),
            line(hub.url, member(lab), north, rung) as (near, _),
        ):
            with pytest.raises(ConnectionClosed):
                for _ in range(500):
                    await near.send(bytes(MESSAGE_BYTES))

    run(flood())
    # The kernel's buffers and the reader's own queue hold these.
    assert 0 < metric(hub, "relayed_bytes_total") < 64 * MESSAGE_BYTES


def test_a_line_outlasts_a_ping_whose_answer_is_held_up(hub, north, lab, monkeypatch):
    async def hold_up():
        async with dialled(hub.url, north, **WAIT) as (rung, _):
            monkeypatch.setattr(dialling, "_PING_SECONDS", 0.01)
            monkeypatch.setattr(dialling, "_PONG_SECONDS", 0.01)
            async with line(hub.url, member(lab), north, rung) as (near, far):
                near.transport.pause_reading()
                await asyncio.sleep(0.3)
                near.transport.resume_reading()
                await near.send(b"model")
                return await far.recv()

    assert run(hold_up()) == b"model"


@pytest.mark.parametrize("message", [bytes(MESSAGE_BYTES + 1), "text"], ids=["large", "text"])
def test_a_line_carries_only_bytes_in_small_messages(hub, north, lab, message):
    async def send():
        async with (
            dialled(hub.url, north, **WAIT) as (rung, _),
            line(hub.url, member(lab), north, rung) as (near, far),
        ):
            with contextlib.suppress(ConnectionClosed):
                await near.send(message)
            return [passed async for passed in far]

    assert run(send()) == []


def test_a_member_that_pings_without_reading_is_dropped(start_hub, north):
    hub = start_hub(callers___UNSENT_BYTES=2**16)
    pings = (b"\x89\xfd" + bytes(4 + 125)) * 1000

    async def flood():
        async with dialled(hub.url.replace("wss", "ws"), north, **WAIT) as (rung, _):
            rung.transport.pause_reading()
            for _ in range(2000):
                rung.transport.write(pings)
                with contextlib.suppress(ConnectionError):
                    await rung.drain()
                if rung.transport.is_closing():
                    return True

    assert run(flood())


def test_health_and_the_metrics_that_the_manual_lists(hub, north, lab):
    async def counted():
        async with (
            dialled(hub.url, north, **WAIT) as (rung, _),
            line(hub.url, member(lab), north, rung) as (near, far),
        ):
            await near.send(b"12345")
            await far.recv()
            return [metric(hub, name) for name in ("workers", "lines", "relayed_bytes_total")]

    assert run(counted()) == [1, 1, 5]
    assert get(hub.metrics_port, "/healthz") == (200, "ok\n")
    served = re.findall(r"^# TYPE (fedexec_hub\S+)", get(hub.metrics_port, "/metrics")[1], re.M)
    page = (Path(__file__).parents[2] / "docs/hub.md").read_text()
    assert set(served) == set(re.findall(r"^\| `(fedexec_\w+)`", page, re.M))
