"""A made-up trial, cut into three unequal sites whose rules and dictionaries a test can change."""

import contextlib
import json
import sqlite3

import numpy as np
import pandas as pd

from fedexec.limits import WorkerLimits
from fedexec.policy.disclosure.memory import Memory
from harness.workers import Worker

NUMBERS = ["age", "dose", "weight", "visits", "days", "months", "centre", "stamp"]
COLUMNS = {
    **{name: {"type": "number"} for name in NUMBERS},
    "sex": {"type": "category", "levels": ["female", "male"]},
    "stage": {"type": "category", "levels": ["I", "II", "III", "IV"]},
    "ill": {"type": "boolean"},
    "died": {"type": "boolean"},
    "seen": {"type": "date"},
}
SIZES = {"ada": 240, "bo": 60, "cy": 150, "di": 90}
HOLDERS = {"north": ["ada", "bo"], "south": ["cy"], "west": ["di"]}
CLIENTS = list(SIZES)


def make_trial():
    """Nobody has stage IV, and di has nobody of stage III."""
    random, size = np.random.default_rng(0), sum(SIZES.values())
    rows = pd.DataFrame({"client": np.repeat(CLIENTS, list(SIZES.values()))})
    rows["id"] = range(size)
    rows["age"] = random.integers(18, 90, size).astype(float)
    rows["dose"] = random.lognormal(size=size)
    rows["weight"] = random.normal(75, 12, size).round(1)
    rows["sex"] = random.choice(["female", "male"], size)
    rows["stage"] = random.choice(["I", "II", "III"], size)
    rows.loc[(rows.client == "di") & (rows.stage == "III"), "stage"] = "II"
    risk = 0.02 * (rows.age - 50) + 0.5 * (rows.sex == "male") - 0.3 * np.log(rows.dose)
    rows["ill"] = random.random(size) < 1 / (1 + np.exp(-risk))
    rows["visits"] = random.poisson(rows.dose * np.exp(risk)).astype(float)
    rows["days"] = random.exponential(400 / np.exp(risk))
    rows["months"] = np.ceil(rows.days / 30)
    rows["died"] = random.random(size) < 0.65
    rows["centre"] = random.integers(1, 4, size).astype(float)
    rows["stamp"] = 1.7e9 + rows.age + random.normal(size=size).round(3)
    rows["seen"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(
        random.integers(900, size=size), "D"
    )
    rows.loc[::9, "weight"] = np.nan
    rows.loc[::31, "stage"] = None
    return rows


TRIAL = make_trial()


def declared(kind):
    """A dictionary's entry for a column of a cohort."""
    if isinstance(kind, list):
        return {"type": "category", "levels": kind}
    return {"type": {float: "number", bool: "boolean"}[kind]}


def forget_answers(state):
    """Leaves a site an empty record with a fixed key, so that it draws the same people."""
    (path := state / "answers.sqlite").unlink(missing_ok=True)
    Memory(str(state), WorkerLimits()).secret()
    with contextlib.closing(sqlite3.connect(path)) as store, store:
        store.execute("UPDATE secret SET key = ?", [state.name.encode()])


class Site(Worker):
    def __init__(self, launcher, folder, name):
        self.data = folder / name
        self.data.mkdir()
        self.policy, self.dictionary, self.log = (
            folder / f"{name}.{kind}" for kind in ("policy", "dictionary", "audit")
        )
        for client in HOLDERS[name]:
            self.hold(client, TRIAL[TRIAL.client == client])
        self.rule()
        self.declare()
        self.state = folder / f"{name}.state"
        flags = ["--data", self.data, "--policy", self.policy, "--audit-log", self.log]
        super().__init__(
            launcher,
            folder,
            name,
            *flags,
            "--dictionary",
            self.dictionary,
            "--state-dir",
            self.state,
        )

    def hold(self, client, rows):
        rows.to_csv(self.data / f"{client}.csv", index=False)

    def rule(self, **rules):
        self.policy.write_text(json.dumps({"version": 1, **rules}))

    def declare(self, columns=COLUMNS, person="id"):
        self.dictionary.write_text(json.dumps({"version": 1, "person": person, "columns": columns}))

    def audited(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()]
