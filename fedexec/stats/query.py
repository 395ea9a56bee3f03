"""Sends a statistic's steps to the sites. Each is a TFF computation with one federated sum."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError, DataError
from fedexec.graphs.site_calls import site_call
from fedexec.policy.rules import refusal
from fedexec.privacy import settings
from fedexec.privacy.person_graph import for_each_person
from fedexec.site_stats import distinct
from fedexec.site_stats.expressions import Expression, columns_in
from fedexec.site_stats.request import MODELS, STATISTIC_SERVICE, Request
from fedexec.site_stats.steps import Header, Marks, step_of
from fedexec.stats import parsing
from fedexec.stats.columns import Kind
from fedexec.stats.notes import label, why_withheld

_FIRST_SLOTS = 64
_ATTEMPTS = 3
T = TypeVar("T")


class _RowsChanged(Exception):
    pass


@dataclasses.dataclass
class Query:
    """The steps of one statistic, which must all see the same rows.

    Attributes:
        fixed: The fields that all of its requests have.
        header: Of the latest step, once one has run.
        marks: Likewise.
    """

    statistic: str
    clients: Sequence[str]
    kinds: Mapping[str, Kind]
    where: Expression
    fixed: dict[str, Any] = dataclasses.field(default_factory=dict)
    header: Header = Header()
    marks: Marks = Marks.blank((0, 0))

    def answer(self, method: Callable[..., T], *arguments: Any) -> T:
        """Calls `method` with a new query, and starts again if the rows change on the way."""
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(_RowsChanged):
                return method(self.about(), *arguments)
        raise DataError(
            f"The cohort's rows changed during {self.statistic}, in each of {_ATTEMPTS} attempts. "
            "Run it again once the sites' data is at rest. A --loader must give the same rows each "
            "time."
        )

    def about(self, **fixed: Any) -> Query:
        """A new one, with further fields."""
        return Query(self.statistic, self.clients, self.kinds, self.where, self.fixed | fixed)

    def divided(self, by: Any) -> tuple[list, Query]:
        """The groups of `by`, and a query whose answers have them in that order."""
        if by is None:
            return [None], self
        if (column := self._divider(by, "by")) is None:
            names = list(map(label, self.clients))
            return names, self.about(each_client=True, clients=len(names))
        kind = self.kinds[column]
        names = list(map(label, kind)) if isinstance(kind, list) else [False, True]
        return names, self.about(group=column)

    def within(self, strata: Any) -> Query:
        if strata is None:
            return self
        column = self._divider(strata, "strata")
        return self.about(strata=column, by_client=column is None)

    def _divider(self, text: Any, what: str) -> str | None:
        """The column that it names, or None for the clients."""
        if not isinstance(text, str):
            raise ArgumentError(f'{what} must be the name of one category, or "client".')
        if text == "client" and text in self.kinds:
            raise ArgumentError(
                f'{what}="client" could mean the clients, or the column of that name. For '
                f"the column, write {what}='Q(\"client\")'. For the clients, leave the column out "
                "of the cohort's columns."
            )
        if text == "client":
            return None
        tree, kind = parsing.parse(text, self.kinds, what)
        is_column = isinstance(tree, list) and tree[0] == "column"
        if not is_column or kind in ("number", "date"):
            found = f"a {kind}. Give it a list of levels in the cohort's columns"
            raise ArgumentError(
                f'{what} must be a category, a boolean or "client", but {label(text)} is '
                f"{found if is_column else 'not a column'}."
            )
        return tree[1]

    def request(self, step: str, **fields: Any) -> Request:
        fields = self.fixed | fields
        trees = [fields.get(name) for name in ("outcome", "event", "offset")]
        trees += [*(factor.value for factor in fields.get("factors", ())), self.where]
        trees += [["column", fields[name]] for name in ("group", "strata") if fields.get(name)]
        kinds: dict[str, Any] = {
            name: list(map(str, kind)) if isinstance(kind := self.kinds[name], list) else kind
            for name in columns_in(tree for tree in trees if tree is not None)
        }
        return Request(
            statistic=self.statistic, step=step, columns=kinds, where=self.where, **fields
        )

    def ask(self, step: str, parameters: Iterable[Any] = (), **fields: Any) -> np.ndarray:
        """One round trip. Returns the sum over the sites.

        Args:
            parameters: Arrays or numbers, which are joined. With groups, one array for each.
        """
        request, before = self.request(step, **fields), self.header
        header, result, self.marks = self._send(request, list(map(np.ravel, parameters)))
        if before.used and _rows_of(header) != _rows_of(before):
            raise _RowsChanged
        if header.repeats and self.statistic in MODELS and not request.clustered:
            self.fixed["clustered"] = True  # For which a site may withhold more.
            return self.ask(step, parameters, **fields)
        _require_rows(header, request)
        self.header = header
        return result

    def _send(self, request: Request, parts: list[np.ndarray]) -> tuple[Header, np.ndarray, Marks]:
        step, each = step_of(request), request.clients > 1
        computation = _computation(request.to_json(), step.size, each=each)
        numbers: Any = np.concatenate([np.empty(0), *parts])
        if each:
            parts = parts or [numbers] * request.clients
            starts = np.cumsum([0.0, *map(len, parts)])
            numbers = [np.append([i, starts[i]], own) for i, own in enumerate(parts)]
        return step.unpack(computation(list(self.clients), numbers))

    def ask_privately(
        self, privacy: settings.Privacy, step: str, parameters: np.ndarray, **fields: Any
    ) -> np.ndarray:
        """An estimate of the same sum. No count of the rows comes with it."""
        request = self.request(step, **fields)
        (size,) = step_of(request).shape
        computation = _computation(request.to_json(), size, settings.checked(privacy))
        return computation(list(self.clients), parameters) / privacy.sampling_rate

    def means(self, **fields: Any) -> np.ndarray:
        """By group and value. Of no rows it is 0."""
        zeros = np.zeros(step_of(self.request("sums", **fields)).shape[:2])
        sums = self.ask("sums", zeros, **fields)
        return sums[..., 1] / np.maximum(sums[..., 0], 1)

    def moments(self, means: np.ndarray) -> tuple[np.ndarray, ...]:
        """By group and value: the count, the mean to its last digits, and the squares about it."""
        count, total, squares = self.ask("sums", means).transpose(2, 0, 1)
        with np.errstate(invalid="ignore"):
            return count, means + total / count, np.maximum(squares - total**2 / count, 0)

    def distinct(self, step: str) -> dict[int, np.ndarray]:
        """The step's sorted lists that are not empty. Many values take a second round trip."""
        slots = _FIRST_SLOTS
        while (found := distinct.lists_in(table := self.ask(step, length=slots))) is None:
            slots = max(2 * slots, 2 ** (int(table[0, :, 0].sum()) // 2).bit_length())
        return found


def _rows_of(header: Header) -> tuple[int, ...]:
    return header.rows, header.used, header.version, header.repeats


def _require_rows(header: Header, request: Request) -> None:
    lost = header.lost_censored and not header.censored, header.lost_ended and not header.ended
    if header.lopsided or (any(lost) and (header.used or header.left_out)):
        raise DataError(
            "A duration or an event is missing for those who had no event, or for those who had "
            "it, so only the others would count. Give everybody both, as in "
            '"(last_seen if died_on is None else died_on) - enrolled" and "cause is not None and '
            "cause == 'cancer'\", or leave such rows out with where=."
        )
    if header.used:
        return
    if header.left_out:
        raise refusal(
            "min_people",
            f"in {request.statistic}, the sites withheld everybody, because "
            f"{why_withheld(header)}. Use a wider cohort, or fewer groups or terms",
        )
    needs = label(", ".join(columns_in(request.needed)))
    if header.uncounted:
        raise DataError(f"The cohort is empty: none of its rows has {needs}.")
    if header.rows:
        raise DataError(f"The cohort is empty: none of its {header.rows:,} rows has {needs}.")
    cause = "its clients have no rows" if request.where is None else "no row meets its where="
    raise DataError(f"The cohort is empty: {cause}.")


def grid_of(times: np.ndarray, curve: int) -> np.ndarray:
    """One curve's part of a grid, as `site_stats.survival` takes it."""
    return np.column_stack([np.full(len(times), curve), times])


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
