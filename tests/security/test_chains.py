"""Certificates from other authorities: what TLS takes is taken, and what it refuses is named."""

import concurrent.futures
import datetime
import subprocess
import types
from pathlib import Path

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from fedexec import ArgumentError, PolicyError
from fedexec.pki import certificates
from fedexec.pki.certificates import Certificate
from fedexec.pki.folders import Credentials, Membership, read_certificate
from fedexec.transport.channels import tls
from fedexec.transport.channels.addresses import open_channel
from fedexec.worker.masks import Masker
from harness.processes import PATIENCE
from tests.security.other_authority import named, signed, write_member

KEPT = Path(__file__).parent / "kept"
POLICIES = x509.CertificatePolicies([x509.PolicyInformation(x509.ObjectIdentifier("1.2.3"), None)])
SIGNS_CERTIFICATES = x509.KeyUsage(*[False] * 5, True, True, False, False)
UNKNOWN = x509.UnrecognizedExtension(x509.ObjectIdentifier("1.2.3"), b"\5\0")


def chain(root=None, middle=None, leaf=None, second=False):
    """A member, its intermediates and its authority, each made with these options."""
    path = [signed("root", ca=True, **root or {})]
    path.insert(0, signed("middle", path[0], ca=True, **middle or {}))
    if second:
        path.insert(0, signed("second", path[0], ca=True))
    return [signed("site", path[0], **leaf or {}), *path]


def only(*names):
    return {"critical": [x509.NameConstraints(names, None)]}


def never(*names):
    return {"critical": [x509.NameConstraints(None, names)]}


def curve(kind):
    return {"key": ec.generate_private_key(kind())}


def edwards():
    return {"key": ed25519.Ed25519PrivateKey.generate()}


def tls_accepts(folder, issue):
    """Whether gRPC, given the folder's authority, talks to a server with its certificate."""
    authority, key, own = ((folder / n).read_bytes() for n in ("ca.pem", "key.pem", "cert.pem"))
    lab = Credentials.load(issue("lab", "coordinator"), "coordinator")
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads)
        served = grpc.ssl_server_credentials([(key, own)], lab.authority.pem, True)
        port = server.add_secure_port("127.0.0.1:0", served)
        server.start()
        dialling = grpc.ssl_channel_credentials(authority, lab.key_pem, lab.certificate.pem)
        with open_channel(f"127.0.0.1:{port}", dialling) as channel:
            code = channel.unary_unary("/no/such").future(b"", PATIENCE).code()
        server.stop(0).wait()
    return code == grpc.StatusCode.UNIMPLEMENTED


TAKEN = {
    "plain": chain,
    "P-384": lambda: chain(leaf=curve(ec.SECP384R1)),
    "P-521 authority": lambda: chain(root=curve(ec.SECP521R1)),
    "Ed25519 authority": lambda: chain(root=edwards(), middle=edwards()),
    "short RSA authority": lambda: chain(root={"key": rsa.generate_private_key(65537, 1024)}),
    "path length": lambda: chain(root={"path_length": 1}, middle={"path_length": 0}),
    "domain": lambda: chain(middle=only(x509.DNSName("example"))),
    "dotted domain": lambda: chain(middle=only(x509.DNSName(".example"))),
    "subject": lambda: chain(middle=only(x509.DirectoryName(named("site")))),
    "domain, in a rare form": lambda: chain(middle={**only(x509.DNSName("example")), **edwards()}),
    "Ed25519 authority with the usual limits": lambda: chain(
        root={**edwards(), "path_length": 1, "critical": [SIGNS_CERTIFICATES]}
    ),
    "policies": lambda: chain(leaf={"critical": [POLICIES]}),
}


@pytest.mark.parametrize("name", TAKEN)
def test_what_tls_takes_is_taken(tmp_path, issue, name):
    folder = write_member(tmp_path / "site", TAKEN[name]())
    assert tls_accepts(folder, issue)
    assert Credentials.load(folder, "worker").certificate.name == "site"


def test_a_certificate_without_extensions_is_taken(tmp_path):
    """OpenSSL's shortest recipe, which before its release 3.2 makes version 1."""
    for command in (
        "req -x509 -newkey rsa:2048 -nodes -keyout ca.key -out ca.pem -subj /CN=root",
        "req -newkey rsa:2048 -nodes -keyout key.pem -out request -subj /CN=lab",
        "x509 -req -in request -CA ca.pem -CAkey ca.key -set_serial 2 -out cert.pem",
    ):
        subprocess.run(["openssl", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    assert Credentials.load(tmp_path, "coordinator").certificate.name == "lab"


REFUSED = {
    "Ed25519": (lambda: chain(leaf=edwards()), "key of the kind Ed25519.*P-256, P-384 or RSA"),
    "P-521": (lambda: chain(leaf=curve(ec.SECP521R1)), "key of the kind P-521"),
    "Koblitz authority": (lambda: chain(root=curve(ec.SECP256K1)), "issuer with .* secp256k1"),
    "path length": (lambda: chain(middle={"path_length": 0}, second=True), "path length"),
    "domain": (lambda: chain(middle=only(x509.DNSName("other"))), "subtree violation"),
    "dotted domain": (lambda: chain(middle=only(x509.DNSName(".other"))), "subtree violation"),
    "excluded": (lambda: chain(middle=never(x509.DNSName("example"))), "subtree violation"),
    "dotted, excluded": (
        lambda: chain(middle=never(x509.DNSName(".example"))),
        "subtree violation",
    ),
    "subject": (lambda: chain(middle=only(x509.DirectoryName(named("x")))), "subtree violation"),
    "domain, in a rare form": (
        lambda: chain(middle={**only(x509.DNSName("other")), **edwards()}),
        "subtree violation",
    ),
    "path length, in a rare form": (
        lambda: chain(root=edwards(), middle={"path_length": 0}, second=True),
        "path length",
    ),
    "no signing": (
        lambda: chain(middle={"critical": [x509.KeyUsage(True, *[False] * 8)]}),
        "invalid CA|certificate signing",
    ),
    "issuer of clients": (
        lambda: chain(middle={"critical": [x509.ExtendedKeyUsage([x509.OID_CLIENT_AUTH])]}),
        "not for a TLS server",
    ),
    "unknown extension": (lambda: chain(leaf={"critical": [UNKNOWN]}), "critical extension"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_tls_refuses_is_named_and_joins_no_secure_sum(tmp_path, issue, name):
    make, message = REFUSED[name]
    path = make()
    folder = write_member(tmp_path / "site", path)
    assert not tls_accepts(folder, issue)
    with pytest.raises(ArgumentError, match=message):
        Credentials.load(folder, "worker")

    authority, own = (Certificate((folder / n).read_bytes()) for n in ("ca.pem", "cert.pem"))
    member = Membership(Credentials(folder, authority, own, path[0][1]))
    masker = Masker(types.SimpleNamespace(current=lambda: member), check_peers=len)
    with pytest.raises(PolicyError, match=f"lists a worker whose certificate .*{message}"):
        masker.mask([], [], [masker.offer()])


def test_a_coordinator_names_the_key_that_a_worker_cannot_use(tmp_path):
    site, *issuers = chain(leaf=edwards())
    lab = write_member(tmp_path / "lab", [signed("lab", issuers[0]), *issuers])
    presented = (write_member(tmp_path / "site", [site, *issuers]) / "cert.pem").read_bytes()
    own = Credentials.load(lab, "coordinator")
    assert "Ed25519" in tls.mismatch(Membership(own), Certificate(presented), "127.0.0.1")


def test_the_first_versions_certificates_pass_the_verifier(monkeypatch):
    authority, member = (read_certificate(KEPT / f"chain-v1-{name}.pem") for name in ("ca", "cert"))
    day = member.leaf.not_valid_before_utc + datetime.timedelta(days=2)
    monkeypatch.setattr(certificates, "now", lambda: day)
    assert member.fault(authority, "worker") is None
