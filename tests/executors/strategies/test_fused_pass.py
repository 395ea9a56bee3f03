"""A stage runs as one graph for each client, and nothing but its speed shows that."""

import collections
import gc
import threading
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.concurrency.cancellation import Cancellation, Cancelled
from fedexec.data.request import DATASET_SERVICE
from fedexec.errors import facts
from fedexec.executors.base import LayerValue
from fedexec.executors.strategies import fused_pass
from fedexec.graphs.running import joined, loaded
from fedexec.graphs.safety import reads
from fedexec.graphs.site_calls import site_call
from fedexec.graphs.speed import calling_thread, sliced_loops, speedups
from tests.executors.strategies.one_site import IDS, SIZES, OneSite, write_clients
from tests.graphs.test_random_graphs import SIZE, random_program
from tests.stacks import at_clients, mapped

EXAMPLE = collections.OrderedDict(x=tf.TensorSpec([3]), y=tf.TensorSpec([], tf.int32))
examples = fedexec.client_dataset(EXAMPLE)
computation = tff.tensorflow.computation


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_clients(tmp_path_factory.mktemp("site"))


@pytest.fixture
def site(folder):
    return OneSite(folder)


def chain(first, *rest):
    """Maps the functions in turn, and sums the last one's results."""

    @tff.federated_computation(at_clients(first.type_signature.parameter))
    def total(values):
        for function in (first, *rest):
            values = tff.federated_map(function, values)
        return tff.federated_sum(values)

    return total


@computation(np.int32)
def double(number):
    return number * 2


@computation(np.str_)
def count(client_id):
    return examples(client_id).batch(2).reduce(0, lambda n, batch: n + tf.size(batch["y"]))


@pytest.mark.slow
def test_fed_avg_is_one_graph_for_each_client_and_is_loaded_once(site):
    def model_fn():
        model = tf.keras.Sequential([tf.keras.layers.Dense(12, input_shape=[3])])
        loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return tff.learning.models.from_keras_model(
            model, loss, batches.type_signature.result.element
        )

    batches = computation(lambda client_id: examples(client_id).batch(3), np.str_)
    process = tff.simulation.compose_dataset_computation_with_learning_process(
        batches,
        tff.learning.algorithms.build_weighted_fed_avg(
            model_fn, tff.learning.optimizers.build_sgdm(0.1)
        ),
    )

    @tff.federated_computation(IDS)
    def two_rounds(ids):
        return process.next(process.next(process.initialize(), ids).state, ids)

    site.compare(two_rounds, SIZES)
    runs, loads = len(site.ran), site.loads
    assert site.runs_with("SparseSoftmaxCrossEntropyWithLogits") == 2 * len(SIZES)
    assert not site.runs_with("MakeIterator") and not site.runs_with("EagerPyFunc")
    site.fused(two_rounds, SIZES[:1])
    assert runs - len(site.ran) == 2 * (len(SIZES) - 1)
    assert site.loads == loads


@pytest.mark.parametrize("seed", range(4))
def test_random_training_loops(site, seed):
    random = np.random.default_rng(100 + seed)
    # The last two are out of range for scaled products, so their graphs run again one by one.
    scales = ((1, 0.1), (2, 0.3), (1e-15, 1e30), (1e15, 1e-30))
    clients = [(np.float32(m * random.random((5, SIZE))), np.float32(s)) for m, s in scales]
    site.compare(chain(random_program(random)), clients)


def test_lambdas_gathers_and_values_kept_for_a_later_stage(site):
    add = computation(lambda a, b: a + b, np.int32, np.int32)

    @tff.federated_computation(np.int32, at_clients(np.int32))
    def program(offset, numbers):
        shift = tff.federated_computation(lambda n: add(double(n), offset), np.int32)
        shifted = tff.federated_map(shift, numbers)
        total = tff.federated_broadcast(tff.federated_sum(shifted))
        return tff.federated_map(add, (shifted, total)), numbers

    assert site.compare(program, 10, [1, 2, 3]) == [54, 56, 58, 1, 2, 3]
    assert len(site.ran) < 3 * 3  # Where each client has four graphs.


def test_clients_are_accumulated_in_order_onto_one_zero(site):
    append = computation(lambda text, part: text + part, np.str_, np.str_)
    same = computation(lambda text: text, np.str_)

    @tff.federated_computation(IDS)
    def spell(letters):
        return tff.federated_aggregate(tff.federated_map(same, letters), ">", append, append, same)

    assert site.compare(spell, list("abcdefgh")) == [b">abcdefgh"]


@pytest.mark.parametrize(
    ("limit", "most"), [({"_CLIENTS_AHEAD": 4}, 4), ({"_BYTES_AHEAD": 300}, 2)]
)
def test_only_a_few_clients_are_read_ahead(site, limit, most):
    ahead, prepare = [], joined.JoinedGraph.prepare

    def counting(graph, inputs):
        ahead.append(len(ahead) + 1 - site.runs_with("While"))
        return prepare(graph, inputs)

    with (
        mock.patch.multiple(fused_pass, **limit),
        mock.patch.object(joined.JoinedGraph, "prepare", counting),
    ):
        assert site.fused(chain(count), ["12"] * 11) == [132]
    assert max(ahead) == most


def test_a_client_that_runs_graph_by_graph_keeps_its_place_in_the_total(site):
    @computation(np.str_)
    def spell(client_id):
        # The largest client's order will be too long to hold.
        @tf.function
        def first_label(rows):
            passes = tf.where(tf.equal(rows.cardinality(), 12), tf.constant(3, tf.int64), 1)
            batches = rows.shuffle(20, seed=1).batch(20).repeat(passes)
            return batches.reduce(tf.constant(""), lambda s, b: s + tf.as_string(b["y"][0]))

        return first_label(examples(client_id))

    append = computation(lambda text, part: text + "," + part, np.str_, np.str_)
    same = computation(lambda text: text, np.str_)

    @tff.federated_computation(IDS)
    def program(ids):
        return tff.federated_aggregate(tff.federated_map(spell, ids), ">", append, append, same)

    with mock.patch.object(sliced_loops, "_LONGEST_ORDER", 20):
        site.compare(program, SIZES)
    assert site.runs_with("MakeIterator") == 1


def test_each_client_and_each_use_of_a_graph_has_fresh_state(site):
    @computation(np.int32)
    def remember(number):
        variable = tf.Variable(100)
        table = tf.lookup.experimental.MutableHashTable(tf.int32, tf.int32, 0)
        with tf.control_dependencies([variable.assign_add(number), table.insert(number, 1)]):
            return variable.read_value() + tf.cast(table.size(), tf.int32)

    assert site.compare(chain(remember, remember), [1, 2, 3]) == [203 + 204 + 205]


def test_clients_draw_their_own_random_numbers(site):
    draw = computation(lambda _: tf.random.uniform([], dtype=tf.float64), np.int32)
    assert len(set(site.fused(mapped(draw), [0] * 5))) == 5


@pytest.mark.parametrize("cores", [1, 2])
def test_an_error_names_its_client_and_its_op_even_if_the_result_is_unused(site, cores):
    @computation(np.int32)
    def look_up(index):
        return index, tf.gather([1, 2, 3], index)

    first = tff.federated_computation(lambda pair: pair[0], look_up.type_signature.result)
    with pytest.raises(fedexec.ComputationError, match="GatherV2") as caught:
        site.fused(chain(look_up, first), [0, 1, 7, 2], cores=cores)
    assert facts(caught.value).position == 2
    with pytest.raises(fedexec.UnknownClientError) as caught:
        site.fused(chain(count), ["7", "4", "1", "nobody", "12"], cores=cores)
    assert facts(caught.value).position == 3


def test_an_unforeseen_error_in_a_read_names_its_client_and_quotes_nothing(folder):
    site = OneSite(folder, services={DATASET_SERVICE: mock.Mock(side_effect=KeyError("secret"))})
    with pytest.raises(fedexec.ComputationError, match="KeyError") as caught:
        site.fused(chain(count), ["7"])
    assert facts(caught.value).position == 0
    assert "secret" in facts(caught.value).detail and "secret" not in facts(caught.value).message


def test_a_result_that_its_own_graph_ignores_is_not_computed(site):
    inner = tf.function(lambda index: (index, tf.gather([1, 2, 3], index)))
    assert site.compare(chain(computation(lambda n: inner(n)[0], np.int32)), [7, 8]) == [15]


def test_a_failure_is_not_hidden_by_a_second_try(folder):
    answers = iter([False, True])
    site = OneSite(folder, services={"metadata/flaky": lambda _: [tf.constant(next(answers))]})

    @computation(np.int32)
    def checked(number):
        (is_fine,) = site_call("metadata/flaky", ["7"], [tf.bool])
        with tf.control_dependencies([tf.debugging.Assert(is_fine, ["unlucky"])]):
            return number + 0

    with pytest.raises(fedexec.ComputationError):
        site.fused(chain(checked), [1])


def test_nothing_is_printed_or_written_twice_when_a_later_graph_fails(folder, capfd):
    written = []
    site = OneSite(folder, services={"state.save/1": lambda n: written.append(int(n)) or [n]})

    @computation(np.int32)
    def say(number):
        tf.print("client", number)
        return number

    save = computation(
        lambda n: tf.ensure_shape(site_call("state.save/1", [n], [tf.int32])[0], []), np.int32
    )
    look_up = computation(lambda index: tf.gather([1, 2, 3], index), np.int32)
    for effect in (say, save):
        with pytest.raises(fedexec.ComputationError):
            site.fused(chain(effect, look_up), [1, 7])
    assert written == [1, 7]
    assert [line for line in capfd.readouterr().err.splitlines() if line.startswith("client")] == [
        "client 1",
        "client 7",
    ]


@pytest.mark.parametrize("cores", [1, 2])
def test_each_read_is_noted_for_its_own_client(site, cores):
    observer = reads.Observer()
    observer.seen, observer.people = set(), []
    token = reads.observer.set(observer.number)
    try:
        assert site.fused(chain(count, double), SIZES, cores=cores) == [48]
    finally:
        reads.observer.reset(token)
    assert observer.seen == {(index, size, size != "0") for index, size in enumerate(SIZES)}
    assert sorted(index for index, _ in observer.people) == [0, 1, 2, 3, 4]


def test_a_read_in_a_branch_that_is_not_taken_is_not_made(site):
    @computation(np.str_)
    def size(client_id):
        known = tf.not_equal(client_id, "nobody")
        none = tf.constant(0, tf.int64)
        return tf.cond(known, lambda: examples(client_id).cardinality(), lambda: none)

    assert site.compare(chain(size), ["7", "nobody", "4"]) == [11]


def test_a_long_loop_over_slices_is_cancelled(site, monkeypatch):
    @computation(np.str_)
    def for_ages(client_id):
        return examples(client_id).batch(2).repeat(10**15).reduce(0, lambda n, _: n + 1)

    call, run = Cancellation(), loaded._tensorflow.execute
    timer = threading.Timer(0.3, call.cancel)

    def execute(*arguments):
        if site.ran:  # Not while the dataset is made.
            timer.start()
        return run(*arguments)

    monkeypatch.setattr(loaded._tensorflow, "execute", execute)
    assert calling_thread.is_possible()
    with pytest.raises(Cancelled), call.applied():
        site.fused(mapped(for_ages), ["7"])
    timer.join()
    assert len(site.ran) == 1 and not site.runs_with("MakeIterator")


def test_the_variable_switches_it_off(site, monkeypatch):
    assert calling_thread.is_possible()
    monkeypatch.setenv(speedups.VARIABLE, "1")
    monkeypatch.delitem(vars(calling_thread.is_possible), "why_off")
    assert site.fused(chain(count, double), SIZES) == [48]
    assert site.runs_with("ReduceDataset") == len(SIZES) and len(site.ran) >= 3 * len(SIZES)


@pytest.mark.parametrize("cores", [1, 3])
def test_a_stages_tensors_are_freed_without_a_collection(site, cores, cleanup):
    program = chain(count, double)
    site.fused(program, SIZES, cores=cores)
    gc.collect()
    cleanup.callback(gc.garbage.clear)
    cleanup.callback(gc.set_debug, 0)
    gc.set_debug(gc.DEBUG_SAVEALL)
    assert site.fused(program, SIZES, cores=cores) == [48]
    gc.collect()
    assert not [each for each in gc.garbage if type(each) is LayerValue]
