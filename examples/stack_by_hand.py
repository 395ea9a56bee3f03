"""Builds the executor stack by hand, with a remote executor for each client, and runs FedAvg on it.

`fedexec.connect` does the same with far fewer round trips. Build a stack to add layers of your own.
"""

import functools

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec import framework


def build_stack(address, cardinalities):
    clients = [
        framework.ReferenceResolvingExecutor(
            framework.ThreadDelegatingExecutor(
                framework.RemoteExecutor(address, rpc_mode="STREAMING")
            )
        )
        for _ in range(cardinalities[tff.CLIENTS])
    ]
    server = framework.EagerTFExecutor()
    strategy = framework.FederatedResolvingStrategy.factory(
        {tff.SERVER: server, tff.CLIENTS: clients}
    )
    return framework.ReferenceResolvingExecutor(framework.FederatingExecutor(strategy, server))


def points_on_a_line(count):
    x = np.linspace(-1, 1, count, dtype=np.float32).reshape(-1, 1)
    return tf.data.Dataset.from_tensor_slices((x, 3 * x + 1)).batch(4)


def make_model():
    line = tf.keras.layers.Dense(1, kernel_initializer="zeros", input_shape=[1])
    return tff.learning.models.from_keras_model(
        tf.keras.Sequential([line]),
        loss=tf.keras.losses.MeanSquaredError(),
        input_spec=(tf.TensorSpec([None, 1]), tf.TensorSpec([None, 1])),
    )


def main():
    process = tff.learning.algorithms.build_weighted_fed_avg(
        make_model, client_optimizer_fn=tff.learning.optimizers.build_sgdm(0.3)
    )
    datasets = [points_on_a_line(count) for count in (8, 12, 20)]
    with fedexec.LocalCluster() as cluster:
        stack_fn = functools.partial(build_stack, cluster.addresses[0])
        factory = framework.create_executor_factory(stack_fn)
        framework.set_default_context(framework.ExecutionContext(factory))

        state = process.initialize()
        for _ in range(10):
            state = process.next(state, datasets).state
        slope, intercept = process.get_model_weights(state).trainable
        print(f"y = {slope.item():.1f} x + {intercept.item():.1f}")


if __name__ == "__main__":
    main()
