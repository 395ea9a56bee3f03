"""Three sites with certificates, dictionaries and policies, of which one dials in."""

import concurrent.futures
import contextlib
import itertools
import json

import numpy as np
import pandas as pd
import portpicker

import fedexec
from fedexec.pki import authority
from harness.processes import PATIENCE, wait_for
from tests.consent.sites import Operator

RULES = {"approved": [], "coordinators": ["lab"], "aggregates_only": True}
# A site's own name for the column `a`, and what its cells are multiplied by.
CODING = {"north": ("a", 1), "south": ("Alter", 4), "west": ("âge", 0.5)}
PEOPLE = 6


def _rows():
    """Six people at each site, with four rows each, in two wards."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        itertools.product(CODING, range(PEOPLE), range(4)), columns=["site", "who", "visit"]
    )
    rows["client"] = rows.site + np.where(rows.visit <= rows.who % 3, "-1", "-2")
    rows["a"], rows["b"], noise = rng.normal(size=(3, len(rows))).round(3)
    rows["y"] = (rows.a - rows.b * rows.site.str.len() / 4 + noise).round(3)
    return rows


ROWS = _rows()
CLIENTS = sorted(set(ROWS.client))


class Site(Operator):
    def __init__(self, folder, name, *flags, threads=1):
        super().__init__(folder, name, threads)
        for other in self.data.iterdir():
            other.unlink()
        column, scale = CODING[name]
        for client, rows in ROWS[ROWS.site == name].groupby("client"):
            own = rows[["who", "b", "y"]].assign(**{column: rows.a / scale})
            own.to_csv(self.data / f"{client}.csv", index=False)
        columns = {each: {"type": "number"} for each in "aby"}
        columns["a"].update({"from": column, "scale": scale})
        dictionary = self.home / "dictionary.json"
        dictionary.write_text(json.dumps({"version": 1, "person": "who", "columns": columns}))
        authority.issue(folder / "authority", name, "worker", ["127.0.0.1"], self.home / "certs")
        self.flags += ["--dictionary", dictionary, "--certs", self.home / "certs", *flags]
        self._starts = itertools.count()

    def start(self, launcher, way):
        log = self.home / f"{next(self._starts)}.log"
        argv = ["worker", *map(str, self.flags)]
        self.process = launcher.start("tests.end_to_end.fusing_worker:serve", argv, way, log=log)


class Consortium(contextlib.ExitStack):
    def __init__(self, launcher, folder, way):
        super().__init__()
        self._how, self._certs = (launcher, way), folder / "lab"
        authority.create(folder / "authority")
        authority.issue(folder / "authority", "lab", "coordinator", ["127.0.0.1"], self._certs)
        ports = [portpicker.pick_unused_port() for _ in range(3)]
        *self._dialled, self._own = (f"127.0.0.1:{port}" for port in ports)
        self.north = Site(folder, "north", "--port", ports[0])
        # A worker with several threads way a stage in another way.
        self.south = Site(folder, "south", "--port", ports[1], threads=2)
        self.west = Site(folder, "west", "--join", self._own)
        self.sites = [self.north, self.south, self.west]
        self.rule()
        for site in self.sites:
            site.start(*self._how)
            self.callback(lambda site=site: site.process.kill())
        for site in (self.north, self.south):
            site.process.wait_for_output("listening on ")

    def rule(self, **rules):
        for site in self.sites:
            site.rule(**{**RULES, "min_people": PEOPLE, **rules})

    def listen(self, **options):
        options = {"dial": self._dialled, "certs": self._certs, "timeout": PATIENCE, **options}
        return fedexec.listen(self._own, workers=1, **options)

    def approve(self, programs):
        with self.listen() as federation:
            proposal = federation.propose(programs, title="Everything")
            self.id = proposal.id
            for site in self.sites:
                site.review("approve", self.id)
            proposal.wait(PATIENCE)

    def killing(self, site, call):
        """Returns `call()`, during which `site` is killed, once north has given an answer."""
        answered = len(self.north.audited("call", "keys"))
        site.process.freeze()

        def kill():
            try:
                wait_for(lambda: self.north.audited("call", "keys")[answered:], "north's answer")
            finally:
                site.process.kill()
                site.start(*self._how)

        with concurrent.futures.ThreadPoolExecutor() as threads:
            killed = threads.submit(kill)
            result = call()
        killed.result()
        return result
