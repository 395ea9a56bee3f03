"""Takes a graph through every step, and loads it as a callable."""

from __future__ import annotations

import dataclasses
import functools
import secrets
import threading
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from fedexec._tff import tf
from fedexec.cache import Cache
from fedexec.graphs import failures, site_calls
from fedexec.graphs.nodes import GraphDef, all_nodes, producer
from fedexec.graphs.running.as_function import Signature, move_into_function
from fedexec.graphs.running.joined import Declined, JoinedGraph, Part
from fedexec.graphs.running.loaded import LoadedGraph, estimated_bytes
from fedexec.graphs.safety import check, isolate, reads, text_ops
from fedexec.graphs.safety.bind import Callbacks
from fedexec.graphs.safety.buffers import bound_buffers
from fedexec.graphs.safety.files import FileAccess
from fedexec.graphs.safety.keep_nan import keep_nan
from fedexec.graphs.safety.prints import tame_prints
from fedexec.graphs.serialized import SerializedDataset
from fedexec.graphs.site_calls import SiteServices
from fedexec.graphs.speed import calling_thread, passes, speedups
from fedexec.graphs.speed.dataset_arguments import from_columns, is_unchanging
from fedexec.graphs.speed.joining import Wire
from fedexec.limits import Limits

# In the cache, for graphs that cannot be joined.
_APART = types.SimpleNamespace(size=4096)
# Parts of the names of the ops that make datasets, read them, or hold their state.
_ON_CPU = ("Dataset", "Iterator", "SeedGenerator", "MemoryCache", "HashTable", site_calls.OP)
_LOWER = "_lower_using_switch_merge"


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
        self._loaded: Cache[Any] = Cache(self._limits.graph_cache_bytes)
        # Programs tend to pass the same datasets in every round.
        self._datasets: Cache[tf.Tensor] = Cache(self._limits.dataset_cache_bytes)
        self._load_lock = threading.Lock()

    def cached(self, key: Hashable) -> Any:
        return self._loaded.get(key)

    def load(self, key: bytes, serialized: bytes, signature: Signature) -> LoadedGraph:
        with self._load_lock:  # Every client of a first round asks at once.
            if (loaded := self.cached(key)) is not None:
                return loaded
            straight = _can_be_straight(serialized) and not signature.in_dataset
            loaded = self._load(serialized, signature, straight)
            if not _has_queue(serialized):  # It keeps its state between runs.
                self._loaded.put(key, loaded, loaded.size)
            return loaded

    def kept(self, key: Hashable, make: Callable[[Callbacks], Any]) -> Any:
        """What `make` loads from this loader's drafts, which has a `size`."""
        if (made := self.cached(key)) is not None:
            return made
        with self._load_lock:
            if (made := self.cached(key)) is None:
                made = make(self._callbacks)
                self._loaded.put(key, made, made.size)
            return made

    def join(self, parts: Sequence[Part], results: Sequence[Wire]) -> JoinedGraph:
        """Raises `Declined` if the graphs cannot run as one."""
        key = (tuple((part.key, part.inputs) for part in parts), tuple(results))

        def make(callbacks: Callbacks) -> Any:
            try:
                return JoinedGraph(parts, results, callbacks)
            except (Declined, LookupError, ValueError):  # A graph may be damaged.
                return _APART

        if (joined := self.kept(key, make)) is _APART:
            raise Declined
        return joined

    def dataset(self, serialized: SerializedDataset) -> tf.Tensor:
        """Builds the dataset that a graph describes, and returns its variant tensor."""
        name = f"fedexec_{serialized.digest[:32]}"
        if (known := self._datasets.get(name)) is not None:
            return known
        graph = self._admit(serialized.graph, name)
        reads.fix_tag(graph)
        try:
            if not speedups.wanted() or (variant := from_columns(graph)) is None:
                variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
        except tf.errors.OpError as error:
            raise failures.translate(error, {}) from None
        size = estimated_bytes(graph)
        if size <= self._datasets.capacity and is_unchanging(graph):
            self._datasets.put(name, variant, size)
        return variant

    def _admit(self, serialized: bytes, prefix: str) -> GraphDef:
        graph = check.parse(serialized)
        check.check(graph, self._limits)
        self._callbacks.bind(graph)
        if self._confined:
            tame_prints(graph)
        isolate.rename_functions(graph, prefix)
        isolate.lift_state(graph)
        isolate.make_state_private(graph)
        isolate.copy_before_writing(graph)
        isolate.forget_handles(graph)
        isolate.drop_directives(graph)
        keep_nan(graph, prefix)
        text_ops.check_inputs(graph, prefix)
        bound_buffers(graph, self._limits)
        return graph

    def draft(self, serialized: bytes, signature: Signature) -> speedups.Draft:
        """The graph as a function that is safe to run, before any optional pass."""
        # Not named by content: an evicted copy would take the functions of its successor along.
        name = f"fedexec_{secrets.token_hex(8)}"
        graph = self._admit(serialized, name)
        returns_dataset = tf.variant.as_datatype_enum in signature.output_dtypes
        if returns_dataset and not self._confined:
            isolate.name_constant_tables(graph)
        tags = reads.placeholders(graph)
        fed = dataclasses.replace(signature, inputs=[*signature.inputs, *tags])
        function = move_into_function(graph, fed, name)
        can_rerun = not check.prints(graph)  # It would print twice.
        initializer = producer(signature.initializer)
        straight = _can_be_straight(serialized)
        return speedups.Draft(
            graph, function, initializer, straight, can_rerun, returns_dataset, bool(tags)
        )

    def _load(self, serialized: bytes, signature: Signature, straight: bool) -> LoadedGraph:
        draft = self.draft(serialized, signature)
        draft.on_calling_thread = straight
        for rewrite in passes.PASSES if speedups.wanted() else ():
            rewrite(draft)
        pin_datasets(draft.graph)
        load_plain = functools.partial(self._load, serialized, signature, straight=False)
        try:
            return LoadedGraph(
                draft.graph,
                draft.main,
                self._callbacks,
                straight=draft.on_calling_thread,
                tagged=draft.tagged,
                load_plain=load_plain if straight and draft.can_rerun else None,
            )
        except tf.errors.OpError as error:
            raise failures.translate(error, {}) from None


def _has_queue(serialized: bytes) -> bool:
    return any(op.encode() in serialized for op in isolate.QUEUES)


def _can_be_straight(serialized: bytes) -> bool:
    """An op of a queue or of a lock may wait for another, so they cannot run one by one."""
    waits = _has_queue(serialized) or b"MutexLock" in serialized
    return calling_thread.is_possible() and not waits


def pin_datasets(graph: GraphDef) -> None:
    """Keeps datasets on the CPU, when the rest of a graph may run on another device."""
    if len(tf.config.list_logical_devices()) == 1:
        return
    for node in all_nodes(graph):
        if any(part in node.op for part in _ON_CPU):
            node.device = "/device:CPU:0"
        elif node.op == "While" and _LOWER not in node.attr:
            # As one op, a loop would draw its variables onto the device of its iterator.
            node.attr[_LOWER].b = True
