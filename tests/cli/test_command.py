"""The `fedexec` command, and what importing the package costs."""

import subprocess
import sys

import pytest

from fedexec import ArgumentError
from fedexec.cli.flags import read_flags
from fedexec.cli.main import build_parser, main
from fedexec.worker.worker_options import WorkerOptions


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)


def options(*flags):
    return read_flags(build_parser().parse_args(["worker", *flags]), WorkerOptions)


def test_help_does_not_load_tensorflow():
    ran = python(
        "import sys, fedexec, fedexec.cli.main as cli; cli.build_parser().format_help();"
        "print([name for name in ('tensorflow', 'pandas') if name in sys.modules])"
    )
    assert ran.stdout == "[]\n", ran.stderr


def test_a_flag_wins_over_its_variable(monkeypatch):
    variables = {"NAME": "north", "THREADS": "3", "SHARE_ERRORS": "yes", "ALLOW_READ": "a,b"}
    for name, value in variables.items():
        monkeypatch.setenv(f"FEDEXEC_{name}", value)
    assert options("--threads", "2") == WorkerOptions(
        name="north", threads=2, share_errors=True, allow_read=["a", "b"]
    )


@pytest.mark.parametrize(("name", "value"), [("THREADS", "many"), ("SHARED", "perhaps")])
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"FEDEXEC_{name}", value)
    with pytest.raises(ArgumentError, match=f"FEDEXEC_{name} must be"):
        options()


@pytest.mark.parametrize("name", WorkerOptions.model_fields)
def test_an_empty_variable_drops_nothing(monkeypatch, name):
    monkeypatch.setenv(variable := f"FEDEXEC_{name.upper()}", "")
    with pytest.raises(ArgumentError, match=f"{variable} is empty"):
        options()


@pytest.mark.parametrize("name", ["STATE_DIR", "POLICY", "AUDIT_LOG"])
def test_nor_does_it_in_a_review(monkeypatch, capsys, name):
    monkeypatch.setenv(f"FEDEXEC_{name}", "")
    assert main(["review", "list"]) == 1
    assert f"FEDEXEC_{name} is empty" in capsys.readouterr().err


def test_a_path_may_begin_with_a_tilde_that_no_shell_has_expanded(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    names = ("data", "dictionary", "state_dir", "certs", "policy", "audit_log")
    given = options(*(f"{WorkerOptions.spell(n)}=~/{n}" for n in names), "--allow-read=~/more")
    assert [getattr(given, name) for name in names] == [str(tmp_path / name) for name in names]
    assert given.allow_read == (str(tmp_path / "more"),)
    assert main(["certs", "request", "lab", "--out=~/lab"]) == 0
    assert (tmp_path / "lab/key.pem").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--threads", "0"], "at least 1"),
        (["--port", "70000"], "65535"),
        (["--name", "a/b"], "without a slash"),
        (["--shared"], "needs --data"),
        (["--person", "row"], "needs --data"),
        (["--state-dir", ""], "is empty"),
        (["--allow-read", ""], "is empty"),
        (["--limit", "clients"], "NAME=NUMBER"),
        (["--limit", "client=5"], "no limit 'client'"),
        (["--metrics-port", "http"], "[HOST:]PORT"),
    ],
)
def test_a_bad_flag_is_one_line_that_names_the_mend(capsys, flags, message):
    assert main(["worker", *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
