"""The three messages that open a connection. A proxy may end the outer TLS, so they hold proofs."""

from __future__ import annotations

import json
import logging
import secrets
from typing import Any, Literal

from pydantic import Field
from websockets import Subprotocol

from fedexec.validation import Model

SUBPROTOCOL = Subprotocol("fedexec.1")
MESSAGE_BYTES = 2**20
LONGEST_NAME = 200
# For both ends. TLS leaves nothing to compress, and failures are reported in our own words.
SETTINGS: dict[str, Any] = {
    "subprotocols": [SUBPROTOCOL],
    "compression": None,
    "max_size": MESSAGE_BYTES,
    "max_queue": 2,
    "write_limit": MESSAGE_BYTES,
    "logger": logging.Logger(__name__, logging.CRITICAL),
}
# For a member to prove itself, from the moment that it dials.
OPENING_SECONDS = 10.0


def _nonce() -> str:
    return secrets.token_hex(16)


class Challenge(Model):
    """From the end that was dialled. Only a hub gives its certificate."""

    nonce: str = Field(default_factory=_nonce)
    certificate: str = ""


class Request(Model):
    """From the member.

    Attributes:
        wants: A worker can `wait` to be rung, `answer` the ring with this `token`, or only `try`
            whether it is admitted. A coordinator can `call` a worker, or `list` them.
        worker: A worker's own name, or the one that is called.
    """

    wants: Literal["wait", "answer", "try", "call", "list"]
    worker: str = Field(default="", max_length=LONGEST_NAME)
    token: str = ""
    nonce: str = Field(default_factory=_nonce)
    certificate: str = ""
    signature: str = ""

    def terms(self, challenge: Challenge, signer: Literal["member", "hub"]) -> bytes:
        """What is signed. It serves no other connection, purpose or hub."""
        asked = self.model_dump(exclude={"signature"})
        return json.dumps([SUBPROTOCOL, signer, challenge.model_dump(), asked]).encode()


class Reply(Model):
    """The last word, after which a line carries only bytes.

    Attributes:
        permanent: Whether it is no use waiting for the `refusal` to pass.
        certificate: That of the worker that was called. The caller checks it for itself.
    """

    refusal: str = ""
    permanent: bool = False
    signature: str = ""
    certificate: str = ""
    workers: tuple[str, ...] = Field(default=(), strict=False)
