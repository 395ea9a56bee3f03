"""The words for an expression mean what it does."""

import pytest

from fedexec.site_stats import words
from fedexec.site_stats.expressions import CLIENT
from fedexec.site_stats.request import Factor, Request
from fedexec.stats import parsing

KINDS = {"a": "number", "b": "number", "ill": "boolean", "seen": "date", "arm": ["x", "y'\n"]}
KINDS |= {"a + b": "number", "None": "number"}
A, B, ILL = (["column", name] for name in ("a", "b", "ill"))


@pytest.mark.parametrize(
    "text",
    [
        "a - (b - 1) / 2.5",
        "(a - b) * 3 ** (-a)",
        "(-1) ** a",
        "log(a + 1) // 2",
        "(a > 1 or ill) and b <= 1e+20",
        "not (a > 1) and b is None",
        "not (ill and a != b)",
        "(a > 1) == ill",
        "arm == \"y'\\n\" and '2020-02-29' < seen",
        "Q('a + b') + Q('None')",
        "seen == '2020-02-29'",
        "a if ill else b + 1",
        "fillna(a, 3) + fillna(a, b)",
        "fillna(arm, 'x') == 'x'",
        "(seen if a is None else seen + 1) - '2020-02-29 08:30:00'",
    ],
)
def test_an_expression_reads_as_it_was_written(text):
    assert words.expression(parsing.parse(text, KINDS, "text").tree, KINDS) == text


def test_what_no_parser_would_send_is_told_apart():
    trees = [A, ["and", A], ["**", -1, A], ["-", 0, ["**", 1, A]], ["==", ["column", "arm"], 0.5]]
    assert [words.expression(tree, KINDS) for tree in trees] == [
        "a",
        "bool(a)",
        "(-1) ** a",
        "-1 ** a",
        "arm == 0.5",
    ]


def test_every_part_of_a_question_shows():
    factors = [Factor(value=A), Factor(value=B, category=True)]
    base = {"statistic": "cox", "step": "sums", "columns": KINDS}
    base |= {"factors": factors, "terms": [[0], [1]], "outcome": A, "event": ILL}
    assert words.question(Request(**base)) == (
        "cox of a + C(b), with the duration a, the event ill"
    )
    glm = {"statistic": "glm", "event": None}
    changes = [
        {},
        {"terms": [[0, 1]]},
        {"factors": [factors[0], Factor(value=B)]},
        {"outcome": B},
        {"event": ["not", ILL]},
        {"strata": [["column", "arm"]]},
        {"strata": [["column", "arm"], ILL]},
        {"entry": B},
        {"weights": B},
        {"weights": ["linear", 1, 2, B]},
        {"weights": ["linear", 1, 3, B]},
        {"where": ["==", ["column", CLIENT], 0]},
        {**glm, "random": True},
        {"by_client": True},
        {"where": ILL},
        {"holdout": 0.2},
        {"holdout": 0.2, "seed": 1},
        {"holdout": 0.2, "held_out": True},
        glm,
        {**glm, "offset": B},
        {**glm, "family": "poisson"},
        {**glm, "terms": [[], [0], [1]]},
    ]
    assert len({words.question(Request(**base | change)) for change in changes}) == len(changes)


def test_what_only_models_send_is_readable():
    arm = ["column", "arm"]
    trees = {
        "score(1.235 - 2e-07 * a + 3 * (a - b) - 1)": (
            ["linear", 1.23456, -2e-7, A, 3, ["-", A, B], -1, 1]
        ),
        "cr(a, knots=[1, 2.5, 4])[2.5]": ["cr", A, 1, 1, 2.5, 4],
        "fillna(arm, <a further level>)": ["if", ["missing", arm], 2, arm],
        "first_unmet(ill)": ["if", ["if", ["missing", ILL], 0, ILL], 1, 0],
        "1 if fillna(ill, 1) else 0": ["if", ["if", ["missing", ILL], 1, ILL], 1, 0],
        "a if fillna(ill, 0) else 0": ["if", ["if", ["missing", ILL], 0, ILL], A, 0],
        "Q('client') + client": ["+", ["column", "client"], ["column", CLIENT]],
    }
    assert [words.expression(tree, KINDS) for tree in trees.values()] == list(trees)


def test_a_long_clause_is_cut_for_the_log_and_hides_no_other():
    def request(last):
        weights = ["linear", 0, *[1.5, A] * 3000, last, B]
        return Request(statistic="describe", step="sums", columns=KINDS, weights=weights, where=ILL)

    one, other = (words.for_log(request(last), None) for last in (1, 2))
    assert one != other
    assert len(one) < 2100
    assert "more characters, digest" in one
    assert one.endswith(">, where ill")
    assert words.question(request(2)).endswith("1.5 * a + 2 * b), where ill")
