"""Computations whose clients a test can hold still, and the data that they read."""

import collections
import functools

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import fedexec

# Each value is a power of two, so a sum tells exactly which clients it covers.
SITES = {
    "north": {"ann": 1.0, "art": 2.0},
    "south": {"bea": 4.0, "bob": 8.0},
    "west": {"cy": 16.0},
}
VALUES = {client: value for site in SITES.values() for client, value in site.items()}
IDS = tff.FederatedType(np.str_, tff.CLIENTS)


def write_site(folder, values):
    folder.mkdir()
    for client, value in values.items():
        (folder / f"{client}.csv").write_text(f"x\n{value}\n")
    return folder


def expected(clients):
    values = [VALUES[client] for client in clients]
    return {"sum": sum(values), "count": len(values), "mean": np.float32(np.mean(values))}


class Gate:
    """A client that passes through a gate prints so, and then spins for as long as it is held."""

    def __init__(self, folder):
        self.path = f"{folder}/"
        self._folder = folder

    def hold(self, *clients):
        for client in clients:
            (self._folder / client).touch()

    def release(self, *clients):
        for path in [self._folder / client for client in clients] or self._folder.iterdir():
            path.unlink()

    def wait_for_arrival(self, worker, client, count=1):
        worker.process.wait_for_output(f"reached {self.path}{client}\n", count)

    def wait_for_passage(self, worker, client, count=1):
        worker.process.wait_for_output(f"passed {self.path}{client}\n", count)

    def arrivals(self, worker, client):
        return worker.process.output.count(f"reached {self.path}{client}\n")


@tf.function
def _pass_through(path, value):
    with tf.control_dependencies([tf.print(tf.strings.join(["reached ", path, "\n"]), end="")]):
        path = tf.identity(path)
    while tf.size(tf.io.matching_files(path)) > 0:
        value += 0.0  # TensorFlow prunes a loop that no result depends on.
    with tf.control_dependencies([value]):
        tf.print(tf.strings.join(["passed ", path, "\n"]), end="")
    return tf.identity(value)


@functools.cache
def read_value():
    read = fedexec.client_dataset({"x": tf.float32})

    @tff.tensorflow.computation(np.str_, np.str_)
    def value_of(gate, client_id):
        total = read(client_id).reduce(0.0, lambda total, example: total + example["x"])
        return _pass_through(gate + client_id, total)

    return value_of


def _values(gate, ids):
    return tff.federated_map(read_value(), (tff.federated_value(gate, tff.CLIENTS), ids))


def _summary(values):
    return collections.OrderedDict(
        sum=tff.federated_sum(values),
        count=tff.federated_sum(tff.federated_value(1, tff.CLIENTS)),
        mean=tff.federated_mean(values),
    )


@tff.federated_computation(np.str_, IDS)
def summarise(gate, client_ids):
    return _summary(_values(gate, client_ids))


@tff.federated_computation(np.str_, IDS)
def list_values(gate, client_ids):
    return _values(gate, client_ids)


@tff.tensorflow.computation(np.str_, np.str_, np.float32, np.float32)
def _distance(gate, client_id, value, mean):
    return _pass_through(gate + client_id + "-again", tf.abs(value - mean))


@tff.federated_computation(np.str_, IDS)
def deviation(gate, client_ids):
    """The mean distance from the mean, in two stages. A client is ID-again in the second."""
    values = _values(gate, client_ids)
    mean = tff.federated_broadcast(tff.federated_mean(values))
    gates = tff.federated_value(gate, tff.CLIENTS)
    return tff.federated_mean(tff.federated_map(_distance, (gates, client_ids, values, mean)))


@tff.tensorflow.computation(np.float32)
@tf.function
def _spin_if_negative(value):
    with tf.control_dependencies([tf.print("given")]):
        value = tf.identity(value)
    return tf.while_loop(lambda x: x < 0, lambda x: [x - 1], [value])[0]


@tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
def sum_given(values):
    """Reads no site, so any worker may run any client. A negative one never ends."""
    return tff.federated_sum(tff.federated_map(_spin_if_negative, values))


@functools.cache
def echo(dtype=np.uint8):
    """Sends each client's vector to a worker and back."""
    vector = tff.TensorType(dtype, [None])
    same = tff.tensorflow.computation(lambda x: tf.identity(x), vector)
    return tff.federated_computation(
        lambda vectors: tff.federated_map(same, vectors), tff.FederatedType(vector, tff.CLIENTS)
    )
