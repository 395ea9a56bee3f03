"""Real workers and federations on either side of a hub."""

import contextlib
import json
import signal
import threading

import numpy as np
import portpicker
import pytest
import tensorflow_federated as tff

import fedexec
from fedexec import ArgumentError, WorkerUnavailableError
from fedexec.concurrency.threads import BackgroundLoop
from fedexec.monitoring import Monitor
from fedexec.pki.folders import MemberFolder
from fedexec.transport.dial_out import callers, messages
from fedexec.transport.dial_out.hub import Hub
from fedexec.worker.worker_options import WorkerOptions
from harness.processes import PATIENCE, wait_for
from tests.consent.sites import command
from tests.security.sites import add_up, secure_total, total, write_data

ID, PLANTED, SENT = "patient-Quixby-7731", 1_928_374_655, 1_357_924_681


@pytest.fixture
def connect(lab, cleanup):
    def connected(names, via, **options):
        options = {"certs": lab, "timeout": PATIENCE, **options}
        return cleanup.enter_context(fedexec.connect(names, via=via, **options))

    return connected


@pytest.fixture
def own_hub(hub_certs, cleanup):
    """A hub in this process, whose keeper can look into it and tamper with it."""
    hub = Hub(MemberFolder(hub_certs, "hub"), Monitor("hub"))
    port = cleanup.enter_context(callers.bind("127.0.0.1", 0))
    hub.url = f"wss://127.0.0.1:{port.getsockname()[1]}"
    cleanup.enter_context(contextlib.closing(BackgroundLoop("test"))).submit(hub.serve(port))
    return hub


def test_sites_serve_two_hubs_and_a_listener_at_once(start_hub, start_site, connect, ours, lab):
    first, second = start_hub(), start_hub()
    address = f"127.0.0.1:{portpicker.pick_unused_port()}"
    start_site("north", first.url, second.url.replace("wss", "ws"), address)
    for name in ("south", "west"):
        start_site(name, first.url)
    everyone = connect(["west", "north", "south"], first.url)
    assert list(everyone.workers) == ["west", "north", "south"]
    assert total(everyone.client_ids) == 6420 and everyone.last_call.round_trips == 1
    assert secure_total(["bo", "di", "flo"]) == 937
    assert list(connect("north", second.url, rpc_mode="REQUEST_REPLY").workers) == ["north"]
    assert add_up([1, 2]) == 3
    options = {"dial": ["south"], "via": first.url, "certs": lab, "timeout": PATIENCE}
    with fedexec.listen(address, workers=1, **options) as mixed:
        assert list(mixed.workers) == ["north", "south"]
        assert total(["ada", "di"]) == 10

    status = command("status", "--via", first.url, "--certs", lab, "--json")
    rows = [
        (row["name"], row["state"], row["clients"]) for row in json.loads(status.out)["workers"]
    ]
    assert (status.code, rows) == (0, [("north", "up", 3), ("south", "up", 2), ("west", "up", 1)])
    status = command("status", "--via", second.url, "--certs", lab, "north", "west")
    assert status.code == 1 and "those that have: north)" in status.out


def test_a_site_that_is_away_is_named_and_may_return(hub, start_site, connect, lab):
    status = command("status", "--via", hub.url, "--certs", lab)
    assert (status.code, status.err) == (1, "No worker has joined the hub.\n")
    north = start_site("north", hub.url)
    federation = connect(["north"], hub.url)
    with pytest.raises(WorkerUnavailableError, match=r"nroth .* \(those that have: north\)"):
        connect(["nroth"], hub.url, timeout=3)
    north.signal(signal.SIGTERM)
    assert north.wait() == 0
    wait_for(lambda: not federation.workers["north"].alive, "the loss to be noticed")
    start_site("north", hub.url)
    assert total(["ada"]) == 3


def test_a_running_call_survives_its_workers_orderly_end(hub, start_site, connect):
    north = start_site("north", hub.url)
    federation, values = connect(["north"], hub.url), np.arange(5_000_000, dtype=np.float32)
    large = tff.FederatedType(tff.TensorType(np.float32, values.shape), tff.CLIENTS)
    echo = tff.federated_computation(tff.federated_sum, large)

    def stop_once_it_has_answered():
        north.wait_for_output("outcome=ok")
        north.signal(signal.SIGTERM)

    (stopper := threading.Thread(target=stop_once_it_has_answered)).start()
    np.testing.assert_array_equal(echo([values]), values)
    stopper.join()
    federation.close()
    assert north.wait() == 0


def test_the_list_holds_at_either_end_even_if_the_hub_lacks_it(hub, start_site, connect, ours, lab):
    start_site("north", hub.url, certs=(certs := ours.issue("north", "worker")))
    connect(["north"], hub.url)
    ours.revoke("lab", certs)
    with pytest.raises(fedexec.PolicyError, match="'lab' was revoked"):
        total(["ada"])
    connect_as = ours.issue("other-lab", "coordinator")
    ours.revoke("north", connect_as)
    with pytest.raises(WorkerUnavailableError, match="its certificate was revoked"):
        connect(["north"], hub.url, certs=connect_as)


@pytest.mark.parametrize("protected", [True, False])
def test_what_is_relayed_holds_no_id_and_no_value(
    own_hub, run_worker, ours, lab, tmp_path, monkeypatch, protected
):
    """Without certificates, as `listen` allows on one machine, the same search finds them all."""
    record, receive, send = bytearray(), callers.Caller.recv, callers.Caller.send

    def kept(message):
        record.extend(message.encode() if isinstance(message, str) else message)
        return message

    async def recorded(caller):
        return kept(await receive(caller))

    monkeypatch.setattr(callers.Caller, "recv", recorded)
    monkeypatch.setattr(callers.Caller, "send", lambda caller, data: send(caller, kept(data)))
    flags = ["--data", write_data(tmp_path / "data", {ID: [PLANTED]}), "--unrestricted"]
    if protected:
        run_worker(*flags, "--join", own_hub.url, "--certs", ours.issue("north", "worker"))
        federation = fedexec.connect(["north"], via=own_hub.url, certs=lab, timeout=PATIENCE)
    else:
        run_worker(*flags, "--join", address := f"127.0.0.1:{portpicker.pick_unused_port()}")
        federation = fedexec.listen(address, workers=1, timeout=PATIENCE)
    with federation:
        assert (federation.client_ids, total([ID]), add_up([SENT])) == ([ID], PLANTED, SENT)
    secrets = [ID.encode(), np.int32(PLANTED).tobytes(), np.int32(SENT).tobytes()]
    assert len(record) > 5000
    assert [secret in record for secret in secrets] == [not protected] * 3


@pytest.mark.parametrize("shown", ["south", "north"])
def test_a_hub_cannot_put_one_site_in_anothers_place(
    own_hub, start_site, connect, ours, monkeypatch, shown
):
    """South's certificate even has north among its hosts."""
    folders = {
        "north": ours.issue("north", "worker"),
        "south": ours.issue("south", "worker", ["north"]),
    }
    start_site("south", own_hub.url, certs=folders["south"])
    wait_for(own_hub.names, "south")
    find, replace = own_hub._find, messages.Reply.replace
    pem = (folders[shown] / "cert.pem").read_text()
    monkeypatch.setattr(own_hub, "_find", lambda name: find("south"))
    monkeypatch.setattr(
        messages.Reply, "replace", lambda reply, **_: replace(reply, certificate=pem)
    )
    cause = {"south": "somebody else in its place", "north": "(?i)certificate.verif"}[shown]
    with pytest.raises(WorkerUnavailableError, match=cause):
        connect(["north"], own_hub.url, timeout=2)


def test_a_site_goes_by_its_certificate_whatever_it_says(
    hub, launcher, run_worker, connect, ours, tmp_path, cleanup
):
    flags = ["--join", hub.url, "--certs", str(ours.issue("north", "worker"))]
    honest = run_worker(*flags, "--name", "south")
    assert honest.wait() == 1 and "Drop --name" in honest.output
    entry = "tests.hub.launchers:claiming_to_be_south"
    cleanup.callback((liar := launcher.start(entry, ["worker", *flags], log=tmp_path / "log")).kill)
    liar.wait_for_output("joining")
    assert list(connect(["north"], hub.url).workers) == ["north"]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("ws://hub.invalid/fedexec", "Write wss://hub.invalid/fedexec"),
        ("https://hub.invalid/fedexec", "takes a hub's URL"),
        ("wss://hub.invalid:99999", "takes a hub's URL"),
        ("wss:///fedexec", "takes a hub's URL"),
        ("wss://hub.invalid/a b", "takes a hub's URL"),
        ("wss://[::1", "takes a hub's URL"),
        ("wss://al:hunter2@hub.invalid", "without a user"),
    ],
)
def test_a_wrong_url_is_refused_before_anything_is_dialled(url, message):
    for start in (
        lambda: WorkerOptions(join=[url], certs="certs"),
        lambda: fedexec.connect(["north"], via=url, certs="certs"),
    ):
        with pytest.raises(ArgumentError, match=message) as error:
            start()
        assert "hunter2" not in str(error.value)


def test_a_hub_needs_certificates_and_names(lab):
    url = "ws://127.0.0.1:1"
    for start, message in [
        (lambda: WorkerOptions(join=[url], insecure=True), "Add --certs"),
        (lambda: fedexec.connect(["north"], via=url), "Pass certs="),
        (lambda: fedexec.connect(["north:8470"], via=url, certs=lab), "by the name in its"),
        (lambda: fedexec.connect(["north"] * 2, via=url, certs=lab), "listed twice"),
        (lambda: fedexec.listen("127.0.0.1:1", workers=1, via=url, certs=lab), "Name some"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            start()
    for words, message in [
        (["hub"], "needs --certs"),
        (["hub", "--certs", lab], "role 'coordinator', not 'hub'"),
        (["status"], "or a hub's URL"),
        (["status", "--via", url], "Add a coordinator's --certs"),
        (["status", "--via", url, "--certs", lab], "cannot be reached"),
    ]:
        done = command(*words)
        assert done.code == 1 and message in done.err
