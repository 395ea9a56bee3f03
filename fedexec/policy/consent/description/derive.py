"""Describes a plan that has not run, from the plan alone."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from fedexec._tff import tff
from fedexec.executors.strategies import plan
from fedexec.graphs.safety import check
from fedexec.language import datasets, syntax
from fedexec.policy.consent.description import VERSION
from fedexec.policy.consent.description.reads import reads_of
from fedexec.policy.consent.description.tensors import Tensors
from fedexec.policy.fingerprints import dataset_graphs
from fedexec.policy.outputs import How, Leaf, Leaving, Walker


def describe(roots: Sequence[plan.Node]) -> dict[str, Any]:
    """Returns plain JSON, for `text.render`. It runs nothing, and reads no data.

    Args:
        roots: As `Fingerprints.of` takes them: the result, and then what runs only to print.

    Returns:
        `reads`, as `reads_of` gives them. `leaves` and `inputs`: values with a `name`, a `dtype`
        and a `shape`, in which None stands for any size. `how` says what each of the former is, and
        `leaves` is None if they cannot be told. `facts` names what else was found.

    Raises:
        ComputationError: If a graph is damaged, or an input has millions of parts.
    """
    nodes = plan.pending(roots)
    given = [n for n in dict.fromkeys([*(s for n in nodes for s in n.inputs), *roots]) if n.done]
    inputs = [node for node in given if isinstance(node, plan.Source) and not node.functions]
    tensors = functools.cache(Tensors.of)
    functions = {function for node in given for function in node.functions}
    graphs = {part for f in functions for part in syntax.walk(f) if isinstance(part, syntax.Graph)}
    passed = {graph for node in inputs for graph in dataset_graphs(node)}
    everything = [*map(tensors, graphs), *(Tensors(check.parse(graph)) for graph in passed)]
    ops = {place.node.op for each in everything for place in each}
    leaving = Leaving(roots, tensors)
    facts = {
        "prints": not ops.isdisjoint(check.PRINT_OPS),
        "seeds": "StatelessRandomGetKeyCounter" in ops,
        "earlier stage": any(not isinstance(node, plan.Source) for node in given),
        "reads outside clients": leaving.reads_outside_clients,
    }
    return {
        "version": VERSION,
        "reads": reads_of(everything),
        "leaves": None if leaving.leaves is None else list(_leaves(leaving.leaves)),
        "inputs": [each for node in inputs for each in _inputs(node)],
        "facts": [name for name, holds in facts.items() if holds],
    }


def _leaves(leaves: Sequence[Leaf]) -> Iterator[dict[str, Any]]:
    for leaf in leaves:
        described = {**_value(leaf), "how": leaf.how.name.lower().replace("_", " ")}
        if leaf.privacy is not None and leaf.how is How.PRIVATE_SUM:
            described["privacy"] = dataclasses.asdict(leaf.privacy)
        if not (leaf.is_modulus and leaf.how is How.NO_DATA):
            yield described


def _inputs(source: plan.Node) -> Iterator[dict[str, Any]]:
    walker = Walker()
    for leaf in walker.leaves(walker.of_type(source.type, How.NO_DATA)):
        yield {**_value(leaf), "each_client": isinstance(source.type, tff.FederatedType)}


def _value(leaf: Leaf) -> dict[str, Any]:
    if not isinstance(leaf.type, tff.TensorType):
        return {"name": leaf.name, "dtype": "dataset", "shape": None}
    shape = leaf.type.shape
    return {
        "name": leaf.name,
        "dtype": datasets.tensor_dtype(leaf.type).name,
        "shape": None if shape is None else [None if n is None or n < 0 else int(n) for n in shape],
    }
