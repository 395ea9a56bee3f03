"""The executor that our factories return, which only records.

TFF's contexts tell a factory nothing but the number of clients, pass the arguments one by one, and
never say that a call has ended. So a call's real stack is built when its result is asked for.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from fedexec._tff import Executor, ExecutorValue, tff
from fedexec.concurrency.threads import has_event_loop, in_thread
from fedexec.errors import ArgumentError, FedexecError
from fedexec.executors.base import LayerValue, named_elements, type_of
from fedexec.executors.eager import load_dataset
from fedexec.executors.lowering import lower
from fedexec.executors.strategies import plan
from fedexec.language import datasets, syntax, values
from fedexec.language.arguments import conform


@dataclasses.dataclass(frozen=True)
class ClientList:
    """An argument with a value for each client. `name` is that of its nearest named parent."""

    path: str
    name: str | None
    members: list[Any]
    member_type: tff.Type


def client_lists(
    value: Any, type_: tff.Type, path: str = "the argument", name: str | None = None
) -> Iterator[ClientList]:
    if values.is_per_client(type_):
        yield ClientList(path, name, value, type_.member)
    elif isinstance(type_, tff.StructType):
        for index, ((key, field), part) in enumerate(
            zip(tff.structure.iter_elements(type_), value)
        ):
            inner = f"{path}.{key}" if key else f"{path}[{index}]"
            yield from client_lists(part, field, inner, key or name)


class Recording:
    """A whole call, which can be run any number of times.

    Attributes:
        clients: How many clients the arguments have, if they say.
        has_site_datasets: Whether a dataset among the arguments reads the files of its worker.
    """

    def __init__(self, root: plan.Node, clients: int | None) -> None:
        self._root = root
        nodes = [root, *plan.pending([root])]
        names = {
            source: name
            for node in nodes
            if isinstance(node, plan.Pack)
            for name, source in zip(node.names, node.inputs)
        }
        reached = dict.fromkeys([root, *(source for node in nodes for source in node.inputs)])
        self._sources = [node for node in reached if node.done]
        self.lists = [
            found
            for source in self._sources
            for found in client_lists(source.value, source.type, name=names.get(source))
        ]
        self.clients = len(self.lists[0].members) if self.lists else clients
        leaves = [leaf for source in self._sources for leaf in values.flatten(source.value)]
        self.functions = [leaf for leaf in leaves if isinstance(leaf, syntax.Function)]
        for found in self.lists:
            if values.contains(found.member_type, tff.SequenceType):
                leaves += [leaf for member in found.members for leaf in values.flatten(member)]
        self.has_site_datasets = any(isinstance(leaf, datasets.SiteDataset) for leaf in leaves)
        self.returns_client_values = tff.types.contains(root.type, values.is_per_client)

    @property
    def uses_clients(self) -> bool:
        return bool(self.lists) or any(function.uses_clients for function in self.functions)

    async def run(
        self, executor: Executor, edit: Callable[[list], list] = lambda same: same
    ) -> Any:
        """Runs the call on a stack, with each list of clients' values passed through `edit`."""

        def edited(value: Any, type_: tff.FederatedType) -> Any:
            return value if type_.all_equal else values.CheckedClients(edit(value))

        known = {}
        for source in self._sources:
            value = values.map_parts(source.value, source.type, tff.FederatedType, edited)
            known[source] = await executor.create_value(value, source.type)
        return await (await plan.embed(executor, self._root, known)).compute()


class RecordingExecutor(Executor):
    """`run` blocks until it has the result of a recording. Under an event loop it gets a thread."""

    def __init__(self, run: Callable[[Recording], Any], clients: int | None) -> None:
        self._run, self._clients = run, clients

    async def create_value(self, value: object, type_spec: Any = None) -> ExecutorValue:
        type_ = type_of(value, type_spec)
        value = values.map_parts(conform(value, type_), type_, tff.FunctionType, lower)
        return self._handle(plan.Source(value, type_))

    async def create_call(self, comp: LayerValue, arg: LayerValue | None = None) -> ExecutorValue:
        return self._handle(plan.Call(comp.content, None if arg is None else arg.content))

    async def create_struct(self, elements: Any) -> ExecutorValue:
        names, parts = named_elements(elements)
        return self._handle(plan.Pack(names, [part.content for part in parts]))

    async def create_selection(self, source: LayerValue, index: int) -> ExecutorValue:
        return self._handle(plan.pick(source.content, index))

    def close(self) -> None:
        """Does nothing: a call frees its stack when it ends."""

    def _handle(self, node: plan.Node) -> LayerValue:
        return LayerValue(self, node, lambda: node.type)

    async def _compute(self, value: LayerValue) -> Any:
        recording, type_ = Recording(value.content, self._clients), value.type_signature
        if any(len(found.members) != recording.clients for found in recording.lists):
            raise ArgumentError("All client-placed arguments must have the same length.")
        try:
            run = functools.partial(self._run, recording)
            result = await in_thread(run) if has_event_loop() else run()
        except tff.framework.RetryableError as error:  # TFF would retry it silently, for ever.
            raise FedexecError(f"An executor failed: {error!r}") from error
        if not values.contains(type_, tff.SequenceType):
            return result
        return values.with_names(values.map_parts(result, type_, tff.SequenceType, _live), type_)


def _live(dataset: Any, type_: tff.SequenceType) -> Any:
    """An argument that is returned untouched was never loaded."""
    if isinstance(dataset, datasets.SerializedDataset):
        return load_dataset(dataset, type_.element)
    return dataset
