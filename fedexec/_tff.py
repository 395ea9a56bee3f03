"""TensorFlow and TFF, and the only imports of TFF's private modules.

Later versions of TFF move most of these names, so they stand in one place.
"""

import atexit

from fedexec.compat import importing

importing.require_tff()

import tensorflow as tf
import tensorflow_federated as tff
from tensorflow_federated.proto.v0 import computation_pb2, executor_pb2
from tensorflow_federated.proto.v0.computation_pb2 import Computation as ComputationProto
from tensorflow_federated.proto.v0.executor_pb2 import Value as ValueProto
from tensorflow_federated.python.core.impl.compiler import array
from tensorflow_federated.python.core.impl.context_stack.set_default_context import (
    set_no_default_context,
)
from tensorflow_federated.python.core.impl.executors.executor_base import Executor
from tensorflow_federated.python.core.impl.executors.executor_value_base import ExecutorValue
from tensorflow_federated.python.core.impl.executors.remote_executor import RemoteValue
from tensorflow_federated.python.core.impl.federated_context.federated_computation_context import (
    FederatedComputationContext,
)
from tensorflow_federated.python.core.impl.types import computation_types

Struct = tff.structure.Struct


def types_made(kind: type) -> list[tff.Type]:
    return list(computation_types._intern_pool[kind].values())


__all__ = [
    "ComputationProto",
    "Executor",
    "ExecutorValue",
    "FederatedComputationContext",
    "RemoteValue",
    "Struct",
    "ValueProto",
    "array",
    "computation_pb2",
    "executor_pb2",
    "tf",
    "tff",
]

# TFF's own default context prints a traceback if it is still the default when Python ends.
atexit.register(set_no_default_context)
