"""Carries metadata beside each dataset, in a hand-written iterative process.

The server estimates a length in metres. Each client measures in a unit of its own, which its
metadata gives.
"""

from collections import OrderedDict

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import fedexec

STATE = tff.TensorType(np.float32)
CLIENT = tff.StructType([tff.SequenceType(np.float32), OrderedDict(metres_per_unit=np.float32)])


@tff.tensorflow.computation(STATE, CLIENT)
def client_update(estimate, client):
    dataset, metadata = client
    metres = dataset.batch(1000).get_single_element() * metadata["metres_per_unit"]
    return tf.reduce_mean(metres) - estimate


@tff.tensorflow.computation(STATE, STATE)
def server_update(estimate, error):
    return estimate + error / 2


@tff.federated_computation
def initialize():
    return tff.federated_value(0.0, tff.SERVER)


@tff.federated_computation(
    tff.FederatedType(STATE, tff.SERVER), tff.FederatedType(CLIENT, tff.CLIENTS)
)
def next_round(estimate, clients):
    errors = tff.federated_map(client_update, (tff.federated_broadcast(estimate), clients))
    error = tff.federated_mean(errors)
    metrics = tff.federated_zip(OrderedDict(error=error))
    return tff.federated_map(server_update, (estimate, error)), metrics


def main():
    process = tff.templates.IterativeProcess(initialize, next_round)
    measurements = [[7.9, 8.1], [790.0, 800.0, 810.0], [8000.0]]
    datasets = [tf.data.Dataset.from_tensor_slices(values) for values in measurements]
    metadata = [{"metres_per_unit": unit} for unit in (1, 0.01, 0.001)]

    with fedexec.LocalCluster() as cluster, fedexec.connect(cluster.addresses):
        state = process.initialize()
        for number in range(1, 4):
            state, metrics = process.next(state, zip(datasets, metadata))
            print(f"round {number}: off by {metrics['error']:.1f} m, now {state:.1f} m")


if __name__ == "__main__":
    main()
