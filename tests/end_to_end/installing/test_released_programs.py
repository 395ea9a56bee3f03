"""The release's examples and public names, as they were, on today's code."""

import ast
import re
import sys

import nbformat
import pytest

from tests.end_to_end.installing.environments import ROOT, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
# They need data or weights from elsewhere.
NOT_RUN = ("compare_methods", "fine_tune_resnet", "heart_disease", "heart_disease_study")
LEAST_ACCURACY = {
    "differential_privacy": 0.45,
    "first_federation": 0.9,
    "image_folders": 0.85,
    "personal_layers": 0.9,
    "text_sequences": 0.85,
    "your_own_algorithm": 0.9,
}


def code_of(example):
    if example.suffix == ".py":
        return example.read_text()
    cells = nbformat.read(example, as_version=4).cells
    return "\n".join(cell.source for cell in cells if cell.cell_type == "code")


def test_the_examples_that_have_changed_since_still_run_and_learn(released, tmp_path):
    """Other tests run those that are the same today."""
    for example in (released / "examples").iterdir():
        code, today = code_of(example), ROOT / "examples" / example.name
        if example.stem in NOT_RUN or (today.exists() and code_of(today) == code):
            continue
        (script := tmp_path / f"{example.stem}.py").write_text(code)
        ran = run(sys.executable, script, cwd=tmp_path, PYTHONPATH=ROOT, MPLBACKEND="agg")
        if least := LEAST_ACCURACY.get(example.stem):
            accuracy = re.findall(r"test accuracy .*?([01]\.\d+)", ran.stdout)[-1]
            assert float(accuracy) >= least, example.name


def test_every_name_is_there_and_has_at_most_gained_optional_keywords(released):
    def signatures(source):
        lines = (source / "tests/surface/surface.txt").read_text().splitlines()
        return {name: rest for name, _, rest in (line.partition("(") for line in lines)}

    def parts(signature):
        found = ast.parse(f"def f({signature or ')'}: ...").body[0].args
        keywords = {
            name.arg: default and ast.unparse(default)
            for name, default in zip(found.kwonlyargs, found.kw_defaults)
        }
        found.kwonlyargs, found.kw_defaults = [], []
        return ast.unparse(found), keywords

    today = signatures(ROOT)
    for name, signature in signatures(released).items():
        assert name in today
        if signature != today[name]:
            (before, had), (after, has) = parts(signature), parts(today[name])
            assert before == after and had.items() <= has.items(), name
            assert all(has[added] for added in has.keys() - had.keys()), name
