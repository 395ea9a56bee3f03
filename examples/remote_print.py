"""Shows that a computation really runs on the workers: its `tf.print` lands in their logs."""

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import fedexec

ONES = tff.FederatedType(np.int32, tff.CLIENTS)


@tff.tensorflow.computation(np.int32)
def greet(value):
    tf.print("Hello from a client")
    return value


@tff.federated_computation(ONES)
def greet_and_count(ones):
    return tff.federated_sum(tff.federated_map(greet, ones))


@tff.federated_computation(ONES)
def only_greet(ones):
    return tff.federated_map(greet, ones)


def main():
    with fedexec.LocalCluster(workers=2) as cluster, fedexec.connect(cluster.addresses):
        for computation in (greet_and_count, only_greet):
            result = np.array(computation([1] * 4))
            logs = [worker.log_path.read_text() for worker in cluster.workers]
            print(f"result {result}, greetings in each log {[log.count('Hello') for log in logs]}")


if __name__ == "__main__":
    main()
