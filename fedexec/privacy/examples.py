"""Runs a graph once for each person who was drawn, and adds up the clipped results."""

from __future__ import annotations

import contextlib
import hashlib
import math
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from absl import logging

from fedexec._tff import tf
from fedexec.data.convert.datasets import DatasetMaker
from fedexec.data.convert.examples import Values
from fedexec.data.request import Field
from fedexec.data.sound_rows import PeopleRows
from fedexec.display import printable
from fedexec.errors import FedexecError
from fedexec.executors.strategies.ordered_fold import OrderedFold
from fedexec.graphs.running.loader import GraphLoader
from fedexec.graphs.speed.scaled_products import OUT_OF_RANGE
from fedexec.privacy.fixed_point import FixedPoint
from fedexec.privacy.person_graph import PersonGraph, is_dense

_PEOPLE_AT_A_TIME = 64


class PersonRuns:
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
