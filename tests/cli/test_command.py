"""The `fedexec` command, and what importing the package costs."""

import subprocess
import sys

import pytest

from fedexec import ArgumentError
from fedexec.cli.flags import read_flags
from fedexec.cli.main import build_parser, main
from fedexec.clusters.plan import plan_workers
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


def test_lists_add_up_from_flags_and_their_variable(monkeypatch):
    monkeypatch.setenv("FEDEXEC_LIMIT", "clients=5,running_calls=3")
    monkeypatch.setenv("FEDEXEC_ALLOW_READ", "/a")
    given = options("--limit=running_calls=2", "--allow-read=/b", "--allow-read=/c")
    assert (given.limits().clients, given.limits().running_calls) == (5, 2)
    assert given.allow_read == ("/a", "/b", "/c")


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("worker --policy a --policy b", "--policy"),
        ("worker --join 127.0.0.1:1 --join 127.0.0.1:1", "--join"),
        ("worker --threads 1 --threads=2", "--threads"),
        ("worker --limit clients=1 --limit clients=2", "--limit clients"),
        ("data check . --sheet a --sheet b", "--sheet"),
        ("data split a.csv --out b --sites 1 --clients 1 --clients 2", "--clients"),
        ("status 127.0.0.1:1 --certs a --certs b", "--certs"),
        ("review approve 1 --until 2040-01-01 --until 2050-01-01", "--until"),
        ("certs issue a b --out c --role worker --role coordinator", "--role"),
    ],
)
def test_no_flag_replaces_another(capsys, command, flag):
    assert main(command.split()) == 1
    assert f"{flag} is given twice" in capsys.readouterr().err


def test_a_flag_may_say_the_same_twice():
    assert options("--threads", "2", "--threads", "2").threads == 2


def test_a_cluster_does_not_run_a_list_together(tmp_path):
    with pytest.raises(ArgumentError, match="--sheet must be text"):
        plan_workers(tmp_path, None, {"sheet": ["Patients", "Labs"]})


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
    names = ("data", "state_dir", "certs", "policy", "audit_log")
    repeated = ("--allow-read=~/more", "--dictionary=~/more")
    given = options(*(f"{WorkerOptions.spell(n)}=~/{n}" for n in names), *repeated)
    assert [getattr(given, name) for name in names] == [str(tmp_path / name) for name in names]
    assert given.allow_read == given.dictionary == (str(tmp_path / "more"),)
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
