"""Pairwise masks for secure sums, after Bonawitz et al., 2017.

Every two workers agree on a secret, and expand it into a mask that one adds and the other
subtracts. A key serves one sum and is then forgotten. Nothing recovers a lost worker's masks: the
call runs again, with new keys.
"""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import x25519
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedexec.errors import PolicyError
from fedexec.executors.strategies import secure_sums
from fedexec.pki.certificates import WORKER, Certificate
from fedexec.pki.folders import MemberFolder, Membership

# TFF's protocol states no version, and masks that differ would give a wrong sum in silence.
VERSION = 1
_LABEL = b"fedexec secure sum 1"


class Masker:
    """The keys that a worker has offered to one executor.

    Args:
        check_peers: Given the names in all the offers' certificates, raises unless they will do.
    """

    def __init__(
        self, credentials: MemberFolder | None, check_peers: Callable[[Sequence[str]], None]
    ) -> None:
        self._credentials, self._check_peers = credentials, check_peers
        self._keys: dict[bytes, x25519.X25519PrivateKey] = {}

    def offer(self) -> bytes:
        key = x25519.X25519PrivateKey.generate()
        public = key.public_key().public_bytes_raw()
        self._keys[public] = key
        fields = {"key": public, "certificate": b"", "signature": b""}
        if self._credentials is not None:
            own = self._credentials.current().own
            fields.update(certificate=own.certificate.pem, signature=own.sign(_LABEL + public))
        encoded = {name: base64.b64encode(value).decode() for name, value in fields.items()}
        return json.dumps({"version": VERSION, **encoded}).encode()

    def mask(
        self, parts: Sequence[np.ndarray], moduli: Sequence[int], offers: Sequence[bytes]
    ) -> list[np.ndarray]:
        member = self._credentials.current() if self._credentials else None
        if member and (trouble := member.why_unusable()):
            raise PolicyError(f"The site's {trouble}.")
        peers = dict(_verify(offer, member) for offer in offers)
        own = [public for public in peers if public in self._keys]
        if len(own) != 1 or len(peers) != len(offers):
            raise PolicyError("A secure sum must list one unused key of each worker, once.")
        key = self._keys.pop(own[0])
        self._check_peers(list(peers.values()))
        # Workers that were told different things get masks that do not cancel.
        terms = repr((sorted(peers), list(moduli), [part.shape for part in parts])).encode()
        info = _LABEL + hashlib.sha256(terms).digest()
        masked = list(parts)
        for public in peers.keys() - own:
            try:
                secret = key.exchange(x25519.X25519PublicKey.from_public_bytes(public))
            except ValueError:
                raise PolicyError("A secure sum lists a key that is not a valid one.") from None
            seed = HKDF(hashes.SHA256(), 32, salt=None, info=info).derive(secret)
            stream = Cipher(algorithms.ChaCha20(seed, bytes(16)), mode=None).encryptor()
            for index, (part, modulus) in enumerate(zip(parts, moduli)):
                noise = _uniform(stream, part.size, modulus).reshape(part.shape)
                combine = secure_sums.add if own[0] < public else secure_sums.subtract
                masked[index] = combine(masked[index], noise, modulus)
        return masked


def _verify(offer: bytes, member: Membership | None) -> tuple[bytes, str]:
    """The key in an offer, and whose it is."""
    try:
        fields = json.loads(offer)
        if fields["version"] != VERSION:
            raise PolicyError(
                f"Another worker has version {fields['version']!r:.20} of secure sums, and this "
                f"one has {VERSION}. Install one version of fedexec at all sites."
            )
        public, pem, signature = (
            base64.b64decode(fields[name]) for name in ("key", "certificate", "signature")
        )
        if member is None:
            return public, public.hex()
        certificate = Certificate(pem)
        if fault := certificate.fault(member.own.authority, WORKER):
            raise PolicyError(f"A secure sum lists a worker whose certificate {fault}.")
        if fault := member.revoked(certificate):
            raise PolicyError(
                f"A secure sum lists {certificate.name!r}, whose certificate {fault}."
            )
        if certificate.has_signed(_LABEL + public, signature):
            return public, certificate.name
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise PolicyError("A secure sum lists a key that no worker has signed.")


def _uniform(stream: Any, count: int, modulus: int) -> np.ndarray:
    """Numbers below `modulus`, for which 0 stands for 2**64."""
    words = np.frombuffer(stream.update(bytes(8 * count)), "<u8")
    if not modulus:
        return words
    # The words above the last whole multiple would favour small numbers.
    largest = np.uint64(2**64 - 1 - 2**64 % modulus)
    kept = words[words <= largest] % np.uint64(modulus)
    missing = count - len(kept)
    return np.concatenate([kept, _uniform(stream, missing, modulus)]) if missing else kept
