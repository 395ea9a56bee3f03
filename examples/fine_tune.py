"""Fine-tunes a pretrained ResNet-18 with its backbone frozen, and prints each round's traffic.

The backbone's 45 MB go to each site once. After that a round sends under 1% as much.
The model is timm's, from Hugging Face, and the images are scikit-learn's digits. It needs these,
since keras-hub 0.32 cannot be imported with Keras 3.16, and would bring a newer TensorFlow:

    pip install keras-hub "keras<3.16" "tensorflow<2.22" huggingface_hub safetensors
"""

import tempfile
from pathlib import Path

import keras
import keras_hub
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
    digits = load_digits()
    paths = [root / site / f"{name}.npz" for site, names in SITES.items() for name in names]
    order = np.random.default_rng(0).permutation(len(digits.target))
    for path, rows in zip(paths, np.array_split(order, len(paths))):
        path.parent.mkdir(exist_ok=True)
        np.savez(path, x=digits.images[rows, ..., None] / 4 - 2, y=digits.target[rows])


def make_model():
    backbone = keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k")
    backbone.trainable = False
    grey = keras.Input([8, 8, 1])
    colour = keras.layers.Concatenate()([keras.layers.Resizing(32, 32)(grey)] * 3)
    features = keras.layers.GlobalAveragePooling2D()(backbone(colour))
    return keras.Model(grey, keras.layers.Dense(10, kernel_initializer="zeros")(features))


def main():
    process = fedexec.learning.build_fed_avg(
        make_model,
        data=fedexec.client_dataset(EXAMPLE, holdout=0.2),
        client_optimizer=tff.learning.optimizers.build_adam(0.01),
        **TASK,
    )
    evaluation = fedexec.learning.build_evaluation(
        make_model, data=fedexec.client_dataset(EXAMPLE, split="test", holdout=0.2), **TASK
    )
    with tempfile.TemporaryDirectory() as folder:
        deal_digits(Path(folder))
        cluster = fedexec.LocalCluster([Path(folder, site) for site in SITES])
        with cluster, fedexec.connect(cluster.addresses) as federation:
            history = fedexec.learning.train(process, federation.client_ids, rounds=5)
            accuracy = evaluation(history.weights, federation.client_ids)["accuracy"]
    for row in history.rounds().itertuples():
        print(f"round {row.round}: sent {row.bytes_sent:,} bytes, received {row.bytes_received:,}")
    print(f"test accuracy {accuracy:.2f}")


if __name__ == "__main__":
    main()
