"""The examples of poisoned updates and of a pretrained model."""

import re
import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def output_of(name, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / name), run_name="__main__")
    return capsys.readouterr().out


def test_the_robust_aggregators_hold_where_the_mean_fails(capsys):
    found = re.findall(r"with the (.*) ([\d.]+)", output_of("poisoned_updates.py", capsys))
    accuracy = {name: float(figure) for name, figure in found}
    assert accuracy["mean"] < 0.3
    assert min(accuracy["geometric median"], accuracy["trimmed mean"]) > 0.85


def test_a_pretrained_backbone_travels_once(capsys):
    printed = output_of("fine_tune.py", capsys).replace(",", "")
    first, *later = map(int, re.findall(r"sent (\d+)", printed))
    assert first > 2 * 2_000_000
    assert len(later) == 4 and all(sent < first / 200 for sent in later)
    assert float(re.search(r"test accuracy ([\d.]+)", printed)[1]) > 0.8
