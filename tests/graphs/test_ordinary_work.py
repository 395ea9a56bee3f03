"""The allowed ops cover ordinary models and pipelines, with the answers of plain TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tests.stacks import assert_same, mapped, runs_on

layers, Dataset = tf.keras.layers, tf.data.Dataset
random = np.random.default_rng(0)
IMAGES = random.uniform(size=[2, 8, 8, 3]).astype(np.float32)
TOKENS = np.array([[1, 2, 3, 0], [4, 5, 0, 0]], np.int32)
TEXTS = np.array([b"The quick fox.", b"A fox, a dog"], object)


def at_a_worker(function, argument):
    dtype = np.str_ if argument.dtype == object else argument.dtype
    computation = tff.tensorflow.computation(function, tff.TensorType(dtype, argument.shape))
    return mapped(computation)([argument])[0]


def as_arrays(nest):
    return tf.nest.map_structure(lambda tensor: tensor.numpy(), nest)


def convolutional(x):
    for layer in (
        layers.Conv2D(2, 3, padding="same", activation="relu"),
        layers.BatchNormalization(),
        layers.MaxPool2D(),
        layers.SeparableConv2D(2, 2, activation="swish"),
        layers.Conv2DTranspose(2, 2),
        layers.UpSampling2D(interpolation="bilinear"),
        layers.GroupNormalization(1),
        layers.AveragePooling2D(),
        layers.GlobalMaxPool2D(),
    ):
        x = layer(x)
    return x


def recurrent(tokens):
    x = layers.Embedding(6, 2, mask_zero=True)(tokens)
    return layers.SimpleRNN(2)(
        layers.GRU(2, return_sequences=True)(layers.LSTM(2, return_sequences=True)(x))
    )


def attention(tokens):
    x = layers.Embedding(6, 4)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True))
    return layers.GlobalAveragePooling1D()(layers.Conv1D(2, 2, activation="gelu")(x))


@runs_on("default")
@pytest.mark.parametrize(
    ("network", "inputs"),
    [
        (convolutional, IMAGES),
        pytest.param(recurrent, TOKENS, marks=pytest.mark.slow),
        (attention, TOKENS),
    ],
)
def test_gradients_of_models(network, inputs):
    def gradients(batch):
        start = tf.keras.Input(inputs.shape[1:], dtype=inputs.dtype)
        model = tf.keras.Model(start, network(start))

        def step():
            for variable in model.trainable_variables:
                variable.assign(tf.random.stateless_uniform(variable.shape, [1, 2], -1, 1))
            with tf.GradientTape() as tape:
                logits = model(batch, training=True)
                loss = tf.nn.sparse_softmax_cross_entropy_with_logits([0, 1], logits)
            return list(map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_variables)))

        return step() if tf.executing_eagerly() else tf.function(step)()

    expected = as_arrays(gradients(tf.constant(inputs)))
    assert expected[0].any()
    assert_same(at_a_worker(gradients, inputs), expected, 1e-4)


def text_preprocessing(texts):
    words = tf.strings.split(texts).to_tensor()
    numbers = layers.StringLookup(vocabulary=["fox.", "a", "dog"])(words)
    return [
        layers.TextVectorization(vocabulary=["fox", "a fox"], ngrams=2)(texts),
        layers.IntegerLookup(vocabulary=[2, 3])(numbers),
        layers.CategoryEncoding(4, "count")(numbers),
        layers.Hashing(7, salt=1)(words),
        layers.HashedCrossing(5)((texts, texts)),
        tf.strings.unicode_decode(texts, "UTF-8").to_tensor(),
    ]


def image_preprocessing(images):
    pixels = tf.image.convert_image_dtype(images[0], tf.uint8)
    return [
        tf.io.decode_png(tf.io.encode_png(pixels)),
        tf.io.decode_image(tf.io.encode_jpeg(pixels)),
        layers.Rescaling(2)(layers.CenterCrop(2, 2)(layers.Resizing(4, 4)(images))),
        layers.Normalization(mean=1, variance=4)(images),
        layers.Discretization([0.2, 0.7])(images),
        tf.image.adjust_hue(tf.image.per_image_standardization(images), 0.1),
    ]


def augmentation(images):
    for layer in (
        layers.RandomFlip(),
        layers.RandomRotation(0.1),
        layers.RandomZoom(0.1),
        layers.RandomTranslation(0.1, 0.1),
        layers.RandomContrast(0.1),
        layers.RandomBrightness(0.1),
        layers.RandomCrop(4, 4),
        layers.GaussianNoise(0.1),
        layers.Dropout(0.1),
    ):
        images = layer(images, training=True)
    return tf.reduce_sum(tf.cast(tf.math.is_finite(images), tf.int32))


def pipelines(tokens):
    numbers = Dataset.from_tensor_slices(tf.reshape(tf.cast(tokens, tf.int64), [-1]))
    rows, AUTOTUNE = numbers.map(tf.range), tf.data.AUTOTUNE
    options = tf.data.Options()
    options.deterministic = True
    datasets = [
        numbers.map(tf.square, AUTOTUNE).filter(lambda x: x > 1).cache().repeat(2).prefetch(1),
        numbers.shuffle(8, seed=3).skip(1).take(5).shard(2, 0).with_options(options),
        numbers.interleave(Dataset.range, 2, num_parallel_calls=2).unique(),
        numbers.window(3, 2).flat_map(lambda window: window.batch(3)).map(tf.reduce_sum),
        numbers.scan(np.int64(0), lambda total, x: (total + x, total)).take_while(lambda x: x < 9),
        numbers.group_by_window(lambda x: x % 2, lambda _, window: window, 2),
        Dataset.zip(numbers.enumerate(), numbers).map(lambda pair, x: pair[0] + x),
        numbers.concatenate(numbers).batch(3).rebatch(2).unbatch().ignore_errors(),
        rows.padded_batch(3).map(tf.reduce_sum),
        rows.ragged_batch(3).map(tf.reduce_sum),
        rows.sparse_batch(3, [8]).map(tf.sparse.reduce_sum).map(lambda x: tf.reshape(x, [])),
        rows.bucket_by_sequence_length(tf.size, [3], [2, 2]).map(tf.reduce_sum),
        Dataset.sample_from_datasets([numbers, Dataset.counter()], seed=1).take(6),
        Dataset.choose_from_datasets([numbers, numbers.skip(2)], Dataset.range(2).repeat(2)),
    ]
    return [d.reduce(np.int64(1), lambda total, x: (31 * total + x) % 10007) for d in datasets]


@runs_on("default")
@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (text_preprocessing, TEXTS),
        (image_preprocessing, IMAGES),
        (augmentation, IMAGES),
        (pipelines, TOKENS),
    ],
)
def test_preprocessing(function, inputs):
    assert_same(at_a_worker(function, inputs), as_arrays(function(tf.constant(inputs))), 1e-5)
