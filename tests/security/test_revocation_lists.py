"""`fedexec certs revoke`, and what a member makes of the list."""

import datetime
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from fedexec import ArgumentError
from fedexec.pki import authority, certificates
from fedexec.pki.authority import Register
from fedexec.pki.folders import Credentials, MemberFolder, key_to_pem, read_certificate
from fedexec.pki.revocations import Revocations
from tests.security.other_authority import signed, write_member
from tests.security.test_certificates import certs_command, contents

KEPT = Path(__file__).parent / "kept"
DAY = datetime.timedelta(days=1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Has an authority `ca`, a coordinator `lab` and a worker `north`."""
    monkeypatch.chdir(tmp_path)
    authority.create(Path("ca"))
    issue("lab", role="coordinator")
    issue("north")
    return tmp_path


def issue(name, out=None, role="worker", by="ca"):
    authority.issue(Path(by), name, role, [], Path(out or name))


def revoked(*members):
    """Which of them the coordinator takes as revoked, given the authority's list."""
    shutil.copy("ca/crl.pem", "lab")
    lab = MemberFolder("lab", "coordinator").current()
    return [each for each in members if lab.revoked(read_certificate(Path(each, "cert.pem")))]


def test_all_of_a_names_certificates_are_revoked_but_no_later_one():
    issue("north", "renewed")
    issue("south")
    assert certs_command("revoke", "ca", "north") == 0
    issue("north", "later")
    members = ["north", "renewed", "later", "south"]
    assert revoked(*members) == ["north", "renewed"]
    assert Path("later/crl.pem").read_bytes() == Path("ca/crl.pem").read_bytes()
    certs_command("revoke", "ca", "south")
    assert revoked(*members) == ["north", "renewed", "south"]
    certs_command("revoke", "ca", "north")
    assert revoked(*members) == members


def test_openssl_reads_the_list():
    names = [f"clinic-{number}" for number in range(8)]  # Enough for the long form of a length.
    for name in names:
        issue(name)
        authority.revoke(Path("ca"), name)

    def openssl(command):
        ended = subprocess.run(["openssl", *command.split()], capture_output=True, text=True)
        return ended.stdout + ended.stderr

    verify = "verify -x509_strict -crl_check -CAfile ca/ca.pem -CRLfile ca/crl.pem"
    assert openssl(f"{verify} north/cert.pem") == "north/cert.pem: OK\n"
    assert "certificate revoked" in openssl(f"{verify} clinic-0/cert.pem")
    crl = x509.load_pem_x509_crl(Path("ca/crl.pem").read_bytes())
    (ours,) = [e.value for e in crl.extensions if isinstance(e.value, x509.UnrecognizedExtension)]
    Path("names.der").write_bytes(ours.value)
    assert 'UTF8STRING        :{"version": 1' in openssl("asn1parse -inform der -in names.der")


def test_an_authority_without_a_register_revokes_by_name(capsys):
    """The first release kept none."""
    issue("south")
    os.remove("ca/issued.json")
    assert certs_command("revoke", "ca", "north") == 0
    assert "check the name's spelling" in capsys.readouterr().out
    issue("north", "later")
    assert revoked("north", "south", "later") == ["north"]


@pytest.mark.parametrize("lost", ["crl.pem", "issued.json"])
def test_either_of_the_authoritys_files_keeps_a_revocation(lost):
    issue("south")
    authority.revoke(Path("ca"), "north")
    os.remove(Path("ca", lost))
    authority.revoke(Path("ca"), "south")
    assert revoked("north", "south") == ["north", "south"]


@pytest.mark.parametrize("damaged", ["crl.pem", "issued.json"])
def test_an_authority_does_not_write_over_a_damaged_file(folder, capsys, damaged):
    authority.revoke(Path("ca"), "north")
    Path("ca", damaged).write_text("{")
    before = contents(folder)
    assert certs_command("revoke", "ca", "lab") == 1
    assert f"{damaged} is damaged" in capsys.readouterr().err
    assert contents(folder) == before


def test_a_revoked_key_is_not_signed_again(capsys):
    certs_command("request", "south", "--out", "south")
    sign = ["sign", "ca", "south/request.pem", "--role", "worker", "--out", "south"]
    assert certs_command(*sign) == certs_command("revoke", "ca", "south") == 0
    assert certs_command(*sign, "--name", "other") == 1
    assert "key was revoked" in capsys.readouterr().err


def test_an_authority_that_may_not_sign_lists_says_so():
    usage = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
    root, key = signed("root", ca=True, critical=[usage])
    Path("other").mkdir()
    Path("other/ca.pem").write_bytes(root.public_bytes(serialization.Encoding.PEM))
    Path("other/ca-key.pem").write_bytes(key_to_pem(key))
    with pytest.raises(ArgumentError, match="lacks cRLSign"):
        authority.revoke(Path("other"), "north")


def foreign(path):
    authority.create(Path("foreign"))
    issue("x", by="foreign")
    authority.revoke(Path("foreign"), "x")
    shutil.copy("foreign/crl.pem", path)


def altered(path):
    der = x509.load_pem_x509_crl(path.read_bytes()).public_bytes(serialization.Encoding.DER)
    crl = x509.load_der_x509_crl(der.replace(b"north", b"other"))
    path.write_bytes(crl.public_bytes(serialization.Encoding.PEM))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (foreign, "is foreign"),
        (altered, "signature is wrong"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "is damaged"),
        (lambda path: path.write_bytes((path.read_bytes() * 2)[:-99]), "is damaged"),
        (lambda path: (path.unlink(), path.mkdir()), "cannot be read"),
        (lambda path: (path.unlink(), path.symlink_to("nowhere")), "cannot be read"),
    ],
)
def test_a_spoilt_list_closes_a_member(spoil, message):
    authority.revoke(Path("ca"), "north")
    shutil.copy("ca/crl.pem", "lab")
    running = MemberFolder("lab", "coordinator")
    assert running.current().why_unusable() is None
    spoil(Path("lab/crl.pem"))
    assert message in running.current().why_unusable()
    with pytest.raises(ArgumentError, match=f"crl.pem, .*{message}"):
        MemberFolder("lab", "coordinator")


def test_another_authoritys_lists_count_until_they_run_out(folder, monkeypatch):
    root = signed("root", ca=True)
    middle, other = signed("middle", root, ca=True), signed("other", root, ca=True)
    paths = {name: [signed(name, by), by, root] for name, by in zip("abc", [middle, middle, other])}
    folders = {name: write_member(folder / name, path) for name, path in paths.items()}

    def crl(issuer, listed):
        now = certificates.now()
        entry = x509.RevokedCertificateBuilder(listed[0].serial_number, now).build()
        builder = x509.CertificateRevocationListBuilder(issuer[0].subject, now, now + DAY)
        made = builder.add_revoked_certificate(entry).sign(issuer[1], hashes.SHA256())
        return made.public_bytes(serialization.Encoding.PEM)

    Path("a/crl.pem").write_bytes(crl(root, other) + crl(middle, paths["b"][0]))
    member = MemberFolder("a", "worker").current()
    faults = {n: member.revoked(read_certificate(f / "cert.pem")) for n, f in folders.items()}
    assert [name for name, fault in faults.items() if fault] == ["b", "c"]
    later = certificates.now() + 2 * DAY
    monkeypatch.setattr(certificates, "now", lambda: later)
    assert "ran out" in member.why_unusable()


def test_a_member_keeps_what_it_has_until_a_renewal_is_whole(monkeypatch):
    running = MemberFolder("north", "worker")
    old = running.current().own
    issue("north", "renewed")
    shutil.copy("renewed/key.pem", "north")
    assert running.current().own is old
    shutil.copy("renewed/cert.pem", "north")
    renewed = Credentials.load("renewed", "worker")
    monkeypatch.chdir("ca")
    assert running.current().own.key_pem == renewed.key_pem


def test_losing_the_folder_lifts_no_revocation():
    authority.revoke(Path("ca"), "north")
    shutil.copy("ca/crl.pem", "lab")
    running = MemberFolder("lab", "coordinator")
    shutil.rmtree("lab")
    assert running.current().revoked(read_certificate(Path("north/cert.pem")))


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give a folder away")
def test_a_folder_that_another_user_makes_in_its_place_is_not_used():
    running = MemberFolder("north", "worker")
    old = running.current().own
    shutil.rmtree("north")
    issue("south", "north")
    os.chown("north", 12345, -1)
    assert running.current().own is old


def test_a_list_and_a_register_of_the_first_format_keep_their_meaning():
    kept = KEPT / "revoked-v1"
    root = read_certificate(kept / "ca.pem")
    listed = Revocations.parse((kept / "crl.pem").read_bytes(), root.chain)
    members = ["unrecorded", "recorded", "later"]
    faults = [listed.fault(read_certificate(kept / f"{name}.pem")) for name in members]
    assert [fault is not None for fault in faults] == [True, True, False]
    register = Register.read(kept)
    assert not register.complete
    assert [(each.name, register.is_revoked(each)) for each in register.records] == [
        ("clinic-a", True),
        ("clinic-a", False),
    ]
