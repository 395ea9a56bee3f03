"""Runs the commands and code of the README and the manual. Other pages have tests of their own."""

import ast
import doctest
import re
import shlex
from pathlib import Path

import numpy as np
import portpicker
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.cli.main import main

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def commands(page, start):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith(f"fedexec {start}")]


def steps(page):
    """Each block of Python, with the output that the page shows right after it."""
    pattern = r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    return re.findall(pattern, (ROOT / page).read_text(), re.M | re.S)


def session(page, start):
    """The words of a command after `fedexec`, and the output that the page shows for it."""
    (block,) = [each for each in blocks(page, "console") if each.startswith(f"$ fedexec {start}")]
    command, _, output = block.partition("\n")
    return shlex.split(command)[2:], output


def with_changes(text, changes):
    for old, new in changes.items():
        text = text.replace(old, new)
    return text


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    previous = tff.framework.get_context_stack().current
    yield
    tff.framework.set_default_context(previous)


@pytest.fixture
def follow(capsys):
    """Runs steps in one namespace, and compares what each prints. Three dots match any text."""
    names = {}

    def run(some_steps):
        assert some_steps
        for code, shown in some_steps:
            exec(code, names)
            printed = capsys.readouterr().out
            assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed

    yield run
    for name in {"federation", "cluster"} & names.keys():
        names[name].close()


@pytest.fixture
def start_as_written(run_worker, tmp_path):
    """Makes the certificates as the manual does, and starts a page's worker on loopback."""
    for command in commands("docs/certificates.md", "certs"):
        assert main([word.replace("clinic-a.example", "127.0.0.1") for word in command]) == 0

    def start(page, site, *flags, changes=()):
        (tmp_path / site).mkdir()
        for name in ("first", "second"):
            examples = {"x": np.ones((30, 64), np.float32), "y": np.arange(30) % 10}
            np.savez(tmp_path / site / f"{site}-{name}.npz", **examples)
        changes = {
            "/srv/clinic": str(tmp_path / site),
            "clinic-certs": str(tmp_path / "clinic-certs"),
            "0.0.0.0": "127.0.0.1",
            **dict(changes),
        }
        (command,) = commands(page, "worker")
        return run_worker(*(with_changes(word, changes) for word in command[1:]), *flags)

    return start


def test_the_readme(start_as_written):
    addresses, folders = {}, []
    for site in ("clinic-a", "clinic-b"):
        process = start_as_written("README.md", site, "--port", 0)
        process.wait_for_output("listening on ")
        addresses[f"{site}:8470"] = re.search(r"listening on (\S+)", process.output)[1]
        folders.append(re.search(r"Its state is in (.*)", process.output)[1])
    proposing, training = blocks("README.md", "python")
    (approval,) = commands("README.md", "review")
    names = {}
    exec(with_changes(proposing, addresses), names)
    with names["federation"]:
        for folder in folders:
            assert main([*approval[:-1], names["proposal"].id, "--state-dir", folder]) == 0
        exec(training, names)
    assert names["metrics"]["num_examples"] == 120


def test_the_readmes_speeds_are_the_benchmarks():
    def figures(page, label):
        rows = re.findall(rf"^\| {label}.*? \|(.*)\|$", (ROOT / page).read_text(), re.M)
        return [[float(cell.split()[0]) for cell in row.split("|") if cell.strip()] for row in rows]

    def measured(label):
        return figures("docs/performance.md", label)

    stock, flower, pfl = (measured(f"{name}'s")[1] for name in ("TFF", "Flower", "pfl-research"))
    small, deep = measured("`build_fed_avg`, Keras 3")[:2]
    expected = [stock, [*map(min, flower, pfl)], small[:4] + deep]
    for shown, row in zip(figures("README.md", "Times? "), expected, strict=True):
        assert shown == pytest.approx(row, abs=0.051)


@pytest.mark.slow
def test_the_guide_and_the_pages_that_continue_it(follow):
    *guide, finish = steps("docs/guide.md")
    follow([*guide, *steps("docs/errors.md")])
    with pytest.warns(RuntimeWarning, match=r"1 of 3 clients were dropped \('cy'\)"):
        follow(steps("docs/failures.md"))
    follow([finish])


@pytest.mark.slow
def test_the_compatibility_page(follow):
    follow(steps("docs/compatibility.md"))


@pytest.mark.slow
def test_the_privacy_page(follow):
    follow(steps("docs/privacy.md"))


def test_the_deployment_page(follow, run_worker, tmp_path, capsys):
    follow(steps("docs/guide.md")[:1])
    command, shown = session("docs/deployment.md", "worker")
    data = command.index("--data") + 1
    command[data] = tmp_path / command[data]  # The worker does not start in this folder.
    process = run_worker(*command[1:], "--port", 0)
    process.wait_for_output("listening on ")
    changes = {
        "127.0.0.1:8470": re.search(r"listening on (\S+)", process.output)[1],
        "0.3.0": fedexec.__version__,
        "2.21.0": tf.__version__,
    }
    expected = with_changes(f"{shown}...", changes).replace("...\n...", "...")
    assert doctest.OutputChecker().check_output(expected, process.output, doctest.ELLIPSIS)
    command, shown = session("docs/deployment.md", "status")
    assert main([with_changes(word, changes) for word in command]) == 0
    assert capsys.readouterr().out.split() == with_changes(shown, changes).split()


def strings_in(node):
    """The strings of some code, less its docstrings, with three dots where a value goes."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(p.value if isinstance(p, ast.Constant) else "..." for p in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from strings_in(child)


def test_every_message_on_the_errors_page_is_in_the_source():
    trees = [ast.parse(path.read_text()) for path in ROOT.glob("fedexec/**/*.py")]
    source = "\n".join(string for tree in trees for string in strings_in(tree))
    rows = re.findall(r"^\| (?!Message )(.*?) \|", (ROOT / "docs/errors.md").read_text(), re.M)
    assert rows
    patterns = {row: ".+".join(map(re.escape, row.strip("`").split("..."))) for row in rows}
    assert [row for row, pattern in patterns.items() if not re.search(pattern, source)] == []


def test_a_site_dials_out_with_every_rule(start_as_written, tmp_path):
    address = f"127.0.0.1:{portpicker.pick_unused_port()}"
    policy = tmp_path / "policy.json"
    policy.write_text(blocks("docs/rules.md", "json")[0])
    changes = {"lab.example:8470": address}
    start_as_written("docs/certificates.md", "clinic-a", "--policy", policy, changes=changes)
    names = {"fedexec": fedexec}
    (listening,) = (code for code in blocks("docs/certificates.md", "python") if "listen(" in code)
    exec(listening.replace("0.0.0.0:8470", address), names)
    add_up = tff.federated_computation(tff.federated_sum, tff.FederatedType(np.int32, tff.CLIENTS))
    with names["federation"] as federation:
        assert federation.workers["clinic-a"].client_ids == ["clinic-a-first", "clinic-a-second"]
        with pytest.raises(fedexec.PolicyError, match="rule approved"):
            add_up([1, 2])


def test_the_hub(start_as_written, run_worker, launcher, tmp_path, cleanup, capsys):
    port = portpicker.pick_unused_port()
    changes = {"wss://hub.example/": f"wss://localhost:{port}/", "hub.example": "localhost"}
    for command in commands("docs/hub.md", "certs"):
        assert main([with_changes(word, changes) for word in command]) == 0
    (tmp_path / "hub-certs/crl.pem").unlink()  # The page of certificates has revoked the clinic.
    (command,) = commands("docs/hub.md", "hub")
    argv = [with_changes(word, {"0.0.0.0": "127.0.0.1", "8480": str(port)}) for word in command]
    hub = launcher.start(
        "tests.service.launchers:with_variables", argv, {}, str(tmp_path), log=tmp_path / "hub.log"
    )
    cleanup.callback(hub.kill)
    hub.wait_for_output(f"listening on 127.0.0.1:{port}\n")
    start_as_written("docs/hub.md", "clinic-a", changes=changes).wait_for_output("Joined the hub")
    for start in ("doctor", "status"):
        words, shown = session("docs/hub.md", start)
        capsys.readouterr()
        assert main([with_changes(word, changes) for word in words]) == 0
        shown = with_changes(shown, {**changes, ":443": f":{port}"})
        assert capsys.readouterr().out.split() == shown.split()
    names = {"fedexec": fedexec}
    exec(with_changes(*blocks("docs/hub.md", "python"), changes), names)
    with names["federation"] as federation:
        assert federation.client_ids == ["clinic-a-first", "clinic-a-second"]


def prose(page):
    """A page without its blocks of code, where a comment would pass for a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page).lower(), re.M)
    return {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert broken == []
