"""The audit log has every request and no data."""

import concurrent.futures
import datetime
import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from fedexec import ComputationError, FedexecError, PolicyError
from harness.processes import wait_for
from tests.security.sites import IDS, client_total, total, totals

both_protocols = pytest.mark.parametrize("rpc_mode", ["STREAMING", "REQUEST_REPLY"])


@tff.federated_computation(IDS)
def fails_quoting_data(ids):
    @tff.tensorflow.computation(np.str_)
    def work(name):
        return tf.strings.to_number("marker-" + tf.as_string(client_total(name)))

    return tff.federated_sum(tff.federated_map(work, ids))


@both_protocols
def test_successes_failures_and_refusals_are_logged(connect, north, rpc_mode):
    federation = connect(north, rpc_mode=rpc_mode)
    north.rule(aggregates_only=True)
    before = datetime.datetime.now(datetime.UTC) - datetime.timedelta(seconds=1)
    total(["ada", "cy"])
    received = federation.last_call.bytes_received
    with pytest.raises(PolicyError) as refused:
        totals(["ada"])
    with pytest.raises(ComputationError):
        fails_quoting_data(["cy"])

    done, denied, failed = lines = north.audited()
    assert [(x["outcome"], x["error"], x["rule"], x["clients"]) for x in lines] == [
        ("ok", None, None, 2),
        ("refused", "PolicyError", "aggregates_only", 1),
        ("failed", "ComputationError", None, 1),
    ]
    assert (done["version"], done["coordinator"], done["type"]) == (1, "lab", "<int32@SERVER>")
    assert "127.0.0.1" in done["address"]
    assert datetime.datetime.fromisoformat(done["time"]) > before
    assert denied["fingerprint"] in str(refused.value)
    assert denied["bytes_sent"] == failed["bytes_sent"] == 0
    assert 0 < done["bytes_sent"] <= received
    assert rpc_mode != "STREAMING" or done["bytes_sent"] == received
    text = north.audit_path.read_text()
    assert not any(word in text for word in ("marker", '"cy', "'cy"))


def test_the_list_of_clients_is_logged_when_it_leaves(connect, north):
    assert connect(north).client_ids == ["ada", "bo", "cy"]
    assert [line["clients"] for line in north.audited("catalogue")] == [3]


@both_protocols
def test_nothing_leaves_while_the_log_cannot_be_written(connect, north, rpc_mode):
    connect(north, rpc_mode=rpc_mode)
    north.audit_path.unlink(missing_ok=True)
    north.audit_path.symlink_to("/dev/full")
    with pytest.raises(PolicyError, match="audit log cannot be written"):
        total(["ada"])

    north.audit_path.unlink()
    north.audit_path.write_text('{"version": 1, "ti')
    assert total(["ada"]) == 3
    torn, _, whole = north.audit_path.read_text().splitlines()
    assert (torn, json.loads(whole)["outcome"]) == ('{"version": 1, "ti', "ok")


def test_a_worker_does_not_start_without_its_log(run_worker, tmp_path):
    process = run_worker("--port", 0, "--audit-log", tmp_path / "no-folder/audit.jsonl")
    assert process.wait() == 1
    assert "Cannot write the audit log" in process.output


@tff.federated_computation(IDS)
def endless(ids):
    @tff.tensorflow.computation(np.str_)
    def work(name):
        return tf.data.Dataset.range(1).repeat().reduce(client_total(name), lambda n, _: n + 1)

    return tff.federated_sum(tff.federated_map(work, ids))


@both_protocols
def test_a_call_that_the_worker_does_not_survive_has_left_a_line(connect, north, rpc_mode):
    connect(north, rpc_mode=rpc_mode, timeout=3)
    total(["ada"])

    def kill_once_begun():
        wait_for(lambda: north.audit_path.read_text().count('"start"') == 2, "the second start")
        north.process.kill()

    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        killing = threads.submit(kill_once_begun)
        with pytest.raises(FedexecError):
            endless(["ada", "bo"])
        killing.result()
    (ended,), (first, second) = north.audited(), north.audited("start")
    assert (first["request"], first["fingerprint"]) == (ended["request"], ended["fingerprint"])
    assert second["request"] != ended["request"]
    assert (second["coordinator"], second["clients"], second["bytes_sent"]) == ("lab", 2, 0)
    assert second["fingerprint"].startswith("v1-")


def test_a_log_of_the_first_version_goes_on_with_the_same_fields(connect, north):
    kept = (Path(__file__).parent / "kept/audit-v1.jsonl").read_text()
    north.audit_path.write_text(kept)
    connect(north)
    total(["ada"])
    assert north.audit_path.read_text().startswith(kept)
    old, new = north.audited()
    for line in (new, *north.audited("start")):
        assert {key: type(line[key]) for key in old} == {key: type(old[key]) for key in old}
        assert (line["version"], line["outcome"]) == (1, "ok")
