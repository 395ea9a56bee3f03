"""Sends a statistic's steps to the sites. Each is a TFF computation with one federated sum."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError, DataError
from fedexec.graphs.site_calls import site_call
from fedexec.privacy import settings
from fedexec.privacy.person_graph import for_each_person
from fedexec.site_stats import distinct
from fedexec.site_stats.expressions import Expression, columns_in
from fedexec.site_stats.request import STATISTIC_SERVICE, Request
from fedexec.site_stats.service import HEADER, step_of
from fedexec.stats.columns import Kind, kind_of, warn

_FIRST_SLOTS = 64


@dataclasses.dataclass
class Query:
    """The steps of one statistic, which must all see the same rows.

    Attributes:
        needs: The columns without whose value a row is left out.
        fixed: The fields that all of its requests have.
        counts: How many rows the cohort has and how many are complete, once a step has run.
    """

    statistic: str
    clients: Sequence[str]
    kinds: Mapping[str, Kind]
    where: Expression
    needs: list[str] = dataclasses.field(default_factory=list)
    fixed: dict[str, Any] = dataclasses.field(default_factory=dict)
    may_be_empty: bool = False
    counts: tuple[int, ...] = ()

    def needing(self, *expressions: Expression, **fixed: Any) -> Query:
        """`fixed` may have a `group`, which is then needed too."""
        group = [["column", fixed["group"]]] if fixed.get("group") else []
        needs = columns_in([*expressions, *group])
        return dataclasses.replace(self, needs=needs, fixed=fixed)

    def levels(self, name: str, what: str) -> list:
        kind = kind_of(name, self.kinds)
        if not isinstance(kind, list) and kind != "boolean":
            raise ArgumentError(
                f'{what} must be a category, a boolean or "client", but {name} is a {kind}. Give '
                "it a list of levels in the cohort's columns."
            )
        return kind if isinstance(kind, list) else [False, True]

    def request(self, step: str, **fields: Any) -> Request:
        fields = {**self.fixed, **fields}
        trees = [self.where, *fields.get("values", ())]
        kinds = {
            name: list(map(str, kind)) if isinstance(kind := self.kinds[name], list) else kind
            for name in (*self.needs, *columns_in(tree for tree in trees if tree is not None))
        }
        fields |= {"columns": kinds, "where": self.where, "needs": self.needs}
        return Request(statistic=self.statistic, step=step, **fields)

    def ask(self, step: str, parameters: Any = (), **fields: Any) -> np.ndarray:
        """One round trip. Returns the sum over the clients."""
        request = self.request(step, **fields)
        shape = step_of(request).shape
        computation = _computation(request.to_json(), HEADER + math.prod(shape))
        total = computation(list(self.clients), np.ravel(np.asarray(parameters, float)))
        rows, complete, repeats = map(int, total[:HEADER])
        counts = rows, complete
        if repeats and not self.counts and self.statistic != "features":
            warn(
                f"Some people have several rows in this cohort, and {self.statistic} takes each "
                'row for a separate person. To keep one row each, pass where=, as in "visit == 1".'
            )
        if self.counts and counts != self.counts:
            raise DataError(
                f"The cohort's rows changed during {self.statistic}: a site's data changed, or a "
                "worker was lost. Run it again."
            )
        self.counts = counts
        if not self.may_be_empty:
            self.require_rows(*counts)
        return total[HEADER:].reshape(shape)

    def ask_privately(
        self, privacy: settings.Privacy, step: str, parameters: np.ndarray, **fields: Any
    ) -> np.ndarray:
        """An estimate of the same sum. No count of the rows comes with it."""
        request = self.request(step, **fields)
        (size,) = step_of(request).shape
        computation = _computation(request.to_json(), size, settings.checked(privacy))
        return computation(list(self.clients), parameters) / privacy.sampling_rate

    def require_rows(self, rows: int, complete: int) -> None:
        if not rows:
            cause = "its clients have no rows" if self.where is None else "no row meets its where="
            raise DataError(f"The cohort is empty: {cause}.")
        if not complete:
            raise DataError(
                f"The cohort is empty: none of its {rows:,} rows has {', '.join(self.needs)}."
            )

    def moments(self, values: Sequence[Expression]) -> tuple[np.ndarray, ...]:
        """By group and value: the count, the mean, and the sum of squares about the mean."""
        centres = self.means(values)
        count, total, squares = self.ask("sums", centres, values=values).transpose(2, 0, 1)
        with np.errstate(invalid="ignore"):
            return count, centres + total / count, np.maximum(squares - total**2 / count, 0)

    def means(self, values: Sequence[Expression]) -> np.ndarray:
        """By group and value. Of no rows it is 0."""
        zeros = np.zeros(step_of(self.request("sums", values=values)).parameters)
        sums = self.ask("sums", zeros, values=values)
        return sums[..., 1] / np.maximum(sums[..., 0], 1)

    def distinct(self, values: Sequence[Expression], **fields: Any) -> list[np.ndarray]:
        """The sorted values that each expression takes. Many take a second round trip."""
        slots = _FIRST_SLOTS
        while True:
            tables = self.ask("distinct", values=values, length=slots, **fields)
            found = [each for each in map(distinct.values_in, tables) if each is not None]
            if len(found) == len(values):
                return found
            entries = int(tables[:, 0, :, 0].sum(1).max())
            slots = max(2 * slots, 2 ** (entries // 2).bit_length())

    def for_each_client(self) -> list[Query]:
        return [
            dataclasses.replace(self, clients=[client], may_be_empty=True, counts=())
            for client in self.clients
        ]

    def require_any_rows(self, parts: Sequence[Query]) -> None:
        self.require_rows(*np.sum([part.counts for part in parts], axis=0))


@functools.lru_cache(maxsize=64)
def _computation(
    request: str, size: int, privacy: settings.Privacy | None = None
) -> tff.Computation:
    """The request is a constant, so that a site can read it, and a fingerprint covers it."""
    vector = tff.TensorType(np.float64, [None])

    @tff.tensorflow.computation(np.str_, vector)
    def summarise(client_id: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
        (summary,) = site_call(STATISTIC_SERVICE, [request, parameters, client_id], [tf.float64])
        return tf.ensure_shape(summary, [size])

    @tff.federated_computation(
        tff.FederatedType(np.str_, tff.CLIENTS), tff.FederatedType(vector, tff.SERVER)
    )
    def statistic(client_ids: Any, parameters: Any) -> Any:
        shared = tff.federated_broadcast(parameters)
        if privacy is None:
            return tff.federated_sum(tff.federated_map(summarise, (client_ids, shared)))
        marked = tff.tensorflow.computation(
            lambda edges, name: for_each_person(summarise(name, edges), privacy), vector, np.str_
        )
        return tff.federated_sum(tff.federated_map(marked, (shared, client_ids)))

    return statistic
