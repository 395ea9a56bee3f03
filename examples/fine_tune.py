"""Fine-tunes a pretrained model with its backbone frozen, and prints each round's traffic.

The backbone learns from a public share of scikit-learn's digits, which stands in for a model that
you would download, such as one of `keras.applications`. Its 2 MB go to each site once. After that
a round sends under 1% as much.
"""

import functools
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from sklearn.datasets import load_digits

import fedexec

SITES = {"north": ["ada", "bo"], "south": ["cy", "di"]}
EXAMPLE = {"x": tf.TensorSpec([8, 8, 1]), "y": tf.TensorSpec([], tf.int32)}
TASK = {
    "loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    "metrics_fn": lambda: [keras.metrics.SparseCategoricalAccuracy("accuracy")],
}


def deal_digits(root):
    """Writes a share of the digits for each client, and returns one more."""
    digits = load_digits()
    images, labels = digits.images[..., None] / 8 - 1, digits.target
    paths = [root / site / f"{name}.npz" for site, names in SITES.items() for name in names]
    order = np.random.default_rng(0).permutation(len(labels))
    public, *shares = np.array_split(order, 1 + len(paths))
    for path, rows in zip(paths, shares):
        path.parent.mkdir(exist_ok=True)
        np.savez(path, x=images[rows], y=labels[rows])
    return images[public], labels[public]


def pretrain(images, labels, path):
    layers = keras.layers
    convolution = layers.Conv2D(128, 3, padding="same", activation="relu")
    backbone = keras.Sequential(
        [keras.Input([8, 8, 1]), convolution, layers.Flatten(), layers.Dense(64, "relu")]
    )
    model = keras.Sequential([backbone, layers.Dense(10)])
    model.compile("adam", TASK["loss"])
    model.fit(images, labels, epochs=5, verbose=0)
    backbone.save(path)


def load_with_new_head(path):
    backbone = keras.models.load_model(path)
    backbone.trainable = False
    head = keras.layers.Dense(10, kernel_initializer="zeros")
    return keras.Sequential([keras.Input([8, 8, 1]), backbone, head])


def main(root):
    keras.utils.set_random_seed(0)
    pretrain(*deal_digits(root), root / "backbone.keras")
    make_model = functools.partial(load_with_new_head, root / "backbone.keras")
    process = fedexec.learning.build_fed_avg(
        make_model,
        data=fedexec.client_dataset(EXAMPLE, holdout=0.2),
        client_optimizer=tff.learning.optimizers.build_adam(0.01),
        **TASK,
    )
    evaluation = fedexec.learning.build_evaluation(
        make_model, data=fedexec.client_dataset(EXAMPLE, split="test", holdout=0.2), **TASK
    )
    cluster = fedexec.LocalCluster([root / site for site in SITES])
    with cluster, fedexec.connect(cluster.addresses) as federation:
        history = fedexec.learning.train(process, federation.client_ids, rounds=5)
        accuracy = evaluation(history.weights, federation.client_ids)["accuracy"]
    for row in history.rounds().itertuples():
        print(f"round {row.round}: sent {row.bytes_sent:,} bytes, received {row.bytes_received:,}")
    print(f"test accuracy {accuracy:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
