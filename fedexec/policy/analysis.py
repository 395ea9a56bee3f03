"""Tells a plan that is one statistic's sum, and reaches the data in no other way.

Only then does a site know what leaves: the sum of what its own code gave for each client.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from fedexec.executors.strategies import plan
from fedexec.executors.strategies.strategy import Stage
from fedexec.graphs import site_calls
from fedexec.graphs.nodes import GraphDef, all_nodes, producer
from fedexec.graphs.safety import check
from fedexec.language import syntax
from fedexec.policy.fingerprints import dataset_graphs
from fedexec.policy.graph_flow import lists_values
from fedexec.privacy.mechanism import private_sum
from fedexec.privacy.person_graph import STITCHES, person_graph
from fedexec.site_stats.request import STATISTIC_SERVICE, Request

NOT_PRIVATE = (
    "it reads the site's data, and only a private sum may. Pass privacy=fedexec.Privacy(...) to "
    "build_fed_avg, build_evaluation or Cohort.histogram"
)
_PLUMBING = ("Const", "EnsureShape", "Identity", "NoOp", "Placeholder")
_known: weakref.WeakKeyDictionary[syntax.Graph, Request | str | None] = weakref.WeakKeyDictionary()


def statistic_in(roots: Sequence[plan.Node]) -> Request | None:
    nodes = plan.pending(roots)
    sinks = [node for node in nodes if isinstance(node, plan.Sink)]
    calls = [node for node in nodes if node.per_client and isinstance(node, plan.Call)]
    if len(sinks) != 1 or type(sinks[0]) is not plan.Aggregate or calls != [sinks[0].inputs[0]]:
        return None
    if calls[0] in Stage(sinks).retained:  # Each client's answer could be fetched later.
        return None
    reader, accumulate = calls[0].inputs[0], sinks[0].inputs[2]
    request = _only_work(reader)
    if not isinstance(request, Request) or _only_work(accumulate) != "adds":
        return None
    uses = [*roots, *(source for node in nodes for source in node.inputs)]
    # What an earlier computation left behind may be anything.
    given = [node for node in uses if node.done]
    if any(type(node) is not plan.Source or dataset_graphs(node) for node in given):
        return None
    if sum(function.reads_site for node in given for function in node.functions) != 1:
        return None
    return None if lists_values(sinks[0]) else request


def _only_work(node: plan.Node) -> Request | str | None:
    """The request, if a graph only makes that site call; "adds", if it only adds."""
    if not isinstance(function := node.value, syntax.Graph):
        return None
    if function not in _known:
        _known[function] = _read(function)
    return _known[function]


def _read(function: syntax.Graph) -> Request | str | None:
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
    return Request.from_json(tensor.string_val[0])


def private_statistic_in(roots: Sequence[plan.Node]) -> Request | None:
    """The built-in statistic of which a plan is the private form, if it is one."""
    sinks = [node for node in plan.pending(roots) if isinstance(node, plan.Sink)]
    asked = private_sum(sinks[0]) if len(sinks) == 1 else None
    request = asked.graph.request if asked else None
    return request if isinstance(request, Request) else None


def reads_plainly(roots: Sequence[plan.Node]) -> bool:
    """Whether anything in a plan could read the site, other than a marked graph."""
    functions, datasets = _plain_parts(roots)
    return any(f.reads_site for f in functions) or any(map(check.reads_site, datasets))


def may_show_memory(roots: Sequence[plan.Node]) -> bool:
    """Whether a graph that is not marked could return what an earlier run left in memory."""
    functions, graphs = _plain_parts(roots)
    parts = {part for f in functions for part in syntax.walk(f) if isinstance(part, syntax.Graph)}
    graphs += [check.parse(part.serialized) for part in parts]
    return any(node.op in STITCHES for graph in graphs for node in all_nodes(graph))


def _plain_parts(roots: Sequence[plan.Node]) -> tuple[list[syntax.Function], list[GraphDef]]:
    """A plan's functions that are not marked graphs, and the datasets that it is given."""
    used = [*roots, *(source for node in plan.pending(roots) for source in node.inputs)]
    given = [node for node in used if type(node) is plan.Source and not node.functions]
    return (
        [function for node in used for function in node.functions if not person_graph(function)],
        [check.parse(graph) for node in given for graph in dataset_graphs(node)],
    )
