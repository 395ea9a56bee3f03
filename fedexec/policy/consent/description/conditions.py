"""Writes a statistic's `where` as a person would."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from typing import Any

from fedexec.policy.consent.description_text import quoted
from fedexec.site_stats.expressions import FUNCTIONS, Expression

_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_EPOCH = datetime.date(1970, 1, 1).toordinal()


def condition(tree: Expression, kinds: Mapping[str, Any], nested: bool = False) -> str:
    if not isinstance(tree, list):
        return repr(tree).removesuffix(".0")
    operator, *operands = tree
    if operator == "column":
        return quoted(operands[0])
    if operator in FUNCTIONS or operator in ("not", "missing"):
        return f"{operator}({condition(operands[0], kinds)})"
    if len(operands) == 1:
        return condition(operands[0], kinds, nested)
    parts = [condition(operand, kinds, nested=True) for operand in operands]
    if operator in _COMPARISONS:
        for index, other in enumerate(reversed(operands)):
            if isinstance(other, list) and other[0] == "column":
                parts[index] = _value(operands[index], kinds[other[1]]) or parts[index]
    text = f" {operator} ".join(parts)
    return f"({text})" if nested else text


def _value(number: Expression, kind: Any) -> str | None:
    """A level travels as its position, and a date as days."""
    if isinstance(number, list) or number != int(number):
        return None
    if isinstance(kind, list) and 0 <= number < len(kind):
        return quoted(kind[int(number)])
    if kind == "date" and 0 < _EPOCH + number <= datetime.date.max.toordinal():
        return datetime.date.fromordinal(_EPOCH + int(number)).isoformat()
    return None
