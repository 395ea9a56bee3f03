"""Operations that have been recorded, to be run together later.

A node is either shared or per client. Placement is otherwise only a matter of types: a broadcast
is the same node, and a zip is a struct.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedexec._tff import Executor, ExecutorValue, tff
from fedexec.language import syntax
from fedexec.language.values import struct_of


class Node:
    """One operation. Once done it holds its `value`, and lets go of its inputs.

    Attributes:
        type: The type of its value, or of each client's.
        functions: The computations in it, if it is a function or a struct that holds some.
    """

    type: tff.Type
    functions: tuple[syntax.Function, ...] = ()
    per_client = False
    done = False
    value: Any = None

    def __init__(self, *inputs: Node) -> None:
        self.inputs = inputs
        self._users: list[weakref.ref] = []
        for source in inputs:
            source.add_user(self)

    def add_user(self, user: object) -> None:
        """Notes a node or a handle that needs this node for as long as it exists."""
        self._users.append(weakref.ref(user))

    def users(self) -> list[object]:
        living = (reference() for reference in self._users)
        return [user for user in living if user is not None and not getattr(user, "done", False)]

    def finish(self, value: Any) -> None:
        self.value, self.done, self.inputs = value, True, ()


class Source(Node):
    def __init__(self, value: Any, type_: tff.Type) -> None:
        super().__init__()
        self.type = type_
        if isinstance(value, syntax.Function):
            self.functions = (value,)
        self.finish(value)


class Pack(Node):
    def __init__(self, names: Sequence[str | None], elements: Sequence[Node]) -> None:
        super().__init__(*elements)
        self.names = tuple(names)
        self.per_client = any(element.per_client for element in elements)
        self.functions = tuple(f for element in elements for f in element.functions)

    @functools.cached_property
    def type(self) -> tff.Type:
        return tff.StructType([(name, node.type) for name, node in zip(self.names, self.inputs)])

    def finish(self, value: Any) -> None:
        self.type  # noqa: B018 (it cannot be worked out once the inputs are gone)
        super().finish(value)


class Pick(Node):
    def __init__(self, source: Node, index: int) -> None:
        super().__init__(source)
        self.index, self.type, self.per_client = index, source.type[index], source.per_client


def pick(source: Node, index: int) -> Node:
    """Selects without repeating a node, so that a value used twice is sent once."""
    if isinstance(source, Pack) and not source.done:
        return source.inputs[index]
    for user in source.users():
        if isinstance(user, Pick) and user.index == index:
            return user
    return Pick(source, index)


class Call(Node):
    """A call, with no placement (None), at the server, or once at each client."""

    def __init__(self, function: Node, argument: Node | None, placement: Any = None) -> None:
        super().__init__(*([function] if argument is None else [function, argument]))
        self.type, self.placement = function.type.result, placement
        self.per_client = placement is tff.CLIENTS
        if isinstance(self.type, tff.FunctionType):
            self.functions = tuple(f for source in self.inputs for f in source.functions)


class Restore(Call):
    """A shared call that each group of clients makes for itself, so that its argument travels."""


class Scatter(Node):
    """Gives each client its entry of a shared list."""

    per_client = True

    def __init__(self, members: Node, member_type: tff.Type) -> None:
        super().__init__(members)
        self.type = member_type


class Slices(Node):
    """For each client's keys, the dataset of a function's results for them."""

    def __init__(self, keys: Node, value: Node, function: Node, type_: tff.Type) -> None:
        super().__init__(keys, value, function)
        self.type = type_


class Sink(Node):
    """A shared value that needs every client to have run. Its first input is the clients'."""


class Aggregate(Sink):
    # The function that its value is for. It is no input, since no group of clients runs it.
    report: Node | None = None
    # If they are set, a group's total is shrunk before it travels, and restored to be merged.
    shrink: Node | None = None
    restore: Node | None = None
    # If it is set, it merges the groups' totals as they arrive, still shrunk.
    merge_parts: Node | None = None

    def __init__(self, value: Node, zero: Node, accumulate: Node, merge: Node) -> None:
        super().__init__(value, zero, accumulate, merge)
        self.type = accumulate.type.parameter[0]


class Gather(Sink):
    """The list of the clients' values."""

    def __init__(self, value: Node) -> None:
        super().__init__(value)
        self.type = tff.FederatedType(value.type, tff.CLIENTS, all_equal=False)


class Drain(Sink):
    """Runs the clients for what they print."""


def pending(roots: Iterable[Node], known: Mapping[Node, Any] | None = None) -> list[Node]:
    """The nodes that `roots` still need, each after its inputs."""
    order: list[Node] = []
    seen: set[Node] = set(known or ())
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif not node.done and node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((source, False) for source in reversed(node.inputs))
    return order


def value_of(node: Node) -> Any:
    """The value of a shared node that is done, or of a struct of such nodes."""
    return node.value if node.done else tuple(map(value_of, node.inputs))


async def apply(executor: Executor, node: Node, inputs: list[ExecutorValue]) -> ExecutorValue:
    """Does a `Pack`, `Pick` or `Call` on an executor."""
    if isinstance(node, Pack):
        return await executor.create_struct(struct_of(node.names, inputs))
    if isinstance(node, Pick):
        return await executor.create_selection(inputs[0], node.index)
    return await executor.create_call(*inputs)


async def embed(executor: Executor, root: Node, known: dict[Node, ExecutorValue]) -> ExecutorValue:
    """Builds a shared node in an executor. `known` has what that executor already holds."""

    async def place(node: Node) -> ExecutorValue:
        if node not in known:
            known[node] = await executor.create_value(node.value, node.type)
        return known[node]

    for node in pending([root], known):
        known[node] = await apply(executor, node, [await place(source) for source in node.inputs])
    return await place(root)


async def compute(executor: Executor, node: Node) -> Any:
    return await (await embed(executor, node, {})).compute()


async def compute_call(executor: Executor, function: Node, *arguments: Node) -> Any:
    packed = arguments[0] if len(arguments) == 1 else Pack([None] * len(arguments), arguments)
    return await compute(executor, Call(function, packed))
