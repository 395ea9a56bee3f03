"""Certificates as a hospital's own tools make them: RSA, an intermediate, and no role."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from fedexec.pki.folders import key_to_pem


def named(name):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def signed(name, issuer=None, ca=False, key=None, path_length=None, critical=()):
    """A certificate and its key. So is `issuer`, and `critical` are further extensions."""
    key = key or ec.generate_private_key(ec.SECP256R1())
    now, year = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=365)
    issuer_name, signer = (issuer[0].subject, issuer[1]) if issuer else (named(name), key)
    builder = x509.CertificateBuilder(
        issuer_name, named(name), key.public_key(), x509.random_serial_number()
    )
    builder = builder.not_valid_before(now - year).not_valid_after(now + year)
    for extension in (x509.BasicConstraints(ca, path_length), *critical):
        builder = builder.add_extension(extension, True)
    if not ca:
        hosts = [x509.DNSName(f"{name}.example"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
        builder = builder.add_extension(x509.SubjectAlternativeName(hosts), False)
    digest = None if isinstance(signer, ed25519.Ed25519PrivateKey) else hashes.SHA256()
    return builder.sign(signer, digest), key


def write_member(folder, path):
    """`path` runs from the member to the authority."""
    folder.mkdir()
    (folder / "key.pem").write_bytes(key_to_pem(path[0][1]))
    for file, chain in (("ca.pem", path[-1:]), ("cert.pem", path[:-1])):
        pem = b"".join(each.public_bytes(serialization.Encoding.PEM) for each, _ in chain)
        (folder / file).write_bytes(pem)
    return folder


def write_members(folder, *names):
    def with_rsa(*arguments, **options):
        return signed(*arguments, key=rsa.generate_private_key(65537, 2048), **options)

    root = with_rsa("root", ca=True)
    middle = with_rsa("intermediate", root, ca=True)
    return [write_member(folder / name, [with_rsa(name, middle), middle, root]) for name in names]
