"""pfl-research, in its own environment: in one process, or in one for each core."""

from __future__ import annotations

import functools
import itertools
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.compare.stopwatch import Stopwatch
from benchmarks.compare.workloads import LEARNING_RATE, Course

# The network namespace is this contender's alone, so any port is free.
_FIRST_PORT = 8080
_ENDLESS = 10**6


class _Leader:
    """Holds the other processes back between rounds, so that they cannot work off the clock."""

    def __init__(self, stopwatch: Stopwatch, others: list[subprocess.Popen]) -> None:
        self._stopwatch, self._others, self.stop = stopwatch, others, stopwatch.stop

    def start(self) -> None:
        self._stopwatch.start()
        for other in self._others:
            other.stdin.write(b"\n")


class _Follower:
    def start(self) -> None:
        if not sys.stdin.readline():
            raise SystemExit

    def stop(self, weights: Any) -> None:
        pass


def one_process(course: Course, stopwatch: Stopwatch) -> None:
    _train(course, stopwatch, threads=len(os.sched_getaffinity(0)))


def process_for_each_core(course: Course, stopwatch: Stopwatch) -> None:
    ranks = range(len(os.sched_getaffinity(0)))
    os.environ["PFL_WORKER_ADDRESSES"] = ",".join(f"127.0.0.1:{_FIRST_PORT + r}" for r in ranks)
    others = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, str(course.folder)],
            env={**os.environ, "PFL_WORKER_RANK": str(rank)},
            stdin=subprocess.PIPE,
            bufsize=0,
        )
        for rank in ranks[1:]
    ]
    os.environ["PFL_WORKER_RANK"] = "0"
    _train(course, _Leader(stopwatch, others), threads=1)


def _train(course: Course, stopwatch: Any, threads: int) -> None:
    # Imported here, since pfl reads the processes' addresses as it loads. It needs Keras 2's names.
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    import tensorflow as tf

    from benchmarks.compare import models, training

    training.keep_memory()
    tf.config.threading.set_intra_op_parallelism_threads(threads)

    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.aggregate.weighting import WeightByDatapoints
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.internal.ops.tensorflow_ops import TFDistributedContext
    from pfl.metrics import Metrics
    from pfl.model.tensorflow import TFModel

    # XLA, if it is on, cannot compile the sum between processes.
    reduce = TFDistributedContext._all_reduce_tensor.python_function
    TFDistributedContext._all_reduce_tensor = tf.function(reduce, jit_compile=False)

    workload = course.workload
    network = models.keras_model(workload, tf.keras)
    for variable, value in zip(network.trainable_variables, course.initial_weights()):
        variable.assign(value)
    network.compile(tf.keras.optimizers.legacy.SGD(), models.loss(tf.keras))

    @functools.cache
    def dataset(client: str) -> Dataset:
        return Dataset(list(map(tf.constant, course.examples(client))), user_id=client)

    class Timing(TrainingProcessCallback):
        def on_train_begin(self, *, model: Any) -> Metrics:
            stopwatch.start()
            return Metrics()

        def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
            stopwatch.stop(network.trainable_variables)
            stopwatch.start()
            return False, Metrics()

    sizes = dict(zip(course.client_ids, workload.sizes()))
    clients = FederatedDataset(dataset, itertools.cycle(sizes).__next__, sizes)
    FederatedAveraging().run(
        # It evaluates in the first round alone.
        NNAlgorithmParams(_ENDLESS, _ENDLESS, workload.clients, None),
        SimulatedBackend(clients, None, [WeightByDatapoints()]),
        TFModel(
            network,
            {"loss": tf.keras.metrics.SparseCategoricalCrossentropy(from_logits=True)},
            tf.keras.optimizers.legacy.SGD(1.0),
        ),
        NNTrainHyperParams(workload.batch_size, 1, LEARNING_RATE),
        NNEvalHyperParams(None),
        [Timing()],
        send_metrics_to_platform=False,
    )


if __name__ == "__main__":
    _train(Course(Path(sys.argv[1])), _Follower(), threads=1)
