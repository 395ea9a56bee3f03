"""`fedexec certs request` and `sign`."""

import ipaddress
import re
import stat
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from fedexec.pki.folders import Credentials, read_certificate
from tests.security.other_authority import named
from tests.security.test_certificates import certs_command, contents

KEPT = Path(__file__).parent / "kept"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Has an authority `ca`, and north's request in `north`."""
    monkeypatch.chdir(tmp_path)
    assert certs_command("init", "ca") == 0
    assert certs_command("request", "north", "--host", "north.example", "--out", "north") == 0
    return tmp_path


def sign(request="north/request.pem", *flags, out="reply"):
    role = () if "--role" in flags else ("--role", "worker")
    return certs_command("sign", "ca", request, *role, "--out", out, *flags)


def write_request(*extensions, name="north", key=None):
    key = key or ec.generate_private_key(ec.SECP256R1())
    builder = x509.CertificateSigningRequestBuilder(named(name))
    for extension in extensions:
        builder = builder.add_extension(extension, False)
    digest = None if isinstance(key, ed25519.Ed25519PrivateKey) else hashes.SHA256()
    Path("other.pem").write_bytes(
        builder.sign(key, digest).public_bytes(serialization.Encoding.PEM)
    )
    return "other.pem"


def test_a_key_stays_in_its_folder(folder, capsys):
    assert certs_command("request", "south", "--host", "::1", "--out", "south") == 0
    key_line = capsys.readouterr().out.splitlines()[-1]
    assert sign("south/request.pem") == 0
    shown = capsys.readouterr().out
    assert f"  name   south\n  role   worker\n  hosts  south, ::1\n{key_line}\n" in shown
    assert sorted(path.name for path in Path("reply").iterdir()) == ["ca.pem", "cert.pem"]
    key = folder / "south/key.pem"
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    secret = key.read_bytes().splitlines()[2]
    assert [path for path, content in contents(folder).items() if secret in content] == [key]
    for path in Path("reply").iterdir():
        path.rename(Path("south", path.name))
    assert Credentials.load("south", "worker").certificate.name == "south"


def test_the_signer_decides_the_name_and_the_hosts():
    assert sign("north/request.pem", "--name", "n", "--host", "10.0.0.7", out="north") == 0
    certificate = Credentials.load("north", "worker").certificate
    assert (certificate.name, certificate.hosts) == ("n", ["n", "10.0.0.7"])


def test_nothing_else_in_a_request_is_granted(capsys):
    role = x509.UniformResourceIdentifier("urn:fedexec:v1:coordinator")
    request = write_request(
        x509.BasicConstraints(ca=True, path_length=None),
        x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.CLIENT_AUTH]),
        x509.SubjectAlternativeName([role, x509.DNSName("north.example")]),
        x509.OCSPNoCheck(),
    )
    assert sign(request) == sign(out="plain") == 0
    assert capsys.readouterr().out.count("The rest was left out") == 1

    def granted(reply):
        extensions = read_certificate(Path(reply, "cert.pem")).leaf.extensions
        return [e.value for e in extensions if not isinstance(e.value, x509.SubjectKeyIdentifier)]

    assert granted("reply") == granted("plain")
    assert x509.BasicConstraints(ca=False, path_length=None) in granted("reply")


def test_the_signer_is_told_of_another_members_name_or_host(capsys):
    assert sign() == sign() == 0
    assert "Take care" not in capsys.readouterr().out
    assert sign(write_request(), out="twin") == 0
    assert "north already has a certificate, for another key" in capsys.readouterr().out
    assert sign(write_request(name="NORTH.example"), out="neighbour") == 0
    assert "north.example is also a host of north" in capsys.readouterr().out


def test_the_signer_is_not_told_to_send_a_key(capsys):
    assert sign(out="north") == 0
    assert capsys.readouterr().out.endswith("these files in north: cert.pem, ca.pem.\n")


def test_the_authority_is_told_that_approvals_follow_a_revoked_name(capsys):
    def sign_lab(folder):
        assert certs_command("request", "lab", "--out", folder) == 0
        assert sign(f"{folder}/request.pem", "--role", "coordinator", out=folder) == 0
        return capsys.readouterr().out

    assert "approved" not in sign_lab("first")
    assert certs_command("revoke", "ca", "lab") == 0
    assert "approvals go by name" in capsys.readouterr().out
    assert "What sites approved for it holds for this key" in sign_lab("second")


def hosts(*names):
    return x509.SubjectAlternativeName(names)


def altered():
    request = x509.load_pem_x509_csr(Path("north/request.pem").read_bytes())
    der = request.public_bytes(serialization.Encoding.DER).replace(b"north", b"south")
    pem = x509.load_der_x509_csr(der).public_bytes(serialization.Encoding.PEM)
    Path("other.pem").write_bytes(pem)
    return "other.pem"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (altered, "signature .* is wrong"),
        (lambda: write_request(key=rsa.generate_private_key(65537, 1024)), "too weak"),
        (lambda: write_request(key=rsa.generate_private_key(3, 2048)), "too weak"),
        (lambda: write_request(key=ec.generate_private_key(ec.SECP224R1())), "too weak"),
        (lambda: write_request(key=ed25519.Ed25519PrivateKey.generate()), "cannot use"),
        (lambda: write_request(name="lab\x1b[2K"), r"letters.*\\x1b.*Decide with --name"),
        (lambda: write_request(hosts(x509.DNSName("*.example"))), "cover other members"),
        (lambda: write_request(hosts(x509.DNSName("a b"))), "host's name"),
        (lambda: write_request(hosts(x509.IPAddress(ipaddress.ip_network("::/0")))), "host's name"),
        (lambda: "north/key.pem", "holds a private key"),
        (lambda: "ca/ca.pem", "not a request"),
        (lambda: "north", "cannot be read"),
    ],
)
def test_a_bad_request_is_refused(folder, capsys, make, message):
    request = make()
    before = contents(folder)
    assert sign(request) == 1
    assert re.search(message, capsys.readouterr().err)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("request north --out north", "never overwritten"),
        ("request north --out ca", "never overwritten"),
        ("request a/b --out new", "letters"),
        ("sign ca north/request.pem --role worker --out ca", "authority's key"),
        ("sign ca north/request.pem --role worker --out lab", "another key"),
        ("sign ca north/request.pem --role worker --out south", "another key"),
        ("sign north north/request.pem --role worker --out new", "certs init"),
        ("revoke ca lba", "nothing for 'lba', only for lab"),
    ],
)
def test_a_mistake_changes_no_file(folder, capsys, command, message):
    certs_command("issue", "ca", "lab", "--role", "coordinator", "--out", "lab")
    certs_command("request", "south", "--out", "south")
    before = contents(folder)
    assert certs_command(*command.split()) == 1
    assert message in capsys.readouterr().err
    assert contents(folder) == before


def test_a_request_of_the_first_format_is_signed():
    assert sign(KEPT / "request-v1.pem") == 0
    certificate = read_certificate(Path("reply/cert.pem"))
    assert (certificate.name, certificate.hosts) == ("clinic-a", ["clinic-a", "10.0.0.7"])
