"""Turns a user's expression, in Python's syntax, into a tree for the sites. Nothing is run."""

from __future__ import annotations

import ast
import contextlib
import datetime
import math
import re
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from fedexec.data.convert.levels import level_key
from fedexec.errors import ArgumentError
from fedexec.site_stats import words
from fedexec.site_stats.expressions import (
    CLIENT,
    FUNCTIONS,
    MAX_DEPTH,
    Expression,
    columns_in,
    evaluate,
)
from fedexec.stats import units
from fedexec.stats.columns import Kind, kind_of
from fedexec.stats.notes import label

MAX_TEXT = 20_000
_ARITHMETIC = {type(node): name for name, node in words.ARITHMETIC.items()}
_COMPARISONS = {type(node): name for name, node in words.COMPARISONS.items()}
_LOGIC = {ast.And: "and", ast.Or: "or", ast.BitAnd: "and", ast.BitOr: "or"}
# As `ast.unparse` writes it, with spaces that no quoted date has.
_BARE_DATE = re.compile(
    r"(?<![\w.])((19|20)\d\d ([-/]) [1-3]?\d \3 [1-3]?\d|[1-3]?\d ([-/]) [1-3]?\d \4 (19|20)\d\d)"
    r"(?![\w.])"
)
_QUOTE_DATES = "Write a date as '2024-12-31' or '2024-12-31 08:30', in quotes"


class Value(NamedTuple):
    tree: Expression
    kind: Kind


def syntax_of(text: Any, what: str) -> ast.expr:
    if not isinstance(text, str) or len(text) > MAX_TEXT:
        raise ArgumentError(f"{what} must be text of up to {MAX_TEXT:,} characters.")
    try:
        tree = ast.parse(text.strip(), mode="eval").body
        ast.unparse(tree)  # Which messages do, and which fails for a vast number or depth.
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ArgumentError(
            f"Cannot read {what} {text[:200]!r}. Write it as in Python: == for equality, and, or "
            'and not in lower case, a name with spaces as Q("heart rate"), and a date in quotes.'
        ) from None
    lines = text.strip().encode().splitlines()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):  # Python has made a Greek letter of the micro sign.
            node.id = lines[node.lineno - 1][node.col_offset : node.end_col_offset].decode()
    return tree


def parse(text: Any, kinds: Mapping[str, Kind], what: str) -> Value:
    """A column's name, however it is spelled, or an expression."""
    if isinstance(text, str) and text in kinds:
        return Value(["column", text], kinds[text])
    return translate(syntax_of(text, what), kinds)


def translate(node: ast.expr, kinds: Mapping[str, Kind]) -> Value:
    value = _Translator(kinds).value(node, 1)
    columns_in([value.tree])
    if bare := _BARE_DATE.search(ast.unparse(node)):
        raise ArgumentError(f"{bare[0]} is arithmetic. {_QUOTE_DATES}.")
    return value


def as_number(value: Value, what: str) -> Expression:
    if isinstance(value.kind, list):
        name = name_of(value.tree)
        raise ArgumentError(
            f"{what} needs a number, but {name} is a category. Compare it with a level, as in "
            f"{name} == {value.kind[-1]!r}."
        )
    return value.tree


def name_of(category: Expression) -> str:
    name = columns_in([category])[0]
    return "client" if name == CLIENT else label(name)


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
    name = label(name)
    if level is None:
        raise ArgumentError(f'None is no level. Write "{name} is None", or a level in quotes.')
    if level in levels:
        return levels.index(level)
    for position, known in enumerate(levels):
        if level_key(str(level)) == level_key(str(known)):
            return position
    raise ArgumentError(f"{name} has no level {level!r}. Its levels are {levels}.")


class _Translator:
    def __init__(self, kinds: Mapping[str, Kind]) -> None:
        self._kinds = kinds
        self._known: dict[ast.expr, Value] = {}

    def value(self, node: ast.expr, depth: int) -> Value:
        """A comparison asks twice for its sides, which would double the work at each depth."""
        if node not in self._known:
            self._known[node] = self._value(node, depth)
        return self._known[node]

    def _value(self, node: ast.expr, depth: int) -> Value:
        if depth > MAX_DEPTH:
            raise ArgumentError(f"An expression may be nested {MAX_DEPTH} deep at most.")

        def logic(name: str, *parts: ast.expr) -> Value:
            trees = [as_condition(self.value(part, depth + 1), repr(name)) for part in parts]
            return Value([name, *trees], "boolean")

        if isinstance(node, ast.Name):
            is_own = node.id == "client" and node.id not in self._kinds  # A column comes first.
            return self._column(CLIENT if is_own and CLIENT in self._kinds else node.id)
        if isinstance(node, ast.IfExp):
            return self._choice(node, depth + 1)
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
                    'parentheses, as in "(visit == 1) & (age > 60)". For a random intercept, pass '
                    'random="client" to glm.'
                )
            return Value([_LOGIC[type(node.op)], *(part.tree for part in parts)], "boolean")
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitXor):
            raise ArgumentError("Write a power as age ** 2, and in a formula as I(age ** 2).")
        if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
            return self._arithmetic(node, depth + 1)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, (ast.Not, ast.Invert)):
            return logic("not", node.operand)
        if isinstance(node, ast.UnaryOp):
            number = as_number(self.value(node.operand, depth + 1), "Arithmetic")
            return Value(["-" if type(node.op) is ast.USub else "+", 0, number], "number")
        if isinstance(node, ast.Compare):
            links = zip([node.left, *node.comparators], node.ops, node.comparators)
            return Value(["and", *(self._compare(*link, depth + 1) for link in links)], "boolean")
        if isinstance(node, ast.Call) and function_name(node) == "fillna":
            return self._filled(node, depth + 1)
        if isinstance(node, ast.Attribute):
            raise ArgumentError(f'Write a name with a dot as Q("{ast.unparse(node)[:200]}").')
        if function_name(node) in ("C", "strata"):
            raise ArgumentError(
                f"Cannot use {ast.unparse(node)[:200]} here. To divide rows by a column, give it a "
                "list of levels in the cohort's columns, and pass its name as by= or strata=."
            )
        if function_name(node) == "cr":
            raise ArgumentError("cr makes several columns, so it can only be a term of a formula.")
        if isinstance(node, ast.Call) and len(node.args) == 1 and not node.keywords:
            if (name := function_name(node)) == "Q":
                return self._column(literal(node.args[0]))
            if name == "I":
                return self.value(node.args[0], depth + 1)
            if name in FUNCTIONS:
                part = self.value(node.args[0], depth + 1)
                kind = "date" if name in ("floor", "ceil") and part.kind == "date" else "number"
                return Value(_finite([name, as_number(part, "Arithmetic")], node), kind)
        raise ArgumentError(
            f"Cannot use {ast.unparse(node)[:200]}. An expression has columns, numbers, "
            'arithmetic, comparisons, "is None", and, or, not, "if ... else", and the functions '
            f"{', '.join(FUNCTIONS)} and fillna."
        )

    def _column(self, name: str) -> Value:
        if isinstance(name, str) and name not in self._kinds:  # It may be one that looks the same.
            alike = [known for known in self._kinds if _plain(known) == _plain(name)]
            name = alike[0] if len(alike) == 1 else name
        return Value(["column", name], kind_of(name, self._kinds))

    def _pair(self, left: ast.expr, right: ast.expr, depth: int) -> list[Value]:
        """Beside a date, text is one too."""
        if _is_text(left) == _is_text(right):
            return [self.value(left, depth), self.value(right, depth)]
        text, other = (left, right) if _is_text(left) else (right, left)
        value = self.value(other, depth)
        if value.kind != "date":
            as_number(value, "Arithmetic")
            raise ArgumentError(
                f"Cannot use {ast.unparse(text)[:200]} with {ast.unparse(other)[:200]}, which is a "
                f"{value.kind}. Text stands only for a level or a date."
            )
        pair = [Value(_days(literal(text)), "date"), value]
        return pair if text is left else pair[::-1]

    def _arithmetic(self, node: ast.BinOp, depth: int) -> Value:
        name, pair = _ARITHMETIC[type(node.op)], self._pair(node.left, node.right, depth)
        trees = [as_number(value, "Arithmetic") for value in pair]
        first, second = (value.kind == "date" for value in pair)
        if name == "-" and first and second:
            return Value(["days", *trees], "number")
        is_date = first != second and (name == "+" or (name == "-" and first))
        return Value(_finite([name, *trees], node), "date" if is_date else "number")

    def _choice(self, node: ast.IfExp, depth: int) -> Value:
        test = as_condition(self.value(node.test, depth), "'if'")
        yes, no = self._pair(node.body, node.orelse, depth)
        if (yes.kind == "date") != (no.kind == "date"):
            raise ArgumentError(f"{ast.unparse(node)[:200]} is a date in only one of its cases.")
        tree = ["if", test, as_number(yes, "'if'"), as_number(no, "'if'")]
        return Value(tree, yes.kind if yes.kind == no.kind else "number")

    def _filled(self, node: ast.Call, depth: int) -> Value:
        if len(node.args) != 2 or node.keywords:
            raise ArgumentError("Write fillna(weight, 70), or fillna(stage, 'unknown').")
        (tree, kind), filling = self.value(node.args[0], depth), node.args[1]
        if tree == ["column", CLIENT]:
            raise ArgumentError("client is never missing, so it needs no fillna.")
        if isinstance(kind, list) or (kind == "boolean" and _is_text(filling)):
            levels, level = kind if isinstance(kind, list) else [False, True], literal(filling)
            if level is not None and level_key(str(level)) not in map(level_key, map(str, levels)):
                levels = [*levels, level]
            value = Value(position_of(level, levels, name_of(tree)), levels)
        else:
            value = self._pair(node.args[0], filling, depth)[1]
            if (value.kind == "date") != (kind == "date"):
                raise ArgumentError(f"{ast.unparse(node)[:200]} is a date in only some rows.")
            value = Value(as_number(value, "fillna"), kind if kind == value.kind else "number")
        return Value(["if", ["missing", tree], value.tree, tree], value.kind)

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
        named, other = (right, left) if swapped else (left, right)
        tree, kind = self.value(named, depth)
        if isinstance(kind, list):
            if name not in ("==", "!="):
                raise ArgumentError(f"The levels of {name_of(tree)} have no order. Use in [...].")
            level = position_of(literal(other), kind, name_of(tree))
            return [name, level, tree] if swapped else [name, tree, level]
        pair = self._pair(left, right, depth)
        trees = [as_number(value, "This comparison") for value in pair]
        if (dates := [value.kind for value in pair].count("date")) == 1:
            number = right if pair[0].kind == "date" else left
            raise ArgumentError(
                f"A date cannot be compared with {ast.unparse(number)[:200]}, which is a number. "
                f"{_QUOTE_DATES}."
            )
        if dates and any(type(tree) is int for tree in trees):  # A quoted day is that whole day.
            return [name, *(tree if type(tree) is int else ["floor", tree] for tree in trees)]
        return [name, ["days", *trees], 0] if dates else [name, *trees]


def _is_text(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _plain(name: str) -> str:
    return unicodedata.normalize("NFKC", name)


def _finite(tree: Expression, node: ast.expr) -> Expression:
    if not columns_in([tree]) and math.isinf(evaluate(tree, {})):
        raise ArgumentError(f"{ast.unparse(node)[:200]} is not a finite number.")
    return tree


def _days(text: str) -> float:
    """An `int` for a day, and a `float` for a moment."""
    with contextlib.suppress(ValueError):
        return int(units.days_of([datetime.date.fromisoformat(text).isoformat()])[0])
    with contextlib.suppress(ValueError):
        return float(units.days_of([datetime.datetime.fromisoformat(text).isoformat()])[0])
    raise ArgumentError(f"{_QUOTE_DATES} and without a time zone, not {text!r}.")
