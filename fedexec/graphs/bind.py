"""Connects a graph to the callbacks of the process that runs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

from tensorflow.python.ops import script_ops

from fedexec._tff import tf
from fedexec.errors import DataError, PolicyError
from fedexec.graphs import failures, files, site_calls
from fedexec.graphs.nodes import AttrValue, GraphDef, NodeDef, add_node, bodies, types_attr

_NO_SERVICE = {
    "data": "This computation reads a client's data, but is running where there is none. Map it "
    "over client IDs with tff.federated_map, on workers that were started with --data.",
    "state": "This computation keeps layers at the site, so the worker needs a --state-dir.",
}


class Callbacks:
    """The Python that graphs may call. With `access` of None, paths are left as they are."""

    def __init__(self, services: site_calls.SiteServices, access: files.FileAccess | None) -> None:
        self._services = {name: _Callback(service) for name, service in services.items()}
        self._guards = {"cache": _Callback(files.FileAccess([]).cache)}
        if access is not None:
            self._guards.update(open=_Callback(access.open), match=_Callback(access.match))

    def bind(self, graph: GraphDef) -> None:
        for nodes, in_function in bodies(graph):
            for node in list(nodes):
                if (service := site_calls.service_of(node)) is not None:
                    node.attr["token"].s = self._service(service).token
                elif (entry := files.READS.get(node.op) or files.CACHES.get(node.op)) is not None:
                    self._guard(nodes, node, *entry, in_function)

    def _service(self, name: str) -> _Callback:
        if name in self._services:
            return self._services[name]
        family = name.replace(".", "/").partition("/")[0]
        if family in _NO_SERVICE and not any(known.startswith(family) for known in self._services):
            raise DataError(_NO_SERVICE[family])
        raise PolicyError(f"This fedexec does not offer the service {name!r}. Upgrade the worker.")

    def _guard(self, nodes: Any, node: NodeDef, index: int, kind: str, in_function: bool) -> None:
        if kind not in self._guards or index >= len(node.input):
            return
        if kind == "cache" and _is_empty_constant(nodes, node.input[index]):
            return  # A guard would keep the dataset from being serialised.
        name = f"{node.name}/fedexec_guard"
        if any(other.name == name for other in nodes):
            raise PolicyError(f"The node name {name!r} is reserved.")
        string = types_attr([tf.string.as_datatype_enum])
        token = AttrValue(s=self._guards[kind].token)
        add_node(
            nodes, name, site_calls.OP, [node.input[index]], token=token, Tin=string, Tout=string
        )
        node.input[index] = f"{name}:output:0" if in_function else name


class _Callback(script_ops.EagerFunc):
    """Registered with TensorFlow for as long as it is referred to."""

    def __init__(self, function: Callable[..., Sequence[Any]]) -> None:
        self._function = function
        self.token = script_ops._py_funcs.insert(self).encode()

    def __call__(
        self, device: str | None, token: str, args: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        with failures.carried():
            return list(self._function(*args))


def _is_empty_constant(nodes: Sequence[NodeDef], tensor: str) -> bool:
    sources = [node for node in nodes if node.name == tensor.partition(":")[0]]
    if len(sources) != 1 or sources[0].op != "Const" or "value" not in sources[0].attr:
        return False
    value = sources[0].attr["value"].tensor
    return not any(value.string_val) and not value.tensor_content.strip(b"\0")
