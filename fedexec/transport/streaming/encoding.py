"""Values on the stream. Large tensors travel beside the message, and known ones not at all."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedexec._tff import computation_pb2, tff
from fedexec.cache import Cache
from fedexec.errors import ArgumentError
from fedexec.graphs.serialized import SerializedDataset
from fedexec.language import datasets, read_only, syntax, values
from fedexec.limits import MAX_NESTING, TOO_DEEP, Limits
from fedexec.transport.streaming.framing import ProtocolError
from fedexec.transport.streaming.protocol_pb2 import Leaf, Value
from fedexec.transport.streaming.shared_memory import for_keeping

# A dataset's number, or the digest of a read-only array.
Key = int | bytes

# What an entry takes beyond its content, so that tiny ones are bounded too.
_BYTES_PER_ENTRY = 1024
_INLINE_BYTES = 2**14
# Protobuf stops at 2 GiB, and long before that it holds up every other thread, heartbeats too.
_INLINE_BYTES_IN_ALL = 2**25
# A smaller array is hardly longer than its digest.
_LEAST_CACHED_BYTES = 128
_DIGEST_BYTES = 32
_LENGTH = np.dtype("<u8")


class Missing(Exception):
    """A batch names a computation, a dataset or an array that is not at the worker."""


class ArgumentCache:
    """The datasets and the read-only arrays that were used last, each kind up to a size.

    The worker has one, in which each stream is the `owner` of its entries and can name no others.
    A coordinator has one for each worker, without owners and holding only sizes, and puts it
    through the same steps to know what that worker still has.
    """

    def __init__(self, dataset_bytes: int, array_bytes: int) -> None:
        self._kinds: dict[type, Cache] = {int: Cache(dataset_bytes), bytes: Cache(array_bytes)}

    def has_room_for_array(self, size: int) -> bool:
        return size + _BYTES_PER_ENTRY <= self._kinds[bytes].capacity

    def get(self, key: Key, owner: object = None) -> Any:
        return self._kinds[type(key)].get((owner, key))

    def note(self, used: Mapping[Key, Any], owner: object = None) -> None:
        """Comes after a whole batch, so that its new values do not displace those it names."""
        for key, value in used.items():
            size = len(value.graph) if isinstance(value, SerializedDataset) else value.nbytes
            kept = True if owner is None else value
            self._kinds[type(key)].put((owner, key), kept, size + _BYTES_PER_ENTRY)

    def forget(self, owner: object) -> None:
        for cache in self._kinds.values():
            cache.drop(lambda key: key[0] is owner)

    def expect_less(self, doubted: Iterable[Key]) -> None:
        """For a worker that has lost some: other coordinators have a share of its room."""
        for kind in set(map(type, doubted)):
            self._kinds[kind] = Cache(self._kinds[kind].capacity // 2)


@functools.lru_cache(maxsize=1024)
def encode_type(type_: tff.Type) -> bytes:
    if _nesting(type_) > MAX_NESTING:
        raise ArgumentError(TOO_DEEP)
    return tff.types.serialize_type(type_).SerializeToString()


@functools.lru_cache(maxsize=1024)
def decode_type(serialized: bytes) -> tff.Type:
    try:
        type_ = tff.types.deserialize_type(computation_pb2.Type.FromString(serialized))
    except Exception:  # TFF has no one kind of error for this.
        raise ProtocolError("a type that cannot be read") from None
    if _nesting(type_) > MAX_NESTING:
        raise ProtocolError(f"structures nested more than {MAX_NESTING} deep")
    return type_


def _nesting(type_: tff.Type) -> int:
    return isinstance(type_, tff.StructType) + max(map(_nesting, type_.children()), default=0)


def _packs_in_columns(member: tff.Type) -> bool:
    """Lists of scalars, such as IDs and metadata, travel as one tensor for each field."""
    leaves = datasets.leaf_types(member)
    return all(isinstance(leaf, tff.TensorType) and leaf.shape == () for leaf in leaves)


class Encoder:
    """Writes the values of one message.

    Args:
        known: The digests of the computations that the other end has.
        cached: The datasets and read-only arrays that it has, and its room for more.
        in_full: Sends even those that it should have.
    """

    def __init__(
        self,
        known: Container[bytes] = (),
        cached: ArgumentCache | None = None,
        *,
        in_full: bool = False,
    ) -> None:
        self.blobs: list[Any] = []
        self.digests: set[bytes] = set()
        self.keyed: dict[Key, Any] = {}
        self.left_out: list[Key] = []
        self._known, self._cached, self._in_full = known, cached, in_full
        self._inline_room = _INLINE_BYTES_IN_ALL

    def write(self, value: Any, type_: tff.Type, into: Value) -> None:
        if isinstance(type_, tff.TensorType):
            self._tensor(value, type_, into.leaves.add())
        elif isinstance(type_, tff.StructType):
            for part, field in zip(value, type_):
                self.write(part, field, into)
        elif isinstance(type_, tff.SequenceType):
            self._dataset(datasets.serialize(value), into.leaves.add())
        elif isinstance(type_, tff.FunctionType):
            leaf = into.leaves.add(digest=value.digest)
            if value.digest not in self._known and value.digest not in self.digests:
                self._content(value.proto.SerializeToString(deterministic=True), leaf)
            self.digests.add(value.digest)
        elif type_.all_equal:
            self.write(value, type_.member, into)
        else:
            into.leaves.add(shape=[len(value)])
            if _packs_in_columns(type_.member):
                rows = [values.flatten(member) for member in value]
                for index, leaf_type in enumerate(datasets.leaf_types(type_.member)):
                    column = [np.asarray(row[index], _dtype(leaf_type))[()] for row in rows]
                    self._tensor(column, leaf_type, into.leaves.add())
            else:
                for member in value:
                    self.write(member, type_.member, into)

    def _dataset(self, dataset: datasets.SerializedDataset, leaf: Leaf) -> None:
        leaf.dataset = dataset.number
        if not dataset.number or self._must_travel(dataset.number, dataset):
            self._content(dataset.graph, leaf)

    def _must_travel(self, key: Key, value: Any) -> bool:
        is_first = key not in self.keyed
        self.keyed[key] = value
        if not self._in_full and self._cached is not None and self._cached.get(key):
            self.left_out.append(key)
            return False
        return is_first

    def _is_worth_caching(self, size: int) -> bool:
        fits = self._cached is not None and self._cached.has_room_for_array(size)
        return fits and size >= _LEAST_CACHED_BYTES

    def _tensor(self, value: Any, type_: tff.TensorType, leaf: Leaf) -> None:
        array = np.asarray(value, _dtype(type_))
        leaf.shape.extend(array.shape)
        if isinstance(value, read_only.ReadOnlyArgument) and self._is_worth_caching(array.nbytes):
            leaf.digest = key = value.digest()
            if not self._must_travel(key, array):
                return
        if array.dtype == object:
            lengths = np.fromiter(map(len, array.flat), _LENGTH, array.size)
            self._content(b"".join([lengths.tobytes(), *array.flat]), leaf)
        else:
            self._content(read_only.content(array), leaf)

    def _content(self, content: Any, leaf: Leaf) -> None:
        if len(content) <= min(_INLINE_BYTES, self._inline_room):
            self._inline_room -= len(content)
            leaf.inline = bytes(content)
        else:
            leaf.blob = len(self.blobs)
            self.blobs.append(content)


def _dtype(type_: tff.TensorType) -> np.dtype:
    return np.dtype(object) if type_.dtype.kind in "SU" else type_.dtype


class Decoder:
    """Reads the values of one message, and runs nothing. Raises `ProtocolError`.

    Args:
        load_function: From a digest and the content, if that was sent, to a computation.
        find: From a key to the dataset or the bytes that an earlier message brought, if any.
    """

    def __init__(
        self,
        blobs: Sequence[np.ndarray],
        limits: Limits,
        load_function: Callable[[bytes, bytes | None], syntax.Function] | None = None,
        find: Callable[[Key], Any] | None = None,
    ) -> None:
        self.keyed: dict[Key, Any] = {}
        self._find = find
        self._blobs, self._limits, self._load_function = blobs, limits, load_function
        self._tensor_bytes = 0

    def read(self, encoded: Value, type_: tff.Type) -> Any:
        leaves = iter(encoded.leaves)
        value = self._read(leaves, type_)
        if next(leaves, None) is not None:
            raise ProtocolError("a value with more parts than its type")
        return value

    def _read(self, leaves: Iterator[Leaf], type_: tff.Type) -> Any:
        if isinstance(type_, tff.StructType):
            return tuple([self._read(leaves, field) for field in type_])
        if isinstance(type_, tff.FederatedType) and type_.all_equal:
            return self._read(leaves, type_.member)
        if (leaf := next(leaves, None)) is None:
            raise ProtocolError("a value with fewer parts than its type")
        if isinstance(type_, tff.TensorType):
            return self._tensor(leaf, type_)
        if isinstance(type_, tff.SequenceType):
            return self._dataset(leaf)
        if isinstance(type_, tff.FunctionType) and self._load_function is not None:
            sent = leaf.WhichOneof("content") is not None
            return self._load_function(leaf.digest, self._content(leaf).tobytes() if sent else None)
        if not isinstance(type_, tff.FederatedType) or len(leaf.shape) != 1:
            raise ProtocolError("a value of a kind that cannot travel")
        count, member = leaf.shape[0], type_.member
        self._limits.check("clients", count, "The number of clients")
        if not _packs_in_columns(member):
            return [self._read(leaves, member) for _ in range(count)]
        columns = [
            self._read(leaves, tff.TensorType(leaf_type.dtype, [count]))
            for leaf_type in datasets.leaf_types(member)
        ]
        return [values.unflatten((c[row, ...] for c in columns), member) for row in range(count)]

    def _dataset(self, leaf: Leaf) -> datasets.SerializedDataset:
        if leaf.WhichOneof("content") is not None:
            dataset = datasets.SerializedDataset(self._content(leaf).tobytes())
        else:
            dataset = self._earlier(leaf.dataset, "a dataset without its graph")
        if leaf.dataset:
            self.keyed[leaf.dataset] = dataset
        return dataset

    def _earlier(self, key: Key, otherwise: str) -> Any:
        if not key or self._find is None:
            raise ProtocolError(otherwise)
        if (found := self.keyed[key] if key in self.keyed else self._find(key)) is None:
            raise Missing
        return found

    def _tensor(self, leaf: Leaf, type_: tff.TensorType) -> np.ndarray:
        shape, dtype = tuple(leaf.shape), _dtype(type_)
        if not values.has_shape(shape, type_):
            raise ProtocolError("a tensor of another shape than its type")
        if not leaf.digest:
            content = self._content(leaf)
        elif len(leaf.digest) != _DIGEST_BYTES:
            raise ProtocolError("a digest of the wrong length")
        elif leaf.WhichOneof("content") is not None:
            content = self.keyed[leaf.digest] = for_keeping(self._content(leaf))
        else:
            content = self._earlier(leaf.digest, "a tensor without its content")
            self.keyed[leaf.digest] = content
        # Counted here as well, since a message can name one blob any number of times.
        self._tensor_bytes += len(content)
        self._limits.check("value_bytes", self._tensor_bytes, "The size of the values in bytes")
        try:
            if dtype.hasobject:
                return _strings(content, math.prod(shape)).reshape(shape)
            if len(content) != math.prod(shape) * dtype.itemsize:
                raise ValueError
            return content.view(dtype).reshape(shape)
        except ValueError:
            raise ProtocolError("a tensor whose size does not match its shape") from None

    def _content(self, leaf: Leaf) -> np.ndarray:
        if leaf.WhichOneof("content") != "blob":
            # Writable, so that a result is not taken for a read-only argument.
            return np.frombuffer(bytearray(leaf.inline), np.uint8)
        if leaf.blob >= len(self._blobs):
            raise ProtocolError("a reference to a blob that was not sent")
        return self._blobs[leaf.blob]


def _strings(content: np.ndarray, count: int) -> np.ndarray:
    """The content is the length of each string, and then the strings. Raises `ValueError`."""
    start = count * _LENGTH.itemsize
    if start > len(content):
        raise ValueError
    bounds = list(itertools.accumulate(content[:start].view(_LENGTH).tolist(), initial=start))
    if bounds[-1] != len(content):
        raise ValueError
    text, strings = content.data, np.empty(count, object)
    strings[:] = [bytes(text[begin:end]) for begin, end in zip(bounds, bounds[1:])]
    return strings
