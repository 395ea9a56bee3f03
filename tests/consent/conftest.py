import shutil

import pytest

import fedexec
from fedexec.pki import authority
from harness.processes import PATIENCE
from tests.consent.sites import COLUMNS, Clinic, Site


@pytest.fixture(scope="session")
def members(tmp_path_factory):
    folder = tmp_path_factory.mktemp("members")
    authority.create(folder / "authority")
    for name in ("north", "south", "lab", "rival"):
        role = "worker" if name in ("north", "south") else "coordinator"
        authority.issue(folder / "authority", name, role, ["127.0.0.1"], folder / name)
    return folder


@pytest.fixture(scope="session")
def reviewing_sites(launcher, members, tmp_path_factory):
    folder, limit = tmp_path_factory.mktemp("reviewing"), "pending_studies=3"
    return [
        Site(launcher, folder, name, "--certs", members / name, "--limit", limit)
        for name in ("north", "south")
    ]


@pytest.fixture
def sites(reviewing_sites):
    """North and south, which require approval, and have no studies and empty audit logs."""
    for site in reviewing_sites:
        site.rule(approved=[], min_secure_workers=2)
        site.log.write_text("")
        shutil.rmtree(site.state / "consent", ignore_errors=True)
    return reviewing_sites


@pytest.fixture
def north(sites):
    return sites[0]


@pytest.fixture(scope="session")
def running_clinic(launcher, members, tmp_path_factory):
    return Clinic(launcher, tmp_path_factory.mktemp("clinic"), "--certs", members / "north")


@pytest.fixture
def clinic(running_clinic):
    """It has the default rules, no studies and an empty audit log."""
    running_clinic.rule()
    running_clinic.log.write_text("")
    for path in running_clinic.state.glob("consent/*.*.json"):
        path.unlink()
    return running_clinic


@pytest.fixture
def federation(clinic, connect):
    return connect(clinic)


@pytest.fixture
def cohort(federation):
    return fedexec.stats.Cohort(["ward"], COLUMNS, where="age >= 40")


@pytest.fixture
def connect(cleanup, members):
    def connected(*sites, name="lab", **options):
        addresses = [site.worker.address for site in sites]
        federation = fedexec.connect(addresses, certs=members / name, timeout=PATIENCE, **options)
        return cleanup.enter_context(federation)

    return connected
