"""Two sites, and a regression whose federated result NumPy can work out."""

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import fedexec

CLIENTS = {"north": ["patient-ada", "patient-bo"], "south": ["patient-cy"]}
IDS = [client for clients in CLIENTS.values() for client in clients]
RATE = 0.1
examples = fedexec.client_dataset({"x": tf.TensorSpec([3]), "y": tf.TensorSpec([1])})


def data_of(client):
    index = IDS.index(client)
    return np.split(np.random.default_rng(index).random((4 + index, 4), np.float32), [3], axis=1)


def write_sites(folder):
    for site, clients in CLIENTS.items():
        (folder / site).mkdir()
        for client in clients:
            x, y = data_of(client)
            np.savez(folder / site / f"{client}.npz", x=x, y=y)
    return [folder / site for site in CLIENTS]


def make_model():
    layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    return tf.keras.Sequential([tf.keras.layers.Input([3]), layer])


def build_process(**options):
    return fedexec.learning.build_fed_avg(
        make_model,
        data=examples,
        loss=tf.keras.losses.MeanSquaredError(),
        client_optimizer=tff.learning.optimizers.build_sgdm(RATE),
        **options,
    )


def train(process, clients=IDS, rounds=1):
    state = process.initialize()
    for _ in range(rounds):
        state, _ = process.next(state, clients)
    return process.get_model_weights(state).trainable[0]


def descend(clients=IDS, rounds=1):
    """With one batch for each client, a round is a step of gradient descent on all their data."""
    x, y = map(np.concatenate, zip(*map(data_of, clients)))
    weights = np.zeros((3, 1))
    for _ in range(rounds):
        weights -= RATE * 2 * x.T @ (x @ weights - y) / len(x)
    return weights


def counter_of(read):
    @tff.tensorflow.computation(np.str_)
    def count(client_id):
        return read(client_id).reduce(0, lambda count, _: count + 1)

    @tff.federated_computation(tff.FederatedType(np.str_, tff.CLIENTS))
    def count_all(client_ids):
        return tff.federated_sum(tff.federated_map(count, client_ids))

    return count_all


count_examples = counter_of(examples)
