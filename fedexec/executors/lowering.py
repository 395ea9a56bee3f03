"""Rewrites a computation before it runs: fewer intrinsics, and one order for a sequence's fields.

TFF's own compiler is not used: it prunes `tf.print`s, and the maps that are run only for them.

tf.data sorts a mapping's fields, but not those of a record such as a named tuple, and a serialised
type does not say which it was. The sequence operators and `federated_select` must know. So the
coordinator finds out, and marks each of them: from then on, names in its type mean a mapping.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Container, Iterator
from typing import Any, cast

from fedexec._tff import tf, tff, types_made
from fedexec.errors import ComputationError
from fedexec.executors.strategies import intrinsics
from fedexec.language import datasets, syntax

_lowered: weakref.WeakKeyDictionary[syntax.Function, syntax.Function | None]
_lowered = weakref.WeakKeyDictionary()
Names = tuple[str, ...]


def lower(function: syntax.Function, declared: tff.Type | None = None) -> syntax.Function:
    """Raises `ComputationError` for a computation that cannot run.

    Args:
        declared: Its type with its containers, which only the process that traced it has.
    """
    with contextlib.suppress(KeyError):
        return _lowered[function] or function
    if declared in function.settled:
        return function.settled[declared]
    if in_doubt(function):  # Not kept by content, which leaves the containers out.
        records = find_records(function, declared)
        function.settled[declared] = mark(_expand(function, records), records)
        return function.settled[declared]
    result = _expand(function, ())
    _lowered[function] = None if result is function else result  # Or it would never be freed.
    return result


def _expand(function: syntax.Function, records: Container[Names]) -> syntax.Function:
    if all(map(intrinsics.is_supported, syntax.walk(function))):
        return function
    block = tff.framework.ComputationBuildingBlock.from_proto(function.proto)
    block, _ = tff.framework.transform_postorder(block, lambda b: _lower_sequence_sum(b, records))
    block, _ = tff.tensorflow.replace_intrinsics_with_bodies(block)
    result = syntax.as_function(block.proto)
    intrinsics.check_supported(result)
    return cast(syntax.Function, result)


def _lower_sequence_sum(block: Any, records: Container[Names]) -> tuple[Any, bool]:
    if not isinstance(block, tff.framework.Intrinsic) or block.uri != "sequence_sum":
        return block, False
    sequence = block.type_signature.parameter
    leaves = datasets.leaf_types(sequence.element)
    if not all(tff.types.is_shape_fully_defined(leaf.shape) for leaf in leaves):
        raise ComputationError(f"sequence_sum needs elements of a fixed shape, not {sequence}.")

    @tff.tensorflow.computation(tff.SequenceType(with_containers(sequence.element, records)))
    def total(dataset: tf.data.Dataset) -> Any:
        zero = tf.nest.map_structure(lambda s: tf.zeros(s.shape, s.dtype), dataset.element_spec)
        return dataset.reduce(zero, functools.partial(tf.nest.map_structure, tf.add))

    return total.to_building_block(), True


def in_doubt(function: syntax.Function) -> list[syntax.Intrinsic]:
    return [
        part
        for part in syntax.walk(function)
        if isinstance(part, syntax.Intrinsic)
        and (part.uri.startswith("sequence_") or part.uri == "federated_select")
        and not part.is_settled
        and any(names for names, _ in _unsorted(part.type_signature))
    ]


def _unsorted(type_: tff.Type, in_sequence: bool = False) -> Iterator[tuple[Names, type | None]]:
    """The names and the container of each struct in a sequence whose order depends on that."""
    if in_sequence and isinstance(type_, tff.StructType):
        names = tuple(tff.structure.name_list(type_))
        if list(names) != sorted(names):
            yield names, type_.python_container
    for child in type_.children():
        yield from _unsorted(child, in_sequence or isinstance(type_, tff.SequenceType))


def find_records(function: syntax.Function, declared: tff.Type | None) -> set[Names]:
    """Which of the structs in doubt are records. Raises `ComputationError` if it cannot be told.

    Args:
        declared: The function's type as it was traced, with its containers.
    """
    kinds: dict[Names, set[bool]] = collections.defaultdict(set)
    if declared is not None:
        # TFF keeps every type that it has made, so also those with which the graphs were traced.
        functions = [(f, list(_unsorted(f))) for f in types_made(tff.FunctionType)]
        seen = {
            names
            for struct in types_made(tff.StructWithPythonType)
            if (names := tuple(tff.structure.name_list(struct)))
        }
        for names, container in _unsorted(declared):
            kinds[names].add(datasets.is_record(container))
        for type_ in {p.type_signature for p in syntax.walk(function) if type(p) is syntax.Graph}:
            for names in {names for names, _ in _unsorted(type_)}:
                containers = [
                    container
                    for traced, structs in functions
                    for its_names, container in structs
                    if its_names == names and container and traced.is_equivalent_to(type_)
                ]
                # Without one it was traced as a mapping, unless it was traced in another process.
                otherwise = {False} if names in seen else {False, True}
                kinds[names] |= set(map(datasets.is_record, containers)) or otherwise
    records = set()
    for intrinsic in in_doubt(function):
        for names, _ in _unsorted(intrinsic.type_signature):
            if declared is None or len(kinds[names]) > 1:
                raise ComputationError(
                    f"{intrinsic.uri} could swap the fields {', '.join(names)}, since it cannot "
                    "tell whether they are a mapping's or a named tuple's. Use one kind for them "
                    "throughout the program, or put them in alphabetical order."
                )
            if True in kinds[names]:  # With no kind, only operators touch it: any order will do.
                records.add(names)
    return records


def mark(function: syntax.Function, records: Container[Names]) -> syntax.Function:
    proto = syntax.Proto()
    proto.CopyFrom(function.proto)
    for intrinsic in in_doubt(type(function)(proto)):
        intrinsic.proto.intrinsic.uri = syntax.SETTLED + intrinsic.uri
        _drop_names(intrinsic.proto.type, records, in_sequence=False)
    return type(function)(proto)


def _drop_names(type_: Any, records: Container[Names], in_sequence: bool) -> None:
    kind = type_.WhichOneof("type")
    if kind == "struct":
        if in_sequence and tuple(field.name for field in type_.struct.element) in records:
            for field in type_.struct.element:
                field.name = ""
        children = [field.value for field in type_.struct.element]
    else:
        children = [getattr(getattr(type_, kind), name) for name in _CHILDREN.get(kind, ())]
    for child in children:
        if child.WhichOneof("type"):
            _drop_names(child, records, in_sequence or kind == "sequence")


_CHILDREN = {
    "function": ("parameter", "result"),
    "federated": ("member",),
    "sequence": ("element",),
}


def with_containers(element: tff.Type, records: Container[Names]) -> tff.Type:
    """The type with which to trace a graph that reads such elements."""
    if not isinstance(element, tff.StructType):
        return element
    fields = [(n, with_containers(t, records)) for n, t in tff.structure.iter_elements(element)]
    if (names := tuple(tff.structure.name_list(element))) not in records:
        return tff.StructType(fields)
    return tff.StructWithPythonType(fields, collections.namedtuple("Record", names))
