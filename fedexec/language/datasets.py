"""The forms that a sequence takes: a graph while it travels, a variant tensor while it runs."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import attrs

from fedexec._tensorflow import VariantDataset
from fedexec._tff import tf, tff
from fedexec.errors import ComputationError
from fedexec.graphs import failures
from fedexec.graphs.serialized import SerializedDataset


class SiteDataset(SerializedDataset):
    """An argument that reads the files of whichever worker it is sent to."""


class LiveDataset(VariantDataset):
    """A dataset that an executor of this process made, and that another may use as it is."""

    def __init__(self, variant: tf.Tensor, element_type: tff.Type) -> None:
        super().__init__(variant, element_spec(element_type))


def serialize(dataset: tf.data.Dataset | SerializedDataset) -> SerializedDataset:
    if isinstance(dataset, SerializedDataset):
        return dataset
    try:
        variant = tf.data.experimental.to_variant(dataset)
        # Policy 1 lets stateful ops such as random ones through without a warning.
        graph = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1)
    except tf.errors.OpError as error:
        if "Anonymous/" in error.message:  # The rest depends on what the process has run before.
            raise ComputationError(
                "A dataset cannot travel with a lookup table that was private to one run. Use its "
                "elements where it was made, or build the table from constants."
            ) from None
        raise failures.translate(error, {}) from None
    return SerializedDataset(graph.numpy())


def element_spec(type_: tff.Type) -> Any:
    """How tf.data describes elements of a type."""
    if isinstance(type_, tff.TensorType):
        return tf.TensorSpec(type_.shape, tensor_dtype(type_))
    names, specs = tff.structure.name_list(type_), [element_spec(element) for element in type_]
    container = type_.python_container
    if not names:
        return tuple(specs)
    if is_record(container):
        return container(**dict(zip(names, specs)))
    return (dict if container is dict else collections.OrderedDict)(zip(names, specs))


def is_record(container: Any) -> bool:
    """Whether a container takes its fields as keywords, and keeps them in an order of its own."""
    return isinstance(container, type) and (
        hasattr(container, "_fields") or attrs.has(container) or dataclasses.is_dataclass(container)
    )


def tensor_dtype(type_: tff.TensorType) -> tf.DType:
    return tf.string if type_.dtype.kind in "SU" else tf.as_dtype(type_.dtype)


def component_order(type_: tff.Type) -> list[int]:
    """For each tensor of a dataset's element, its position in the flattened type.

    The two differ because tf.data sorts the keys of mappings.
    """
    positions = iter(range(len(leaf_types(type_))))

    def visit(part: tff.Type) -> list[int]:
        if not isinstance(part, tff.StructType):
            return [next(positions)]
        fields = [(name or "", visit(field)) for name, field in tff.structure.iter_elements(part)]
        if not is_record(part.python_container):
            fields.sort(key=lambda field: field[0])
        return [position for _, found in fields for position in found]

    return visit(type_)


def leaf_types(type_: tff.Type) -> list[tff.Type]:
    if isinstance(type_, tff.StructType):
        return [leaf for element in type_ for leaf in leaf_types(element)]
    return [type_]


def structure_attrs(element_type: tff.Type) -> dict[str, list[Any]]:
    """The attributes with which dataset ops describe their elements."""
    leaves = leaf_types(element_type)
    ordered = [leaves[position] for position in component_order(element_type)]
    return {
        "output_types": [tensor_dtype(leaf) for leaf in ordered],
        "output_shapes": [tf.TensorShape(leaf.shape) for leaf in ordered],
    }


def from_elements(elements: Sequence[Sequence[Any]], element_type: tff.Type) -> tf.Tensor:
    """The variant of a dataset whose elements are given as flat lists of tensors."""
    order, described = component_order(element_type), structure_attrs(element_type)
    if elements:
        tensors = [
            tf.convert_to_tensor(element[position], dtype)
            for element in elements
            for position, dtype in zip(order, described["output_types"])
        ]
        return tf.raw_ops.ListDataset(tensors=tensors, **described)
    # The op needs an element, so it is given one that is never yielded.
    filler = [
        tf.zeros([size or 0 for size in (shape if shape.rank is not None else ())], dtype)
        for dtype, shape in zip(*described.values())
    ]
    one = tf.raw_ops.ListDataset(tensors=filler, **described)
    return tf.raw_ops.TakeDataset(input_dataset=one, count=0, **described)
