"""Turns a user's expression, in Python's syntax, into a tree for the sites. Nothing is run."""

from __future__ import annotations

import ast
import datetime
from collections.abc import Mapping
from typing import Any, NamedTuple

from fedexec.data.convert.levels import level_key
from fedexec.errors import ArgumentError
from fedexec.site_stats.expressions import FUNCTIONS, MAX_DEPTH, Expression, columns_in
from fedexec.stats.columns import Kind, kind_of

MAX_TEXT = 20_000
_ARITHMETIC = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Pow: "**",
}
_COMPARISONS = {
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}
_LOGIC = {ast.And: "and", ast.Or: "or", ast.BitAnd: "and", ast.BitOr: "or"}


class Value(NamedTuple):
    tree: Expression
    kind: Kind


def syntax_of(text: Any, what: str) -> ast.expr:
    if not isinstance(text, str) or len(text) > MAX_TEXT:
        raise ArgumentError(f"{what} must be text of up to {MAX_TEXT:,} characters.")
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ArgumentError(
            f"Cannot read {what} {text[:200]!r}. Write it as in Python: == for equality, and, or "
            'and not in lower case, and a name with spaces as Q("heart rate").'
        ) from None


def parse(text: Any, kinds: Mapping[str, Kind], what: str) -> Value:
    """A column's name, however it is spelled, or an expression."""
    if isinstance(text, str) and text in kinds:
        return Value(["column", text], kinds[text])
    return translate(syntax_of(text, what), kinds)


def translate(node: ast.expr, kinds: Mapping[str, Kind]) -> Value:
    value = _Translator(kinds).value(node, 1)
    columns_in([value.tree])
    return value


def as_number(value: Value, what: str) -> Expression:
    if isinstance(value.kind, list):
        name = value.tree[1]
        raise ArgumentError(
            f"{what} needs a number, but {name} is a category. Compare it with a level, as in "
            f"{name} == {value.kind[-1]!r}."
        )
    return value.tree


def as_condition(value: Value, what: str) -> Expression:
    if value.kind != "boolean":
        raise ArgumentError(f'{what} needs a condition, such as "age >= 18".')
    return value.tree


def function_name(node: ast.expr) -> str | None:
    """What a node calls. NumPy's prefix makes no difference."""
    called = node.func if isinstance(node, ast.Call) else None
    if isinstance(called, ast.Attribute) and getattr(called.value, "id", "") in ("np", "numpy"):
        return called.attr
    return getattr(called, "id", None)


def literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise ArgumentError(
            f"{ast.unparse(node)} must be written out here, with text in quotes."
        ) from None


def position_of(level: Any, levels: list, name: str) -> int:
    if level in levels:
        return levels.index(level)
    for position, known in enumerate(levels):
        if level_key(str(level)) == level_key(str(known)):
            return position
    raise ArgumentError(f"{name} has no level {level!r}. Its levels are {levels}.")


class _Translator:
    def __init__(self, kinds: Mapping[str, Kind]) -> None:
        self._kinds = kinds

    def value(self, node: ast.expr, depth: int) -> Value:
        if depth > MAX_DEPTH:
            raise ArgumentError(f"An expression may be nested {MAX_DEPTH} deep at most.")

        def numbers(*parts: ast.expr) -> list[Expression]:
            return [as_number(self.value(part, depth + 1), "Arithmetic") for part in parts]

        def logic(name: str, *parts: ast.expr) -> Value:
            trees = [as_condition(self.value(part, depth + 1), repr(name)) for part in parts]
            return Value([name, *trees], "boolean")

        if isinstance(node, ast.Name):
            return self._column(node.id)
        if isinstance(node, ast.Constant) and isinstance(node.value, (int, float)):
            if not abs(node.value) < 1e308:
                raise ArgumentError("A number in an expression must be finite.")
            return Value(float(node.value), "boolean" if type(node.value) is bool else "number")
        if isinstance(node, ast.BoolOp):
            return logic(_LOGIC[type(node.op)], *node.values)
        if isinstance(node, ast.BinOp) and type(node.op) in _LOGIC:
            parts = [self.value(part, depth + 1) for part in (node.left, node.right)]
            if any(part.kind != "boolean" for part in parts):
                raise ArgumentError(
                    f"Cannot use {ast.unparse(node)[:200]}. & and | join conditions in "
                    'parentheses, as in "(visit == 1) & (age > 60)". Models have no random effects.'
                )
            return Value([_LOGIC[type(node.op)], *(part.tree for part in parts)], "boolean")
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitXor):
            raise ArgumentError("Write a power as age ** 2, and in a formula as I(age ** 2).")
        if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
            return Value([_ARITHMETIC[type(node.op)], *numbers(node.left, node.right)], "number")
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, (ast.Not, ast.Invert)):
            return logic("not", node.operand)
        if isinstance(node, ast.UnaryOp):
            return Value(
                ["-" if type(node.op) is ast.USub else "+", 0, *numbers(node.operand)], "number"
            )
        if isinstance(node, ast.Compare):
            links = zip([node.left, *node.comparators], node.ops, node.comparators)
            return Value(["and", *(self._compare(*link, depth + 1) for link in links)], "boolean")
        if isinstance(node, ast.Call) and len(node.args) == 1 and not node.keywords:
            if (name := function_name(node)) == "Q":
                return self._column(literal(node.args[0]))
            if name == "I":
                return self.value(node.args[0], depth + 1)
            if name in FUNCTIONS:
                return Value([name, *numbers(*node.args)], "number")
        raise ArgumentError(
            f"Cannot use {ast.unparse(node)[:200]}. An expression has columns, numbers, "
            'arithmetic, comparisons, "is None", and, or, not, and the functions '
            f"{', '.join(FUNCTIONS)}."
        )

    def _column(self, name: str) -> Value:
        return Value(["column", name], kind_of(name, self._kinds))

    def _compare(self, left: ast.expr, op: ast.cmpop, right: ast.expr, depth: int) -> Expression:
        if isinstance(op, (ast.In, ast.NotIn)) and isinstance(
            right, (ast.List, ast.Tuple, ast.Set)
        ):
            choices = [self._compare(left, ast.Eq(), each, depth + 1) for each in right.elts]
            found = ["or", 0, *choices]
            return found if isinstance(op, ast.In) else ["not", found]
        if isinstance(op, (ast.Is, ast.IsNot)) and getattr(right, "value", 0) is None:
            missing = ["missing", self.value(left, depth).tree]
            return missing if isinstance(op, ast.Is) else ["not", missing]
        if type(op) not in _COMPARISONS:
            raise ArgumentError('"in" takes a list, and "is" takes None.')
        name, swapped = _COMPARISONS[type(op)], isinstance(left, ast.Constant)
        first, other = (
            (self.value(right, depth), left) if swapped else (self.value(left, depth), right)
        )
        second: Expression
        if isinstance(first.kind, list):
            if name not in ("==", "!="):
                raise ArgumentError(f"The levels of {first.tree[1]} have no order. Use in [...].")
            second = position_of(literal(other), first.kind, first.tree[1])
        elif first.kind == "date" and isinstance(other, ast.Constant):
            second = _days(other.value)
        else:
            second = as_number(self.value(other, depth), "This comparison")
        return [name, second, first.tree] if swapped else [name, first.tree, second]


def _days(text: Any) -> int:
    try:
        return (datetime.date.fromisoformat(text) - datetime.date(1970, 1, 1)).days
    except (TypeError, ValueError):
        raise ArgumentError(f"Write a date as '2024-12-31', not {text!r}.") from None
