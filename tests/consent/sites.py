"""Sites that require approval, and the commands of their operators."""

import contextlib
import io
import json
import re
import types

import numpy as np
import pandas as pd
import pytest

from fedexec import PolicyError
from fedexec.cli.main import main
from harness.workers import Worker
from tests.security.sites import VALUES, write_data

COLUMNS = {"age": float, "chol": float, "sex": ["f", "m"], "days": float, "died": bool}


def patients(count, seed):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "age": random.integers(30, 80, count),
            "chol": random.uniform(150, 300, count).round(1),
            "sex": random.choice(["f", "m"], count),
            "days": random.integers(1, 2000, count),
            "died": random.random(count) < 0.4,
            "postcode": random.integers(10_000, 99_999, count),
        }
    )


PATIENTS = patients(400, seed=0)


def refusal(program, *arguments, **options):
    with pytest.raises(PolicyError) as caught:
        program(*arguments, **options)
    return str(caught.value)


def listed(site):
    """From each study's ID to its status."""
    return dict(re.findall(r"^([0-9a-f]{12}) +(\w+)", site.review("list").out, re.M))


def shown(site, study_id):
    """On one line, so that it does not matter where the text breaks."""
    return " ".join(site.review("show", study_id).out.split())


def command(*words):
    """Runs `fedexec` in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main([*map(str, words)])
    return types.SimpleNamespace(code=code, out=out.getvalue(), err=err.getvalue())


class Operator:
    """A site's files."""

    def __init__(self, folder, name, threads=1):
        self.home = folder / name
        self.data = write_data(self.home / "data", VALUES[name])
        self.state, self.policy = self.home / "state", self.home / "policy.json"
        self.log = self.home / "audit.jsonl"
        self.flags = ["--data", self.data, "--state-dir", self.state, "--threads", threads]
        self.flags += ["--policy", self.policy, "--audit-log", self.log, "--unrestricted"]
        self.rule(approved=[])

    def rule(self, **rules):
        self.policy.write_text(json.dumps({"version": 1, **rules}))

    def try_review(self, *words):
        return command("review", *words, "--state-dir", self.state)

    def review(self, *words):
        done = self.try_review(*words)
        assert done.code == 0, done.err
        return done

    def audited(self, *events):
        # The worker may be half-way through the last line.
        lines = map(json.loads, self.log.read_text().split("\n")[:-1])
        return [line for line in lines if line["event"] in events]


class Clinic(Operator):
    """A closed site, whose one client "ward" has the `PATIENTS`."""

    def __init__(self, launcher, folder, *flags):
        super().__init__(folder, "north")
        self.flags = [*(flag for flag in self.flags if flag != "--unrestricted"), "--person", "row"]
        for path in self.data.iterdir():
            path.unlink()
        self.hold(PATIENTS)
        self.worker = Worker(launcher, folder, "north", *self.flags, *flags, closed=True)

    def hold(self, table):
        table.to_csv(self.data / "ward.csv", index=False)


class Site(Operator):
    def __init__(self, launcher, folder, name, *flags):
        super().__init__(folder, name)
        self.worker = Worker(launcher, folder, name, *self.flags, *flags)
