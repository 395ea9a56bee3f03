"""Whom a hub lets in, and whom a member takes for a hub."""

import asyncio
import dataclasses
import datetime
import shutil
import signal
import ssl

import psutil
import pytest
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

from fedexec.pki import certificates
from fedexec.pki.folders import Membership
from fedexec.transport.dial_out import messages
from fedexec.transport.dial_out.dialling import DialError
from fedexec.transport.dial_out.messages import Challenge, Reply, Request
from tests.hub.members import ask, dialled, line, member, refusal, run

WAIT = {"wants": "wait", "worker": "north"}


def trusting(ours, folder):
    """A member of another federation, who gets as far as showing its certificate to our hub."""
    authority = member(ours.issue("any", "worker")).own.authority
    return Membership(dataclasses.replace(member(folder).own, authority=authority))


@pytest.mark.parametrize("scheme", ["wss", "ws"])
def test_members_are_admitted_with_the_hubs_own_tls_or_from_its_machine(hub, ours, lab, scheme):
    url, north = hub.url.replace("wss", scheme), member(ours.issue("north", "worker"))

    async def exchange():
        async with dialled(url, north, **WAIT) as (rung, _):
            async with dialled(url, member(lab), wants="list") as (_, listed):
                assert listed.workers == ("north",)
            async with line(url, member(lab), north, rung) as (near, far):
                await near.send(b"question")
                assert await far.recv() == b"question"
                await far.send(b"last words")
                await far.close()
                assert [message async for message in near] == [b"last words"]

    run(exchange())


def test_strangers_and_members_in_the_wrong_role_are_turned_away(hub, ours, foreign, lab):
    north = member(ours.issue("north", "worker"))
    keyless = Membership(dataclasses.replace(north.own, key=member(lab).own.key))
    stranger = trusting(ours, foreign.issue("north", "worker"))
    plain = hub.url.replace("wss", "ws")
    assert "certificate of 'north' is foreign" in refusal(hub.url, stranger, **WAIT)
    assert "certificate of 'north' is missing" in refusal(plain, None, **WAIT)
    assert "lacks its key" in refusal(hub.url, keyless, **WAIT)
    assert "role 'coordinator'" in refusal(hub.url, member(lab), wants="wait", worker="lab")
    for wants in ("call", "list"):
        assert "role 'worker'" in refusal(hub.url, north, wants=wants, worker="south")
    assert ask(hub.url, member(lab), wants="list").workers == ()
    assert hub.output.count("was turned away") == 5


def test_an_expired_member_is_turned_away(hub, ours, monkeypatch):
    earlier = certificates.now() - datetime.timedelta(hours=2)
    with monkeypatch.context() as patch:
        patch.setattr(certificates, "now", lambda: earlier)
        north = member(ours.issue("north", "worker", days=1 / 24))
    assert "certificate of 'north' expired" in refusal(hub.url, north, **WAIT)


def test_a_worker_cannot_take_anothers_name_nor_answer_its_call(hub, ours, lab):
    north = member(ours.issue("north", "worker"))
    south = member(ours.issue("south", "worker", ["north"]))
    assert "of 'south' cannot be called 'north'" in refusal(hub.url, south, **WAIT)

    async def intercept():
        async with dialled(hub.url, north, **WAIT) as (rung, _):
            call = dialled(hub.url, member(lab), wants="call", worker="north")
            calling, token = asyncio.create_task(call.__aenter__()), await rung.recv()
            for name in ("north", "south"):
                with pytest.raises(DialError, match="given up its call"):
                    async with dialled(hub.url, south, wants="answer", worker=name, token=token):
                        pass
        with pytest.raises(DialError, match="has not answered its call"):
            await calling

    run(intercept())


def test_a_proof_serves_once_and_for_what_was_asked(hub, ours):
    own = member(ours.issue("north", "worker")).own

    async def present(proof=None, **changes):
        async with connect(hub.url.replace("wss", "ws"), proxy=None, **messages.SETTINGS) as wire:
            challenge = Challenge.model_validate_json(await wire.recv())
            if proof is None:
                proof = Request(wants="try", certificate=own.certificate.pem.decode())
                proof = proof.replace(signature=own.sign(proof.terms(challenge, "member")).hex())
            await wire.send(proof.replace(**changes).model_dump_json())
            return proof, Reply.model_validate_json(await wire.recv()).refusal

    proof, refused = run(present())
    assert not refused
    assert "lacks its key" in run(present(proof))[1]
    assert "lacks its key" in run(present(**WAIT))[1]


def test_a_second_worker_of_one_name_waits_until_the_first_is_gone(start_hub, ours):
    hub, north = start_hub(switchboard___TWIN_SECONDS=0.5), member(ours.issue("north", "worker"))

    async def twins():
        async with dialled(hub.url, north, **WAIT) as (first, _):
            with pytest.raises(DialError, match="another worker is here as 'north'"):
                async with dialled(hub.url, north, **WAIT):
                    pass
            first.transport.pause_reading()  # As when its machine has lost power.
            async with dialled(hub.url, north, **WAIT):
                first.transport.resume_reading()
                await first.wait_closed()

    run(twins())


@pytest.mark.parametrize("name", ["north", "lab"])
def test_a_revocation_ends_open_lines_and_keeps_the_member_out(hub, hub_certs, ours, lab, name):
    north, researcher = member(ours.issue("north", "worker")), member(lab)

    async def revoke():
        async with (
            dialled(hub.url, north, **WAIT) as (rung, _),
            line(hub.url, researcher, north, rung) as (near, far),
        ):
            ours.revoke(name, hub_certs)
            await asyncio.gather(near.wait_closed(), far.wait_closed())

    run(revoke())
    assert "was revoked on" in refusal(hub.url, researcher, wants="call", worker="north")
    if name == "north":
        assert "certificate of 'north' was revoked on" in refusal(hub.url, north, **WAIT)
        assert not ask(hub.url, member(ours.issue("north", "worker")), **WAIT).refusal


def test_a_hub_whose_list_is_damaged_admits_nobody(hub, hub_certs, lab):
    (hub_certs / "crl.pem").write_text("damaged")
    assert "the hub's list of revocations" in refusal(hub.url, member(lab), wants="list")
    (hub_certs / "crl.pem").unlink()
    assert ask(hub.url, member(lab), wants="list").workers == ()


def test_a_member_refuses_a_revoked_hub_and_takes_its_new_certificate(hub, hub_certs, ours, lab):
    ours.revoke("hub", lab)
    assert "the hub at" in (said := refusal(hub.url, member(lab), wants="list"))
    assert "was revoked on" in said
    renewed = ours.issue("hub", "hub")
    (hub_certs / "key.pem").write_bytes((renewed / "key.pem").read_bytes())
    (hub_certs / "crl.pem").write_text("damaged")  # Half-way through a copy, anything may be.
    assert "was revoked on" in refusal(hub.url, member(lab), wants="list")
    (hub_certs / "crl.pem").unlink()
    shutil.copy(renewed / "cert.pem", hub_certs)
    assert ask(hub.url, member(lab), wants="list").workers == ()


@pytest.mark.parametrize(
    ("shown", "message"),
    [
        (("hub", "hub"), "lacks the key of its certificate"),
        (("south", "worker"), "has the role 'worker', not 'hub'"),
        (("hub", "hub", ["elsewhere.invalid"]), "wrongly named"),
    ],
)
def test_whoever_ends_the_outer_tls_cannot_pose_as_the_hub(ours, lab, shown, message):
    pem, outer = (ours.issue(*shown) / "cert.pem").read_text(), ours.issue("proxy", "worker")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(outer / "cert.pem", outer / "key.pem")

    async def pose(connection):
        await connection.send(Challenge(certificate=pem).model_dump_json())
        await connection.recv()
        await connection.send(Reply(workers=["north"]).model_dump_json())

    async def dial():
        async with serve(pose, "127.0.0.1", 0, ssl=context, **messages.SETTINGS) as server:
            url = f"wss://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            with pytest.raises(DialError, match=message):
                async with dialled(url, member(lab), wants="list"):
                    pass

    run(dial())


def test_a_member_follows_no_redirect(hub, lab):
    def redirect(connection, _):
        response = connection.respond(307, "")
        response.headers["Location"] = hub.url.replace("wss", "ws")
        return response

    async def dial():
        async with serve(None, "127.0.0.1", 0, process_request=redirect) as server:
            url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            with pytest.raises(DialError, match="answers 307"):
                async with dialled(url, member(lab), wants="list"):
                    pass

    run(dial())


def test_a_hub_stops_when_told_and_has_written_nothing(hub, hub_certs, ours):
    before = {path: path.read_bytes() for path in hub_certs.iterdir()}

    async def stop():
        async with dialled(hub.url, member(ours.issue("north", "worker")), **WAIT) as (rung, _):
            files = psutil.Process(hub.process.pid).open_files()
            assert [each.path for each in files if not each.path.endswith(".log")] == []
            hub.process.signal(signal.SIGTERM)
            await rung.wait_closed()

    run(stop())
    assert hub.process.wait() == 0
    assert {path: path.read_bytes() for path in hub_certs.iterdir()} == before
    assert "Traceback" not in hub.output
