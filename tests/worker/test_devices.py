"""`--device`, with a second logical CPU standing in for an accelerator."""

import collections
import re

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.worker.process import prepare_device
from harness.processes import wait_for
from tests.service import study

NORTH = study.CLIENTS["north"]


@pytest.fixture(scope="module")
def process():
    return study.build_process()


@pytest.fixture
def placed(launcher, site_folders, tmp_path, cleanup):
    """Connects to a worker with these flags. Returns a function that gives each op's devices."""

    def start(*flags):
        argv = ["worker", "--port", "0", "--data", str(site_folders[0]), "--unrestricted", *flags]
        worker = launcher.start(
            "tests.service.launchers:printing_placements", argv, log=tmp_path / f"log{len(flags)}"
        )
        cleanup.callback(worker.kill)
        found = wait_for(lambda: re.search(r"listening on (\S+)\n", worker.output), "the port")
        cleanup.enter_context(fedexec.connect([found[1]]))

        def devices():
            by_op = collections.defaultdict(set)
            for op, device in re.findall(r"\((\w+)\): \S+device:(CPU:\d)", worker.output):
                by_op[op].add(device)
            return by_op

        return devices

    return start


# With one device the steps are part of their loop, which TensorFlow places as a whole, and
# the loop needs no iterator.
@pytest.mark.parametrize(
    ("flags", "op", "device"), [(["--device", "cpu:1"], "MatMul", "CPU:1"), ([], "While", "CPU:0")]
)
def test_clients_train_on_the_device_and_datasets_stay_on_the_cpu(
    placed, process, flags, op, device
):
    devices = placed(*flags)
    weights = study.train(process, NORTH, rounds=2)
    np.testing.assert_allclose(weights, study.descend(NORTH, rounds=2), rtol=1e-5)
    by_op = devices()
    assert by_op[op] == by_op["VarHandleOp"] == {device}
    pipeline = {op: where for op, where in by_op.items() if "Dataset" in op or "Iterator" in op}
    assert "BatchDatasetV2" in pipeline and ("MakeIterator" in pipeline or not flags)
    assert set().union(*pipeline.values()) == {"CPU:0"}


def test_a_device_changes_no_weight_over_many_shuffled_batches(placed, cleanup):
    process, results = study.build_process(batch_size=2, epochs=3), []
    for flags in ([], ["--device", "CPU:1"]):
        placed(*flags)
        results.append(study.train(process, NORTH, rounds=2))
        cleanup.close()
    np.testing.assert_allclose(*results, rtol=1e-6)


def test_datasets_that_are_sent_and_passed_between_graphs_work_beside_a_device(placed):
    @tff.tensorflow.computation(tff.SequenceType(np.int64))
    def squares(numbers):
        return numbers.map(tf.square).filter(lambda square: square > 1)

    @tff.tensorflow.computation(tff.SequenceType(np.int64))
    @tf.function
    def add_up(numbers):
        total = tf.constant(0, tf.int64)
        for number in iter(numbers):
            total += number
        return total

    @tff.federated_computation(tff.FederatedType(tff.SequenceType(np.int64), tff.CLIENTS))
    def sums_of_squares(datasets):
        return tff.federated_map(add_up, tff.federated_map(squares, datasets))

    placed("--device", "CPU:1")
    assert sums_of_squares([tf.data.Dataset.range(3), tf.data.Dataset.range(5)]) == [4, 29]


def test_a_dataset_may_capture_a_table_or_a_variable(placed):
    @tff.tensorflow.computation(np.int64)
    def scaled_total(factor):
        names = tf.lookup.KeyValueTensorInitializer(["a", "b"], tf.constant([1, 20], tf.int64))
        table, scale = tf.lookup.StaticHashTable(names, 0), tf.Variable(tf.constant(0, tf.int64))
        with tf.control_dependencies([scale.assign(factor)]):
            numbers = tf.data.Dataset.from_tensor_slices(["a", "b"]).map(table.lookup)
            return numbers.map(lambda number: number * scale).reduce(np.int64(0), tf.add)

    @tff.federated_computation(tff.FederatedType(np.int64, tff.CLIENTS))
    def at_clients(factors):
        return tff.federated_map(scaled_total, factors)

    devices = placed("--device", "CPU:1")
    assert at_clients([2, 3]) == [42, 63]
    assert [where for op, where in devices().items() if "HashTable" in op] == [{"CPU:0"}]


@pytest.mark.parametrize("device", ["GPU:99", "CPU:-1", "CPU:64", "cuda", ""])
def test_a_device_that_is_not_there_is_named(device):
    with pytest.raises(fedexec.ArgumentError, match=f"no --device '{device}'. Choose from CPU:0"):
        prepare_device(device)


def test_tensorflow_is_told_to_use_one_gpu_and_to_grow_its_memory(monkeypatch):
    """Checks the calls only, on made-up GPUs."""
    cpu, *gpus = (
        tf.config.PhysicalDevice(f"/physical_device:{name}", name[:3])
        for name in ("CPU:0", "GPU:0", "GPU:1")
    )
    growing, visible = {}, []
    listed = {None: [cpu, *gpus], "GPU": gpus}
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind=None: listed[kind])
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", growing.__setitem__)
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda some, _: visible.append(some))
    assert prepare_device("GPU:1") == "/device:GPU:0"
    assert prepare_device("CPU") == "/device:CPU:0"
    assert growing == dict.fromkeys(gpus, True) and visible == [gpus[1:], []]
