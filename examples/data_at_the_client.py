"""Keeps the data at the client: the computation takes an ID, and opens that client's file itself.

The Keras model travels inside the computation, so the workers need none of this code.
"""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import fedexec

SITES = {"north": {3: [1, 2, 3], 12: [10, 20]}, "south": {7: [4, 6, 8, 10]}}


@tff.tensorflow.computation(np.int32)
def mean_prediction(client_id):
    # A relative path opens inside the folder of the worker that holds this ID.
    lines = tf.data.TextLineDataset(tf.as_string(client_id) + ".txt")
    readings = tf.strings.to_number(lines.batch(1000).get_single_element())
    double = tf.keras.layers.Dense(1, kernel_initializer=tf.keras.initializers.Constant(2))
    return tf.reduce_mean(tf.keras.Sequential([double])(tf.reshape(readings, [-1, 1])))


@tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
def predict(client_ids):
    return tff.federated_map(mean_prediction, client_ids)


def main():
    with tempfile.TemporaryDirectory() as folder:
        for site, clients in SITES.items():
            Path(folder, site).mkdir()
            for client_id, readings in clients.items():
                np.savetxt(Path(folder, site, f"{client_id}.txt"), readings)

        sites = [Path(folder, site) for site in SITES]
        with fedexec.LocalCluster(sites) as cluster, fedexec.connect(cluster.addresses):
            client_ids = [7, 3, 12, 7]
            for client_id, prediction in zip(client_ids, predict(client_ids)):
                print(f"client {client_id}: {prediction:g}")


if __name__ == "__main__":
    main()
