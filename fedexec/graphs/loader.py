"""Takes a graph through every step, and loads it as a callable."""

from __future__ import annotations

import hashlib
import secrets
import threading
import weakref
from collections.abc import Sequence

import cachetools
from tensorflow.python.eager import cancellation as tf_cancellation
from tensorflow.python.eager import context, execute

from fedexec import cancellation
from fedexec._tff import tf
from fedexec.graphs import check, failures, isolate
from fedexec.graphs.as_function import Signature, move_into_function
from fedexec.graphs.bind import Callbacks
from fedexec.graphs.dead_initializers import drop_dead_initializers
from fedexec.graphs.files import FileAccess
from fedexec.graphs.nodes import GraphDef, all_nodes, producer
from fedexec.graphs.plain_iterators import skip_dataset_tuning
from fedexec.graphs.reduce_loops import rewrite_reductions
from fedexec.graphs.site_calls import SiteServices
from fedexec.limits import Limits

# What a loaded graph holds beyond its serialised bytes: kernels and executors for each node.
_BYTES_PER_NODE = 4096
_ATTRS = ("executor_type", "", "config_proto", tf.compat.v1.ConfigProto().SerializeToString())


class LoadedGraph:
    """Runs a graph on flat lists of eager tensors. Any number of threads may call it at once."""

    def __init__(self, graph: GraphDef, name: str, outputs: int, callbacks: Callbacks) -> None:
        self.name, self._outputs = name, outputs
        self._callbacks = callbacks  # TensorFlow holds them only weakly.
        self._ops_by_node = {node.name: node.op for node in all_nodes(graph)}
        self.size = graph.ByteSize() + _BYTES_PER_NODE * len(self._ops_by_node)
        self._context = context.context()
        added: list[str] = []
        weakref.finalize(self, _unload, added).atexit = False
        for function in graph.library.function:
            self._context.add_function_def(function)
            added.append(function.signature.name)

    def __call__(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        # A manager for each run, since TensorFlow cancels all that share one when a run fails.
        manager = tf_cancellation.CancellationManager()
        call = cancellation.current()
        try:
            with call.calling(manager.start_cancel):
                return execute.execute_with_cancellation(
                    self.name, self._outputs, inputs, _ATTRS, self._context, manager
                )
        except tf.errors.OpError as error:
            call.check()
            raise failures.translate(error, self._ops_by_node) from None


def _unload(names: Sequence[str]) -> None:
    for name in names:
        context.remove_function(name)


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
        self._loaded: cachetools.LRUCache = cachetools.LRUCache(
            self._limits.graph_cache_bytes, getsizeof=lambda graph: graph.size
        )
        self._cache_lock = threading.Lock()
        self._load_lock = threading.Lock()

    def cached(self, key: bytes) -> LoadedGraph | None:
        with self._cache_lock:
            return self._loaded.get(key)

    def load(self, key: bytes, serialized: bytes, signature: Signature) -> LoadedGraph:
        with self._load_lock:  # Every client of a first round asks at once.
            loaded = self.cached(key) or self._load(serialized, signature)
            if loaded.size <= self._loaded.maxsize:
                with self._cache_lock:
                    self._loaded[key] = loaded
            return loaded

    def dataset(self, serialized: bytes) -> tf.Tensor:
        """Builds the dataset that a graph describes, and returns its variant tensor."""
        graph = self._admit(serialized, f"fedexec_{hashlib.sha256(serialized).hexdigest()[:32]}")
        try:
            return tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
        except tf.errors.OpError as error:
            raise failures.translate(error, {}) from None

    def _admit(self, serialized: bytes, prefix: str) -> GraphDef:
        graph = check.parse(serialized)
        check.check(graph, self._limits)
        self._callbacks.bind(graph)
        isolate.rename_functions(graph, prefix)
        isolate.make_state_private(graph)
        isolate.drop_directives(graph)
        return graph

    def _load(self, serialized: bytes, signature: Signature) -> LoadedGraph:
        # Not named by content: an evicted copy would take the functions of its successor along.
        name = f"fedexec_{secrets.token_hex(8)}"
        graph = self._admit(serialized, name)
        function = move_into_function(graph, signature, name)
        drop_dead_initializers(graph, function, producer(signature.initializer))
        rewrite_reductions(graph)
        skip_dataset_tuning(graph)
        try:
            return LoadedGraph(graph, name, len(signature.outputs), self._callbacks)
        except tf.errors.OpError as error:
            raise failures.translate(error, {}) from None
