"""Certificates as a hospital's own tools make them: RSA, an intermediate, and no role."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from fedexec.security.certificates import key_to_pem


def _signed(name, issuer=None, ca=False):
    key = rsa.generate_private_key(65537, 2048)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now, year = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=365)
    issuer_name = issuer[0].subject if issuer else subject
    builder = x509.CertificateBuilder(
        issuer_name, subject, key.public_key(), x509.random_serial_number()
    )
    builder = builder.not_valid_before(now - year).not_valid_after(now + year)
    builder = builder.add_extension(x509.BasicConstraints(ca, None), True)
    if not ca:
        host = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
        builder = builder.add_extension(x509.SubjectAlternativeName([host]), False)
    return builder.sign(issuer[1] if issuer else key, hashes.SHA256()), key


def write_members(folder, *names):
    root = _signed("root", ca=True)
    intermediate = _signed("intermediate", root, ca=True)
    for name in names:
        certificate, key = _signed(name, intermediate)
        (folder / name).mkdir()
        (folder / name / "key.pem").write_bytes(key_to_pem(key))
        for file, chain in (("ca.pem", [root[0]]), ("cert.pem", [certificate, intermediate[0]])):
            pem = b"".join(each.public_bytes(serialization.Encoding.PEM) for each in chain)
            (folder / name / file).write_bytes(pem)
    return [folder / name for name in names]
