"""Records the graphs that some operations of an executor would run, to run them as one."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from fedexec._tff import tff
from fedexec.executors.base import LayerValue
from fedexec.graphs.running.as_function import Signature
from fedexec.graphs.running.joined import Declined, JoinedGraph, Part, Run
from fedexec.graphs.running.loader import GraphLoader
from fedexec.graphs.speed.joining import INPUT, Wire
from fedexec.language import datasets, syntax, values


class _Unknown:
    """Stands for a tensor that each run has its own of."""

    def __init__(self, wire: Wire | None = None) -> None:
        self.wire = wire


class Recording:
    """Takes the place of running graphs.

    Attributes:
        parameters: A stand-in for a value of each of the types.
    """

    def __init__(self, executor: Any, loader: GraphLoader, types: Sequence[tff.Type]) -> None:
        if _has_functions(types):
            raise Declined
        self._executor, self._loader = executor, loader
        unknowns = (_Unknown() for _ in itertools.count())
        self.parameters = [LayerValue(executor, values.unflatten(unknowns, t), t) for t in types]
        self._parts: list[Part] = []
        # What the graphs take from outside: stand-ins, and tensors that are the same in every run.
        self._inputs: list[Any] = []

    def call(
        self, graph: syntax.Graph, inputs: Sequence[Any], signature: Callable[[], Signature]
    ) -> list[_Unknown]:
        loader = self._loader  # The part is kept, and must not hold on to this call's tensors.

        def draft() -> Any:
            return loader.draft(graph.serialized, signature())

        self._parts.append(Part(graph.digest, tuple(map(self._wire, inputs)), draft))
        count = len(datasets.leaf_types(graph.type_signature.result))
        return [_Unknown(Wire(len(self._parts) - 1, position)) for position in range(count)]

    def _wire(self, leaf: Any) -> Wire:
        if isinstance(leaf, _Unknown) and leaf.wire is not None:
            return leaf.wire
        self._inputs.append(leaf)
        return Wire(INPUT, len(self._inputs) - 1)

    def finish(self, results: Sequence[LayerValue]) -> Fused:
        if not self._parts or _has_functions([result.type_signature for result in results]):
            raise Declined
        made = [leaf for leaf in _leaves(results) if isinstance(leaf, _Unknown) and leaf.wire]
        graph = self._loader.join(self._parts, [leaf.wire for leaf in made if leaf.wire])
        return Fused(self._executor, graph, self.parameters, self._inputs, made, results)


class Fused:
    """The function from values for a recording's parameters to its results.

    Attributes:
        can_fold: Whether its graphs make every result, as `fold` needs.
    """

    def __init__(
        self,
        executor: Any,
        graph: JoinedGraph,
        parameters: Sequence[LayerValue],
        inputs: Sequence[Any],
        outputs: Sequence[_Unknown],
        results: Sequence[LayerValue],
    ) -> None:
        self._executor, self._graph = executor, graph
        self._parameters, self._inputs, self._outputs = _leaves(parameters), inputs, outputs
        self._contents = tuple(result.content for result in results)
        self._types = [result.type_signature for result in results]
        self.can_fold = len(outputs) == len(_leaves(results))
        first = {leaf: index for index, leaf in enumerate(self._parameters[: len(outputs)])}
        unknown = [(place, leaf) for place, leaf in enumerate(inputs) if type(leaf) is _Unknown]
        self._carried = [(place, first[leaf]) for place, leaf in unknown if leaf in first]

    def __call__(self, arguments: Sequence[LayerValue]) -> list[LayerValue]:
        """Raises `Declined`."""
        known = dict(zip(self._parameters, _leaves(arguments)))
        known.update(zip(self._outputs, self._graph.prepare(_filled(self._inputs, known))()))
        return self._results(known)

    def prepare(self, arguments: Sequence[LayerValue]) -> Run:
        return self._graph.prepare(
            _filled(self._inputs, dict(zip(self._parameters, _leaves(arguments))))
        )

    def fold(
        self, state: Sequence[LayerValue], runs: collections.deque[Run]
    ) -> tuple[list[LayerValue], Declined | None]:
        """Each run's results are the next one's first arguments. Returns the last results.

        The runs leave the queue as they succeed, up to one that is declined.
        """
        tensors, declined = _leaves(state), None
        try:
            while runs:
                for place, index in self._carried:
                    runs[0].inputs[place] = tensors[index]
                tensors = runs[0]()
                runs.popleft()
        except Declined as error:
            declined = error.with_traceback(None)  # Or a cycle would hold on to the tensors.
        return self._results(dict(zip(self._outputs, tensors))), declined

    def _results(self, known: dict[_Unknown, Any]) -> list[LayerValue]:
        pairs = zip(_filled(self._contents, known), self._types)
        return [LayerValue(self._executor, content, type_) for content, type_ in pairs]


def _has_functions(types: Sequence[tff.Type]) -> bool:
    return any(values.contains(type_, tff.FunctionType) for type_ in types)


def _leaves(held: Sequence[LayerValue]) -> list[Any]:
    return values.flatten(tuple([value.content for value in held]))


def _filled(contents: Sequence[Any], known: dict[_Unknown, Any]) -> tuple[Any, ...]:
    return tuple(
        [
            known[c] if type(c) is _Unknown else _filled(c, known) if type(c) is tuple else c
            for c in contents
        ]
    )
