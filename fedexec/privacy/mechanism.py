"""One private sum at one site, from reading the rows to the noised total."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fedexec._tff import tf
from fedexec.data.request import Request
from fedexec.data.site import Site
from fedexec.data.sound_rows import PeopleRows
from fedexec.graphs.running.loader import GraphLoader
from fedexec.language import datasets, values
from fedexec.privacy import histogram
from fedexec.privacy.examples import PersonRuns
from fedexec.privacy.fixed_point import FixedPoint
from fedexec.privacy.recognition import PrivateSum
from fedexec.privacy.sampling import Sample

# Is given each client's people, before any work on them. It raises to stop the sum.
Permit = Callable[[list[np.ndarray]], None]


class Mechanism:
    """Once `permit` has returned, nothing about the rows can make a sum fail."""

    def __init__(self, site: Site, loader: GraphLoader, device: str | None, cores: int) -> None:
        self.site, self._loader, self._device, self._cores = site, loader, device, cores

    async def run(self, asked: PrivateSum, permit: Permit) -> Any:
        """Returns a value of the type of one person's result."""
        graph, request = asked.graph, asked.graph.request
        fixed = FixedPoint(graph.privacy)
        if isinstance(request, Request):
            types = [leaf for node in asked.shared for leaf in datasets.leaf_types(node.type)]
            shared = list(map(tf.constant, asked.tensors(), map(datasets.tensor_dtype, types)))
            maker = self.site.dataset_maker(request)
            runs = PersonRuns(graph, self._loader, request.fields, maker, shared, self._device)
            parts = _draw(asked, lambda client: self.site.sound_examples(client, request), permit)
            total = await runs.total(PeopleRows.join(request.fields, parts), self._cores)
        else:
            edges = histogram.checked_edges(graph, request, asked.tensors())
            kinds = {
                c: "category" if isinstance(k, list) else k for c, k in request.columns.items()
            }

            def read(client_id: str) -> PeopleRows:
                table = self.site.sound_table(client_id, kinds)
                return histogram.binned(table, request, edges, client_id)

            rows = histogram.joined(_draw(asked, read, permit))
            total = histogram.total(rows, request.length, fixed)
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
