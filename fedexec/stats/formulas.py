"""From a formula to a model's terms. patsy parses it and picks contrasts, and runs none of it."""

from __future__ import annotations

import ast
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import patsy
from patsy.builtins import C
from patsy.parse_formula import parse_formula

from fedexec.display import printable
from fedexec.errors import ArgumentError, DataError
from fedexec.site_stats.expressions import MAX_KNOTS, Expression, are_knots
from fedexec.site_stats.request import MAX_LEVELS, MAX_TERMS, Factor, Product
from fedexec.stats import parsing
from fedexec.stats.columns import Kind
from fedexec.stats.notes import label, people_withheld
from fedexec.stats.query import Query

INTERCEPT = "Intercept"
_BOUNDS = ("lower_bound", "upper_bound")
_TOO_MANY = f"A model must have from 1 to {MAX_TERMS} terms."


class _Factor(NamedTuple):
    tree: Expression
    kind: Kind
    is_categorical: bool
    reference: Any = None
    knots: Sequence[float] = ()

    @property
    def parts(self) -> list[Factor]:
        """A spline has one for each knot but the first, at which they are all 0."""
        trees = [["cr", self.tree, i, *self.knots] for i in range(1, len(self.knots))]
        return [Factor(value=tree, category=self.is_categorical) for tree in trees or [self.tree]]


class Design(NamedTuple):
    """A model's columns.

    Attributes:
        terms: For each, the name of the term that it belongs to.
        seen: For each category that may have further levels, the condition that a row has none.
    """

    names: list[str]
    products: list[Product]
    terms: list[str]
    seen: Mapping[str, Expression] = {}

    def only(self, kept: Sequence[bool] | np.ndarray) -> Design:
        def some(items: list) -> list:
            return list(itertools.compress(items, kept))

        return Design(some(self.names), some(self.products), some(self.terms), self.seen)


class Formula:
    """Raises `ArgumentError` if it cannot be read.

    Attributes:
        response: Its left side, or None.
        offset: The sum of its offsets.
        factors: What its right side is made of.
        terms: Each as the positions of its factors.
        notes: Once there is a design: what a reader must know of its levels.
        references: Likewise: each reference level, as "arm = placebo".
    """

    def __init__(self, text: Any, kinds: Mapping[str, Kind]) -> None:
        model = _parse(text)
        self.response: Expression = None
        if model.lhs_termlist:
            response = parsing.parse(model.lhs_termlist[0].factors[0].code, kinds, "the response")
            self.response = parsing.as_number(response, "The response")
        self.offset: Expression = 0
        self._terms: list[list[str]] = []
        self._factors: dict[str, _Factor] = {}
        for term in model.rhs_termlist:
            nodes = {f.code: parsing.syntax_of(f.code, "the term") for f in term.factors}
            if (offset := _offset(list(nodes.values()))) is not None:
                value = parsing.translate(offset, kinds)
                self.offset = ["+", self.offset, parsing.as_number(value, "An offset")]
            else:
                self._terms.append(list(nodes))
                self._factors.update({code: _factor(node, kinds) for code, node in nodes.items()})
        if INTERCEPT in self._factors:
            raise ArgumentError(f'Write the column {INTERCEPT} as Q("{INTERCEPT}").')
        self.factors: list[Factor] = []
        self._places: dict[str, range] = {}
        for code, factor in self._factors.items():
            self._places[code] = range(len(self.factors), len(self.factors) + len(factor.parts))
            self.factors += factor.parts
        self.notes: list[str] = []
        self.references: list[str] = []
        places = [[self._places[code] for code in term] for term in self._terms]
        if sum(math.prod(map(len, term)) for term in places) > MAX_TERMS:
            raise ArgumentError(_TOO_MANY)
        self.terms = [list(each) for term in places for each in itertools.product(*term)]

    def design(self, query: Query, *, force_intercept: bool = False) -> Design:
        """A level that no complete row has gets no column, as in statsmodels."""
        levels = self._levels(query)
        wanted = [[], *filter(None, self._terms)] if force_intercept else self._terms
        self._require_margins(wanted)
        # No contrast has more columns than these, and patsy would make them all.
        most = sum(math.prod(len(levels.get(code, "1")) for code in term) for term in wanted)
        if not wanted or most > 16 * MAX_TERMS:
            raise ArgumentError(_TOO_MANY)
        made_up = {code: self._made_up(code, levels.get(code)) for code in self._factors}
        lookups = [patsy.Term(map(patsy.LookupFactor, term)) for term in wanted]
        (design,) = patsy.design_matrix_builders(
            [lookups], lambda: [made_up], patsy.EvalEnvironment([])
        )
        subterms = list(itertools.chain(*design.term_codings.values()))
        products = [
            list(product)
            for subterm in subterms
            # The first factor's levels change fastest.
            for product in itertools.product(
                *(self._columns(f, subterm, levels) for f in reversed(subterm.factors))
            )
        ]
        references = [
            f"{factor.name()} = {list(levels[factor.name()])[contrast.matrix.sum(1).argmin()]}"
            for subterm in subterms
            for factor, contrast in subterm.contrast_matrices.items()
            if not contrast.matrix.sum(1).all()
        ]
        self.references = list(map(label, dict.fromkeys(references)))
        terms = [
            label(name)
            for name, columns in design.term_name_slices.items()
            for _ in design.column_names[columns]
        ]
        seen = {
            label(code): ["or", *(["==", factor.tree, value] for value in own.values())]
            for code, own in levels.items()
            if len(own) < _most_levels(factor := self._factors[code])
        }
        return Design(list(map(self._named, design.column_names)), products, terms, seen)

    def _require_margins(self, terms: list[list[str]]) -> None:
        """A spline is 0 at its first knot, so another term must say where the curve is there."""
        present = set(map(frozenset, terms))
        if any(all(self._factors[code].is_categorical for code in term) for term in terms):
            present.add(frozenset())
        for term in terms:
            for code in term:
                rest = [other for other in term if other != code]
                if self._factors[code].knots and frozenset(rest) not in present:
                    needed = f"the term {':'.join(rest)}" if rest else "the intercept"
                    raise ArgumentError(
                        label(f"{':'.join(term)} needs {needed} too, or the curve would be held ")
                        + "to 0 at its first knot."
                    )

    def _named(self, column: str) -> str:
        """A spline's column goes by its knot, at which the curve is its coefficient."""
        for code, factor in self._factors.items():
            if factor.knots:
                names = {f"[{i}]": f"[{knot:.12g}]" for i, knot in enumerate(factor.knots[1:])}
                pattern = rf"(?<={re.escape(code)})\[\d+\]"
                column = re.sub(pattern, lambda found: names[found[0]], column)  # noqa: B023
        return label(column)

    def is_in_interaction(self, column: Product) -> bool:
        """Whether a term multiplies its factors by a further one."""
        return any({place for place, _ in column} < set(term) for term in self.terms)

    def _levels(self, query: Query) -> dict[str, dict[Any, float]]:
        """For each categorical factor, from the name of a level to its value at the sites."""
        factors = {code: f for code, f in self._factors.items() if f.is_categorical}
        found = query.distinct("distinct") if factors else {}
        levels = {}
        for code, factor in factors.items():
            values = found[self._places[code][0]]
            if len(values) == 1:
                said = " ".join(["Leave it out.", *people_withheld(query.header)])
                raise DataError(f"{label(code)} has only one level in the cohort. {said}")
            if len(values) > MAX_LEVELS:
                raise DataError(f"{label(code)} has over {MAX_LEVELS} levels. Use it as a number.")
            levels[code] = {_level(factor.kind, value): value for value in values.tolist()}
        if levels and query.header.small_group:
            left = "; ".join(
                f"{code} has {', '.join(map(str, own))}" for code, own in levels.items()
            )
            self.notes = [f"A level may have gone with them, even the reference. Here {left}."]
        return levels

    def _made_up(self, code: str, levels: dict[Any, float] | None) -> Any:
        if levels is None:
            return np.zeros((1, len(self._places[code])))
        reference, names = self._factors[code].reference, list(levels)
        position = 0 if reference is None else parsing.position_of(reference, names, code)
        # As text, since patsy would take a number for a level before it took it for a position.
        texts = list(map(str, names))
        return C(texts[:1], patsy.Treatment(position), levels=texts)

    def _columns(self, factor: Any, subterm: Any, levels: Mapping[str, dict]) -> Product:
        if factor not in subterm.contrast_matrices:
            return [(place, None) for place in self._places[factor.name()]]
        (place,), values = self._places[factor.name()], list(levels[factor.name()].values())
        return [(place, values[i]) for i in subterm.contrast_matrices[factor].matrix.argmax(0)]


def _parse(text: Any) -> patsy.ModelDesc:
    if not isinstance(text, str) or len(text) > parsing.MAX_TEXT:
        raise ArgumentError(f"A formula must be text of up to {parsing.MAX_TEXT:,} characters.")
    try:
        _most_terms(tree := parse_formula(text))
        _refuse_arithmetic(tree)
        return patsy.ModelDesc.from_formula(text)
    except patsy.PatsyError as error:
        raise ArgumentError(f"Cannot read the formula: {printable(str(error))}") from None
    except (RecursionError, SyntaxError, AssertionError, OverflowError):
        raise ArgumentError("Cannot read the formula: it is too long, or not complete.") from None


def _most_terms(node: Any) -> int:
    """Refuses a formula whose products patsy would take too long to multiply out."""
    counts = list(map(_most_terms, node.args))
    count = sum(counts) or 1
    if node.type in ("*", ":"):
        count = math.prod(counts) + count * (node.type == "*")
    elif node.type == "**" and node.args[1].type == "NUMBER":
        if counts[0] == 1:
            raise ArgumentError(
                "In a formula, ** crosses terms, and does nothing to a single one. Write a power "
                "as I(age ** 2)."
            )
        power = node.args[1].token.extra
        count = counts[0] ** min(counts[0], int(power[:9]) if power.isdecimal() else 1)
    if count > 20 * MAX_TERMS:
        raise ArgumentError(_TOO_MANY)
    return count


def _refuse_arithmetic(node: Any) -> None:
    """To patsy, `last - first` is the term `last`, from which there is nothing to take."""
    if node.type == "~" and len(node.args) == 2 and node.args[0].type != "PYTHON_EXPR":
        raise ArgumentError(
            "A formula's left side must be one column or expression. Write arithmetic as "
            "I(after - before)."
        )
    for part in node.args:
        _refuse_arithmetic(part)
    if node.type == "-" and len(node.args) == 2:
        present, taken = (set(patsy.desc.Evaluator().eval(part).terms) for part in node.args)
        if taken and not taken & present:
            raise ArgumentError(
                "In a formula, - takes a term away, and here there is none to take. Write a "
                "difference as I(after - before)."
            )


def _offset(factors: list[ast.expr]) -> ast.expr | None:
    node = factors[0] if len(factors) == 1 else None
    if isinstance(node, ast.Call) and len(node.args) == 1 and not node.keywords:
        return node.args[0] if parsing.function_name(node) == "offset" else None
    return None


def _most_levels(factor: _Factor) -> float:
    if isinstance(factor.kind, list):
        return len(factor.kind)
    return 2 if factor.kind == "boolean" else math.inf


def _spline(node: ast.Call, kinds: Mapping[str, Kind]) -> _Factor:
    """patsy takes the outer knots from the least and the greatest value, which no site gives."""
    given = {keyword.arg: parsing.literal(keyword.value) for keyword in node.keywords}
    inner = given.pop("knots", None)
    lower, upper = ([given.pop(end)] if end in given else [] for end in _BOUNDS)
    knots = [*lower, *inner, *upper] if isinstance(inner, (list, tuple)) else []
    if given or len(node.args) != 1 or not are_knots(knots):
        raise ArgumentError(
            f"Write cr(age, knots=[40, 55, 70]), with 3 to {MAX_KNOTS} rising numbers. The first "
            "and the last are the outer knots. describe() gives quartiles to choose them by."
        )
    tree = parsing.as_number(parsing.translate(node.args[0], kinds), "cr")
    return _Factor(tree, "number", False, knots=list(map(float, knots)))


def _factor(node: ast.expr, kinds: Mapping[str, Kind]) -> _Factor:
    if isinstance(node, ast.Call) and parsing.function_name(node) == "cr":
        return _spline(node, kinds)
    if not isinstance(node, ast.Call) or parsing.function_name(node) != "C":
        tree, kind = parsing.translate(node, kinds)
        return _Factor(tree, kind, isinstance(kind, list) or kind == "boolean")
    if len(node.args) == 1 and not node.keywords:
        return _Factor(*parsing.translate(node.args[0], kinds), True)
    contrast = node.args[1] if len(node.args) == 2 and not node.keywords else None
    if isinstance(contrast, ast.Call) and parsing.function_name(contrast) == "Treatment":
        given = [*contrast.args, *(k.value for k in contrast.keywords if k.arg == "reference")]
        if len(given) == 1 == len(contrast.args) + len(contrast.keywords):
            return _Factor(*parsing.translate(node.args[0], kinds), True, parsing.literal(given[0]))
    raise ArgumentError(
        "Write C(column), or C(column, Treatment('level')) to choose the reference."
    )


def _level(kind: Kind, value: float) -> Any:
    if isinstance(kind, list):
        return kind[int(value)]
    if kind == "boolean":
        return bool(value)
    return int(value) if value.is_integer() else value
