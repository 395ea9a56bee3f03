"""Makes one table of what a site's clients have selected, and sums it up."""

from __future__ import annotations

import dataclasses
import hmac
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from fedexec.data.holdout import mixed
from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows, Selection, count_people, floats
from fedexec.site_stats.service import Answer
from fedexec.site_stats.steps import Header, step_of

_ODD = np.uint64(0xD6E8FEB86659FD93)
# Fewer people than this may all lack a value by chance.
_NO_CHANCE = 10
_CHUNK = 2**15


def rows_of(answers: Sequence[Answer]) -> Rows:
    parts = [answer.selection.rows for answer in answers]
    clients = np.repeat(np.arange(len(parts)), list(map(len, parts)))
    rows = Rows.join(parts)
    apart = answers[0].request.by_client or answers[0].request.random
    return dataclasses.replace(rows, client=clients) if apart else rows


def parameters_of(answers: Sequence[Answer]) -> np.ndarray:
    """Those of other sites' clients are NaN."""
    request = answers[0].request
    if request.clients == 1:
        return answers[0].parameters
    parameters = np.full(step_of(request).parameters, np.nan)
    for answer in answers:
        parameters[answer.start : answer.start + len(answer.parameters)] = answer.parameters
    return parameters


def with_rows(header: Header, rows: Rows, answers: Sequence[Answer], key: bytes) -> Header:
    """Adds what a header says of the `rows` that are used."""
    request, clients = answers[0].request, [answer.client_id for answer in answers]
    return header._replace(
        repeats=_has_repeats(rows, request),
        weight=rows.weight.sum(),
        weight_squares=rows.square.sum(),
        # A histogram has only one step.
        version=0 if request.statistic == "histogram" else _version(rows, request, clients, key),
    )


def _has_repeats(rows: Rows, request: Request) -> bool:
    people = rows.people
    if request.statistic == "kaplan_meier":  # Whose curves are each on their own.
        people = mixed(people) + rows.group.astype(np.uint64)
    count = count_people(people)
    if count == len(rows):
        return False
    if request.random:  # If each client is one person, the intercepts allow for their rows.
        pairs = pd.unique(mixed(people) + rows.client.astype(np.uint64))
        return not count == len(pairs) == len(pd.unique(rows.client))
    if request.entry is None or request.statistic == "cox":
        return True
    # One time at risk that is cut into pieces is as good as one row.
    order = np.lexsort([rows.entry, people])
    before, after = order[:-1], order[1:]
    overlaps = (rows.entry[after] < rows.outcome[before]) | (rows.event[before] == 1)
    return bool(np.any(overlaps & (people[before] == people[after])))


def with_sides(header: Header, answers: Sequence[Answer], least: int) -> Header:
    """Adds whether missing values take away those with an event, or those without.

    Fewer than `least` people are none.
    """
    if answers[0].request.event is None:
        return header
    selections = [answer.selection for answer in answers]
    kept = [[each.rows.people[each.rows.event == side] for side in (0, 1)] for each in selections]
    gaps = [[each.everyone[gap] for gap in each.gaps] for each in selections]
    censored, ended, lost_censored, lost_ended, unknown = (
        len(pd.unique(np.concatenate(parts))) for parts in (*zip(*kept), *zip(*gaps))
    )
    used = censored + ended
    losses = (
        lost_censored * (censored < least),
        lost_ended * (ended < least),
        unknown * (unknown > used),
    )
    return header._replace(
        censored=censored >= least,
        ended=ended >= least,
        lost_censored=lost_censored >= least,
        lost_ended=lost_ended >= least,
        lopsided=used >= least and max(losses) >= max(least, _NO_CHANCE),
    )


def _version(rows: Rows, request: Request, clients: Sequence[str], key: bytes) -> int:
    """Changes with the rows' values, but not with their order, which a loader may not keep.

    Without the secret `key`, no guess at the rows can be tested. It differs between questions, or
    it would show whether two have the same rows. Floats add a million sites' exactly.
    """
    own = [rows.outcome, rows.event, rows.offset, rows.group, rows.layer, rows.client]
    own += [rows.entry, rows.weight]
    message = repr([request.question, clients, _summed([*rows.factors, *own], len(rows))]).encode()
    return int.from_bytes(hmac.digest(key, message, "sha256")[:4])


def client_versions(
    answers: Sequence[Answer], least: int, keyed: Callable[[object], int]
) -> np.ndarray:
    """By place, a digest of each client here that has `least` people, and otherwise 0.

    It is of all the rows of the question's columns, so that no `where` can aim it at one person.
    """
    found = np.zeros(answers[0].request.clients)
    for answer in answers:
        table = answer.selection.table
        if count_people(answer.selection.everyone) >= least:
            columns = [floats(table[name]) for name in sorted(table)]
            summed = _summed(columns, len(table))
            # With the levels, or two orders of them would show whether any row has one.
            kinds = sorted(answer.request.columns.items())
            whose = [answer.client_id, *filter(None, [answer.request.table])]
            found[answer.place] = 1 + keyed([*whose, kinds, summed]) % (2**48 - 1)
    return found


def contents(selection: Selection) -> tuple[int, int]:
    """Hashes of who is selected and of their values, which change with the rows' order too."""
    places, columns = np.arange(float(len(selection.everyone))), selection.rows.columns.values()
    chosen = [places, selection.everyone.view(float), selection.in_cohort, selection.used]
    return _summed(chosen, len(places)), _summed([places, *columns], len(selection.rows))


def _summed(columns: Sequence[np.ndarray], size: int) -> int:
    """A hash of the rows, whatever their order. Chunks of them stay in the cache."""
    summed = 0
    for start in range(0, size, _CHUNK):
        hashes = np.ones(min(_CHUNK, size - start), np.uint64)
        for values in columns:
            hashes ^= np.asarray(values[start : start + len(hashes)], float).view(np.uint64)
            hashes *= _ODD
            hashes ^= hashes >> 32
        summed += int(mixed(hashes).sum())
    return summed % 2**64
