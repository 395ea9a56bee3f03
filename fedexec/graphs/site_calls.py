"""How a graph asks the site that runs it for something, such as a client's examples.

The request is a node that names a service. It holds no code: the worker binds it to a callback
of its own, and refuses names that it does not know.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedexec._tff import tf
from fedexec.graphs.nodes import NodeDef

OP = "EagerPyFunc"
TOKEN_PREFIX = "fedexec:"

# From a service's name to a function of eager tensors that returns a list of them.
SiteServices = Mapping[str, Callable[..., Sequence[tf.Tensor]]]


def site_call(service: str, inputs: Sequence[Any], dtypes: Sequence[tf.DType]) -> list[tf.Tensor]:
    """Adds a request to the graph being traced. Its results have unknown shapes."""
    tensors = [tf.convert_to_tensor(value) for value in inputs]
    return tf.raw_ops.EagerPyFunc(input=tensors, token=TOKEN_PREFIX + service, Tout=list(dtypes))


def service_of(node: NodeDef) -> str | None:
    """The service that a node asks for, if it is a request."""
    if node.op != OP or "token" not in node.attr:
        return None
    token = node.attr["token"].s.decode(errors="replace")
    return token[len(TOKEN_PREFIX) :] if token.startswith(TOKEN_PREFIX) else None
