from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from fedexec import ComputationError
from fedexec.graphs.nodes import all_nodes
from fedexec.graphs.speed.dataset_loops import skip_dataset_tuning
from tests.graphs.running import Loaded, compare, taking

AUTOTUNE = tf.data.AUTOTUNE


def tuned(numbers):
    options = tf.data.Options()
    options.autotune.enabled = True
    options.experimental_optimization.map_fusion = True
    return numbers.map(tf.square).map(tf.negative).with_options(options)


PIPELINES = {
    "shuffle, repeat": lambda d: d.shuffle(8, seed=3).repeat(3),
    "repeat, shuffle": lambda d: d.repeat(3).shuffle(8, seed=3),
    "shuffle once, repeat": lambda d: d.shuffle(8, 3, reshuffle_each_iteration=False).repeat(3),
    "shuffle, batch, repeat": lambda d: d.shuffle(4, seed=3).batch(2).repeat(2).unbatch(),
    "map, batch": lambda d: d.map(tf.square).batch(4).map(tf.reduce_sum),
    "parallel map": lambda d: d.map(tf.square, AUTOTUNE).prefetch(AUTOTUNE),
    "interleave": lambda d: d.interleave(tf.data.Dataset.range, 2, num_parallel_calls=AUTOTUNE),
    "cache, filter": lambda d: d.cache().repeat(2).filter(lambda x: x > 1).skip(0).take(-1),
    "options of its own": tuned,
}


def by_reducing(dataset):
    return dataset.reduce(tf.zeros([0], tf.int64), lambda seen, x: tf.concat([seen, [x]], 0))


@tf.function
def by_iterating(dataset):
    seen = tf.TensorArray(tf.int64, 0, dynamic_size=True, element_shape=[])
    for x in iter(dataset):
        seen = seen.write(seen.size(), x)
    return seen.stack()


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_elements_come_in_the_same_order(pipeline):
    @taking(tf.int64)
    def elements(n):
        make = PIPELINES[pipeline]
        return [read(make(tf.data.Dataset.range(n))) for read in (by_reducing, by_iterating)]

    calls = [[np.int64(count)] for count in (0, 7, 7)]
    rewritten, plain = compare("skip_dataset_tuning", elements, *calls)
    assert rewritten.ops.count("OptionsDataset") == plain.ops.count("OptionsDataset") + 2


@pytest.mark.parametrize("without", [[], ["skip_dataset_tuning"]])
def test_a_failing_element_fails_the_run(without):
    @taking(tf.int64)
    def elements(n):
        return by_iterating(tf.data.Dataset.range(n).map(lambda x: 6 // (2 - x)))

    with pytest.raises(ComputationError, match="InvalidArgument"):
        Loaded(elements, without)(np.int64(4))


def test_the_options_declare_the_types_of_the_elements():
    """With others, TensorFlow prints a page that begins "Type inference failed"."""
    first = tf.function(lambda: next(iter(tf.data.Dataset.from_tensors((1.0, "a")))))
    graph = tf.function(lambda: first()).get_concrete_function().graph.as_graph_def()
    skip_dataset_tuning(SimpleNamespace(graph=graph))
    (options,) = [node for node in all_nodes(graph) if node.op == "OptionsDataset"]
    assert list(options.attr["output_types"].list.type) == [tf.float32, tf.string]
