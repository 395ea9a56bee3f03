"""Programs whose fingerprints must not depend on the process that builds them."""

import collections
import re

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import fedexec


def model(units=3):
    return tf.keras.Sequential(
        [
            tf.keras.layers.Input([1]),
            tf.keras.layers.Dense(units, "relu", name="own"),
            tf.keras.layers.Dropout(0.1),
            tf.keras.layers.Dense(2),
        ]
    )


def examples():
    spec = collections.OrderedDict(x=tf.TensorSpec([1]), y=tf.TensorSpec([], tf.int32))
    return fedexec.client_dataset(spec, columns={"x": ["value"], "y": "value"})


def loss():
    return tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def ours(**options):
    metrics = lambda: [tf.keras.metrics.SparseCategoricalAccuracy()]  # noqa: E731
    return fedexec.learning.build_fed_avg(
        model, data=examples(), loss=loss(), metrics_fn=metrics, **options
    )


def stock():
    read = examples()
    batches = tff.tensorflow.computation(lambda name: read(name).shuffle(8).batch(2), np.str_)
    process = tff.learning.algorithms.build_weighted_fed_avg(
        lambda: tff.learning.models.from_keras_model(
            model(), loss(), batches.type_signature.result.element
        ),
        tff.learning.optimizers.build_sgdm(0.1),
    )
    return tff.simulation.compose_dataset_computation_with_learning_process(batches, process)


def fingerprints(address, certs):
    """As the refusals of a site that has approved nothing give them."""
    found = []
    with fedexec.connect([address], certs=certs, timeout=120):
        for process in (stock(), ours(local_layers=["own"])):
            try:
                process.next(process.initialize(), ["ada"])
            except fedexec.PolicyError as error:
                found.append(re.search(r"v1-\w+", str(error))[0])
    return found


def print_fingerprints(address, certs):
    model()(tf.zeros([1, 1]))  # Moves the counters from which Keras and TensorFlow take names.
    tf.data.Dataset.range(3).map(lambda x: x + 1)
    print(*fingerprints(address, certs))
