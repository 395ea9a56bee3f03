"""TensorFlow Text's ops, on workers that have never imported it."""

import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import tensorflow as tf
import tensorflow_federated as tff
import tensorflow_text as text

import fedexec
from fedexec._tensorflow import op_definition
from fedexec.graphs.nodes import all_nodes
from fedexec.graphs.safety import check, text_ops
from tests.stacks import mapped

LINES = tff.TensorType(np.str_, [None])
CLIENTS = [["Straße  UND weg!", "ｆoo, bar"], ["unwanted 你好", ""]]
JOIN = text.Reduction.STRING_JOIN
PACKAGE = Path(text.__file__).parent


def bert():
    words = ["[UNK]", "un", "##want", "##ed", "und", "!"]
    numbers = tf.lookup.KeyValueTensorInitializer(words, tf.range(len(words), dtype=tf.int64))
    return text.BertTokenizer(tf.lookup.StaticVocabularyTable(numbers, 1), lower_case=True)


def source_offsets(lines):
    _, changes = text.normalize_utf8_with_offsets_map(lines, "NFKC")
    return text.find_source_offsets(changes[:1], tf.constant([[0, 1, 2]], tf.int64))


def kernels(library):
    return tf.load_op_library(str(PACKAGE / f"python/ops/_{library}.so"))


def rows(values, splits):
    return tf.RaggedTensor.from_row_splits(values, splits, validate=False)


def spans(lines):
    words, starts, ends = text.UnicodeScriptTokenizer().tokenize_with_offsets(lines)
    tags = text.offsets_to_boise_tags(starts, ends, starts[:, :1], ends[:, :1], words[:, :1])
    return (
        tags,
        *text.boise_tags_to_offsets(starts, ends, tags),
        *text.sentence_fragments(words, starts, ends, tf.zeros_like(starts)),
        *text.StateBasedSentenceBreaker().break_sentences_with_offsets(lines + " So. (Yes!)"),
    )


def from_scores(lines):
    letters = tf.strings.unicode_decode(lines, "UTF-8")
    scores = tf.sin(tf.cast(letters.to_tensor(shape=[2, 20]), tf.float32)[..., None] * [1.0, 2.0])
    arcs = tf.reshape(scores, [5, 4, 4])
    return (
        text.SplitMergeTokenizer().tokenize(lines, letters % 2),
        text.SplitMergeFromLogitsTokenizer().tokenize(lines, scores),
        text.viterbi_constrained_sequence(scores, letters.row_lengths(), use_log_space=True),
        text.max_spanning_tree(tf.constant([4, 3, 2, 1, 4]), arcs),
        kernels("whitespace_tokenizer").whitespace_tokenize_with_offsets(
            letters.values, letters.row_splits
        ),
    )


def everything(lines, wordpieces):
    words = text.WhitespaceTokenizer().tokenize(lines)
    scripts = text.UnicodeScriptTokenizer().tokenize(lines)
    trimmer = text.RoundRobinTrimmer(3)
    results = (
        *(words, scripts, wordpieces.tokenize(lines), text.ByteSplitter().split(lines)),
        *(
            text.ngrams(each, 2, reduction_type=JOIN)
            for each in (scripts, lines, words.to_tensor())
        ),
        trimmer.trim([words, scripts]),
        trimmer.generate_mask([words, scripts]),
        text.utf8_binarize(lines, word_length=3, bits_per_char=5),
        spans(lines),
        from_scores(lines),
        text.case_fold_utf8(lines),
        text.normalize_utf8(lines),
        text.metrics.rouge_l(words, scripts).f_measure,
        source_offsets(lines),
    )
    return tf.nest.flatten(results, expand_composites=True)


def ops_of(computation):
    graph = tff.framework.serialize_computation(computation).tensorflow.graph_def.value
    return {node.op for node in all_nodes(check.parse(graph))}


@pytest.fixture(scope="module")
def eagerly():
    return [everything(tf.constant(lines), bert()) for lines in CLIENTS]


# AutoGraph would take seconds to convert the package's Python.
@pytest.mark.parametrize(
    "wrap",
    [pytest.param(lambda same: same, marks=pytest.mark.slow), tf.function(autograph=False)],
    ids=["graph", "function"],
)
def test_every_allowed_op_gives_what_it_gives_eagerly(bare_federation, eagerly, wrap):
    def run(lines):
        wordpieces = bert()
        return wrap(lambda given: everything(given, wordpieces))(lines)

    computation = tff.tensorflow.computation(run, LINES)
    assert ops_of(computation) >= set(text_ops.ALLOWED)
    for found, wanted in zip(mapped(computation)(CLIENTS), eagerly, strict=True):
        for actual, expected in zip(found, wanted, strict=True):
            np.testing.assert_array_equal(actual, expected)


def test_a_dataset_is_tokenised_at_a_worker_that_loads_only_what_it_needs(start_worker):
    def loaded():
        paths = [Path(each.path) for each in psutil.Process(worker.process.pid).memory_maps()]
        return {path.stem for path in paths if "tensorflow_text/python" in str(path)}

    @tff.tensorflow.computation(tff.SequenceType(np.str_))
    def joined(words):
        return words.reduce("", lambda so_far, word: so_far + word + "|")

    lines = tf.data.Dataset.from_tensor_slices(CLIENTS[0])
    words = lines.map(text.case_fold_utf8).map(text.WhitespaceTokenizer().tokenize).unbatch()
    worker = start_worker("north")
    with fedexec.connect([worker.address]):
        assert mapped(joined)([["a"]]) == [b"a|"] and not loaded()
        assert mapped(joined)([words]) == [b"strasse|und|weg!|foo,|bar|"]
    assert loaded() == {"_normalize_ops", "_whitespace_tokenizer_v2"}


@pytest.mark.parametrize(
    ("has_files", "reason"), [(False, "is not installed"), (True, "does not fit its TensorFlow")]
)
def test_a_worker_without_it_says_what_to_install(start_worker, tmp_path, has_files, reason):
    # The same packages, but for an empty folder, as an uninstall can leave, or one without kernels.
    for entry in set(PACKAGE.parent.iterdir()) - {PACKAGE}:
        (tmp_path / entry.name).symlink_to(entry)
    (tmp_path / "tensorflow_text").mkdir()
    if has_files:
        (tmp_path / "tensorflow_text/__init__.py").touch()
    path = [str(tmp_path) if (Path(each) / PACKAGE.name).exists() else each for each in sys.path]
    worker = start_worker("north", constants={"sys.path": path})
    fold = mapped(tff.tensorflow.computation(lambda line: text.case_fold_utf8(line), np.str_))
    with fedexec.connect([worker.address]), pytest.raises(fedexec.ComputationError) as caught:
        fold(["A"])
    assert reason in str(caught.value) and "pip install 'tensorflow-text" in str(caught.value)
    assert caught.value.worker == "north"


def test_each_other_op_of_the_package_is_refused_for_the_true_reason():
    libraries = [tf.load_op_library(str(path)) for path in PACKAGE.glob("python/*/*.so")]
    spellings = {name.replace("TFText_", "TFText>") for each in libraries for name in dir(each)}
    ops = {name for name in spellings if op_definition(name)} - check.ALLOWED_OPS
    assert ops > {*text_ops.ALLOWED, "SentencepieceOp", "TFText>PhraseDetokenize"}
    for op in ops - set(text_ops.ALLOWED):
        with pytest.raises(fedexec.PolicyError, match="not allowed: it works from a binary model"):
            text_ops.admit(op)
        taken = [each.name for each in (*op_definition(op).input_arg, *op_definition(op).attr)]
        assert any(name.endswith("model") or name == "sp_handle" for name in taken)
    assert not any(map(text_ops.admit, check.ALLOWED_OPS))


def test_a_tokenizer_with_a_binary_model_is_refused(bare_federation):
    def tokenize(lines):
        return text.FastWordpieceTokenizer(["[UNK]", "a"]).tokenize(lines).flat_values

    with pytest.raises(fedexec.PolicyError, match="FastWordpiece.*Use BertTokenizer"):
        mapped(tff.tensorflow.computation(tokenize, LINES))([["a"]])


def ngrams(values, *splits):
    return kernels("ngrams_op").tf_text_ngrams_string_join(values, list(splits), 1, -1, " ")[0]


def trim(method, splits, limit=2):
    op = getattr(kernels("trimmer_ops"), f"tf_text_round_robin_{method}")
    return tf.nest.flatten(op(limit, [[1, 2], [3, 4]], [np.int64([0, 1, 2]), splits]))


def fragments(lengths, properties=(0, 0)):
    op = kernels("sentence_breaking_ops").sentence_fragments
    return op(lengths, [0, 1], [1, 2], ["a", "."], properties, "UTF-8")[0]


def by_offsets(splits, ends=(1, 1)):
    op = kernels("byte_splitter").tf_text_byte_split_by_offsets
    return op(["a", "b"], [0, 0], ends, splits)[0]


def to_tags(splits, strict=False):
    op, whole = kernels("boise_offset_converter").tf_text_offsets_to_boise_tags, [0, 1, 2]
    return op(*[[0, 0], [1, 1]] * 2, ["a", "b"], whole, whole, splits, splits, splits, strict)


def from_tags(splits):
    op = kernels("boise_offset_converter").tf_text_boise_tags_to_offsets
    return op([0, 0], [1, 1], ["S-a", "O"], splits, splits, splits)[0]


def split_merge(lines=("a", "b"), splits=(0, 1, 2)):
    op = kernels("split_merge_tokenizer").split_merge_tokenize_with_offsets
    return op(lines, [0, 0], tf.cast(splits, tf.int32))[0]


def from_logits(lines=("a",), logits=(((1.0, 0.0),),)):
    op = kernels("split_merge_from_logits_tokenizer").tokenizer_from_logits
    return op(lines, logits, True)[0]


def viterbi(lengths=(1,), scores=(((1.0,),),)):
    op = kernels("constrained_sequence_op").constrained_sequence
    return op(scores, lengths, tf.zeros([0, 0], tf.bool), tf.zeros([0, 0]), True, False, False)[0]


def binarize(words, length=2, bits=2):
    return kernels("utf8_binarize_op").tf_text_utf8_binarize(words, length, bits, 0)


SPLITS = [np.int64(each) for each in ([0, 1, 2], [0, 1, 3], [0, 2, 1], [-1, 1, 2], [], [[0, 1, 2]])]
TWO_ROWS = [*SPLITS, np.int64([0, 2]), np.int64([0, 1, 2, 2])]
VECTOR = [np.array(each) for each in (["a"], "a", [["a"]])]
# A function of one tensor, then an argument that is sound, and then some that are not.
MISTAKES = {
    "rouge": (lambda x: text.metrics.rouge_l(*[rows([1, 2], x)] * 2).f_measure, *SPLITS),
    "bytes": (lambda x: kernels("byte_splitter").tf_text_byte_split_with_offsets(x)[0], *VECTOR),
    "whitespace": (
        lambda x: kernels("whitespace_tokenizer").whitespace_tokenize_with_offsets([97, 98], x)[0],
        *SPLITS,
    ),
    "ngrams splits": (
        lambda x: ngrams(["a", "b"], np.int64([0, 2]), tf.reshape(x, [-1])),
        *SPLITS[:-1],
    ),
    "ngrams values": (lambda x: ngrams(tf.ensure_shape(x, [None]), np.int64([0, 1])), *VECTOR),
    "ngrams dense": (ngrams, *VECTOR[:2], np.zeros([0], str), np.zeros([2, 0], str)),
    "trim": (lambda x: trim("trim", x), *TWO_ROWS),
    "masks": (lambda x: trim("generate_masks", x), *TWO_ROWS),
    "trim limit": (lambda x: trim("trim", SPLITS[0], x), np.int32(2), np.int32([])),
    "sentences": (
        lambda x: kernels("state_based_sentence_breaker_op").sentence_fragments_v2(x)[0],
        *VECTOR,
    ),
    "fragment lengths": (fragments, np.int64([2]), np.int64([3, -1]), np.int64([2**32 + 2])),
    "fragment properties": (lambda x: fragments([2], x), np.int64([0, 0]), np.int64([0])),
    "offset splits": (by_offsets, *TWO_ROWS),
    "offset ends": (lambda x: by_offsets([0, 1, 2], x), np.int32([1, 1]), np.int32([1])),
    "to tags": (to_tags, *TWO_ROWS),
    "to tags strictly": (lambda x: to_tags([0, 1, 2], x), np.True_, np.zeros([0], bool)),
    "from tags": (from_tags, *SPLITS),
    "labels": (lambda x: split_merge(splits=x), *TWO_ROWS),
    "labelled text": (split_merge, np.array([b"a", b"b"]), np.array([b"a", b"\xf0"])),
    "logits": (lambda x: from_logits(logits=x), np.float32([[[1, 0]]]), np.float32([[1, 0]])),
    "text with logits": (from_logits, *VECTOR, np.array([b"\xf0"])),
    "viterbi lengths": (viterbi, np.int64([1]), np.int64([-1]), np.int64([2**32])),
    "viterbi scores": (lambda x: viterbi(scores=x), np.float32([[[1]]]), np.float32([[[]]])),
    "tree": (lambda x: text.max_spanning_tree(x, [[[1.0]]])[1], np.int32([1]), np.int32([-1])),
    "binarize": (binarize, *VECTOR),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_input_that_a_kernel_would_trust_is_an_error(bare_federation, name):
    function, sound, *mistakes = MISTAKES[name]
    dtype = np.str_ if sound.dtype.kind in "SU" else sound.dtype.type
    run = mapped(tff.tensorflow.computation(lambda x: function(x), tff.TensorType(dtype, None)))
    for mistake in mistakes:
        with pytest.raises(fedexec.ComputationError, match="Gather|EnsureShape|Transcode"):
            run([mistake])
    expected = tf.nest.map_structure(lambda each: each.numpy(), function(tf.constant(sound)))
    np.testing.assert_equal(run([sound]), [expected])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: ngrams(tf.constant([], tf.string)), "Gather"),
        (lambda: binarize(["a"] * 3, 2**15, 2**15), "Gather"),
        (lambda: binarize(["a"], -1, -1), "positive word_length and bits_per_char"),
        (lambda: binarize(["a"], 2**16, 2**16), "product below"),
    ],
)
def test_constants_that_a_kernel_would_trust_are_an_error(bare_federation, function, message):
    run = mapped(tff.tensorflow.computation(lambda _: function(), np.int32))
    with pytest.raises(fedexec.ComputationError, match=message):
        run([0])
