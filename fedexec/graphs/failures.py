"""Turns what goes wrong inside a running graph into fedexec's errors."""

from __future__ import annotations

import contextlib
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fedexec._tff import tf
from fedexec.cache import Cache
from fedexec.errors import ComputationError, FedexecError
from fedexec.graphs.nodes import GraphDef, all_nodes

_TICKET = re.compile(r"fedexec-error-[0-9a-f]{32}")
_NODE = re.compile(r"\{\{node ([^}]+)\}\}")
_OWN = "fedexec says: "
# Which check failed is something that a graph can tell, so it has only a few to choose from.
_MOST_OWN = 16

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


def check(condition: tf.Tensor, message: str, *details: Any) -> Any:
    """An assertion whose `message` may leave a site. Its `details` stay there."""
    return tf.debugging.Assert(condition, [_OWN + message, *details])


def messages_of_checks(graph: GraphDef) -> set[str]:
    """They are constants, which the coordinator wrote, so no computed text passes for one."""
    constants = (node.attr["value"].tensor for node in all_nodes(graph) if node.op == "Const")
    texts = {t.string_val[0] for t in constants if len(t.string_val) == 1}
    own = {text.decode(errors="replace") for text in texts if text.startswith(_OWN.encode())}
    return own if len(own) <= _MOST_OWN else set()


def translate(
    error: tf.errors.OpError, ops_by_node: Mapping[str, str], checks: Iterable[str] = ()
) -> FedexecError:
    """TensorFlow's own text may quote data, so only the op and the status are the message.

    Args:
        checks: The graph's `messages_of_checks`.
    """
    for ticket in _TICKET.findall(error.message):
        if (carried_error := _waiting.pop(ticket)) is not None:
            return carried_error
    unescaped = error.message.replace("\\", "")
    for message in checks:
        _, found, rest = unescaped.partition("[" + message.replace("\\", "") + "]")
        if found:
            details = rest.partition("\n")[0].strip()
            return ComputationError(message.removeprefix(_OWN), _detail=details)
    status = type(error).__name__.removesuffix("Error")
    op = _failed_op(error.message, ops_by_node)
    return ComputationError(
        f"TensorFlow failed with status {status}{f' in the op {op}' if op else ''}.",
        _detail=re.sub(r"\{\{function_node \S+\}\} |\s*\[Op:\w+\]", "", error.message).strip(),
    )


def names_its_cause(error: tf.errors.OpError, ops_by_node: Mapping[str, str]) -> bool:
    op = _failed_op(error.message, ops_by_node)
    return bool(_TICKET.search(error.message)) or op not in (None, "If")  # That only holds it.


def _failed_op(message: str, ops_by_node: Mapping[str, str]) -> str | None:
    for path in _NODE.findall(message):
        # Inlining a function puts its caller's name before those of its nodes.
        parts = path.split("/")
        for start in range(len(parts)):
            if (op := ops_by_node.get("/".join(parts[start:]))) is not None:
                return op
    return None
