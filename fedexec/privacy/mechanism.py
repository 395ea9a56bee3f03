"""Private sums at one site, from finding them in a plan to the noised total."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from absl import logging

from fedexec._tff import tf, tff
from fedexec.concurrency.cancellation import Cancelled
from fedexec.data.bad_rows import BadRows
from fedexec.data.convert.examples import DatasetMaker, Values
from fedexec.data.readable_rows import PeopleRows
from fedexec.data.request import Field, Request
from fedexec.data.site import Site
from fedexec.display import printable
from fedexec.executors.strategies import plan
from fedexec.executors.strategies.ordered_fold import OrderedFold
from fedexec.executors.strategies.strategy import Stage
from fedexec.graphs.running.loader import GraphLoader
from fedexec.graphs.speed.scaled_products import OUT_OF_RANGE
from fedexec.language import datasets, syntax, values
from fedexec.privacy.noise import FixedPoint, Sample
from fedexec.privacy.person_graph import PersonGraph, not_private, person_graph, tokens
from fedexec.privacy.person_loop import PersonLoop
from fedexec.site_stats import columns
from fedexec.site_stats import request as statistics
from fedexec.site_stats.rows import check_rising, select

_MISPLACED = (
    "it must be mapped over broadcast values and the clients' IDs, and its result must go straight "
    "into one aggregate, in a stage that has no plain ones"
)
# Is given each client's people, before any work on them. It raises to stop the sum.
Permit = Callable[[list[np.ndarray]], None]
# The flat parts of one person's result, or why there is none.
_Result = Sequence[np.ndarray] | str
_PEOPLE_AT_A_TIME = 128
# The numbers in their results. A person whose result is larger is taken alone.
_NUMBERS_AT_A_TIME = 2**20


class PrivateSum(NamedTuple):
    sink: plan.Aggregate
    graph: PersonGraph
    shared: Sequence[plan.Node]
    ids: plan.Node

    def client_ids(self) -> list[str]:
        """Each once. The shared nodes must have been computed, as for `tensors`."""
        return sorted({member.item().decode(errors="replace") for member in self.ids.value})

    def is_statistic(self) -> bool:
        return not isinstance(self.graph.request, Request)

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


class Mechanism:
    """Once `permit` has returned, nothing about the rows can make a sum fail."""

    def __init__(self, site: Site, loader: GraphLoader, device: str | None, cores: int) -> None:
        self._site, self._loader, self._device, self._cores = site, loader, device, cores

    def holds_out_by_position(self, asked: PrivateSum) -> bool:
        request = asked.graph.request
        by_place = isinstance(request, Request) and request.holdout and not request.holdout_by
        return bool(by_place) and not self._site.names_people()

    async def run(self, asked: PrivateSum, permit: Permit) -> Any:
        """Returns a value of the type of one person's result."""
        graph, request = asked.graph, asked.graph.request
        fixed = FixedPoint(graph.privacy)
        if isinstance(request, Request):
            types = [leaf for node in asked.shared for leaf in datasets.leaf_types(node.type)]
            shared = list(map(tf.constant, asked.tensors(), map(datasets.tensor_dtype, types)))
            maker = self._site.dataset_maker(request)
            runs = _PersonRuns(graph, self._loader, request.fields, maker, shared, self._device)
            read = functools.partial(self._site.readable_examples, request=request)
            parts = _draw(asked, read, permit)
            total = await runs.total(PeopleRows.join(request.fields, parts), self._cores)
        else:
            edges = _checked_edges(graph, request, asked.tensors())

            def bins(client_id: str) -> PeopleRows:
                table = self._site.readable_table(client_id, request.columns, request.table)
                return _binned(table, request, edges, client_id)

            rows = _joined_bins(_draw(asked, bins, permit))
            total = _histogram_total(rows, request.length, fixed)
        return _as_result(fixed.noised(total), asked)


def _draw(asked: PrivateSum, read: Callable[[str], PeopleRows], permit: Permit) -> list[PeopleRows]:
    """Each client's rows of the people who are drawn."""
    sample, people, drawn = Sample(asked.graph.privacy.sampling_rate), [], []
    for client_id in asked.client_ids():
        rows = read(client_id)
        people.append(rows.people)
        drawn.append(rows.keep(sample.has(rows.people)))
    permit(people)
    return drawn


def _as_result(flat: np.ndarray, asked: PrivateSum) -> Any:
    shapes, type_ = asked.graph.shapes, asked.sink.inputs[0].type
    parts = np.split(flat, np.cumsum(list(map(math.prod, shapes)))[:-1])
    leaves = zip(parts, shapes, datasets.leaf_types(type_))
    return values.unflatten((p.reshape(shape).astype(t.dtype) for p, shape, t in leaves), type_)


class _PersonRuns:
    """Runs the graph for each person, and adds up what each may give."""

    def __init__(
        self,
        graph: PersonGraph,
        loader: GraphLoader,
        fields: Sequence[Field],
        maker: DatasetMaker,
        shared: Sequence[tf.Tensor],
        device: str | None,
    ) -> None:
        key = hashlib.sha256(graph.serialized + repr(graph.signature).encode()).digest()
        self._loaded = loader.cached(key) or loader.load(key, graph.serialized, graph.signature)
        draft = functools.partial(loader.draft, graph.serialized, graph.signature)
        self._loop: PersonLoop = loader.kept(
            (key, graph.request.to_json(), *graph.shapes),
            functools.partial(PersonLoop, graph, fields, draft),
        )
        self._shapes, self._maker, self._shared, self._device = graph.shapes, maker, shared, device
        self._size = sum(map(math.prod, graph.shapes))
        self._fixed = FixedPoint(graph.privacy)

    async def total(self, rows: PeopleRows, cores: int) -> np.ndarray:
        _, person, counts = np.unique(rows.people, return_inverse=True, return_counts=True)
        # Those who have one row come first, since they share calls only with each other.
        order = np.lexsort((person, counts[person] > 1))
        bounds = np.append(np.flatnonzero(np.diff(person[order], prepend=-1)), len(order))
        at_a_time = min(_PEOPLE_AT_A_TIME, max(1, _NUMBERS_AT_A_TIME // max(1, self._size)))
        takers = list(map(_taker, rows.fields))
        total, failed, first = np.zeros(self._size, np.int64), 0, ""

        async def produce(index: int) -> tuple[np.ndarray, list[str]]:
            own = bounds[index * at_a_time :][: at_a_time + 1]
            examples = [take(order[own[0] : own[-1]]) for take in takers]
            with tf.device(self._device) if self._device else contextlib.nullcontext():
                return self._added(self._results(examples, own - own[0]))

        async def consume(_: int, made: tuple[np.ndarray, list[str]]) -> None:
            nonlocal failed, first
            part, reasons = made
            np.add(total, part, out=total)
            failed, first = failed + len(reasons), first or "".join(reasons[:1])

        count = math.ceil(len(counts) / at_a_time)
        await OrderedFold(count, produce, consume).run(min(cores, count), 1, may_block=True)
        if failed:
            logging.warning(
                "In a private sum, %d of %d people count as zero. The first: %s",
                *(failed, len(counts), printable(first)),
            )
        return total

    def _added(self, results: Iterator[_Result]) -> tuple[np.ndarray, list[str]]:
        """The sum in steps, and why anyone was left out of it."""
        total, reasons = np.zeros(self._size, np.int64), []
        for result in results:
            if isinstance(result, str):
                reasons.append(result[:500])
            elif (steps := self._fixed.clipped(np.concatenate(result, dtype=np.float64))) is None:
                reasons.append("A result is NaN or infinite.")
            else:
                total += steps
        return total, reasons

    def _results(self, examples: Sequence[Values], bounds: np.ndarray) -> Iterator[_Result]:
        takers = list(map(_taker, examples))
        together = self._loop.run(self._shared, examples, bounds)
        for result, (start, stop) in zip(together, itertools.pairwise(bounds), strict=True):
            yield result or self._alone([take(np.arange(start, stop)) for take in takers])

    def _alone(self, examples: Sequence[Values]) -> _Result:
        try:
            inputs = [*self._shared, tf.constant(*tokens(1)), self._maker.in_memory(examples)]
            arrays = [np.asarray(result.numpy()) for result in self._run(inputs)]
        except Cancelled:
            raise
        except Exception as error:  # Not only TensorFlow's own: its message may not be UTF-8.
            return str(error)
        if [array.shape for array in arrays] != self._shapes:
            return "A result has the wrong shape."
        return [array.ravel() for array in arrays]

    def _run(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        try:
            return self._loaded._run(inputs)  # A call would load the graph again for each failure.
        except tf.errors.OpError as error:
            if OUT_OF_RANGE not in error.message:
                raise
        return self._loaded(inputs)


def _taker(values: Values) -> Callable[[np.ndarray], Values]:
    """Copies some rows of a field, at a cost that does not depend on the others."""
    if (shapes := values.shapes) is None:
        return lambda rows: Values(values.data[rows])
    bounds = np.append(0, shapes.prod(axis=1).cumsum())
    return lambda rows: Values(
        np.concatenate([values.data[bounds[row] : bounds[row + 1]] for row in rows]), shapes[rows]
    )


def _checked_edges(
    graph: PersonGraph, request: statistics.Request, given: Sequence[Any]
) -> np.ndarray:
    is_histogram = request.step == "bins" and request.holdout is None
    shapes = [np.shape(each) for each in given]
    if not is_histogram or (shapes, graph.shapes) != ([(request.length + 1,)], [(request.length,)]):
        raise not_private("of the statistics, only Cohort.histogram can")
    edges = np.asarray(given[0], np.float64)
    check_rising(edges)
    return edges


def _binned(
    table: pd.DataFrame, request: statistics.Request, edges: np.ndarray, client_id: str
) -> PeopleRows:
    """The bin of each row that has one."""

    def attempt(positions: np.ndarray) -> PeopleRows:
        rows = select(_rows_of(table, positions), request).rows
        with np.errstate(all="ignore"):
            numbers = columns.bin_numbers(rows.factors[0], edges)
        return PeopleRows([Values(numbers)], rows.people).keep(numbers >= 0)

    bad_rows = BadRows()
    parts = list(bad_rows.around(len(table), attempt))
    bad_rows.log(f"client {client_id!r}")
    return _joined_bins(parts)


def _rows_of(table: pd.DataFrame, positions: np.ndarray) -> pd.DataFrame:
    """With only their own levels, or each part would cost as much as the whole."""
    if len(positions) == len(table):
        return table
    part = table.iloc[positions]
    levels = part.select_dtypes("category").columns
    return part.astype(dict.fromkeys(levels, object)).astype(dict.fromkeys(levels, "category"))


def _joined_bins(parts: Sequence[PeopleRows]) -> PeopleRows:
    numbers = np.concatenate([np.empty(0, np.int64), *(part.fields[0].data for part in parts)])
    return PeopleRows([Values(numbers)], PeopleRows.everyone(parts))


def _histogram_total(rows: PeopleRows, length: int, fixed: FixedPoint) -> np.ndarray:
    people = np.unique(rows.people, return_inverse=True)[1]
    pairs, counts = np.unique(people * length + rows.fields[0].data, return_counts=True)
    owners, bins = np.divmod(pairs, length)
    norms = np.sqrt(np.bincount(owners, counts.astype(np.float64) ** 2))
    steps = np.zeros(length, np.int64)
    np.add.at(steps, bins, fixed.scaled(counts, norms[owners]))
    return steps
