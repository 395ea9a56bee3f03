"""Sites that require approval, and the commands of their operators."""

import contextlib
import io
import json
import types

from fedexec.cli.main import main
from harness.workers import Worker
from tests.security.sites import VALUES, write_data


def command(*words):
    """Runs `fedexec` in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main([*map(str, words)])
    return types.SimpleNamespace(code=code, out=out.getvalue(), err=err.getvalue())


class Operator:
    """A site's files."""

    def __init__(self, folder, name):
        self.home = folder / name
        self.data = write_data(self.home / "data", VALUES[name])
        self.state, self.policy = self.home / "state", self.home / "policy.json"
        self.log = self.home / "audit.jsonl"
        self.flags = ["--data", self.data, "--state-dir", self.state, "--threads", 1]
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
        lines = map(json.loads, self.log.read_text().splitlines())
        return [line for line in lines if line["event"] in events]


class Site(Operator):
    def __init__(self, launcher, folder, name, *flags):
        super().__init__(folder, name)
        self.worker = Worker(launcher, folder, name, *self.flags, *flags)
