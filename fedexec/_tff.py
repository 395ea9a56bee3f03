"""TensorFlow and TFF, and the only imports of TFF's private modules.

Later versions of TFF move most of these names, so they stand in one place.
"""

import atexit
import importlib.util
from typing import Any

if importlib.util.find_spec("tensorflow_federated") is None:
    raise ModuleNotFoundError(
        "fedexec needs TensorFlow Federated, which has to be installed without its "
        "requirements. Run:\n\n    pip install --no-deps tensorflow-federated==0.87.0",
        name="tensorflow_federated",
    )

import tensorflow as tf
import tensorflow_federated as tff
from tensorflow.python.trackable import data_structures
from tensorflow.python.types import trace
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

Struct = tff.structure.Struct


def _mend_protocol_checks() -> None:
    """Lets TensorFlow trace the dicts that it wraps, as `tff.program` does to save a state.

    TFF pins an old typing-extensions, which Jupyter cannot use. Newer ones raise a `TypeError`
    when asked whether such a wrapper follows a protocol.
    """
    meta: Any = type(trace.SupportsTracingProtocol)
    check = meta.__instancecheck__
    wrappers = (data_structures._DictWrapper, data_structures._TupleWrapper)

    def instance_check(protocol: type, instance: Any) -> bool:
        if type(instance) in wrappers:
            instance = instance.__wrapped__
        return check(protocol, instance)

    if meta.__module__ == "typing_extensions":
        meta.__instancecheck__ = instance_check


_mend_protocol_checks()

__all__ = [
    "ComputationProto",
    "Executor",
    "ExecutorValue",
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
