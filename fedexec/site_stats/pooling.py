"""Makes one table of what a site's clients have selected, and sums it up."""

from __future__ import annotations

import dataclasses
import hmac
from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedexec.data.holdout import mixed
from fedexec.site_stats.request import Request
from fedexec.site_stats.rows import Rows, Selection
from fedexec.site_stats.service import Answer
from fedexec.site_stats.steps import Header, step_of

_ODD = np.uint64(0xD6E8FEB86659FD93)
# Fewer people than this may all lack a value by chance.
_NO_CHANCE = 10


def total(answers: Sequence[Answer], key: bytes) -> np.ndarray:
    """The answer of a site that withholds nothing."""
    request, rows = answers[0].request, rows_of(answers)
    in_cohort = sum(answer.selection.in_cohort.sum() for answer in answers)
    header = completed(Header(in_cohort, len(rows)), rows, answers, 1, key)
    step = step_of(request)
    return step.pack(header, step.run(rows, request, parameters_of(answers)))


def rows_of(answers: Sequence[Answer]) -> Rows:
    parts = [answer.selection.rows for answer in answers]
    clients = np.repeat(np.arange(len(parts)), list(map(len, parts)))
    rows = Rows.join(parts)
    return dataclasses.replace(rows, client=clients) if answers[0].request.by_client else rows


def parameters_of(answers: Sequence[Answer]) -> np.ndarray:
    """Those of other sites' clients are NaN."""
    request = answers[0].request
    if request.clients == 1:
        return answers[0].parameters
    parameters = np.full(step_of(request).parameters, np.nan)
    for answer in answers:
        parameters[answer.start : answer.start + len(answer.parameters)] = answer.parameters
    return parameters


def completed(
    header: Header, rows: Rows, answers: Sequence[Answer], least: int, key: bytes
) -> Header:
    """Adds what a header says of the `rows` that are used. Fewer than `least` people are none."""
    request, people = answers[0].request, rows.people
    if request.statistic == "kaplan_meier":
        people = mixed(people) + rows.group.astype(np.uint64)
    header = header._replace(repeats=len(pd.unique(people)) < len(people))
    if request.event is not None:
        header = header._replace(**_sides([answer.selection for answer in answers], least))
    if request.statistic != "histogram":  # Which has only one step.
        header = header._replace(
            version=version(rows, request, [a.client_id for a in answers], key)
        )
    return header


def _sides(selections: Sequence[Selection], least: int) -> dict[str, bool]:
    """Whether missing values take those with an event away, or those without."""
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
    return {
        "censored": censored >= least,
        "ended": ended >= least,
        "lost_censored": lost_censored >= least,
        "lost_ended": lost_ended >= least,
        "lopsided": used >= least and max(losses) >= max(least, _NO_CHANCE),
    }


def version(rows: Rows, request: Request, clients: Sequence[str], key: bytes) -> int:
    """Changes with the rows' values, but not with their order, which a loader may not keep.

    Without the secret `key`, no guess at the rows can be tested. It differs between questions, or
    it would show whether two have the same rows. Floats add a million sites' exactly.
    """
    summed = 0
    for chunk in rows.chunks(8):
        hashes = np.zeros(len(chunk), np.uint64)
        own = (chunk.outcome, chunk.event, chunk.offset, chunk.group, chunk.layer, chunk.client)
        for values in (*chunk.factors, *own):
            hashes ^= np.asarray(values, float).view(np.uint64)
            hashes *= _ODD
            hashes ^= hashes >> 32
        summed += int(mixed(hashes).sum())
    message = repr([request.question, clients, summed % 2**64]).encode()
    return int.from_bytes(hmac.digest(key, message, "sha256")[:4])
