"""Finds what a plan would do, from the plan alone. It runs nothing, and reads no data.

The guard enforces the rules by these findings, and a study's description tells them to the
operator, so the two cannot disagree.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedexec.cache import Cache
from fedexec.executors.strategies import plan, secure_sums
from fedexec.executors.strategies.strategy import Stage
from fedexec.graphs import site_calls
from fedexec.graphs.nodes import GraphDef, all_nodes, producer
from fedexec.graphs.safety import check
from fedexec.language import syntax, values
from fedexec.policy.fingerprints import dataset_graphs, digest, with_tables
from fedexec.policy.outputs import Outputs, is_reading_dataset, outputs_of
from fedexec.privacy.mechanism import private_sum
from fedexec.privacy.person_graph import STITCHES, person_graph
from fedexec.site_stats.request import STATISTIC_SERVICE, Request

_PLUMBING = ("Const", "EnsureShape", "Identity", "NoOp", "Placeholder")
_known: weakref.WeakKeyDictionary[syntax.Graph, _Asks | str | None] = weakref.WeakKeyDictionary()
_outputs: Cache[Outputs] = Cache(256)


class _Asks(NamedTuple):
    """`position` says which of the graph's arguments are the step's numbers, if one is."""

    request: Request
    position: int | None


class Analysis:
    """Of a plan that has not run. Let go of it before the plan runs, since it holds every node.

    Args:
        roots: As `Fingerprints.of` takes them: the result, and then what runs only to print.

    Attributes:
        given: The nodes that are there already: arguments, functions and earlier stages' values.
        tables: The names of those that it may read, once `at_site` has said.
        default_table: The name of the site's only table, if it has one.
        as_asked: The fingerprint that it came with, if `at_site` has changed that.
    """

    def __init__(self, roots: Sequence[plan.Node], fingerprint: str) -> None:
        self.fingerprint, self._roots, self._nodes = fingerprint, roots, plan.pending(roots)
        self._uses = [*(source for node in self._nodes for source in node.inputs), *roots]
        self._sinks = [node for node in self._nodes if isinstance(node, plan.Sink)]
        self.given = [node for node in dict.fromkeys(self._uses) if node.done]
        self.tables: list[str] = []
        self.default_table: str | None = None
        self.as_asked: str | None = None

    def at_site(self, named: set[str], filled_in: set[str], default: str | None) -> None:
        """Notes the tables that it names, and those that it can read without naming them.

        The latter become part of its fingerprint, so that an approval opens no others later.
        """
        self.tables, self.default_table = sorted(named | filled_in), default
        if filled_in:
            self.as_asked = self.fingerprint
            self.fingerprint = with_tables(self.fingerprint, sorted(filled_in))

    def outputs(self) -> Outputs:
        # A fingerprint knows an earlier stage's value by its origin, and not by its type.
        key = (self.fingerprint, *(n.type for n in self.given if type(n) is not plan.Source))
        return _outputs.get(key) or _outputs.put(key, outputs_of(self._roots))

    def gathers(self) -> bool:
        """Whether a value for each client leaves the clients."""
        return any(isinstance(sink, plan.Gather) for sink in self._sinks)

    def aggregates(self) -> bool:
        return any(isinstance(sink, plan.Aggregate) for sink in self._sinks)

    def reads_outside_clients(self) -> bool:
        """Whether the site may be read in work that is no single client's."""
        # A function that is only passed along counts where it is called.
        shared = [node for node in self._nodes if not node.per_client and not node.functions]
        return _calls_reader(shared) or any(map(is_reading_dataset, self.given))

    def reads_plainly(self) -> bool:
        """Whether anything could read the site, other than a private sum."""
        functions = self._plain_functions()
        return any(f.reads_data for f in functions) or any(map(is_reading_dataset, self.given))

    def may_show_memory(self) -> bool:
        """Whether a graph that is not marked could return what an earlier run left in memory."""
        parts = {part for function in self._plain_functions() for part in syntax.walk(function)}
        graphs = [check.parse(part.serialized) for part in parts if isinstance(part, syntax.Graph)]
        graphs += self.datasets()
        return any(node.op in STITCHES for graph in graphs for node in all_nodes(graph))

    def only_offers_keys(self) -> bool:
        def offers(node: plan.Node) -> bool:
            function = node.inputs[0].value if type(node) is plan.Call else None
            is_offer = isinstance(function, syntax.Intrinsic) and function.uri == secure_sums.OFFER
            return is_offer and len(node.inputs) == 1 and not node.per_client

        packs = [node for node in self._nodes if isinstance(node, plan.Pack)]
        others = [node for node in self._nodes if not isinstance(node, plan.Pack)]
        parts = [*self._roots, *(part for pack in packs for part in pack.inputs)]
        return bool(others) and all(map(offers, others)) and not any(part.done for part in parts)

    def inputs(self) -> list[plan.Source]:
        """The values that the coordinator has given."""
        return [node for node in self.given if type(node) is plan.Source and not node.functions]

    def datasets(self) -> list[GraphDef]:
        """Those among the inputs. Each is a graph that the worker would run."""
        graphs = {graph for node in self.inputs() for graph in dataset_graphs(node)}
        return list(map(check.parse, graphs))

    @functools.cached_property
    def private_statistic(self) -> Request | None:
        """The built-in statistic of which it is the private form, if it is one."""
        asked = private_sum(self._sinks[0]) if len(self._sinks) == 1 else None
        request = asked.graph.request if asked else None
        if not isinstance(request, Request) or self.reads_plainly():
            return None
        return self._in_table(request) if self._stands_alone() else None

    @functools.cached_property
    def statistic(self) -> Request | None:
        """The step of a built-in statistic that it is, if it is one.

        It must be one statistic's sum, and reach the data in no other way. Only then does a site
        know what leaves: the sum of what its own code gave for each client.
        """
        sinks = self._sinks
        calls = [node for node in self._nodes if node.per_client and isinstance(node, plan.Call)]
        if len(sinks) != 1 or type(sinks[0]) is not plan.Aggregate or calls != [sinks[0].inputs[0]]:
            return None
        if calls[0] in Stage(sinks).retained:  # Each client's answer could be fetched later.
            return None
        reader, accumulate = calls[0].inputs[0], sinks[0].inputs[2]
        asks = _only_work(reader)
        if not isinstance(asks, _Asks) or _only_work(accumulate) != "adds":
            return None
        if not self._stands_alone():
            return None
        if sum(f.reads_site for node in self._uses if node.done for f in node.functions) != 1:
            return None
        outputs = self.outputs()
        is_plain_sum = outputs.leaves is not None and not outputs.lists_values
        return self._in_table(asks.request) if is_plain_sum else None

    def _in_table(self, request: Request) -> Request:
        return request.in_table(request.table or self.default_table)

    def step(self) -> str:
        """Tells a statistic's step from another with other numbers, whichever its clients are."""
        found: list[bytes] = []
        for node in self.inputs():
            is_own = values.is_per_client(node.type)  # Then each client's begin with its place.
            given = tuple(node.value) if is_own else node.value
            leaves = [np.ravel(leaf)[int(is_own) :] for leaf in values.flatten(given)]
            found += dict.fromkeys(x.tobytes() for x in leaves if x.dtype == np.float64)
        return digest(self.fingerprint, found)

    def bin_edges(self) -> list[float] | None:
        """Those of a histogram, unless the plan computes them."""
        request = self.statistic or self.private_statistic
        if request is None or request.step != "bins":
            return None
        reader, *arguments = self._sinks[0].inputs[0].inputs
        asks = _only_work(reader)
        position = asks.position if isinstance(asks, _Asks) else 0  # A private sum's come first.
        parts = arguments[0].inputs if arguments and type(arguments[0]) is plan.Pack else ()
        if position is None or len(parts) != 2:
            return None
        is_own = type(parts[position]) is plan.Scatter and request.clients > 1
        source = parts[position].inputs[0] if is_own else parts[position]
        if type(source) is not plan.Source:
            return None
        edges = source.value
        if is_own and len(edges):  # Each client has its place, a 0, and then the same edges.
            own = {np.ravel(each)[1:].tobytes() for each in edges}
            edges = np.ravel(edges[0])[2:]
            if own != {np.append(0.0, edges).tobytes()}:
                return None
        is_list = isinstance(edges, np.ndarray) and edges.shape == (request.length + 1,)
        return edges.tolist() if is_list and edges.dtype == np.float64 else None

    def _stands_alone(self) -> bool:
        """What an earlier computation left behind may be anything."""
        return all(type(node) is plan.Source and not dataset_graphs(node) for node in self.given)

    def _plain_functions(self) -> list[syntax.Function]:
        return [f for node in self._uses for f in node.functions if not person_graph(f)]


def reads_site(stage: Stage) -> bool:
    """Whether the clients' work in it may read. Ask before it runs."""
    inputs = [source for step in stage.steps for source in step.inputs]
    sources = [*inputs, *(source for node in plan.pending(inputs) for source in node.inputs)]
    return _calls_reader(stage.steps) or any(map(is_reading_dataset, sources))


def _calls_reader(nodes: Sequence[plan.Node]) -> bool:
    return any(f.reads_data for node in nodes for source in node.inputs for f in source.functions)


def _only_work(node: plan.Node) -> _Asks | str | None:
    """The request, if a graph only makes that site call; "adds", if it only adds."""
    if not isinstance(function := node.value, syntax.Graph):
        return None
    if function not in _known:
        _known[function] = _read(function)
    return _known[function]


def _read(function: syntax.Graph) -> _Asks | str | None:
    graph = check.parse(function.serialized)
    work = [node for node in graph.node if node.op not in _PLUMBING]
    if len(work) != 1 or graph.library.function:
        return None
    if work[0].op in ("Add", "AddV2"):
        return "adds"
    if site_calls.service_of(work[0]) != STATISTIC_SERVICE or not work[0].input:
        return None
    name = producer(work[0].input[0])
    named = [node for node in graph.node if node.name == name]
    # A constant that the graph's argument replaces is none.
    if name in map(producer, function.input_names) or [n.op for n in named] != ["Const"]:
        return None
    tensor = named[0].attr["value"].tensor
    if len(tensor.string_val) != 1 or tensor.tensor_content:
        return None
    given = list(map(producer, function.input_names))
    numbers = [producer(each) for each in work[0].input[1:2]]
    position = given.index(numbers[0]) if len(given) == 2 and {*numbers} & {*given} else None
    return _Asks(Request.from_json(tensor.string_val[0]), position)
