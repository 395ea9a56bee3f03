"""Runs the commands and code of the README and the manual. Other pages have tests of their own."""

import re
import shlex
from pathlib import Path

import numpy as np
import portpicker
import pytest
import tensorflow_federated as tff

import fedexec
from fedexec.cli.main import main

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def commands(page, start):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith(f"fedexec {start}")]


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
def start_as_written(run_worker, tmp_path):
    """Makes the certificates of the security page, and starts a page's worker on loopback."""
    for command in commands("docs/security.md", "certs"):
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
    addresses = {}
    for site in ("clinic-a", "clinic-b"):
        process = start_as_written("README.md", site, "--port", 0)
        process.wait_for_output("listening on ")
        addresses[f"{site}:8470"] = re.search(r"listening on (\S+)", process.output)[1]
    names = {}
    exec(with_changes(blocks("README.md", "python")[0], addresses), names)
    names["federation"].close()
    assert names["metrics"]["num_examples"] == 120


def test_the_guide():
    names = {}
    exec("\n".join(blocks("docs/guide.md", "python")), names)
    assert (names["total"], names["count"]) == (240, 4)


def test_the_security_page(start_as_written, tmp_path):
    address = f"127.0.0.1:{portpicker.pick_unused_port()}"
    policy = tmp_path / "policy.json"
    policy.write_text(blocks("docs/security.md", "json")[0])
    changes = {"lab.example:8470": address}
    start_as_written("docs/security.md", "clinic-a", "--policy", policy, changes=changes)
    names = {"fedexec": fedexec}
    exec(blocks("docs/security.md", "python")[0].replace("0.0.0.0:8470", address), names)
    add_up = tff.federated_computation(tff.federated_sum, tff.FederatedType(np.int32, tff.CLIENTS))
    with names["federation"] as federation:
        assert federation.workers["clinic-a"].client_ids == ["clinic-a-first", "clinic-a-second"]
        with pytest.raises(fedexec.PolicyError, match="rule approved"):
            add_up([1, 2])


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name} links to {path}#{anchor}"
