"""Serves the site calls of `fedexec.stats`.

For a statistic a client only selects its rows. The guard then has the step worked out for the whole
site, since a person may be in several clients, and what is withheld depends on them all.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np

from fedexec._tff import tf
from fedexec.data.site import Site
from fedexec.errors import ArgumentError, FedexecError
from fedexec.graphs.safety import reads
from fedexec.graphs.site_calls import SiteServices
from fedexec.site_stats.request import FEATURES_SERVICE, STATISTIC_SERVICE, Request
from fedexec.site_stats.rows import Selection, select
from fedexec.site_stats.steps import step_of


class Answer(list):
    """A site call's tensors, and what they were made from.

    Attributes:
        place: The client's among the request's `clients`.
        start: Where its `parameters` stand among the step's.
    """

    def __init__(
        self,
        tensors: Iterable[tf.Tensor],
        client_id: str,
        request: Request,
        selection: Selection,
        parameters: np.ndarray,
        place: int = 0,
        start: int = 0,
    ) -> None:
        super().__init__(tensors)
        self.client_id, self.request, self.place = client_id, request, place
        self.selection, self.parameters, self.start = selection, parameters, start


def services(site: Site) -> SiteServices:
    def serve(service: str, *arguments: tf.Tensor) -> Answer:
        kinds = [(argument.dtype, argument.shape.rank) for argument in arguments]
        if kinds != [(tf.string, 0), (tf.float64, 1), (tf.string, 0)]:
            raise ArgumentError(f"{service} takes a request, its parameters and a client's ID.")
        text, parameters, name = (argument.numpy() for argument in arguments)
        request, client_id = Request.from_json(text), name.decode(errors="replace")
        try:
            is_features = service == FEATURES_SERVICE
            place, start, parameters = (
                (0, 0, parameters) if is_features else _own_part(parameters, request)
            )
            request = request.in_table(site.tables.meant(request.table))
            if not is_features and (query := site.tables.queries.get(request.table)):
                query.begin_step(reads.current_observer().researcher, request.goes_on)
            table = site.table(client_id, request.columns, request.table)
            selection = select(table, request, client_id, place)
            if is_features:
                tensors = list(map(tf.constant, _examples(selection, request, parameters)))
            else:
                tensors = [_zeros(step_of(request).size)]
        except FedexecError as error:
            error.client_id = client_id
            raise
        return Answer(tensors, client_id, request, selection, parameters, place, start)

    return {
        STATISTIC_SERVICE: lambda *arguments: serve(STATISTIC_SERVICE, *arguments),
        FEATURES_SERVICE: lambda *arguments: serve(FEATURES_SERVICE, *arguments),
    }


def _own_part(given: np.ndarray, request: Request) -> tuple[int, int, np.ndarray]:
    """The client's place among the request's, where its parameters stand, and those."""
    size = step_of(request).parameters
    if not np.isnan(given).any():
        if request.clients == 1 and len(given) == size:
            return 0, 0, given
        if request.clients > 1 and len(given) >= 2:
            (place, start), own = given[:2], given[2:]
            if 0 <= place < request.clients and 0 <= start <= size - len(own):
                return int(place), int(start), own
    raise ArgumentError(f"This step of {request.statistic} takes {size} numbers.")


@functools.lru_cache(maxsize=1)
def _zeros(size: int) -> tf.Tensor:
    """One for all the clients, since an answer by client grows with their number."""
    return tf.zeros([size], tf.float64)


def standardised(values: np.ndarray, centres: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """From a row of `values` for each feature, one for each example. What is missing becomes 0."""
    scaled = (values.T - centres) / scales
    return np.ascontiguousarray(np.where(np.isnan(scaled), 0, scaled), np.float32)


def _examples(selection: Selection, request: Request, parameters: np.ndarray) -> list[np.ndarray]:
    if len(parameters) != 2 * len(request.values) or request.outcome is None:
        raise ArgumentError("Features need a label, and a centre and a scale each.")
    if np.isnan(parameters).any():
        raise ArgumentError(
            "These features were made before the sites had approved their cohort, so they lack "
            "their means and scales. Call Cohort.features again, and build the program from that."
        )
    rows = selection.rows
    x = standardised(rows.matrix(request.values), *np.split(parameters, 2))
    return [x, np.array(rows.outcome, np.float32)]
