"""What a program does, as a site works it out. `description_text` words it.

A description may claim more than a program does, and never less. It rests only on what the
program's fingerprint covers, so that it stays true of every call that an approval lets in.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fedexec._tff import tff
from fedexec.data import request as examples
from fedexec.errors import ArgumentError
from fedexec.executors.strategies import plan
from fedexec.graphs import nodes, site_calls
from fedexec.graphs.safety import check, files
from fedexec.language import datasets, syntax
from fedexec.language.delivery import DELIVERY_SERVICE, Delivery
from fedexec.policy.analysis import Analysis
from fedexec.policy.consent.scope import Scope
from fedexec.policy.consent.study import COHORT_VERSION, PROGRAM_VERSION
from fedexec.policy.graph_flow import BRANCHING, UNCHANGED
from fedexec.policy.outputs import How, Leaf, leaves_of
from fedexec.privacy.person_graph import PRIVATE_SERVICE
from fedexec.site_stats import request as summaries
from fedexec.site_stats import words

# For each service that reads columns: its kind of read, and which of its inputs is the client's ID.
_TABLES = {
    examples.DATASET_SERVICE: ("examples", 1),
    examples.METADATA_SERVICE: ("metadata", 1),
    summaries.STATISTIC_SERVICE: ("statistic", 2),
    summaries.FEATURES_SERVICE: ("features", 2),
}
_STATE = {"state.load/2": "state read", "state.round/2": "state read", "state.save/2": "state kept"}
_FILES = {"open": "file", "match": "file names"}
# Past this many steps a string counts as computed, so that the time stays linear.
_MOST_STEPS = 200
_SAME_STRINGS = UNCHANGED | {"Reshape", "Squeeze", "ExpandDims"}
_COLLECTING = frozenset({"Pack", "TensorDataset", "TensorSliceDataset"})
_OVER_ELEMENTS = frozenset(
    {
        *("MapDataset", "ParallelMapDatasetV2", "FlatMapDataset"),
        *("InterleaveDataset", "ParallelInterleaveDatasetV4"),
    }
)
# A function, or None for the graph itself, and the name of a node or an argument in it.
_Key = tuple[str | None, str]
# Stands for whichever table a request names that is made while the program runs.
_ANY = "any table"
_tables_known: weakref.WeakKeyDictionary[syntax.Function, set[str | None]]
_tables_known = weakref.WeakKeyDictionary()


def analyse(roots: Sequence[plan.Node], fingerprint: str, site: Collection[str | None]) -> Analysis:
    """Of a plan at a site with these tables. Raises `DataError` if it has to name one."""
    analysis = Analysis(roots, fingerprint)
    if not (names := set(filter(None, site))):
        return analysis
    asked = _tables_in(map(_Constants, analysis.datasets()))
    for function in {f for node in analysis.given for f in node.functions if f.reads_site}:
        if function not in _tables_known:
            _tables_known[function] = _tables_in(_graphs_in([function]))
        asked |= _tables_known[function]
    default = examples.table_meant(None, site) if None in asked or len(names) == 1 else None
    named = {name for name in asked - {_ANY} if name}
    analysis.at_site(named, names if asked & {None, _ANY} else set(), default)
    return analysis


def _tables_in(graphs: Iterable[_Constants]) -> set[str | None]:
    reads = [read for read in _reads(graphs) if "columns" in read and read["kind"] != "metadata"]
    return {_ANY if read["columns"] is None else read.get("table") for read in reads}


def _graphs_in(functions: Iterable[syntax.Function]) -> list[_Constants]:
    graphs = {part for f in functions for part in syntax.walk(f) if isinstance(part, syntax.Graph)}
    return [_Constants(check.parse(graph.serialized), graph.input_names) for graph in graphs]


def describe(analysis: Analysis) -> dict[str, Any]:
    """Returns plain JSON, for `description_text.render`.

    Returns:
        `reads`: each has a `kind`, and None for a `name` or `columns` that the program computes.
        Where tables have names, a read of columns has its `table`, or all possible `tables`.
        `leaves` and `inputs`: values with a `name`, a `dtype` and a `shape`, in which None stands
        for any size. `how` says what each of the former is, and `leaves` is None if they cannot be
        told. `facts` names what else was found.

    Raises:
        ComputationError: If a graph is damaged, or an input has millions of parts.
    """
    everything = _graphs_in({function for node in analysis.given for function in node.functions})
    everything += map(_Constants, analysis.datasets())
    ops = {place.node.op for each in everything for place in each}
    outputs = analysis.outputs()
    facts = {
        "prints": not ops.isdisjoint(check.PRINT_OPS),
        "seeds": "StatelessRandomGetKeyCounter" in ops,
        "earlier stage": any(not isinstance(node, plan.Source) for node in analysis.given),
        "reads outside clients": analysis.reads_outside_clients(),
        "lists values": outputs.lists_values,
    }
    return {
        "version": PROGRAM_VERSION,
        "reads": [_at_site(read, analysis) for read in _reads(everything)],
        "leaves": None if outputs.leaves is None else list(_leaves(outputs.leaves)),
        "inputs": [each for node in analysis.inputs() for each in _inputs(node)],
        "facts": [name for name, holds in facts.items() if holds],
    }


def _at_site(read: dict[str, Any], analysis: Analysis) -> dict[str, Any]:
    if not analysis.tables or "columns" not in read or read["kind"] == "metadata":
        return read
    if read["columns"] is None:
        return {**read, "tables": analysis.tables}
    return {"table": analysis.default_table, **read}


def describe_cohort(scope: Scope, question: summaries.Request | None = None) -> dict[str, Any]:
    """Returns plain JSON, for `cohort_text.render`. With a `question`, only that is asked."""
    return {
        "version": COHORT_VERSION,
        **_table_of(scope),
        "columns": scope.columns,
        "where": None if scope.where is None else words.expression(scope.where, scope.columns),
        "statistics": scope.statistics,
        "question": question and words.question(question),
    }


def _table_of(asked: Scope | examples.Request | summaries.Request) -> dict[str, str]:
    return {} if asked.table is None else {"table": asked.table}


def _leaves(leaves: Sequence[Leaf]) -> Iterator[dict[str, Any]]:
    for leaf in leaves:
        described = {**_value(leaf), "how": leaf.how.name.lower().replace("_", " ")}
        if leaf.privacy is not None and leaf.how is How.PRIVATE_SUM:
            described["privacy"] = dataclasses.asdict(leaf.privacy)
        if not (leaf.is_modulus and leaf.how is How.NO_DATA):
            yield described


def _inputs(source: plan.Node) -> Iterator[dict[str, Any]]:
    for leaf in leaves_of(source.type):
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


def _reads(graphs: Iterable[_Constants]) -> list[dict[str, Any]]:
    # By identity: hashing a long constant again for each of its users would take quadratic time.
    asked: dict[str, dict[int, tuple[bytes | None, ...]]] = collections.defaultdict(dict)
    for graph in graphs:
        for place in graph:
            for kind, constants in _asked_at(place, graph):
                asked[kind][id(constants)] = constants
    found = (
        _read(kind, text)
        for kind, constants in asked.items()
        for text in set().union(*constants.values())
    )
    distinct = {json.dumps(read): read for read in found}
    return [distinct[key] for key in sorted(distinct)]


def _asked_at(place: _Place, graph: _Constants) -> Iterator[tuple[str, tuple[bytes | None, ...]]]:
    def given(kind: str, position: int) -> Iterator[tuple[str, tuple[bytes | None, ...]]]:
        constants, computed = graph.reaching(place, position)
        yield from ((kind, strings) for strings in constants)
        if computed and kind != "named client":
            yield kind, (None,)

    if place.node.op in files.READS:
        position, guard = files.READS[place.node.op]
        yield from given(_FILES[guard], position)
    if (service := site_calls.service_of(place.node)) is None or service == PRIVATE_SERVICE:
        return
    if service in _TABLES:
        yield from given(_TABLES[service][0], 0)
        yield from given("named client", _TABLES[service][1])
    elif service == "sql/1":
        yield from given("file", 0)
    elif service in _STATE:
        yield from given(_STATE[service], 0)
        yield from given("named client", 1)
    elif service == DELIVERY_SERVICE:
        yield from given("model kept", 0)
        yield from given("named client", 1)
    else:
        yield "unknown", (service.encode(),)


def _read(kind: str, text: bytes | None) -> dict[str, Any]:
    if kind == "model kept":
        with contextlib.suppress(ArgumentError):
            return {"kind": kind, **vars(Delivery.from_json(text or b""))}
        text = None
    if not any(kind == table for table, _ in _TABLES.values()):
        name = None if text is None else text.decode(errors="backslashreplace")
        return {"kind": kind, "name": name}
    try:
        if text is not None and kind in ("examples", "metadata"):
            return {"kind": kind, **_of_examples(examples.Request.from_json(text))}
        if text is not None:
            return {"kind": kind, **_of_statistic(summaries.Request.from_json(text), kind)}
    except ArgumentError:  # A later worker may understand it.
        pass
    return {"kind": kind, "columns": None}


def _of_examples(request: examples.Request) -> dict[str, Any]:
    return {
        **_table_of(request),
        "columns": sorted({column for field in request.stored_fields for column in field.columns}),
        "split": request.split,
        "holdout": request.holdout,
    }


def _of_statistic(request: summaries.Request, kind: str) -> dict[str, Any]:
    kinds, where = request.columns, request.where
    read = {
        **_table_of(request),
        "columns": sorted(kinds),
        "split": "test" if request.holdout is not None and request.held_out else "train",
        "holdout": request.holdout,
        "where": None if where is None else words.expression(where, kinds),
        "statistic": request.statistic,
        "step": request.step,
    }
    if kind == "statistic":
        return {**read, "question": words.question(request)}
    label = None if request.outcome is None else words.expression(request.outcome, kinds)
    inputs = [words.expression(factor.value, kinds) for factor in request.factors]
    return {**read, "holdout": request.holdout and "any", "inputs": inputs, "label": label}


class _Place(NamedTuple):
    """A node, with its inputs that are data, and its function or None for the graph itself."""

    function: str | None
    node: nodes.NodeDef
    inputs: list[str]


class _Constants:
    """Follows strings back to the constants that they came from, through a graph's functions.

    `fed` names the tensors that the graph's argument replaces.
    """

    def __init__(self, graph: nodes.GraphDef, fed: Sequence[str] = ()) -> None:
        self._library = nodes.functions_by_name(graph)
        self._arguments: dict[_Key, int] = {(None, nodes.producer(t)): i for i, t in enumerate(fed)}
        self._places: dict[_Key, _Place] = {}
        self._callers: dict[str, list[_Place]] = collections.defaultdict(list)
        self._strings: dict[_Key, tuple[bytes, ...] | None] = {}
        self._add(None, graph.node)
        for name, function in self._library.items():
            self._add(name, function.node_def)
            for index, argument in enumerate(function.signature.input_arg):
                self._arguments[name, argument.name] = index

    def _add(self, function: str | None, body: Sequence[nodes.NodeDef]) -> None:
        for node in body:
            place = _Place(function, node, [tensor for tensor in node.input if tensor[:1] != "^"])
            self._places[function, node.name] = place
            for callee in self._library.keys() & nodes.callees(node):
                self._callers[callee].append(place)

    def __iter__(self) -> Iterator[_Place]:
        return iter(self._places.values())

    def reaching(self, place: _Place, position: int) -> tuple[list[tuple[bytes, ...]], bool]:
        """The constant strings that can reach one of a node's inputs, and whether others can."""
        found, computed, steps = [], False, 0
        pending = [(place, position)]
        while pending:
            user, position = pending.pop()
            if not 0 <= position < len(user.inputs):
                computed = True
                continue
            key = user.function, nodes.producer(user.inputs[position])
            source = self._places.get(key)
            if key in self._arguments and user.function is not None:
                callers = self._callers[user.function]
                count = len(self._library[user.function].signature.input_arg)
                index = self._arguments[key]
                more = [(c, self._passed_at(c, index, count)) for c in callers[: _MOST_STEPS + 1]]
            elif source is None or key in self._arguments:
                more, computed = [], True
            elif source.node.op in _SAME_STRINGS:
                more = [(source, 0)]
            elif source.node.op in _COLLECTING:
                more = [(source, i) for i in range(len(source.inputs))[: _MOST_STEPS + 1]]
            elif (strings := self._constant(key)) is not None:
                more = []
                found.append(strings)
            else:
                more, computed = [], True
            if (steps := steps + len(more)) > _MOST_STEPS:
                return [], True
            pending += more
        return found, computed

    def _constant(self, key: _Key) -> tuple[bytes, ...] | None:
        if key not in self._strings:
            node = self._places[key].node
            self._strings[key] = None
            if node.op == "Const" and "value" in node.attr:
                tensor = node.attr["value"].tensor
                if tensor.string_val and not tensor.tensor_content:
                    self._strings[key] = tuple(tensor.string_val)
        return self._strings[key]

    def _passed_at(self, caller: _Place, index: int, count: int) -> int:
        """Which of a node's inputs becomes an argument of its function, or -1."""
        node = caller.node
        if node.op in self._library or node.op in nodes.CALL_OPS:
            return index
        if node.op in BRANCHING:
            return index + 1
        if node.op in _OVER_ELEMENTS and "Targuments" in node.attr:
            parts = count - len(node.attr["Targuments"].list.type)
            return 1 + index - parts if index >= parts else 0 if parts == 1 else -1
        return -1
