"""Connects a graph to the callbacks of the process that runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fedexec._tensorflow import EagerFunc, register_callback
from fedexec._tff import tf
from fedexec.errors import DataError, PolicyError
from fedexec.graphs import failures, site_calls
from fedexec.graphs.nodes import AttrValue, GraphDef, NodeDef, bodies, intercept, types_attr
from fedexec.graphs.safety import files, reads

_NO_SERVICE = {
    "data": "This computation reads a client's data, but is running where there is none. Map it "
    "over client IDs with tff.federated_map, on workers that were started with --data.",
    "state": "This computation keeps something at the site, so the worker needs a --state-dir.",
}


class Callbacks:
    """The Python that graphs may call. With `access` of None, paths are left as they are.

    If `access` has a tracker, every read takes its run's tag as a last input.
    """

    def __init__(self, services: site_calls.SiteServices, access: files.FileAccess | None) -> None:
        self._tracker = access.tracker if access else None
        self._services = {
            name: _Callback(_tracked(name, service, self._tracker) if self._tracker else service)
            for name, service in services.items()
        }
        self._guards = {"cache": _Callback(files.FileAccess([]).cache)}
        if access is not None:
            self._guards.update(open=_Callback(access.open), match=_Callback(access.match))

    def bind(self, graph: GraphDef) -> None:
        reads.reserve_name(graph)
        tagged = []
        for nodes, in_function in bodies(graph):
            for node in list(nodes):
                if (service := site_calls.service_of(node)) is not None:
                    node.attr["token"].s = self._service(service).token
                    tagged.append(node)
                elif (entry := files.READS.get(node.op) or files.CACHES.get(node.op)) is not None:
                    guard = self._guard(nodes, node, *entry, in_function)
                    if guard is not None and node.op in files.READS:
                        tagged.append(guard)
        if self._tracker is not None and tagged:
            reads.supply_tag(graph, tagged)

    def service_with_token(self, token: bytes) -> tuple[str, Callable[..., Sequence[Any]]] | None:
        """The name and the function of what a request has been bound to."""
        services = self._services.items()
        return next(((name, s.function) for name, s in services if s.token == token), None)

    def _service(self, name: str) -> _Callback:
        if name in self._services:
            return self._services[name]
        family = name.replace(".", "/").partition("/")[0]
        if family in _NO_SERVICE and not any(known.startswith(family) for known in self._services):
            raise DataError(_NO_SERVICE[family])
        raise PolicyError(f"This fedexec does not offer the service {name!r}. Upgrade the worker.")

    def _guard(
        self, nodes: Any, node: NodeDef, index: int, kind: str, in_function: bool
    ) -> NodeDef | None:
        if kind not in self._guards or index >= len(node.input):
            return None
        if kind == "cache" and _is_empty_constant(nodes, node.input[index]):
            return None  # A guard would keep the dataset from being serialised.
        string = types_attr([tf.string.as_datatype_enum])
        attrs = {"token": AttrValue(s=self._guards[kind].token), "Tin": string, "Tout": string}
        return intercept(nodes, in_function, node, index, "guard", site_calls.OP, **attrs)


def _tracked(
    name: str, service: Callable[..., Sequence[Any]], tracker: reads.Tracker
) -> Callable[..., Sequence[Any]]:
    def serve(*inputs: tf.Tensor) -> Sequence[Any]:
        *given, tag = inputs
        with reads.cancellable(tag):
            results = service(*given)
        tracker.note_service(tag, name, given, results)
        return results

    return serve


class _Callback(EagerFunc):
    """Registered with TensorFlow for as long as it is referred to."""

    def __init__(self, function: Callable[..., Sequence[Any]]) -> None:
        self.function = function
        self.token = register_callback(self)

    def __call__(
        self, device: str | None, token: str, args: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        with failures.carried():
            return list(self.function(*args))


def _is_empty_constant(nodes: Sequence[NodeDef], tensor: str) -> bool:
    sources = [node for node in nodes if node.name == tensor.partition(":")[0]]
    if len(sources) != 1 or sources[0].op != "Const" or "value" not in sources[0].attr:
        return False
    value = sources[0].attr["value"].tensor
    return not any(value.string_val) and not value.tensor_content.strip(b"\0")
