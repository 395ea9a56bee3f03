"""Finds the private sums in a plan, and whatever else in it reads the site."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fedexec._tff import tff
from fedexec.executors.strategies import plan
from fedexec.executors.strategies.strategy import Stage
from fedexec.graphs.nodes import GraphDef, all_nodes
from fedexec.graphs.safety import check
from fedexec.language import syntax, values
from fedexec.policy.fingerprints import dataset_graphs
from fedexec.privacy.isolation import STITCHES
from fedexec.privacy.person_graph import PersonGraph, not_private, person_graph
from fedexec.site_stats.request import Request

NOT_PRIVATE = (
    "it reads the site's data, and only a private sum may. Pass privacy=fedexec.Privacy(...) to "
    "build_fed_avg, build_evaluation or Cohort.histogram"
)
_MISPLACED = (
    "it must be mapped over broadcast values and the clients' IDs, and its result must go straight "
    "into one aggregate, in a stage that has no plain ones"
)


class PrivateSum(NamedTuple):
    sink: plan.Aggregate
    graph: PersonGraph
    shared: Sequence[plan.Node]
    ids: plan.Node

    def client_ids(self) -> list[str]:
        """Each once. The shared nodes must have been computed, as for `tensors`."""
        return sorted({member.item().decode(errors="replace") for member in self.ids.value})

    def tensors(self) -> list[Any]:
        return [leaf for node in self.shared for leaf in values.flatten(plan.value_of(node))]


def private_sum(sink: plan.Node) -> PrivateSum | None:
    """The private sum that a node is, if it is one."""
    if type(sink) is not plan.Aggregate:
        return None
    call = sink.inputs[0]
    if type(call) is not plan.Call or not call.per_client or len(call.inputs) != 2:
        return None
    function, argument = call.inputs
    if (graph := person_graph(function.value)) is None:
        return None
    if type(argument) is not plan.Pack or not argument.inputs:
        return None
    *shared, ids = argument.inputs
    if type(ids) is not plan.Scatter or not ids.inputs or ids.type != tff.TensorType(np.str_):
        return None
    kinds = (tff.SequenceType, tff.FunctionType)
    if any(node.per_client or values.contains(node.type, kinds) for node in shared):
        return None
    return PrivateSum(sink, graph, shared, ids.inputs[0])


def private_sums(stage: Stage) -> list[PrivateSum]:
    """None, or all of its sinks. Raises `ComputationError` for any other use of a marked graph."""
    functions = [f for step in stage.steps for node in step.inputs for f in node.functions]
    if not any(person_graph(part) for f in functions if f.reads_site for part in syntax.walk(f)):
        return []
    found = [each for each in map(private_sum, stage.sinks) if each is not None]
    if len(found) != len(stage.sinks) or stage.retained:
        raise not_private(_MISPLACED)
    return found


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
