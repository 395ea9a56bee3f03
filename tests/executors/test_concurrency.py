"""Calls from several threads and coroutines, and TFF's asynchronous programs."""

import asyncio
import concurrent.futures
from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.coordinator.reports import call_reports
from tests.executors.strategies import tiny_task
from tests.stacks import OURS, assert_same, at_clients, mapped, runs_on

install = tff.framework.get_context_stack().install


@tff.tensorflow.computation(np.int32, np.int32)
def add_in_a_variable(a, b):
    total = tf.Variable(a)
    with tf.control_dependencies([total.assign_add(b)]):
        return total.read_value()


@tff.federated_computation(at_clients(np.int32))
def plus_total(values):
    total = tff.federated_broadcast(tff.federated_sum(values))
    return tff.federated_map(add_in_a_variable, (values, total))


CALLS = [list(range(start, start + 1 + start % 3)) for start in range(24)]
ANSWERS = [[value + sum(values) for value in values] for values in CALLS]


@runs_on(*OURS)
def test_threads(stack, on):
    def call(values):
        with on(stack):
            return plus_total(values)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(call, CALLS, timeout=120)) == ANSWERS


def test_coroutines_and_a_coroutine_as_an_argument(bare_federation):
    async def run():
        return await asyncio.gather(*map(plus_total, CALLS), plus_total(plus_total([1, 2])))

    with install(bare_federation.async_context):
        assert asyncio.run(run()) == [*ANSWERS, [13, 14]]


def test_blocking_calls_inside_a_running_loop(bare_federation):
    async def run():
        return plus_total([1, 2])

    assert asyncio.run(run()) == [4, 5]


@tff.tensorflow.computation(np.str_)
def examples_of(client_id):
    x = tf.random.stateless_normal([tf.strings.to_number(client_id, tf.int32), 2], [1, 2])
    return tf.data.Dataset.from_tensor_slices(OrderedDict(x=x, y=x[:, :1] + 1)).batch(3)


def test_train_model_resumes_and_matches_a_loop_on_stock_tff(bare_federation, on, tmp_path):
    client_ids = ["4", "7", "11"]
    process = tff.simulation.compose_dataset_computation_with_learning_process(
        examples_of, tff.learning.algorithms.build_fed_sgd(tiny_task.model_fn)
    )
    with on("stock"):
        state = process.initialize()
        for _ in range(3):
            state = process.next(state, client_ids).state

    models, metrics = tff.program.MemoryReleaseManager(), tff.program.MemoryReleaseManager()
    with install(tff.program.NativeFederatedContext(bare_federation.async_context)):
        for rounds in (2, 3):
            program = tff.learning.programs.train_model(
                train_process=process,
                train_data_source=tff.program.ClientIdDataSource(client_ids),
                train_per_round_clients=3,
                train_total_rounds=rounds,
                program_state_manager=tff.program.FileProgramStateManager(str(tmp_path)),
                model_output_manager=models,
                train_metrics_manager=metrics,
                evaluation_manager=None,
                evaluation_periodicity=1,
            )
            asyncio.run(program)
    assert list(metrics.values()) == [1, 2, 3]
    final = list(models.values().values())[-1]
    assert_same(final.global_model_weights, state.global_model_weights, 1e-6)


def test_a_block_gets_the_reports_of_its_own_calls_that_succeed(bare_federation):
    root = tff.tensorflow.computation(lambda x: tf.debugging.check_numerics(x**0.5, ""), np.float32)

    def elsewhere():
        with install(bare_federation.context):
            plus_total([1, 2, 3])

    with call_reports() as reports, concurrent.futures.ThreadPoolExecutor(1) as pool:
        mapped(root)([1.0, 4.0])
        pool.submit(elsewhere).result(timeout=120)
        with pytest.raises(fedexec.ComputationError):
            mapped(root)([-1.0])
    assert [report.clients for report in reports] == [2]
