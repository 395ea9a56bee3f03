"""Arithmetic on columns, as a tree of JSON lists such as `[">", ["column", "age"], 18]`.

Every value is a float. A truth is 0 or 1, a category is its level's position, and NaN is missing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fedexec.errors import ArgumentError, DataError

Expression = Any
MAX_DEPTH = 50
MAX_NODES = 20_000

FUNCTIONS = {
    name: getattr(np, name)
    for name in ("abs", "ceil", "exp", "floor", "log", "log10", "log1p", "log2", "sqrt")
}
# These give a missing value wherever they are given one.
_STRICT: dict[str, Any] = {
    **FUNCTIONS,
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "//": np.floor_divide,
    "**": np.power,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "not": np.logical_not,
}


def _either(decides: float, *parts: Any) -> Any:
    """As in SQL: one part that decides outweighs any that are missing."""
    decided = functools.reduce(np.logical_or, (part == decides for part in parts))
    return np.where(decided, decides, np.where(_any_missing(parts), np.nan, 1 - decides))


_LENIENT: dict[str, Callable[..., Any]] = {
    "and": functools.partial(_either, 0.0),
    "or": functools.partial(_either, 1.0),
    "missing": lambda part: np.isnan(part).astype(float),
}
# These give a truth.
CONDITIONS = ("<", "<=", ">", ">=", "==", "!=", "not", *_LENIENT)


def columns_in(expressions: Iterable[Expression]) -> list[str]:
    """Raises `ArgumentError` unless they are well formed, and within the limits."""
    names: dict[str, None] = {}
    for count, node in enumerate(node for tree in expressions for node in _walk(tree, 1)):
        if count >= MAX_NODES:
            raise ArgumentError(f"A statistic's expressions may have {MAX_NODES:,} parts at most.")
        if isinstance(node, list) and node[0] == "column":
            names[node[1]] = None
    return list(names)


def _walk(node: Expression, depth: int) -> Iterator[Expression]:
    if depth > MAX_DEPTH:
        raise ArgumentError(f"An expression may be nested {MAX_DEPTH} deep at most.")
    if not _is_well_formed(node):
        raise ArgumentError("An expression has a part that this fedexec does not know.")
    yield node
    if isinstance(node, list) and node[0] != "column":
        for part in node[1:]:
            yield from _walk(part, depth + 1)


def _is_well_formed(node: Expression) -> bool:
    if type(node) in (int, float):
        return abs(node) < 1e308
    if not isinstance(node, list) or len(node) < 2 or not isinstance(node[0], str):
        return False
    if node[0] in _STRICT:
        return len(node) == 1 + _STRICT[node[0]].nin
    if node[0] == "column":
        return len(node) == 2 and isinstance(node[1], str)
    return node[0] in ("and", "or") or (node[0] == "missing" and len(node) == 2)


def conditions_in(where: Expression) -> list[Expression]:
    """Those that a row must all meet."""
    if isinstance(where, list) and where[0] == "and":
        return [condition for part in where[1:] for condition in conditions_in(part)]
    return [] if where is None else [where]


def meeting(where: Expression, columns: Mapping[str, np.ndarray], size: int) -> np.ndarray:
    """A mask of the rows. One that a condition shuts out causes no error in another.

    So `dose > 0 and log(dose) > 1` works, and no error tells of anyone outside an approved cohort.
    """
    kept, failed = np.ones(size, bool), np.zeros(size, bool)
    for condition in conditions_in(where):
        value = evaluate(condition, columns, own := np.zeros(size, bool))
        kept &= own | (value == 1)
        failed |= own
    if (kept & failed).any():
        evaluate(where, {name: values[kept] for name, values in columns.items()})
    return kept


def evaluate(
    node: Expression, columns: Mapping[str, np.ndarray], failed: np.ndarray | None = None
) -> Any:
    """Raises `DataError` where values that are present have no finite result.

    Args:
        failed: A mask in which to mark those rows instead.
    """
    if not isinstance(node, list):
        return np.float64(node)
    if node[0] == "column":
        return columns[node[1]]
    parts = [evaluate(part, columns, failed) for part in node[1:]]
    if node[0] in _LENIENT:
        return _LENIENT[node[0]](*parts)
    with np.errstate(all="ignore"):
        result = _STRICT[node[0]](*parts)
    missing = _any_missing(parts)
    if failed is not None:
        failed |= ~(np.isfinite(result) | missing)
    elif not np.all(np.isfinite(result) | missing):
        raise DataError(
            f"{node[0]!r} of {', '.join(columns_in([node])) or 'a number'} is not a finite number "
            "in every row, as with log(0) or a division by 0. Leave those rows out with where=."
        )
    return np.where(missing, np.nan, result)


def _any_missing(parts: Iterable[Any]) -> Any:
    return functools.reduce(np.logical_or, map(np.isnan, parts))
