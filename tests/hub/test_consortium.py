"""Two researchers and three closed sites, through a hub behind nginx, and a hospital's proxy."""

import contextlib
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from harness.processes import PATIENCE, wait_for
from tests.consent.sites import command, patients

pytestmark = pytest.mark.slow
TABLES = {name: patients(40, seed) for seed, name in enumerate(("north", "south", "west"))}
CLIENTS = [f"{name}-ward" for name in TABLES]
ROUNDS, RATE = 4, 2e-5


class Hospital:
    def __init__(self, launcher, folder, name, certs, url, variables):
        (folder / "data").mkdir(parents=True)
        TABLES[name].to_csv(folder / f"data/{name}-ward.csv", index=False)
        self.state = folder / "state"
        flags = ["--data", folder / "data", "--person", "row", "--state-dir", self.state]
        argv = ["worker", *map(str, flags), "--certs", str(certs), "--join", url]
        entry = "tests.hub.launchers:at_a_hospital"
        self.process = launcher.start(entry, argv, variables, log=folder / "log")

    def calls(self, researcher):
        lines = map(json.loads, (self.state / "audit.jsonl").read_text().split("\n")[:-1])
        return [
            each for each in lines if (each["event"], each["coordinator"]) == ("call", researcher)
        ]


def model():
    dense = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    return tf.keras.Sequential([tf.keras.layers.Input([1]), dense])


def fed_avg(**options):
    spec = {"x": tf.TensorSpec([1]), "y": tf.TensorSpec([1])}
    return fedexec.learning.build_fed_avg(
        model,
        data=fedexec.client_dataset(spec, columns={"x": ["age"], "y": ["chol"]}),
        loss=tf.keras.losses.MeanSquaredError(),
        client_optimizer=tff.learning.optimizers.build_sgdm(RATE),
        batch_size=40,
        seed=0,
        **options,
    )


def slope_by_numpy():
    x, y = (np.concatenate([t[column] for t in TABLES.values()]) for column in ("age", "chol"))
    slope = 0.0
    for _ in range(ROUNDS):
        slope -= RATE * np.mean(2 * x * (slope * x - y))
    return slope


def train(federation, process, after_round):
    tff.framework.set_default_context(federation.context)
    state = process.initialize()
    for number in range(ROUNDS):
        state = process.next(state, CLIENTS).state
        after_round(number)
    return process.get_model_weights(state).trainable[0].item()


def ports(pid, status):
    sockets = psutil.Process(pid).net_connections("inet")
    return {(each.raddr or each.laddr).port for each in sockets if each.status == status}


def test_two_studies_at_once_outlive_the_hub(
    hub, front, proxy, ours, launcher, tmp_path, cleanup, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", front.trust["SSL_CERT_FILE"])
    sites, own_ports = {}, ports(os.getpid(), psutil.CONN_LISTEN)
    for name in TABLES:
        variables = front.trust | (proxy.variables if name == "south" else {"no_proxy": "*"})
        certs = ours.issue(name, "worker", hosts=[])
        sites[name] = Hospital(launcher, tmp_path / name, name, certs, front.url, variables)
        cleanup.callback(sites[name].process.kill)
    secure = tff.aggregators.MeanFactory(
        *[tff.aggregators.SecureSumFactory(n) for n in (64.0, 64.0)]
    )
    processes, federations = {"plain": fed_avg(), "secure": fed_avg(aggregator=secure)}, {}
    for name, process in processes.items():
        options = {"via": front.url, "certs": ours.issue(name, "coordinator"), "timeout": PATIENCE}
        federations[name] = federation = cleanup.enter_context(fedexec.connect(TABLES, **options))
        with pytest.raises(fedexec.PolicyError, match="rule approved"):
            process.next(process.initialize(), CLIENTS)
        proposal = federation.propose(process, title=f"The {name} slope")
        for site in sites.values():
            assert command("review", "approve", proposal.id, "--state-dir", site.state).code == 0

    @contextlib.contextmanager
    def both_training(after_round):
        with ThreadPoolExecutor(2) as pool:
            yield [pool.submit(train, federations[n], processes[n], after_round) for n in processes]

    with both_training(lambda number: None) as runs:
        undisturbed = [run.result(PATIENCE) for run in runs]
    assert undisturbed == pytest.approx([slope_by_numpy()] * 2, rel=1e-4)

    # West is held, so that neither study can end its third round before the hub has died.
    north, west, paused = sites["north"], sites["west"], threading.Barrier(3, timeout=PATIENCE)
    with both_training(lambda number: number == 1 and (paused.wait(), paused.wait())) as runs:
        paused.wait()
        west.process.freeze()
        before = len(north.calls("plain"))
        paused.wait()
        wait_for(lambda: len(north.calls("plain")) > before, "north's part of the round")
        hub.kill()
        west.process.thaw()
        north.process.wait_for_output("answers 502")
        assert not any(run.done() for run in runs)
        hub.start()
        assert [run.result(PATIENCE) for run in runs] == undisturbed

    assert ports(os.getpid(), psutil.CONN_LISTEN) == own_ports
    for name, site in sites.items():
        assert ports(site.process.pid, psutil.CONN_LISTEN) == set()
        dialled = proxy.port if name == "south" else front.port
        assert ports(site.process.pid, psutil.CONN_ESTABLISHED) == {dialled}
        assert "hunter" not in site.process.output
    assert f"CONNECT localhost:{front.port}" in proxy.log.read_text()
