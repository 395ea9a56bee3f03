"""Revoking and renewing certificates while workers and coordinators run."""

import datetime
import shutil

import portpicker
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

import fedexec
from fedexec import PolicyError, WorkerUnavailableError
from fedexec.cli.main import main
from fedexec.pki import authority
from fedexec.pki.certificates import now
from fedexec.pki.folders import read_certificate
from fedexec.transport.channels import tls
from harness.processes import PATIENCE, wait_for
from tests.security.other_authority import signed, write_member
from tests.security.sites import VALUES, Site, add_up, secure_total, total, write_data

both_protocols = pytest.mark.parametrize("rpc_mode", ["STREAMING", "REQUEST_REPLY"])


class Study:
    """An authority, the coordinator lab and three sites, each with a folder under its name."""

    def __init__(self, launcher, folder):
        self.folder, self.lab = folder, folder / "lab"
        self.begin()
        data = folder / "data"
        data.mkdir()
        self.sites = {name: Site(launcher, data, name, folder / name) for name in VALUES}

    def begin(self):
        """Running workers follow even a new authority."""
        shutil.rmtree(self.folder / "ca", ignore_errors=True)
        authority.create(self.folder / "ca")
        for name in ("lab", *VALUES):
            self.renew(name)

    def renew(self, name):
        role = "coordinator" if name == "lab" else "worker"
        shutil.rmtree(self.folder / name, ignore_errors=True)
        authority.issue(self.folder / "ca", name, role, ["127.0.0.1"], self.folder / name)

    def revoke(self, name, *, tell):
        authority.revoke(self.folder / "ca", name)
        for member in tell:
            shutil.copy(self.folder / "ca/crl.pem", self.folder / member)

    def connect(self, *names, **options):
        addresses = [self.sites[name].address for name in names]
        return fedexec.connect(addresses, certs=self.lab, timeout=PATIENCE, **options)


@pytest.fixture(scope="module")
def running(launcher, tmp_path_factory):
    study = Study(launcher, tmp_path_factory.mktemp("study"))
    yield study
    for site in study.sites.values():
        site.process.kill()


@pytest.fixture
def study(running):
    running.begin()
    return running


@pytest.fixture(params=["dialled", "dialling"])
def join_north(request, study, run_worker, tmp_path):
    """Makes a federation with north, in either direction."""
    if request.param == "dialled":
        return lambda **options: study.connect("north", **options)
    address = f"127.0.0.1:{portpicker.pick_unused_port()}"
    data = write_data(tmp_path / "north", VALUES["north"])
    flags = ["--join", address, "--data", data, "--certs", study.folder / "north"]
    run_worker(*flags, "--unrestricted").wait_for_output("joining")
    return lambda **options: fedexec.listen(
        address, workers=1, certs=study.lab, timeout=PATIENCE, **options
    )


def succeeds():
    try:
        return total(["ada"]) == 3
    except WorkerUnavailableError:
        return False


@both_protocols
def test_either_end_is_revoked_at_the_next_call_and_returns_with_a_new_key(
    study, join_north, rpc_mode
):
    with join_north(rpc_mode=rpc_mode):
        assert total(["ada"]) == 3
        study.revoke("lab", tell=["north"])
        with pytest.raises(PolicyError, match="coordinator 'lab' was revoked on"):
            total(["ada"])
        study.renew("lab")
        assert total(["ada"]) == 3

        study.revoke("north", tell=["lab"])
        with pytest.raises(WorkerUnavailableError, match="its certificate was revoked on"):
            total(["ada"])
        study.renew("north")
        wait_for(succeeds, "north's new certificate")


@both_protocols
def test_a_new_connection_is_refused_by_either_end(study, rpc_mode):
    study.revoke("south", tell=["lab"])
    with pytest.raises(WorkerUnavailableError, match="its certificate was revoked"):
        study.connect("south", rpc_mode=rpc_mode)
    study.revoke("lab", tell=["north"])
    with (
        pytest.raises(PolicyError, match="'lab' was revoked"),
        study.connect("north", rpc_mode=rpc_mode),
    ):
        total(["ada"])


def test_a_damaged_list_closes_either_end_until_it_is_replaced(study, join_north):
    study.revoke("west", tell=[])
    with join_north():
        for member, error in (("north", PolicyError), ("lab", WorkerUnavailableError)):
            (study.folder / member / "crl.pem").write_text("damaged")
            with pytest.raises(error, match="crl.pem, is damaged"):
                total(["ada"])
            study.revoke("west", tell=[member])
            assert total(["ada"]) == 3


def test_the_others_go_on_without_a_revoked_site(study, capsys):
    with study.connect("north", "south", min_clients=1) as federation:
        study.revoke("south", tell=["lab"])
        assert [worker.alive for worker in federation.workers.values()] == [True, False]
        with pytest.warns(RuntimeWarning, match="without south.*was revoked"):
            assert total(["ada", "di"]) == 3
    assert main(["status", "--certs", str(study.lab), study.sites["south"].address]) == 1
    assert "Its certificate was revoked" in capsys.readouterr().out


def test_a_site_shares_no_secure_sum_with_a_revoked_peer(study):
    with study.connect(*VALUES):
        assert secure_total(["bo", "di", "flo"]) == 937
        study.revoke("west", tell=["south"])
        with pytest.raises(PolicyError, match="lists 'west', whose certificate was revoked"):
            secure_total(["bo", "di", "flo"])
        study.renew("west")
        assert secure_total(["bo", "di", "flo"]) == 937


def test_the_channel_takes_only_the_certificate_that_was_checked(study, monkeypatch):
    """As if the worker had another certificate by the time that gRPC dials it."""
    study.revoke("south", tell=["lab"])
    good = read_certificate(study.folder / "north/cert.pem")
    monkeypatch.setattr(tls, "certificate_at", lambda *_: good)
    with pytest.raises(WorkerUnavailableError):
        fedexec.connect([study.sites["south"].address], certs=study.lab, timeout=1)
    with study.connect("north"):
        assert total(["ada"]) == 3


def test_another_authority_revokes_its_intermediate(start_worker, tmp_path):
    root = signed("root", ca=True)
    middle = signed("middle", root, ca=True)
    site = write_member(tmp_path / "site", [signed("site", middle), middle, root])
    lab = write_member(tmp_path / "lab", [signed("lab", root), root])
    (tmp_path / "policy.json").write_text('{"version": 1, "coordinators": ["lab"]}')
    worker = start_worker("site", "--certs", site, "--policy", tmp_path / "policy.json")

    def revoke(serial):
        crl = x509.CertificateRevocationListBuilder(
            root[0].subject, now(), now() + datetime.timedelta(1)
        )
        crl = crl.add_revoked_certificate(x509.RevokedCertificateBuilder(serial, now()).build())
        pem = crl.sign(root[1], hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
        (lab / "crl.pem").write_bytes(pem)

    revoke(1)
    with fedexec.connect([worker.address], certs=lab, timeout=PATIENCE):
        assert add_up([1, 2]) == 3
        revoke(middle[0].serial_number)
        with pytest.raises(WorkerUnavailableError, match="was revoked"):
            add_up([1, 2])
