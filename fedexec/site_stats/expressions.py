"""Arithmetic on columns, as a tree of JSON lists such as `[">", ["column", "age"], 18]`.

Every value is a float. A truth is 0 or 1, a category is its level's position, a date is days since
1970, and NaN is missing. Infinity marks what has no result, such as log(0).

Some nodes come only from models:

- `["linear", a, b, x, c, y, ...]` is a + b x + c y + ...
- `["given", condition, x]` is x where that holds, and otherwise missing.
- `["cr", x, i, *knots]` is the natural spline that is 1 at the knot i, and 0 at the others.
- `["bin", x, *cuts]` is how many of the cuts lie below x.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedexec.concurrency import cancellation
from fedexec.errors import ArgumentError, DataError

Expression = Any
MAX_DEPTH = 50
MAX_NODES = 20_000
MAX_KNOTS = 20
# The column that a site adds. It has the client's place in a question, so no site learns of
# another's IDs.
CLIENT = "<client>"

FUNCTIONS = {
    name: getattr(np, name)
    for name in ("abs", "ceil", "exp", "floor", "log", "log10", "log1p", "log2", "sqrt")
}
_MILLISECONDS = 86_400_000


def _days(later: Any, earlier: Any) -> Any:
    """To the millisecond, so that equal stays are equal whatever their dates' rounding."""
    return np.rint((later - earlier) * _MILLISECONDS) / _MILLISECONDS


def _spline(x: Any, column: float, *knots: float) -> Any:
    """It goes on straight beyond the outer knots."""
    from scipy.interpolate import CubicSpline  # Or every command would load it.

    spline = CubicSpline(knots, np.eye(len(knots))[int(column)], bc_type="natural")
    inside = np.clip(x, knots[0], knots[-1])
    return spline(inside) + spline(inside, 1) * (x - inside)


# These give a missing value wherever they are given one.
_STRICT: dict[str, Any] = {
    **FUNCTIONS,
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "//": np.floor_divide,
    "**": np.power,
    "days": _days,
    "cr": _spline,
    "bin": lambda x, *cuts: np.searchsorted(cuts, x),
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "not": np.logical_not,
}


def _either(decides: float, *parts: Any) -> Any:
    """As in SQL: one part that decides outweighs any that are missing, or that have no result."""
    undecided = np.where(_any(np.isnan, parts), np.nan, 1 - decides)
    undecided = np.where(_any(np.isinf, parts), np.inf, undecided)
    return np.where(_any(lambda part: part == decides, parts), decides, undecided)


_LENIENT: dict[str, Callable[..., Any]] = {
    "and": functools.partial(_either, 0.0),
    "or": functools.partial(_either, 1.0),
    "missing": lambda part: np.where(np.isinf(part), np.inf, np.isnan(part)),
    "if": lambda test, yes, no: np.where(np.isfinite(test), np.where(test, yes, no), test),
    "given": lambda test, value: np.where(test == 1, value, np.nan),
}
# These give a truth.
CONDITIONS = ("<", "<=", ">", ">=", "==", "!=", "not", "and", "or", "missing")


def columns_in(expressions: Iterable[Expression]) -> list[str]:
    """Raises `ArgumentError` unless they are well formed, and within the limits."""
    names: dict[str, None] = {}
    for count, node in enumerate(node for tree in expressions for node in _walk(tree, 1)):
        if count >= MAX_NODES:
            raise ArgumentError(f"A statistic's expressions may have {MAX_NODES:,} parts at most.")
        if isinstance(node, list) and node[0] == "column":
            names[node[1]] = None
    return list(names)


def operators_in(expression: Expression) -> set[str]:
    return {node[0] for node in _walk(expression, 1) if isinstance(node, list)}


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
    if not isinstance(node, list):
        return _are_numbers([node])
    if len(node) < 2 or not isinstance(node[0], str):
        return False
    if node[0] == "cr":
        return are_knots(node[3:]) and node[2] in range(len(node) - 3)
    if node[0] == "bin":
        return _are_numbers(node[2:])
    if node[0] == "linear":
        return len(node) % 2 == 0 and _are_numbers([node[1], *node[2::2]])
    if node[0] in _STRICT:
        return len(node) == (2 if node[0] in (*FUNCTIONS, "not") else 3)
    if node[0] == "column":
        return len(node) == 2 and isinstance(node[1], str)
    return node[0] in ("and", "or") or len(node) == {"missing": 2, "given": 3, "if": 4}.get(node[0])


def _are_numbers(nodes: Iterable[Expression]) -> bool:
    return all(type(node) in (int, float) and abs(node) < 1e308 for node in nodes)


def are_knots(knots: Sequence[Any]) -> bool:
    """Whether they rise, by steps from which floats can make a spline."""
    if not (3 <= len(knots) <= MAX_KNOTS and _are_numbers(knots)):
        return False
    span = knots[-1] - knots[0]
    return 1e-50 < span < 1e50 and min(b - a for a, b in itertools.pairwise(knots)) > 1e-9 * span


def is_condition(tree: Expression, kinds: Mapping[str, Any]) -> bool:
    """Whether it is 0, 1 or missing in every row."""
    if not isinstance(tree, list):
        return tree in (0, 1)
    if tree[0] == "column":
        return kinds.get(tree[1]) == "boolean"
    if tree[0] == "if":
        return all(is_condition(branch, kinds) for branch in tree[2:])
    return tree[0] in CONDITIONS


def is_filled(tree: Expression) -> bool:
    """Whether it is how `fillna(tree[3], tree[2])` travels."""
    return isinstance(tree, list) and tree[0] == "if" and tree[1] == ["missing", tree[3]]


def conditions_in(where: Expression) -> list[Expression]:
    """Those that a row must all meet."""
    if isinstance(where, list) and where[0] == "and":
        return [condition for part in where[1:] for condition in conditions_in(part)]
    return [] if where is None else [where]


def meeting(where: Expression, columns: Mapping[str, np.ndarray], size: int) -> np.ndarray:
    """A mask of the rows. One that a condition shuts out causes no error in another.

    So `dose > 0 and log(dose) > 1` works, and no error tells of anyone outside an approved cohort.
    """
    kept, values = np.ones(size, bool), [(c, evaluate(c, columns)) for c in conditions_in(where)]
    for _, value in values:
        kept &= (value == 1) | np.isinf(value)
    for condition, value in values:
        _refuse(kept & np.isinf(value), condition, columns)
    return kept


def value_of(node: Expression, columns: Mapping[str, np.ndarray], size: int) -> np.ndarray:
    """Raises `DataError` if a row has no result."""
    value = np.broadcast_to(evaluate(node, columns), size)
    _refuse(np.isinf(value), node, columns)
    return value


def evaluate(node: Expression, columns: Mapping[str, np.ndarray]) -> Any:
    cancellation.current().check()
    if not isinstance(node, list):
        return np.float64(node)
    if node[0] == "column":
        return columns[node[1]]
    if node[0] == "linear":  # Term by term, so that no matrix is held.
        pairs = zip(node[2::2], node[3::2])
        terms = (_strictly(np.multiply, float(by), evaluate(part, columns)) for by, part in pairs)
        add = functools.partial(_strictly, np.add)
        return functools.reduce(add, itertools.chain([np.float64(node[1])], terms))
    parts = [evaluate(part, columns) for part in node[1:]]
    if node[0] in _LENIENT:
        return _LENIENT[node[0]](*parts)
    return _strictly(_STRICT[node[0]], *parts)


def _strictly(function: Callable[..., Any], *parts: Any) -> Any:
    with np.errstate(all="ignore"):
        result = np.asarray(function(*parts), float)
    if all(np.isfinite(each).all() for each in (result, *parts)):
        return result
    result = np.where(_any(np.isinf, parts) | ~np.isfinite(result), np.inf, result)
    return np.where(_any(np.isnan, parts), np.nan, result)


def _refuse(failed: np.ndarray, node: Expression, columns: Mapping[str, np.ndarray]) -> None:
    """Names the part in which the first of the failed rows lost its result."""
    if not failed.any():
        return
    row = {name: values[failed.argmax()] for name, values in columns.items()}
    while inner := [part for part in node[1:] if math.isinf(evaluate(part, row))]:
        node = inner[0]
    raise DataError(
        f"{node[0]!r} of {', '.join(columns_in([node])) or 'a number'} is not a finite number "
        "in every row, as with log(0) or a division by 0. Leave those rows out with where=."
    )


def _any(test: Callable[[Any], Any], parts: Iterable[Any]) -> Any:
    return functools.reduce(np.logical_or, map(test, parts))
