"""Private sums at one site, from finding them in a plan to the noised total."""

from __future__ import annotations

import contextlib
import hashlib
import math
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from absl import logging

from fedexec._tff import tf, tff
from fedexec.data.bad_rows import BadRows
from fedexec.data.convert.examples import DatasetMaker, Values
from fedexec.data.readable_rows import PeopleRows
from fedexec.data.request import Field, Request
from fedexec.data.site import Site
from fedexec.display import printable
from fedexec.errors import FedexecError
from fedexec.executors.strategies import plan
from fedexec.executors.strategies.ordered_fold import OrderedFold
from fedexec.executors.strategies.strategy import Stage
from fedexec.graphs.running.loader import GraphLoader
from fedexec.graphs.speed.scaled_products import OUT_OF_RANGE
from fedexec.language import datasets, syntax, values
from fedexec.privacy.noise import FixedPoint, Sample
from fedexec.privacy.person_graph import PersonGraph, is_dense, not_private, person_graph
from fedexec.site_stats import columns
from fedexec.site_stats import request as statistics
from fedexec.site_stats.rows import check_rising, select

_MISPLACED = (
    "it must be mapped over broadcast values and the clients' IDs, and its result must go straight "
    "into one aggregate, in a stage that has no plain ones"
)
# Is given each client's people, before any work on them. It raises to stop the sum.
Permit = Callable[[list[np.ndarray]], None]
_PEOPLE_AT_A_TIME = 64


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
            parts = _draw(
                asked, lambda client: self._site.readable_examples(client, request), permit
            )
            total = await runs.total(PeopleRows.join(request.fields, parts), self._cores)
        else:
            edges = _checked_edges(graph, request, asked.tensors())

            def read(client_id: str) -> PeopleRows:
                table = self._site.readable_table(client_id, request.columns)
                return _binned(table, request, edges, client_id)

            rows = _joined_bins(_draw(asked, read, permit))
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
    """Each person gets a call of their own: runs that share one also share its failure."""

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
        self._shapes, self._maker, self._shared, self._device = graph.shapes, maker, shared, device
        self._size = sum(map(math.prod, graph.shapes))
        self._dtypes = [tf.as_dtype(field.dtype) for field in fields] if is_dense(fields) else None
        self._fixed = FixedPoint(graph.privacy)
        self._failures: list[str] = []

    async def total(self, rows: PeopleRows, cores: int) -> np.ndarray:
        order = np.argsort(rows.people, kind="stable")
        starts = np.unique(rows.people[order], return_index=True)[1]
        own_rows = np.split(order, starts[1:]) if len(order) else []
        takers = list(map(_taker, rows.fields))
        total = np.zeros(self._size, np.int64)

        async def produce(index: int) -> np.ndarray:
            part = np.zeros(self._size, np.int64)
            with tf.device(self._device) if self._device else contextlib.nullcontext():
                for own in own_rows[index * _PEOPLE_AT_A_TIME : (index + 1) * _PEOPLE_AT_A_TIME]:
                    if (steps := self._clipped([take(own) for take in takers])) is not None:
                        part += steps
            return part

        async def consume(_: int, part: np.ndarray) -> None:
            np.add(total, part, out=total)

        count = math.ceil(len(own_rows) / _PEOPLE_AT_A_TIME)
        await OrderedFold(count, produce, consume).run(min(cores, count), 1, may_block=True)
        if self._failures:
            logging.warning(
                "In a private sum, %d of %d people count as zero. The first: %s",
                *(len(self._failures), len(own_rows), printable(self._failures[0])),
            )
        return total

    def _clipped(self, examples: Sequence[Values]) -> np.ndarray | None:
        # In place of the client's ID, so that what is seeded by that differs between people.
        token = tf.constant(secrets.token_bytes(8).hex())
        if self._dtypes is None:
            own = [self._maker.in_memory(examples)]
        else:
            own = [tf.constant(values.data, dtype) for values, dtype in zip(examples, self._dtypes)]
        try:
            results = self._run([*self._shared, token, *own])
        except (tf.errors.OpError, FedexecError) as error:
            return self._fail(str(error))
        arrays = [np.asarray(result.numpy()) for result in results]
        if [array.shape for array in arrays] != self._shapes:
            return self._fail("A result has the wrong shape.")
        steps = self._fixed.clipped(np.concatenate([a.ravel() for a in arrays], dtype=np.float64))
        return self._fail("A result is NaN or infinite.") if steps is None else steps

    def _run(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        try:
            return self._loaded._run(inputs)  # A call would load the graph again for each failure.
        except tf.errors.OpError as error:
            if OUT_OF_RANGE not in error.message:
                raise
        return self._loaded(inputs)

    def _fail(self, reason: str) -> Any:
        self._failures.append(reason[:500])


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
