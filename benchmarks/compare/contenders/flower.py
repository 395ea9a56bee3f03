"""Flower, in its own environment, with the floor's hand-tuned function as its client."""

from __future__ import annotations

import functools
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import flwr

from benchmarks.compare.stopwatch import Stopwatch
from benchmarks.compare.workloads import Course

# The network namespace is this contender's alone, so any port is free.
_HOST, _PORT = "127.0.0.1", 8080
_ENDLESS = flwr.server.ServerConfig(num_rounds=10**6)


class _Client(flwr.client.NumPyClient):
    def __init__(self, folder: Path, index: int) -> None:
        self._folder, self._index = folder, index

    def fit(self, parameters: Any, config: Any) -> Any:
        train = _trainer(self._folder)
        x, y = _examples(self._folder, self._index)
        weights = train(parameters, x, y)
        return [weight.numpy() for weight in weights], y.shape.num_elements(), {}


@functools.cache
def _trainer(folder: Path) -> Any:
    """Traced once in each process. The server has no need of TensorFlow."""
    import tensorflow as tf

    from benchmarks.compare import training

    training.tune_process()
    course = _course(folder)
    network = training.Network(course.workload)
    weights = [tf.TensorSpec(w.shape) for w in course.initial_weights(untrained=True)]
    batches = [tf.TensorSpec([None, *t.shape[1:]], t.dtype) for t in _examples(folder, 0)]
    return tf.function(
        lambda start, x, y: network.train(start, x, y, 0, tf.shape(y)[0]),
        input_signature=[weights, *batches],
        autograph=False,
        jit_compile=False,
    )


_course = functools.cache(Course)


@functools.cache
def _examples(folder: Path, index: int) -> Any:
    from benchmarks.compare import training

    course = _course(folder)
    return training.batched(course.workload, *course.examples(course.client_ids[index]))


class _TimedFedAvg(flwr.server.strategy.FedAvg):
    def __init__(self, course: Course, stopwatch: Stopwatch) -> None:
        super().__init__(
            fraction_evaluate=0,
            min_fit_clients=course.workload.clients,
            min_available_clients=course.workload.clients,
            initial_parameters=flwr.common.ndarrays_to_parameters(
                course.initial_weights(untrained=True)
            ),
        )
        self._stopwatch = stopwatch

    def configure_fit(self, server_round: int, parameters: Any, client_manager: Any) -> Any:
        client_manager.wait_for(self.min_available_clients)
        self._stopwatch.start()
        return super().configure_fit(server_round, parameters, client_manager)

    def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
        if failures:
            raise RuntimeError(f"A client failed: {failures[0]}")
        parameters, metrics = super().aggregate_fit(server_round, results, failures)
        self._stopwatch.stop(map(flwr.common.bytes_to_ndarray, parameters.tensors))
        return parameters, metrics


def simulation(course: Course, stopwatch: Stopwatch) -> None:
    folder = course.folder

    def client_fn(context: flwr.common.Context) -> flwr.client.Client:
        return _Client(folder, int(context.node_config["partition-id"])).to_client()

    flwr.simulation.start_simulation(
        client_fn=client_fn,
        num_clients=course.workload.clients,
        client_resources={"num_cpus": 1},
        config=_ENDLESS,
        strategy=_TimedFedAvg(course, stopwatch),
        ray_init_args={
            "include_dashboard": False,
            "num_cpus": len(os.sched_getaffinity(0)),
            "_node_ip_address": _HOST,
        },
    )


def over_grpc(course: Course, stopwatch: Stopwatch) -> None:
    for index in range(course.workload.clients):
        command = [sys.executable, "-m", __name__, str(course.folder), str(index)]
        subprocess.Popen(command, stdin=subprocess.DEVNULL)
    flwr.server.start_server(
        server_address=f"{_HOST}:{_PORT}", config=_ENDLESS, strategy=_TimedFedAvg(course, stopwatch)
    )


def _serve_client(folder: Path, index: int) -> None:
    _trainer(folder)
    while True:
        with socket.socket() as probe:
            if probe.connect_ex((_HOST, _PORT)) == 0:
                break
        time.sleep(0.1)
    client = _Client(folder, index).to_client()
    flwr.client.start_client(server_address=f"{_HOST}:{_PORT}", client=client, insecure=True)


if __name__ == "__main__":
    _serve_client(Path(sys.argv[1]), int(sys.argv[2]))
