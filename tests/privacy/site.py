"""A site of people in two wards, and hand-written private sums over it."""

import json

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec.privacy.person_graph import for_each_person
from harness.workers import Worker

AMPLE = {"epsilon": 1e9, "delta": 1e-6}
WARDS = ["east", "west"]
IDS = tff.FederatedType(np.str_, tff.CLIENTS)


def ward_rows():
    """Forty people with a few rows each. Most are in both wards."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"who": rng.integers(40, size=120), "ward": rng.choice(WARDS, 120)})
    rows["a"], rows["b"] = rng.normal(size=(2, 120)).round(3)
    rows["y"] = (rows.a + rng.normal(size=120) > 0).astype(int)
    return rows


class Site:
    """`clients` maps each ID to its rows. With `person`, the site has a dictionary."""

    def __init__(self, launcher, folder, clients, *flags, person="who", closed=False):
        self.data, self.state, self.policy = folder / "data", folder / "state", folder / "rules"
        self.audit_log = folder / "audit"
        self.data.mkdir()
        for name, rows in clients.items():
            rows.to_csv(self.data / f"{name}.csv", index=False)
        flags = [*flags, "--data", self.data, "--state-dir", self.state, "--policy", self.policy]
        if person:
            columns = {name: {"type": "number"} for name in ("a", "b", "y")}
            dictionary = {"version": 1, "person": person, "columns": columns}
            (folder / "dictionary").write_text(json.dumps(dictionary))
            flags += ["--dictionary", folder / "dictionary"]
        self.rule()
        flags += ["--audit-log", self.audit_log, "--share-errors", "--threads", 2]
        self.worker = Worker(launcher, folder, "site", *flags, closed=closed)

    def rule(self, **rules):
        self.policy.write_text(json.dumps({"version": 1, **rules}))

    def last_line(self):
        return json.loads(self.audit_log.read_text().splitlines()[-1])


def total_of_a(rows):
    return rows.reduce(0.0, lambda total, row: total + row["a"])


def private_sum(privacy, function=total_of_a, examples=None):
    """A computation from IDs to the private sum of `function` of each person's examples."""
    examples = examples or fedexec.client_dataset({"a": tf.float32})

    @tff.tensorflow.computation(np.int32, np.str_)
    def each(unused, client_id):
        return for_each_person(function(examples(client_id)), privacy)

    @tff.federated_computation(IDS)
    def summed(ids):
        return tff.federated_sum(
            tff.federated_map(each, (tff.federated_value(0, tff.CLIENTS), ids))
        )

    return summed
