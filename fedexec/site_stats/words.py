"""Writes expressions and questions as a researcher would, for those who review and audit them.

The words come from a request alone. They are one line of printable text, in which no name or level
can pass for anything else.
"""

from __future__ import annotations

import ast
import datetime
import hashlib
import keyword
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedexec.site_stats.expressions import CLIENT, Expression, columns_in, is_condition, is_filled
from fedexec.site_stats.request import MODELS, OVER_TIME, Factor, Request

Kinds = Mapping[str, Any]

ARITHMETIC = {
    "+": ast.Add(),
    "-": ast.Sub(),
    "*": ast.Mult(),
    "/": ast.Div(),
    "//": ast.FloorDiv(),
    "**": ast.Pow(),
}
COMPARISONS = {
    "<": ast.Lt(),
    "<=": ast.LtE(),
    ">": ast.Gt(),
    ">=": ast.GtE(),
    "==": ast.Eq(),
    "!=": ast.NotEq(),
}
_LOGIC = {"and": ast.And(), "or": ast.Or()}
_EPOCH = datetime.datetime(1970, 1, 1)
_FURTHER_LEVEL = ast.Name("<a further level>")
_LONGEST_CLAUSE = 2000


def question(request: Request) -> str:
    """The same for each of its steps, as in `glm of died ~ age (binomial), where age <= 50`."""
    return ", ".join(_clauses(request, None))


def for_log(request: Request, edges: Sequence[float] | None) -> str:
    """With a histogram's edges, if known. Each clause is cut by itself, so none hides another."""

    def cut(clause: str) -> str:
        if not (rest := clause[_LONGEST_CLAUSE:]):
            return clause
        digest = hashlib.sha256(rest.encode()).hexdigest()[:8]
        return f"{clause[:_LONGEST_CLAUSE]} <cut: {len(rest):,} more characters, digest {digest}>"

    return ", ".join(map(cut, _clauses(request, edges)))


def expression(tree: Expression, kinds: Kinds) -> str:
    return ast.unparse(_syntax(tree, kinds))


def column(name: str) -> str:
    return ast.unparse(_column(name))


def _clauses(request: Request, edges: Sequence[float] | None) -> Iterator[str]:
    kinds, statistic = request.columns, request.statistic
    if statistic in MODELS:
        yield f"{statistic} of {_formula(request)}" + f" ({request.family})" * (statistic == "glm")
    elif request.factors:
        yield f"{statistic} of {', '.join(expression(f.value, kinds) for f in request.factors)}"
    else:
        yield statistic
    if request.table is not None:
        yield f"in the table {request.table}"
    if edges is not None:
        yield f"with the bins [{', '.join(str(_whole(edge)) for edge in edges)}]"
    if request.outcome is not None and statistic != "glm":
        role = "duration" if statistic in OVER_TIME else "label"
        yield f"with the {role} {expression(request.outcome, kinds)}"
    if request.event is not None:
        yield f"the event {expression(request.event, kinds)}"
    if request.entry is not None:
        yield f"the entry {expression(request.entry, kinds)}"
    if request.weights is not None:
        yield f"weighted by {expression(request.weights, kinds)}"
    if request.random:
        yield "with a random intercept for each client"
    if request.group is not None:
        yield f"by {expression(request.group, kinds)}"
    if request.each_client:
        yield "by client"
    if request.strata:
        strata = (expression(stratum, kinds) for stratum in request.strata)
        yield f"within each level of {', and of '.join(strata)}"
    if request.by_client:
        yield "within each client"
    if request.where is not None:
        yield f"where {expression(request.where, kinds)}"
    if request.holdout is not None:
        side = "the" if request.held_out else "all but the"
        yield f"in {side} {request.holdout * 100:g}% held out by the seed {request.seed}"


def _formula(request: Request) -> str:
    kinds = request.columns
    factors = [_factor(factor, kinds) for factor in request.factors]
    terms = [":".join(factors[index] for index in term) for term in request.terms if term]
    if request.offset != 0:
        terms.append(f"offset({expression(request.offset, kinds)})")
    if request.statistic != "glm":
        return " + ".join(terms)
    right = " + ".join(terms if [] in request.terms else ["0", *terms]) or "1"
    return f"{_factor(Factor(value=request.outcome), kinds)} ~ {right}"


def _factor(factor: Factor, kinds: Kinds) -> str:
    node = _syntax(factor.value, kinds)
    has_levels = isinstance(_kind(factor.value, kinds), list) or factor.value == ["column", CLIENT]
    if factor.category and not has_levels and not is_condition(factor.value, kinds):
        return ast.unparse(_call("C", node))
    return ast.unparse(
        node if isinstance(node, (ast.Name, ast.Call, ast.Subscript)) else _call("I", node)
    )


def _syntax(tree: Expression, kinds: Kinds) -> ast.expr:
    if not isinstance(tree, list):
        number = ast.Constant(_whole(abs(tree)))
        return ast.UnaryOp(ast.USub(), number) if tree < 0 else number
    operator, *operands = tree
    if operator == "column":
        return _column(operands[0])
    if operator in _LOGIC:
        return _joined(operator, operands, kinds)
    if operator == "linear":
        return _score(operands, kinds)
    if conditions := _flow(tree):
        return _call("first_unmet", *(_syntax(each, kinds) for each in conditions))
    parts = [_syntax(operand, kinds) for operand in operands]
    if operator in COMPARISONS:
        for own, other in (0, 1), (1, 0):
            if named := _named(operands[other], operands[own], kinds):
                is_day = operands[own][0] == "floor"
                parts[own] = _syntax(operands[own][1], kinds) if is_day else parts[own]
                parts[other] = named
        return ast.Compare(parts[0], [COMPARISONS[operator]], [parts[1]])
    if operator == "days" and "date" in map(kinds.get, columns_in(operands)):
        later, earlier = (_moment(each) or part for each, part in zip(operands, parts))
        return ast.BinOp(later, ast.Sub(), earlier)
    if is_filled(tree):
        return _call("fillna", parts[2], _filling(tree, kinds) or parts[1])
    if operator == "if":
        return ast.IfExp(*parts)
    if operator == "cr":
        spline = ast.Call(ast.Name("cr"), parts[:1], [ast.keyword("knots", ast.List(parts[2:]))])
        return ast.Subscript(spline, parts[2 + int(operands[1])])
    if operator == "given":
        return ast.IfExp(parts[0], parts[1], ast.Constant(None))
    if operator in ("+", "-") and operands[0] == 0:
        return parts[1] if operator == "+" else ast.UnaryOp(ast.USub(), parts[1])
    if operator in ARITHMETIC:
        return ast.BinOp(parts[0], ARITHMETIC[operator], parts[1])
    if operator == "missing":
        return ast.Compare(parts[0], [ast.Is()], [ast.Constant(None)])
    if operator == "not" and isinstance(parts[0], ast.Compare):
        # Not everybody knows how far a bare `not` reaches.
        return ast.Call(ast.Name("not "), parts, [])
    if operator == "not":
        return ast.UnaryOp(ast.Not(), parts[0])
    return _call(operator, *parts)


def _score(operands: list[Expression], kinds: Kinds) -> ast.expr:
    """A model's, to four digits. As text, since a long chain of + is too deep a tree to write."""
    terms = [f"{operands[0]:.4g}"] * bool(operands[0])
    for by, part in zip(operands[1::2], operands[2::2]):
        term = ast.BinOp(ast.Name(f"{by:.4g}"), ast.Mult(), _syntax(part, kinds))
        terms.append(ast.unparse(term.left if part == 1 else term))
    first, *others = terms or ["0"]
    signed = (f"- {term[1:]}" if term[0] == "-" else f"+ {term}" for term in others)
    return _call("score", ast.Name(" ".join([first, *signed])))


def _flow(tree: Expression) -> list[Expression]:
    """Its conditions, if it is how `Cohort.flow` travels: how many a row meets before one fails."""
    conditions: list[Expression] = []
    while isinstance(tree, list):
        if (
            tree[0] != "if"
            or not is_filled(tree[1])
            or [tree[1][2], tree[3]] != [0, len(conditions)]
        ):
            return []
        conditions, tree = [*conditions, tree[1][3]], tree[2]
    return conditions if tree == len(conditions) else []


def _joined(operator: str, operands: list[Expression], kinds: Kinds) -> ast.expr:
    if operator == "or" and operands[0] == 0 and operands[1:]:  # How `in [...]` travels.
        operands = operands[1:]
    parts = [_syntax(operand, kinds) for operand in operands]
    if len(parts) > 1:
        return ast.BoolOp(_LOGIC[operator], parts)
    return parts[0] if is_condition(operands[0], kinds) else _call("bool", parts[0])


def _filling(tree: Expression, kinds: Kinds) -> ast.expr | None:
    """The level or the date that fills a column's gaps, if it is one."""
    *_, value, filled = tree
    if isinstance(levels := _kind(filled, kinds), list) and value == len(levels):
        return _FURTHER_LEVEL
    return _named(value, filled, kinds)


def _named(number: Expression, tree: Expression, kinds: Kinds) -> ast.expr | None:
    """The level or the date that a number stands for beside `tree`, if it does."""
    if isinstance(number, list) or not isinstance(tree, list):
        return None
    if tree == ["column", CLIENT]:
        return ast.Name(f"<number {_whole(number)} in the question>")
    if isinstance(kind := _kind(tree, kinds), list) and number in range(len(kind)):
        return _FURTHER_LEVEL if kind[int(number)] is None else ast.Constant(kind[int(number)])
    by_day = tree[0] == "floor" and number % 1 == 0
    return _moment(number, by_day) if _kind(tree[1] if by_day else tree, kinds) == "date" else None


def _moment(days: Expression, day: bool = False) -> ast.expr | None:
    if isinstance(days, list) or not -700_000 < days < 2_900_000:
        return None
    moment = _EPOCH + datetime.timedelta(days)
    return ast.Constant(str(moment.date() if day else moment))


def _kind(tree: Expression, kinds: Kinds) -> Any:
    if is_filled(tree) and isinstance(levels := _kind(tree[3], kinds), list):
        return levels if tree[2] != len(levels) else [*levels, None]
    return kinds.get(tree[1]) if isinstance(tree, list) and tree[0] == "column" else None


def _column(name: str) -> ast.expr:
    if name == CLIENT:
        return ast.Name("client")
    is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return ast.Name(name) if is_plain and name != "client" else _call("Q", ast.Constant(name))


def _call(function: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(function), list(arguments), [])


def _whole(number: float) -> float:
    return int(number) if abs(number) < 1e15 and number == int(number) else number
