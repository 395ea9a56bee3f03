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
from fedexec.executors.strategies import secure_sums
from fedexec.graphs.site_calls import site_call
from fedexec.policy.rules import refusal
from fedexec.privacy import settings
from fedexec.privacy.person_graph import for_each_person
from fedexec.site_stats import distinct
from fedexec.site_stats.columns import Sums
from fedexec.site_stats.expressions import CLIENT, Expression, columns_in, operators_in
from fedexec.site_stats.request import MODELS, STATISTIC_SERVICE, Request
from fedexec.site_stats.steps import Header, Marks, step_of
from fedexec.stats import parsing
from fedexec.stats.columns import Kind
from fedexec.stats.notes import label, why_withheld

_FIRST_SLOTS = 64
_ATTEMPTS = 3
_EXPRESSIONS = ("outcome", "event", "entry", "offset", "weights", "group")
T = TypeVar("T")


class RowsChanged(Exception):
    """Has `Query.answer` start again."""


class EmptyCohort(DataError):
    """No row meets the cohort's `where`."""


class OutOfRange(DataError):
    """A secure sum cannot hold a total, as when a Newton step overshoots."""


@dataclasses.dataclass
class Query:
    """The steps of one statistic, which must all see the same rows.

    Attributes:
        table: None is each site's only one.
        secure: Whether each step is a secure sum.
        fixed: The fields that all of its requests have.
        only: The one client who is asked, if not all are.
        header: Of the latest step, once one has run.
        marks: Likewise.
        begun: The `only` of each step so far, of this query and of those made from it. So a fit's
            methods go on with the rows that a site's database gave for the fit.
    """

    statistic: str
    clients: Sequence[str]
    kinds: Mapping[str, Kind]
    where: Expression
    table: str | None = None
    secure: bool = False
    fixed: dict[str, Any] = dataclasses.field(default_factory=dict)
    only: str | None = None
    header: Header = Header()
    marks: Marks = Marks.blank((0, 0))
    begun: set[str | None] = dataclasses.field(default_factory=set)

    def answer(self, method: Callable[..., T], *arguments: Any) -> T:
        """Calls `method` with a new query, and starts again if the rows change on the way."""
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(RowsChanged):
                return method(self.about(), *arguments)
            self.begun.clear()
        raise DataError(
            f"The cohort's rows changed during {self.statistic}, in each of {_ATTEMPTS} attempts. "
            "Run it again once the sites' data is at rest. A --loader must give the same rows each "
            "time, and a query that you use in several programs at once may need refresh_seconds."
        )

    def about(self, **fixed: Any) -> Query:
        """A new one, with further fields."""
        return dataclasses.replace(self, fixed=self.fixed | fixed, header=Header())

    @property
    def names(self) -> dict[str, Kind]:
        """What an expression may name."""
        return {**self.kinds, CLIENT: list(self.clients)}

    def has_rows_of(self, other: Query) -> bool:
        in_one_table = len({self.table, other.table} - {None}) <= 1
        return in_one_table and ({*self.clients}, self.where) == ({*other.clients}, other.where)

    def require(self, names: Mapping[str, Kind], what: str) -> None:
        """Checks that expressions from another cohort mean the same in this one."""
        for name, kind in names.items():
            if self.names.get(name) != kind:
                needed = "the same clients" if name == CLIENT else f"the column {label(name)}"
                how = "in the same order" if name == CLIENT else "with the same type and levels"
                raise ArgumentError(
                    f"{what} needs {needed} as the model's cohort has, {how}. Take both cohorts as "
                    "a subset of one."
                )

    def divided(self, by: Any) -> tuple[list, Query]:
        """The groups of `by`, and a query whose answers have them in that order."""
        if by is None:
            return [None], self
        tree, kind = self.divider(by, "by")
        names = list(map(label, kind)) if isinstance(kind, list) else [False, True]
        if tree == ["column", CLIENT]:
            return names, self.about(each_client=True)
        return names, self.about(group=tree)

    def within(self, strata: Any) -> Query:
        given = strata if isinstance(strata, (list, tuple)) else [strata] * (strata is not None)
        trees = [self.divider(each, "strata").tree for each in given]
        others = [t for i, t in enumerate(trees) if t not in [["column", CLIENT], *trees[:i]]]
        return self.about(strata=others, by_client=["column", CLIENT] in trees)

    def divider(self, text: Any, what: str) -> parsing.Value:
        if not isinstance(text, str):
            raise ArgumentError(f'{what} must be the name of one category, or "client".')
        if text == "client" and text in self.kinds:
            raise ArgumentError(
                f'{what}="client" could mean the clients, or the column of that name. For '
                f"the column, write {what}='Q(\"client\")'. For the clients, leave the column out "
                "of the cohort's columns."
            )
        value = parsing.parse(text, self.names, what)
        if value.kind in ("number", "date"):
            raise ArgumentError(
                f'{what} must be a category, a condition or "client", but {label(text)} is a '
                f"{value.kind}. Give it a list of levels in the cohort's columns."
            )
        return value

    @property
    def columns(self) -> dict[str, Kind]:
        """Those that its fields name, without `where`."""
        fixed = self.fixed
        trees = [fixed.get(name) for name in _EXPRESSIONS] + fixed.get("strata", [])
        trees += [factor.value for factor in fixed.get("factors", ())]
        names = self.names
        return {name: names[name] for name in columns_in(t for t in trees if t is not None)}

    def request(self, step: str, **fields: Any) -> Request:
        names = [*self.about(**fields).columns, *columns_in([self.where or 1])]
        fields = self.fixed | fields
        if CLIENT in names or fields.get("each_client") or step == "versions":
            fields["clients"] = len(self.clients)
        kinds: dict[str, Any] = {
            name: list(map(str, kind)) if isinstance(kind := self.kinds[name], list) else kind
            for name in names
            if name != CLIENT
        }
        rows = {"table": self.table, "columns": kinds, "where": self.where}
        return Request(statistic=self.statistic, step=step, **rows, **fields)

    def ask(self, step: str, parameters: Iterable[Any] = (), **fields: Any) -> np.ndarray:
        """One round trip. Returns the sum over the sites.

        Args:
            parameters: Arrays or numbers, which are joined. With groups, one array for each.
        """
        request, before = self.request(step, **fields), self.header
        request = request.model_copy(update={"goes_on": bool(self.begun & {None, self.only})})
        header, result, self.marks = self._send(request, list(map(np.ravel, parameters)))
        self.begun.add(self.only)
        if before.used and _rows_of(header) != _rows_of(before):
            raise RowsChanged
        if header.repeats and self.statistic in MODELS and not request.robust:
            self.fixed["robust"] = True  # For which a site may withhold more.
            return self.ask(step, parameters, **fields)
        _require_rows(header, request)
        self.header = header
        return result

    def _send(self, request: Request, parts: list[np.ndarray]) -> tuple[Header, np.ndarray, Marks]:
        if self.secure and (request.tells_clients or self.only is not None):
            raise ArgumentError(
                "With secure=True no figure is about one client, so by_client() and client in a "
                'formula, a condition or by= are refused. Use strata="client" or random="client", '
                "or a cohort without secure=True."
            )
        step, each = step_of(request), request.clients > 1
        computation = _computation(request.to_json(), step.size, each=each, secure=self.secure)
        numbers: Any = np.concatenate([np.empty(0), *parts])
        asked = [pair for pair in enumerate(self.clients) if self.only in (None, pair[1])]
        if each and request.each_client and parts:
            starts = np.cumsum([0.0, *map(len, parts)])
            numbers = [np.append([i, starts[i]], parts[i]) for i, _ in asked]
        elif each:
            numbers = [np.append([i, 0], numbers) for i, _ in asked]
        total = computation([client for _, client in asked], numbers)
        if self.secure and np.isnan(total).any():
            raise OutOfRange(
                f"In {self.statistic}, a sum is over 1e60 or under 1e-44, which a secure sum does "
                "not hold. Rescale the columns and the weights."
            )
        return step.unpack(total)

    def ask_privately(
        self, privacy: settings.Privacy, step: str, parameters: np.ndarray, **fields: Any
    ) -> np.ndarray:
        """An estimate of the same sum. No count of the rows comes with it."""
        request = self.request(step, **fields)
        if request.tells_clients:
            raise ArgumentError("A private histogram cannot name client. List fewer clients.")
        if self.secure:
            raise ArgumentError(
                "privacy= does not go with secure=True: each site adds all the noise itself. Leave "
                "one of them out."
            )
        (size,) = step_of(request).shape
        computation = _computation(request.to_json(), size, settings.checked(privacy))
        return computation(list(self.clients), parameters) / privacy.sampling_rate

    def totals(self, **fields: Any) -> Sums:
        """Those about 0."""
        return self.sums(np.zeros(step_of(self.request("sums", **fields)).shape[:2]), **fields)

    def means(self, **fields: Any) -> np.ndarray:
        return self.totals(**fields).shift

    def sums(self, centres: np.ndarray, **fields: Any) -> Sums:
        """Each is by group and value."""
        return Sums(*self.ask("sums", centres, **fields).transpose(2, 0, 1))

    def distinct(
        self, step: str, parameters: Iterable[Any] = (), **fields: Any
    ) -> dict[int, np.ndarray]:
        """The step's sorted lists that are not empty. Many values take a second round trip."""
        slots, ask = _FIRST_SLOTS, functools.partial(self.ask, step, parameters, **fields)
        while (found := distinct.lists_in(table := ask(length=slots))) is None:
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
    if header.used and header.weight_squares < 1e-200:
        raise DataError("The weights are too small to square. Rescale them.")
    if header.used:
        return
    if header.left_out:
        raise refusal(
            "min_people",
            f"in {request.statistic}, the sites withheld everybody, because "
            f"{why_withheld(header)}. Use a wider cohort, or fewer groups or terms",
        )
    needs = label(", ".join(name for name in columns_in(request.needed) if name != CLIENT))
    needs += " and a weight above 0" * (request.weights is not None)
    if any("given" in operators_in(tree) for tree in request.needed):
        needs += ", with levels that the fit has seen. A term for client fits no other client"
    if header.uncounted:
        raise DataError(f"The cohort is empty: none of its rows has {needs}.")
    if header.rows:
        raise DataError(f"The cohort is empty: none of its {header.rows:,} rows has {needs}.")
    cause = "its clients have no rows" if request.where is None else "no row meets its where="
    raise EmptyCohort(f"The cohort is empty: {cause}.")


def grid_of(times: np.ndarray, curve: int) -> np.ndarray:
    """One curve's part of a grid, as `site_stats.survival` takes it."""
    return np.column_stack([np.full(len(times), curve), times])


@functools.lru_cache(maxsize=64)
def _computation(
    request: str,
    size: int,
    privacy: settings.Privacy | None = None,
    *,
    each: bool = False,
    secure: bool = False,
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
            summaries = tff.federated_map(summarise, (client_ids, shared))
            return _secure_sum(summaries) if secure else tff.federated_sum(summaries)
        marked = tff.tensorflow.computation(
            lambda edges, name: for_each_person(summarise(name, edges), privacy), vector, np.str_
        )
        return tff.federated_sum(tff.federated_map(marked, (shared, client_ids)))

    return statistic


def _secure_sum(summaries: Any) -> Any:
    vector = summaries.type_signature.member
    zero = tff.tensorflow.computation(lambda: tf.zeros(vector.shape, tf.float64))
    add = tff.tensorflow.computation(lambda pair: pair[0] + pair[1], (vector, vector))
    marker = secure_sums.intrinsic(secure_sums.FLOATS, vector, vector)
    report = tff.framework.ComputationBuildingBlock.from_proto(marker.proto)
    return tff.federated_aggregate(summaries, zero(), add, add, report)
