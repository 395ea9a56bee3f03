"""A study from the sites' keys to a revocation, with the commands that their operators type."""

import shutil

import numpy as np
import portpicker
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from harness.processes import PATIENCE
from harness.workers import Worker
from tests.consent.sites import Operator, command
from tests.security.sites import VALUES

pytestmark = pytest.mark.slow
RATES = (1e-4, 1e-3, 1e-2)


def enrol(folder, name, role):
    """Only the request goes to the authority, and only certificates come back."""
    own, post = folder / name / "certs", folder / "post" / name
    assert command("certs", "request", name, "--host", "127.0.0.1", "--out", own).code == 0
    key = (own / "key.pem").read_bytes()
    post.mkdir(parents=True)
    request = shutil.copy(own / "request.pem", post)
    signing = ("certs", "sign", folder / "authority", request, "--role", role)
    assert command(*signing, "--out", post / "answer").code == 0
    shutil.copytree(post / "answer", own, dirs_exist_ok=True)
    holders = [path for path in folder.rglob("*") if path.is_file() and key in path.read_bytes()]
    assert holders == [own / "key.pem"]
    return own


def model():
    dense = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    return tf.keras.Sequential([tf.keras.layers.Input([1]), dense])


def test_one_proposal_one_approval_at_each_site_a_sweep_and_a_revocation(
    tmp_path, launcher, run_worker, cleanup
):
    assert command("certs", "init", tmp_path / "authority").code == 0
    north, south, west = sites = [Operator(tmp_path, name) for name in VALUES]
    for site in sites:
        site.rule(approved=[], coordinators=["lab"], aggregates_only=True)
        site.flags += ["--certs", enrol(tmp_path, site.home.name, "worker")]
    address, dialled = f"127.0.0.1:{portpicker.pick_unused_port()}", []
    run_worker(*west.flags, "--join", address)
    for site in (north, south):
        worker = Worker(launcher, tmp_path, site.home.name, *site.flags)
        cleanup.callback(worker.process.kill)
        dialled.append(worker.address)
    certs = enrol(tmp_path, "lab", "coordinator")
    federation = fedexec.listen(address, workers=1, dial=dialled, certs=certs, timeout=PATIENCE)
    cleanup.enter_context(federation)

    spec = {"x": tf.TensorSpec([1]), "y": tf.TensorSpec([1])}
    data = fedexec.client_dataset(spec, columns={"x": ["value"], "y": ["value"]})
    options = {"data": data, "loss": tf.keras.losses.MeanAbsoluteError()}
    evaluation = fedexec.learning.build_evaluation(model, **options)

    def fed_avg(rate):
        optimizer = tff.learning.optimizers.build_sgdm(rate)
        return fedexec.learning.build_fed_avg(model, **options, client_optimizer=optimizer)

    programs = {"training": fed_avg(0.5), "evaluation": evaluation}
    proposal = federation.propose(programs, title="A slope", purpose="To fit y = x.")
    assert proposal.status() == dict.fromkeys(VALUES, "pending")
    for site in sites:
        assert '"value"' in site.review("show", proposal.id).out
        assert not site.review("approve", proposal.id).err
    assert proposal.wait(PATIENCE) == dict.fromkeys(VALUES, "approved")

    clients = federation.client_ids
    values = np.concatenate([rows for site in VALUES.values() for rows in site.values()])
    for rate in RATES:
        process = fed_avg(rate)
        history = fedexec.learning.train(
            process, clients, rounds=1, evaluate=lambda weights: evaluation(weights, clients)
        )
        # From zero, each client takes one step of the rate times its mean.
        assert history.weights.trainable[0].item() == pytest.approx(rate * values.mean(), rel=1e-5)
    for site in sites:
        calls = [(call["outcome"], call["study"]) for call in site.audited("call")]
        assert calls == [("ok", proposal.id)] * 2 * len(RATES)

    assert not west.review("revoke", proposal.id, "--note", "The study has ended.").err
    told = r"refuses this: the site revoked its approval\..* The operator's note: The study has"
    with pytest.raises(fedexec.PolicyError, match=told) as error:
        process.next(history.state, clients)
    assert error.value.worker == "west"
    assert proposal.status() == {"north": "approved", "south": "approved", "west": "rejected"}
    process.next(history.state, ["ada", "di"])
    events = [line["event"] for line in west.audited("proposal", "approve", "revoke")]
    assert events == ["proposal", "approve", "revoke"]
