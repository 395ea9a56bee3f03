"""Iterates over datasets as they were written.

By default tf.data rewrites a pipeline and starts a tuning thread for every iterator. On one
client's examples that costs more than it saves.
"""

from __future__ import annotations

from tensorflow.core.framework import dataset_options_pb2

from fedexec._tff import tf
from fedexec.graphs.nodes import AttrValue, GraphDef, add_node, types_attr, unknown_shapes_attr

_OPTIONS = dataset_options_pb2.Options(
    autotune_options={"enabled": False},
    optimization_options={"apply_default_optimizations": False},
).SerializeToString()


def skip_dataset_tuning(graph: GraphDef) -> None:
    for function in graph.library.function:
        for node in [node for node in function.node_def if node.op == "MakeIterator"]:
            name = f"{node.name}/fedexec_options"
            add_node(
                function.node_def,
                name,
                "OptionsDataset",
                node.input[:1],
                serialized_options=AttrValue(s=_OPTIONS),
                # The op demands these two, but takes the real ones from its input.
                output_types=types_attr([tf.int64.as_datatype_enum]),
                output_shapes=unknown_shapes_attr(1),
            )
            node.input[0] = f"{name}:handle:0"
