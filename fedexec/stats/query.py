"""Sends a statistic's steps to the sites. Each is a TFF computation with one federated sum."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError, DataError
from fedexec.graphs.site_calls import site_call
from fedexec.policy.rules import refusal
from fedexec.privacy import settings
from fedexec.privacy.person_graph import for_each_person
from fedexec.site_stats import distinct
from fedexec.site_stats.expressions import Expression, columns_in
from fedexec.site_stats.request import STATISTIC_SERVICE, Request
from fedexec.site_stats.service import Header, Marks, step_of
from fedexec.stats.columns import Kind, kind_of, warn
from fedexec.stats.notes import why_withheld

_FIRST_SLOTS = 64


@dataclasses.dataclass
class Query:
    """The steps of one statistic, which must all see the same rows.

    Attributes:
        needs: The columns without whose value a row is left out.
        fixed: The fields that all of its requests have.
        header: Of the latest step, once one has run.
        marks: Likewise.
    """

    statistic: str
    clients: Sequence[str]
    kinds: Mapping[str, Kind]
    where: Expression
    needs: list[str] = dataclasses.field(default_factory=list)
    fixed: dict[str, Any] = dataclasses.field(default_factory=dict)
    may_be_empty: bool = False
    header: Header = Header()
    marks: Marks = Marks.blank((0, 0))
    _has_run: bool = False

    def needing(self, *expressions: Expression, **fixed: Any) -> Query:
        """`fixed` may have a `group` and `strata`, which are then needed too."""
        dividers = [["column", fixed[name]] for name in ("group", "strata") if fixed.get(name)]
        needs = columns_in([*expressions, *dividers])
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
        trees = [self.where, *(factor.value for factor in fields.get("factors", ()))]
        kinds = {
            name: list(map(str, kind)) if isinstance(kind := self.kinds[name], list) else kind
            for name in (*self.needs, *columns_in(tree for tree in trees if tree is not None))
        }
        fields |= {"columns": kinds, "where": self.where, "needs": self.needs}
        return Request(statistic=self.statistic, step=step, **fields)

    def ask(self, step: str, parameters: Any = (), **fields: Any) -> np.ndarray:
        """One round trip. Returns the sum over the clients."""
        header, result, self.marks = self._send(self.request(step, **fields), parameters)
        if header.repeats and not self._has_run and self.statistic != "features":
            warn(
                f"Some people have several rows in this cohort, and {self.statistic} takes each "
                'row for a separate person. To keep one row each, pass where=, as in "visit == 1".'
            )
        if self._has_run and (header.rows, header.used) != (self.header.rows, self.header.used):
            raise DataError(
                f"The cohort's rows changed during {self.statistic}: a site's data changed, or a "
                "worker was lost. Run it again."
            )
        self.header, self._has_run = header, True
        if not self.may_be_empty:
            self.require_rows(header)
        return result

    def _send(self, request: Request, parameters: Any) -> tuple[Header, np.ndarray, Marks]:
        step, numbers = step_of(request), np.ravel(np.asarray(parameters, float))
        computation = _computation(request.to_json(), step.size, each=request.clients > 1)
        own = [np.append(place, numbers) for place in range(request.clients)]
        return step.unpack(computation(list(self.clients), own if request.clients > 1 else numbers))

    def ask_privately(
        self, privacy: settings.Privacy, step: str, parameters: np.ndarray, **fields: Any
    ) -> np.ndarray:
        """An estimate of the same sum. No count of the rows comes with it."""
        request = self.request(step, **fields)
        (size,) = step_of(request).shape
        computation = _computation(request.to_json(), size, settings.checked(privacy))
        return computation(list(self.clients), parameters) / privacy.sampling_rate

    def require_rows(self, header: Header) -> None:
        if header.used:
            return
        if header.left_out:
            raise refusal(
                "min_people",
                f"in {self.statistic}, the sites withheld everybody, because "
                f"{why_withheld(header)}. Use a wider cohort, or fewer groups or terms",
            )
        needs = ", ".join(self.needs)
        if header.uncounted:
            raise DataError(f"The cohort is empty: none of its rows has {needs}.")
        if header.rows:
            raise DataError(f"The cohort is empty: none of its {header.rows:,} rows has {needs}.")
        cause = "its clients have no rows" if self.where is None else "no row meets its where="
        raise DataError(f"The cohort is empty: {cause}.")

    def means(self, **fields: Any) -> np.ndarray:
        """By group and value. Of no rows it is 0."""
        zeros = np.zeros(step_of(self.request("sums", **fields)).parameters)
        sums = self.ask("sums", zeros, **fields)
        return sums[..., 1] / np.maximum(sums[..., 0], 1)

    def moments(self, means: np.ndarray) -> tuple[np.ndarray, ...]:
        """By group and value: the count, the mean to its last digits, and the squares about it."""
        count, total, squares = self.ask("sums", means).transpose(2, 0, 1)
        with np.errstate(invalid="ignore"):
            return count, means + total / count, np.maximum(squares - total**2 / count, 0)

    def distinct(self, step: str) -> list[np.ndarray]:
        """The sorted values of each of the step's lists. Many take a second round trip."""
        slots = _FIRST_SLOTS
        while True:
            tables = self.ask(step, length=slots)
            found = [each for each in map(distinct.values_in, tables) if each is not None]
            if len(found) == len(tables):
                return found
            entries = int(tables[:, 0, :, 0].sum(1).max())
            slots = max(2 * slots, 2 ** (entries // 2).bit_length())

    def divided(
        self, by: str | None, *needed: Expression, **fixed: Any
    ) -> tuple[list, list[Query]]:
        """The groups of `by`, and the queries whose answers have them in that order."""
        if by != "client":
            labels: list = [None] if by is None else self.levels(by, "by")
            parts = [self.needing(*needed, group=by, **fixed)]
        else:
            labels, query = list(self.clients), self.needing(*needed, each_client=True, **fixed)
            # One answer for all grows with their square, but a site that withholds has to see
            # them side by side, or their total would give away what it hides.
            if query._send(query.request("rules"), ())[0].guarded:
                parts = [dataclasses.replace(query, fixed={**query.fixed, "clients": len(labels)})]
            else:
                parts = [dataclasses.replace(query, clients=[client]) for client in labels]
        return labels, [dataclasses.replace(part, may_be_empty=True) for part in parts]

    def together(self, parts: Sequence[Query]) -> Header:
        """The header of all the parts, of which one at least must have rows."""
        header = Header(*np.sum([part.header for part in parts], axis=0).tolist())
        self.require_rows(header)
        return header


@functools.lru_cache(maxsize=64)
def _computation(
    request: str, size: int, privacy: settings.Privacy | None = None, *, each: bool = False
) -> tff.Computation:
    """The request is a constant, so that a site can read it. `each` client may have own numbers."""
    vector = tff.TensorType(np.float64, [None])

    @tff.tensorflow.computation(np.str_, vector)
    def summarise(client_id: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
        (summary,) = site_call(STATISTIC_SERVICE, [request, parameters, client_id], [tf.float64])
        return tf.ensure_shape(summary, [size])

    @tff.federated_computation(
        tff.FederatedType(np.str_, tff.CLIENTS),
        tff.FederatedType(vector, tff.CLIENTS if each else tff.SERVER),
    )
    def statistic(client_ids: Any, parameters: Any) -> Any:
        shared = parameters if each else tff.federated_broadcast(parameters)
        if privacy is None:
            return tff.federated_sum(tff.federated_map(summarise, (client_ids, shared)))
        marked = tff.tensorflow.computation(
            lambda edges, name: for_each_person(summarise(name, edges), privacy), vector, np.str_
        )
        return tff.federated_sum(tff.federated_map(marked, (shared, client_ids)))

    return statistic
