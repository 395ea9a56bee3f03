import itertools
import shutil
import types

import pytest

from fedexec.pki import authority
from harness.hub import Hub, nginx, tinyproxy
from tests.programs import program
from tests.security.sites import VALUES, write_data


class Authority:
    def __init__(self, folder):
        self.folder, self._numbers = folder / "authority", itertools.count()
        authority.create(self.folder)

    def issue(self, name, role, hosts=("127.0.0.1", "localhost"), **options):
        out = self.folder.parent / f"{name}-{next(self._numbers)}"
        authority.issue(self.folder, name, role, hosts, out, **options)
        return out

    def revoke(self, name, *told):
        authority.revoke(self.folder, name)
        for folder in told:
            shutil.copy(self.folder / "crl.pem", folder / "new.pem").replace(folder / "crl.pem")


@pytest.fixture
def ours(tmp_path):
    return Authority(tmp_path / "ours")


@pytest.fixture
def foreign(tmp_path):
    return Authority(tmp_path / "foreign")


@pytest.fixture
def hub_certs(ours):
    return ours.issue("hub", "hub")


@pytest.fixture
def lab(ours):
    """Its host is not the hub's, as a site that dialled it would demand."""
    return ours.issue("lab", "coordinator", ["lab.invalid"])


@pytest.fixture
def start_hub(launcher, hub_certs, tmp_path, cleanup):
    """Its keywords change the limits, as in `callers__STRANGERS=3`."""

    def start(certs=hub_certs, **limits):
        package = "fedexec.transport.dial_out"
        changed = {f"{package}.{key.replace('__', '.')}": value for key, value in limits.items()}
        cleanup.callback((hub := Hub(tmp_path, certs, launcher, changed)).kill)
        return hub

    return start


@pytest.fixture
def hub(start_hub):
    return start_hub()


@pytest.fixture
def start_site(run_worker, ours, tmp_path):
    def start(name, *routes, certs=None, flags=()):
        if not (data := tmp_path / name).exists():
            write_data(data, VALUES[name])
        flags = [*flags, *(word for route in routes for word in ("--join", route))]
        certs = certs or ours.issue(name, "worker")
        process = run_worker("--data", data, "--certs", certs, "--unrestricted", *flags)
        process.wait_for_output("joining")
        return process

    return start


@pytest.fixture
def front(hub, foreign, tmp_path, cleanup):
    """An nginx before the hub, whose certificate is from a public authority and not from ours."""
    public = foreign.issue("localhost", "worker")
    port = cleanup.enter_context(nginx(program("nginx", "/usr/sbin"), tmp_path, hub.port, public))
    trust = {"SSL_CERT_FILE": str(public / "ca.pem")}
    return types.SimpleNamespace(port=port, url=f"wss://localhost:{port}/fedexec", trust=trust)


@pytest.fixture
def proxy(hub, front, tmp_path, cleanup):
    started = tinyproxy(program("tinyproxy"), tmp_path, "al:hunter2", front.port, hub.port)
    port = cleanup.enter_context(started)
    variables = {"https_proxy": f"http://al:hunter%32@127.0.0.1:{port}", "no_proxy": ""}
    return types.SimpleNamespace(port=port, variables=variables, log=tmp_path / "tinyproxy.log")
