"""Says for which client a graph reads, on whichever thread TensorFlow runs the read.

A thread's own variables do not reach TensorFlow's threads. So each run is given a small tensor,
its tag, which `supply_tag` passes to every read, and which a lazy dataset takes along.
"""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from fedexec._tff import tf
from fedexec.concurrency.cancellation import Cancellation
from fedexec.errors import PolicyError
from fedexec.graphs.nodes import AttrValue, GraphDef, NodeDef, add_node, all_nodes
from fedexec.graphs.safety.extra_arguments import append_input, pass_to_functions

# A node of the graph, and the last argument of each function that needs it.
TAG = "fedexec_tag"
_TYPE = tf.int64.as_datatype_enum
NO_CLIENT = -1

# Which of a stage's clients this thread is running.
position: contextvars.ContextVar[int] = contextvars.ContextVar("position", default=NO_CLIENT)
# The number of the `Observer` whose work this thread is running.
observer: contextvars.ContextVar[int] = contextvars.ContextVar("observer", default=0)

_numbers = itertools.count(1)
_observers: weakref.WeakValueDictionary[int, Observer] = weakref.WeakValueDictionary()


class Observer:
    """Of one executor.

    Attributes:
        seen: While it is a set, it gets each read: the position of the client whose work it is,
            the ID of the client whose data it is, and whether that gave any (None: cannot tell).
        people: While it is a list, it gets each read's position, and the people behind it.
        answers: While it is a list, it gets each client's answer for a statistic or features.
        dated: Whether each column that it has read as numbers holds dates.
        pins: The result of each query that its call has read. None outside a call.
        researcher: Whose that call is.
        refuses_statistics: Whether a statistic's site call is an error.
        stop: Cancels the call that it is running.
    """

    def __init__(self) -> None:
        self.stop = Cancellation()
        self.number = next(_numbers)
        self.seen: set[tuple[int, str, bool | None]] | None = None
        self.people: list[tuple[int, Any]] | None = None
        self.answers: list[Any] | None = None
        self.dated: dict[str, bool] = {}
        self.pins: dict[Any, Any] | None = None
        self.researcher, self.refuses_statistics = "", False
        _observers[self.number] = self


class Tracker(Protocol):
    """Is told of each read that succeeds, with its run's tag."""

    def note_service(
        self, tag: tf.Tensor, name: str, given: Sequence[tf.Tensor], results: Sequence[tf.Tensor]
    ) -> None: ...

    def note_files(self, tag: tf.Tensor, paths: Sequence[str]) -> None: ...


def current_tag() -> tf.Tensor:
    return tf.constant([observer.get(), position.get()], tf.int64)


@contextlib.contextmanager
def cancellable(tag: tf.Tensor) -> Iterator[None]:
    """Makes a read part of the call that it belongs to, which can then stop it."""
    token = observer.set(int(tag.numpy()[0]))
    try:
        with Cancellation().applied() as stop, current_observer().stop.calling(stop.cancel):
            yield
    finally:
        observer.reset(token)


def current_observer() -> Observer:
    return _observers.get(observer.get()) or Observer()


def observer_of(tag: tf.Tensor) -> Observer:
    return _observers.get(int(tag.numpy()[0])) or Observer()


def note(
    tag: tf.Tensor,
    find_clients: Callable[[], dict[str, bool | None]],
    find_people: Callable[[str], Any],
) -> None:
    watching, index = observer_of(tag), int(tag.numpy()[1])
    seen, people = watching.seen, watching.people
    if seen is not None:
        seen.update([(index, *found) for found in find_clients().items()])
    if people is not None:
        people.extend([(index, find_people(client_id)) for client_id in find_clients()])


def reserve_name(graph: GraphDef) -> None:
    arguments = [
        argument
        for function in graph.library.function
        for argument in (*function.signature.input_arg, *function.signature.output_arg)
    ]
    if any(each.name.startswith(TAG) for each in (*all_nodes(graph), *arguments)):
        raise PolicyError(f"The name {TAG!r} is reserved.")


def supply_tag(graph: GraphDef, callbacks: Sequence[NodeDef]) -> None:
    """Makes the tag the last input of these nodes, starting from a new placeholder."""
    for node in callbacks:
        append_input(node, TAG)
        node.attr["Tin"].list.type.append(_TYPE)
    pass_to_functions(graph, TAG, _TYPE)
    add_node(graph.node, TAG, "Placeholder", [], dtype=AttrValue(type=_TYPE))


def placeholders(graph: GraphDef) -> list[str]:
    """What a graph takes after its own parameters."""
    return [node.name for node in graph.node if node.name == TAG]


def fix_tag(dataset: GraphDef) -> None:
    """A dataset's graph has no parameters. It reads for whoever is building it."""
    for node in dataset.node:
        if node.name == TAG:
            node.op = "Const"
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(current_tag().numpy()))
