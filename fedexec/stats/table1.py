"""A paper's first table, made of `describe`."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from fedexec.stats.columns import Kind
from fedexec.stats.description import Described, described
from fedexec.stats.notes import WholeFrame, label, listed, noted, rows_left_out, why_withheld
from fedexec.stats.query import Query

# What stands for a figure that a site withheld, or that has no value.
_NONE = "–"


def table1(query: Query, by: str | None) -> pd.DataFrame:
    everybody, is_weighted = query, query.fixed.get("weights") is not None
    if by is not None and (group := query.divided(by)[1].fixed.get("group")) is not None:
        # So that the groups add up to the whole.
        known = ["not", ["missing", group]]
        kinds = {name: kind for name, kind in query.kinds.items() if ["column", name] != group}
        everybody = dataclasses.replace(query, where=["and", query.where or 1, known])
    else:
        kinds = dict(query.kinds)
    whole = described(everybody, None, kinds)
    parts = None if by is None else described(query, by, kinds)
    if parts is not None:
        whole.query.means()  # It starts all again if the rows have changed since.
    groups = {} if parts is None else {k: t for k, t in parts.tables.items() if t["count"].iloc[0]}
    tables, rows = [whole.tables[None], *groups.values()], []
    rows.append(("n", "rows", [_count(table["count"].iloc[0]) for table in tables], ""))
    if is_weighted:
        rows.append(("n", "weighted", [_count(t["weight"].iloc[0], 1) for t in tables], ""))
    start = 1
    for name, kind in kinds.items():
        size = 1 + len(kind) * isinstance(kind, list)
        own, start = [table.iloc[start : start + size] for table in tables], start + size
        difference = _difference(own[1:], kind)
        for what, cells in _rows(own, kind, is_weighted):
            rows.append((label(name), what, cells, difference))
            difference = ""
    # With levels in the rows' order, pandas drops a row without a warning about sorting.
    codes, levels = zip(*(pd.Index([row[place] for row in rows]).factorize() for place in (0, 1)))
    index = pd.MultiIndex(levels, codes)
    table = WholeFrame([row[2] for row in rows], index, ["Overall", *map(str, groups)])
    if len(groups) > 1:
        table.insert(len(tables), "SMD", [row[3] for row in rows], allow_duplicates=True)
    table.columns.name = label(by)
    notes = [note for each in (whole, parts) if each for note in each.notes]
    for each, where in ((whole, "overall"), (parts, "from a group")):
        if each and (most := _most_withheld(each)):
            why = why_withheld(each.query.header)
            notes.append(
                f"The sites withheld some people {where}, because {why}. Fewer than: {most}."
            )
    if needs := [label(by)] * (by not in (None, "client")) + ["a weight above 0"] * is_weighted:
        notes += rows_left_out((parts or whole).query.header, " or ".join(needs))
    return noted(table, list(dict.fromkeys(notes)))


def _most_withheld(found: Described) -> str:
    """The bound for all rows, and for each row that has a higher one."""
    bounds = np.max([table["withheld"] for table in found.tables.values()], axis=0)
    names = next(iter(found.tables.values())).index
    own = {name.partition("=")[0]: n for name, n in zip(names, bounds) if n > bounds[0]}
    said = [f"{n} for {name}" for name, n in own.items()]
    return listed(said + [f"{bounds[0]} for {'the rest' if own else 'each row'}"] * bool(bounds[0]))


def _rows(
    tables: Sequence[pd.DataFrame], kind: Kind, is_weighted: bool
) -> Iterator[tuple[str, list[str]]]:
    """Each table has one column's rows of `describe`. Shares are of the known values."""
    firsts, digits = [table.iloc[0] for table in tables], int(is_weighted)
    if isinstance(kind, list):
        for place, level in enumerate(kind, 1):
            own = [table.iloc[place] for table in tables]
            if any(x["count"] != 0 for x in own):
                cells = [_share(x["weight"], x["mean"], digits) for x in own]
                yield f"{label(level)}, n (%)", cells
    elif kind == "boolean":
        yield "n (%)", [_share(x["weight"] * x["mean"], x["mean"], digits) for x in firsts]
    else:
        # Enough to give the deviation two digits.
        spread = firsts[0]["std"] if firsts[0]["std"] > 0 else 10
        places = int(np.clip(1 - np.floor(np.log10(spread)), 1, 12))

        def write(form: str, *values: float) -> str:
            texts = [_date(v) if kind == "date" else _count(v, places) for v in values]
            return _NONE if np.isnan(values[0]) else form.format(*texts)

        if kind == "number":
            yield "mean (SD)", [write("{} ({})", *x[["mean", "std"]]) for x in firsts]
        yield "median [Q1, Q3]", [write("{} [{}, {}]", *x[["50%", "25%", "75%"]]) for x in firsts]
    if any(x["missing"] != 0 for x in firsts):
        yield "missing", [_count(x["missing"]) for x in firsts]


def _count(value: float, digits: int = 0) -> str:
    return _NONE if np.isnan(value) else f"{value:z.{digits}f}"


def _share(count: float, share: float, digits: int) -> str:
    return _NONE if np.isnan(share) else f"{_count(count, digits)} ({100 * share:z.1f})"


def _date(days: float) -> str:
    return _NONE if np.isnan(days) else str(np.datetime64(int(days // 1), "D"))


def _difference(tables: Sequence[pd.DataFrame], kind: Kind) -> str:
    """The mean over all pairs of groups, as in R's tableone. For a category, Yang and Dalton's."""
    moments = []
    for table in tables:
        means = table["mean"].to_numpy()[isinstance(kind, list) :]
        is_share = isinstance(kind, list) or kind == "boolean"
        spread = np.diag(means) - np.outer(means, means) if is_share else table[["std"]] ** 2
        moments.append((means, np.asarray(spread)))
    if len(moments) < 2 or any(np.isnan(spread).any() for _, spread in moments):
        return _NONE
    found = []
    for (first, one), (second, other) in itertools.combinations(moments, 2):
        gap, inverse = first - second, np.linalg.pinv(pooled := (one + other) / 2, 1e-12)
        # Groups that differ where neither varies are infinitely far apart.
        rounding = 1e-12 * np.abs(first).max(initial=0)
        is_finite = np.allclose(pooled @ inverse @ gap, gap, 1e-6, rounding)
        found.append(max(gap @ inverse @ gap, 0) ** 0.5 if is_finite else np.inf)
    return f"{np.mean(found):.3f}"
