"""Makes `==` and `!=` compare tensors' values inside TFF's computations.

TFF traces in a graph of TensorFlow 1, where they compare identity: `row["arm"] == "drug"` would
be False for every row. TensorFlow's own code for such graphs relies on that, so it keeps it.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

# The beginnings of the names of packages that were written for such graphs.
_BY_IDENTITY = ("tensorflow", "tf_keras")
_TRACERS = ("tensorflow_federated", "fedexec")
# These only pass a comparison on, as does the standard library.
_GO_BETWEENS = ("__eq__", "__ne__")
# Where AutoGraph calls a function of C, such as `operator.eq`, for a user.
_FOR_A_USER = ("converted_call", "_call_unconverted")


@contextlib.contextmanager
def compare_values(tff: ModuleType) -> Iterator[None]:
    import tensorflow as tf

    yield
    for kind in (tf.Tensor, tf.Variable, tf.RaggedTensor):
        kind.__eq__ = _by_value(kind.__eq__, tf.equal)
        kind.__ne__ = _by_value(kind.__ne__, tf.not_equal)
    by_identity = tf.Tensor.__hash__

    def hash_unless_text(self: Any) -> int:
        if self.dtype is tf.string and _means_values(sys._getframe(1)):
            raise TypeError(
                "A tensor of text cannot be looked up in a Python dict or set, since it has no "
                "value yet. Use == with tf.where, or a tf.lookup.StaticHashTable."
            )
        return by_identity(self)

    tf.Tensor.__hash__ = hash_unless_text


def _by_value(operator: Callable[..., Any], compare: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(operator)
    def method(self: Any, other: Any) -> Any:
        result = operator(self, other)
        if type(result) is bool and other is not None and _means_values(sys._getframe(1)):
            return compare(self, other)
        return result

    return method


def _means_values(caller: FrameType) -> bool:
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0]
        for frame, _ in traceback.walk_stack(caller)
        if frame.f_code.co_name not in _GO_BETWEENS
    )
    asker = next((name for name in packages if name not in sys.stdlib_module_names), "fedexec")
    is_library = asker.startswith(_BY_IDENTITY) or asker in _TRACERS
    is_users = not is_library or caller.f_code.co_name in _FOR_A_USER
    return is_users and any(name in _TRACERS for name in packages)
