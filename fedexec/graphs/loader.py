"""Takes a graph through every step, and loads it as a callable."""

from __future__ import annotations

import functools
import secrets
import threading

import cachetools

from fedexec._tff import tf
from fedexec.graphs import calling_thread, check, failures, isolate
from fedexec.graphs.as_function import Signature, move_into_function
from fedexec.graphs.bind import Callbacks
from fedexec.graphs.constant_tables import name_constant_tables
from fedexec.graphs.cut_batches import cut_batches
from fedexec.graphs.dead_initializers import drop_dead_initializers
from fedexec.graphs.files import FileAccess
from fedexec.graphs.loaded import LoadedGraph, estimated_bytes
from fedexec.graphs.nodes import GraphDef, producer
from fedexec.graphs.placement import pin_datasets
from fedexec.graphs.plain_iterators import skip_dataset_tuning
from fedexec.graphs.prints import tame_prints
from fedexec.graphs.reduce_loops import rewrite_reductions
from fedexec.graphs.serialized import SerializedDataset
from fedexec.graphs.site_calls import SiteServices
from fedexec.graphs.straight_line import straighten
from fedexec.graphs.unchanging import is_unchanging
from fedexec.limits import Limits


class GraphLoader:
    """Loads graphs under one set of rules, and keeps those most recently used."""

    def __init__(
        self,
        limits: Limits | None = None,
        *,
        services: SiteServices | None = None,
        access: FileAccess | None = None,
    ) -> None:
        self._limits = limits or Limits()
        self._callbacks = Callbacks(services or {}, access)
        self._confined = access is not None
        self._loaded: cachetools.LRUCache = cachetools.LRUCache(
            self._limits.graph_cache_bytes, getsizeof=lambda graph: graph.size
        )
        # Programs tend to pass the same datasets in every round.
        self._datasets: cachetools.LRUCache = cachetools.LRUCache(
            self._limits.dataset_cache_bytes, getsizeof=lambda entry: entry[1]
        )
        self._cache_lock = threading.Lock()
        self._load_lock = threading.Lock()

    def cached(self, key: bytes) -> LoadedGraph | None:
        with self._cache_lock:
            return self._loaded.get(key)

    def load(self, key: bytes, serialized: bytes, signature: Signature) -> LoadedGraph:
        with self._load_lock:  # Every client of a first round asks at once.
            if (loaded := self.cached(key)) is not None:
                return loaded
            # A queue keeps its state between runs, so its graph is loaded for each. And one of its
            # ops may wait for another, so they cannot run one by one.
            has_queue = any(op.encode() in serialized for op in isolate.QUEUES)
            straight = calling_thread.is_possible() and not has_queue and not signature.in_dataset
            loaded = self._load(serialized, signature, straight)
            if loaded.size <= self._loaded.maxsize and not has_queue:
                with self._cache_lock:
                    self._loaded[key] = loaded
            return loaded

    def dataset(self, serialized: SerializedDataset) -> tf.Tensor:
        """Builds the dataset that a graph describes, and returns its variant tensor."""
        name = f"fedexec_{serialized.digest[:32]}"
        with self._cache_lock:
            if (known := self._datasets.get(name)) is not None:
                return known[0]
        graph = self._admit(serialized.graph, name)
        cut_batches(graph)
        try:
            variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
        except tf.errors.OpError as error:
            raise failures.translate(error, {}) from None
        size = estimated_bytes(graph)
        if size <= self._datasets.maxsize and is_unchanging(graph):
            with self._cache_lock:
                self._datasets[name] = (variant, size)
        return variant

    def _admit(self, serialized: bytes, prefix: str) -> GraphDef:
        graph = check.parse(serialized)
        check.check(graph, self._limits)
        self._callbacks.bind(graph)
        if self._confined:
            tame_prints(graph)
        isolate.rename_functions(graph, prefix)
        isolate.make_state_private(graph)
        isolate.forget_handles(graph)
        isolate.drop_directives(graph)
        return graph

    def _load(self, serialized: bytes, signature: Signature, straight: bool) -> LoadedGraph:
        # Not named by content: an evicted copy would take the functions of its successor along.
        name = f"fedexec_{secrets.token_hex(8)}"
        graph = self._admit(serialized, name)
        returns_dataset = tf.variant.as_datatype_enum in signature.output_dtypes
        if returns_dataset and not self._confined:
            name_constant_tables(graph)
        function = move_into_function(graph, signature, name)
        drop_dead_initializers(graph, function, producer(signature.initializer))
        rewrite_reductions(graph)
        skip_dataset_tuning(graph)
        pin_datasets(graph)
        load_plain = None
        if straight:
            # A dataset takes its functions along, perhaps to a machine without oneDNN.
            straighten(graph, function, inline=not returns_dataset)
            if not check.prints(graph):  # It would print twice.
                load_plain = functools.partial(self._load, serialized, signature, straight=False)
        try:
            return LoadedGraph(
                graph, function, self._callbacks, straight=straight, load_plain=load_plain
            )
        except tf.errors.OpError as error:
            raise failures.translate(error, {}) from None
