"""Workers that are forked from one process are as separate as those that start alone."""

import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from harness.processes import PATIENCE, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("new_pythons")]


@tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
def draw(numbers):
    @tff.tensorflow.computation(np.float32)
    def at_client(number):
        return tf.sqrt(number), tf.random.uniform([], maxval=2**62, dtype=tf.int64)

    return tff.federated_map(at_client, numbers)


def test_they_draw_their_own_numbers_and_outlive_each_other_and_their_parent(start_cluster):
    cluster = start_cluster(workers=3)
    first, second, third = [psutil.Process(worker.pid) for worker in cluster.workers]
    parent = first.parent()
    assert second.parent() == parent != psutil.Process()
    with fedexec.connect(cluster.addresses, timeout=PATIENCE):
        roots, drawn = zip(*draw([4, 9, 16]))
        assert roots == (2, 3, 4) and len(set(drawn)) == 3
        # It comes with Keras, which takes seconds to load.
        assert not [each.path for each in first.memory_maps() if "h5py" in each.path]

        first.send_signal(signal.SIGKILL)
        wait_for(lambda: "ended" in repr(cluster.workers[0]), "the worker to end")
        parent.kill()
        cluster.workers[0].restart()
        assert [root for root, _ in draw([4, 9, 16])] == [2, 3, 4]
    assert "running" in repr(cluster.workers[1])
    third.suspend()
    cluster.close()
    for process in (second, third):
        wait_for(lambda p=process: not p.is_running() or p.status() == "zombie", "its end")


def test_an_import_that_fails_is_explained(tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").write_text("import a_part_of_tensorflow")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{os.environ.get('PYTHONPATH', '')}")
    before = psutil.Process().children()
    with pytest.raises(fedexec.ArgumentError, match="did not start.*a_part_of_tensorflow"):
        fedexec.LocalCluster(workers=2)
    assert psutil.Process().children() == before


def test_a_worker_imports_little_starts_nothing_and_can_still_load_the_rest():
    code = """
import sys
from fedexec.clusters import forking
forking.import_worker()
assert not {"keras", "tf_keras", "dp_accounting", "matplotlib", "sklearn"} & set(sys.modules)
from tensorflow.python.eager import context
assert context.context_safe() is None

import scipy.sparse, tensorflow as tf, tensorflow_federated as tff
assert tf.keras.layers.Activation("relu")(tf.constant([-1.0, 2.0])).numpy().tolist() == [0, 2]
assert tff.simulation.datasets.TestClientData({"ada": [1]}).client_ids == ["ada"]
assert not hasattr(tff, "nothing")
"""
    command = [sys.executable, "-c", code]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert ran.returncode == 0, ran.stderr
