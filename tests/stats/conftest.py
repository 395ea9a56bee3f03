import itertools

import numpy as np
import pytest

import fedexec
from tests.stats.study import CLIENTS, HOLDERS, Site, declared, forget_answers

_numbers = itertools.count()


@pytest.fixture(scope="package")
def running_sites(launcher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trial")
    sites = [Site(launcher, folder, name) for name in HOLDERS]
    yield sites
    for site in sites:
        site.process.kill()


@pytest.fixture
def sites(running_sites):
    """North, south and west, with the trial's dictionary, and no rules, studies or requests."""
    for site in running_sites:
        site.rule()
        site.declare()
        site.log.unlink(missing_ok=True)
        forget_answers(site.state)
        for study in site.state.glob("consent/*.*.json"):
            study.unlink()
    return running_sites


@pytest.fixture
def federation(sites):
    with fedexec.connect([site.address for site in sites]) as connected:
        yield connected


@pytest.fixture
def cohort(federation):
    return fedexec.stats.Cohort(CLIENTS)


@pytest.fixture
def spread(sites, federation):
    """Makes a cohort of a table of numbers, with a half, a third and a sixth at the three sites."""

    def make(table):
        clients = [f"part-{next(_numbers)}" for _ in sites]
        table = table.assign(id=table.get("id", range(len(table))))
        parts = np.split(np.arange(len(table)), [len(table) // 2, len(table) * 5 // 6])
        for site, client, part in zip(sites, clients, parts):
            site.hold(client, table.iloc[part])
            site.declare({name: {"type": "number"} for name in table.columns.drop("id")})
        return fedexec.stats.Cohort(clients)

    return make


@pytest.fixture
def ward(sites, federation):
    """Makes a cohort of a table, as one more client at the first site."""

    def make(table, where=None):
        client, table = f"ward-{next(_numbers)}", table.assign(id=table.get("id", table.index))
        sites[0].hold(client, table)
        kinds = {name: kind_of(table[name]) for name in table.columns.drop("id")}
        sites[0].declare({name: declared(kind) for name, kind in kinds.items()})
        return fedexec.stats.Cohort([client], kinds, where=where)

    def kind_of(column):
        if column.dtype == bool:
            return bool
        return float if column.dtype.kind in "if" else sorted(column.dropna().unique())

    return make
