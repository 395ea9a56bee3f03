"""Answers the site calls of `fedexec.stats`."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from fedexec._tff import tf
from fedexec.data.site import Site
from fedexec.errors import ArgumentError, FedexecError
from fedexec.graphs.site_calls import SiteServices
from fedexec.site_stats.request import FEATURES_SERVICE, STATISTIC_SERVICE, Request
from fedexec.site_stats.rows import Selection, select
from fedexec.site_stats.steps import summarise


class Answer(list):
    """A site call's tensors, and what they were made from, for the site's rules to look at."""

    def __init__(
        self, arrays: Iterable[np.ndarray], client_id: str, taken: Selection, given: np.ndarray
    ) -> None:
        super().__init__(map(tf.constant, arrays))
        self.client_id, self.selection, self.parameters = client_id, taken, given


def services(site: Site) -> SiteServices:
    def serve(service: str, *arguments: tf.Tensor) -> Answer:
        kinds = [(argument.dtype, argument.shape.rank) for argument in arguments]
        if kinds != [(tf.string, 0), (tf.float64, 1), (tf.string, 0)]:
            raise ArgumentError(f"{service} takes a request, its parameters and a client's ID.")
        text, parameters, name = (argument.numpy() for argument in arguments)
        request, client_id = Request.from_json(text), name.decode(errors="replace")
        wanted = {c: "category" if isinstance(k, list) else k for c, k in request.columns.items()}
        try:
            selection = select(site.table(client_id, wanted), request)
            if service == FEATURES_SERVICE:
                arrays = _examples(selection, request, parameters)
            else:
                arrays = [summarise(selection, request, parameters)]
        except FedexecError as error:
            error.client_id = client_id
            raise
        return Answer(arrays, client_id, selection, parameters)

    return {
        STATISTIC_SERVICE: lambda *arguments: serve(STATISTIC_SERVICE, *arguments),
        FEATURES_SERVICE: lambda *arguments: serve(FEATURES_SERVICE, *arguments),
    }


def standardised(values: np.ndarray, centres: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """From a row of `values` for each feature, one for each example. What is missing becomes 0."""
    scaled = (values.T - centres) / scales
    return np.ascontiguousarray(np.where(np.isnan(scaled), 0, scaled), np.float32)


def _examples(selection: Selection, request: Request, parameters: np.ndarray) -> list[np.ndarray]:
    if len(parameters) != 2 * len(request.values) or request.outcome is None:
        raise ArgumentError("Features need a label, and a centre and a scale each.")
    rows = selection.rows
    x = standardised(rows.matrix(request.values), *np.split(parameters, 2))
    return [x, np.array(rows.value(request.outcome), np.float32)]
