"""The scripts in examples/ that show TFF's own language."""

import re
import runpy
from pathlib import Path

import pytest
import tensorflow_federated as tff

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def default_context_is_put_back():
    default = tff.framework.get_context_stack().current
    yield
    tff.framework.set_default_context(default)


@pytest.fixture
def output_of(capsys):
    def run(name):
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        # What the workers print is passed on, after their names in brackets.
        return [line for line in capsys.readouterr().out.splitlines() if not line.startswith("[")]

    return run


def test_data_at_the_client(output_of):
    expected = ["client 7: 14", "client 3: 4", "client 12: 30", "client 7: 14"]
    assert output_of("data_at_the_client") == expected


def test_stack_by_hand(output_of):
    assert output_of("stack_by_hand") == ["y = 3.0 x + 1.0"]


def test_metadata_beside_datasets(output_of):
    assert output_of("metadata_beside_datasets") == [
        "round 1: off by 8.0 m, now 4.0 m",
        "round 2: off by 4.0 m, now 6.0 m",
        "round 3: off by 2.0 m, now 7.0 m",
    ]


def test_remote_print(output_of):
    assert output_of("remote_print") == [
        "result 4, greetings in each log [2, 2]",
        "result [1 1 1 1], greetings in each log [4, 4]",
    ]


def test_the_code_on_the_porting_page(bare_cluster, capsys):
    page = (EXAMPLES.parent / "docs/porting.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(code, {"addresses": bare_cluster.addresses})
    assert capsys.readouterr().out.split() == re.findall(r"  # (.*)", code) == ["3.0", "4.0"]
