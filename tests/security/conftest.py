import itertools

import pytest

import fedexec
from fedexec.pki import authority
from harness.processes import PATIENCE
from tests.security.sites import VALUES, Site


@pytest.fixture(scope="session")
def issue(tmp_path_factory):
    """Returns a new member's folder, from the federation's authority or a foreign one."""
    folder, numbers = tmp_path_factory.mktemp("certs"), itertools.count()
    for name in ("ours", "foreign"):
        authority.create(folder / name)

    def issued(name, role, hosts=("127.0.0.1",), by="ours", **options):
        out = folder / f"{name}-{next(numbers)}"
        authority.issue(folder / by, name, role, hosts, out, **options)
        return out

    return issued


@pytest.fixture(scope="session")
def certs(issue):
    return issue("lab", "coordinator")


@pytest.fixture(scope="session")
def guarded_sites(launcher, issue, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    return [Site(launcher, folder, name, issue(name, "worker")) for name in VALUES]


@pytest.fixture
def sites(guarded_sites):
    """North, south and west, with no rules and empty audit logs."""
    for site in guarded_sites:
        site.rule()
        site.audit_path.unlink(missing_ok=True)
        if site.process.exit_code() is not None:
            site.start()
    return guarded_sites


@pytest.fixture
def north(sites):
    return sites[0]


@pytest.fixture
def connect(cleanup, certs):
    def connected(*workers, certs=certs, **options):
        addresses = [worker.address for worker in workers]
        options = {"timeout": PATIENCE, **options}
        return cleanup.enter_context(fedexec.connect(addresses, certs=certs, **options))

    return connected
