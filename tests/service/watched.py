"""A worker with a metrics port, and the ways in which an operator looks at it."""

import contextlib
import http.client
import re

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from prometheus_client.parser import text_string_to_metric_families

import fedexec
from fedexec.concurrency.threads import start_thread
from harness.processes import PATIENCE, wait_for
from harness.workers import Worker


def metrics_port(process):
    pattern = r"Metrics are at http://\S+:(\d+)/metrics"
    return int(wait_for(lambda: re.search(pattern, process.output), "the metrics port")[1])


def get(port, path, host="127.0.0.1"):
    with contextlib.closing(http.client.HTTPConnection(host, port, PATIENCE)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


class WatchedWorker(Worker):
    def __init__(self, launcher, folder, name, *flags):
        any_port = () if "--metrics-port" in flags else ("--metrics-port", 0)
        super().__init__(launcher, folder, name, *any_port, *flags)

    def get(self, path):
        return get(metrics_port(self.process), path)

    def metrics(self):
        """From a sample's name and its labels' values, joined by spaces, to its value."""
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        return {" ".join([s.name, *s.labels.values()]): s.value for s in samples}


@tff.tensorflow.computation(np.str_)
@tf.function
def _wait_while_it_exists(path):
    spins = 0
    while tf.size(tf.io.matching_files(path)) > 0:
        spins += 1
    return spins


_wait_at_clients = tff.federated_computation(
    lambda paths: tff.federated_map(_wait_while_it_exists, paths),
    tff.FederatedType(np.str_, tff.CLIENTS),
)


@contextlib.contextmanager
def held_calls(worker, gate, count):
    """Keeps that many calls running or waiting. The worker must be allowed to read the gate."""

    def call():
        with tff.framework.get_context_stack().install(federation.context):
            return _wait_at_clients([f"{gate.path}held"])

    def taken():
        metrics = worker.metrics()
        return metrics["fedexec_running_calls"] + metrics["fedexec_waiting_calls"]

    gate.hold("held")
    with fedexec.connect([worker.address], timeout=PATIENCE) as federation:
        calls = [start_thread(call) for _ in range(count)]
        try:
            wait_for(lambda: taken() == count, "the calls to arrive")
            yield
        finally:
            gate.release()
        for future in calls:
            future.result(PATIENCE)
