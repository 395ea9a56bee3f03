"""Turns what goes wrong inside a running graph into fedexec's errors."""

from __future__ import annotations

import contextlib
import re
import secrets
from collections.abc import Iterator, Mapping

from fedexec._tff import tf
from fedexec.cache import Cache
from fedexec.errors import ComputationError, FedexecError

_TICKET = re.compile(r"fedexec-error-[0-9a-f]{32}")
_NODE = re.compile(r"\{\{node ([^}]+)\}\}")

# Bounded, because a graph may swallow an error, and nobody then comes for it.
_waiting: Cache[FedexecError] = Cache(1024)


@contextlib.contextmanager
def carried() -> Iterator[None]:
    """Lets a `FedexecError` raised in a graph's callback reach the graph's caller intact.

    TensorFlow keeps only the text of such an exception, so it is given a ticket to carry.
    """
    try:
        yield
    except FedexecError as error:
        ticket = f"fedexec-error-{secrets.token_hex(16)}"
        _waiting.put(ticket, error)
        raise tf.errors.InternalError(None, None, ticket) from None


def translate(error: tf.errors.OpError, ops_by_node: Mapping[str, str]) -> FedexecError:
    """TensorFlow's own text may quote data, so only the op and the status are the message."""
    for ticket in _TICKET.findall(error.message):
        if (carried_error := _waiting.pop(ticket)) is not None:
            return carried_error
    status = type(error).__name__.removesuffix("Error")
    op = _failed_op(error.message, ops_by_node)
    return ComputationError(
        f"TensorFlow failed with status {status}{f' in the op {op}' if op else ''}.",
        _detail=re.sub(r"\{\{function_node \S+\}\} |\s*\[Op:\w+\]", "", error.message).strip(),
    )


def names_its_cause(error: tf.errors.OpError, ops_by_node: Mapping[str, str]) -> bool:
    return bool(_TICKET.search(error.message) or _failed_op(error.message, ops_by_node))


def _failed_op(message: str, ops_by_node: Mapping[str, str]) -> str | None:
    for path in _NODE.findall(message):
        # Inlining a function puts its caller's name before those of its nodes.
        parts = path.split("/")
        for start in range(len(parts)):
            if (op := ops_by_node.get("/".join(parts[start:]))) is not None:
                return op
    return None
