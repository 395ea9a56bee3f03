"""The errors that fedexec raises."""

from __future__ import annotations

import dataclasses
import re

from fedexec.display import printable


@dataclasses.dataclass
class Facts:
    message: str
    # Text that may quote a site's data. It leaves a worker only under --share-errors.
    detail: str = ""
    # Which of an executor's clients failed. Only the coordinator can turn that into an ID.
    position: int | None = None
    # The rule of a site's policy that refused.
    rule: str | None = None
    # A worker is away, and nothing says that the call is the cause: it may succeed later.
    is_outage: bool = False


class FedexecError(Exception):
    """The root of fedexec's errors.

    Attributes:
        worker: The name of the worker concerned, if there is one.
        client_id: The ID of the client concerned, if there is one.
    """

    def __init__(
        self,
        message: str,
        *,
        worker: str | None = None,
        client_id: str | None = None,
        _detail: str = "",
    ) -> None:
        super().__init__(message)
        self.worker = worker
        self.client_id = client_id
        self._facts = Facts(message, _detail)

    def __str__(self) -> str:
        message, detail, position = self._facts.message, self._facts.detail, self._facts.position
        text = f"{message}\n{detail}" if detail else message
        places = []
        # A site's name may also be an ordinary word, or a part of one.
        if self.worker and not re.search(rf"[Ww]orker {re.escape(self.worker)}(?![\w-])", message):
            places.append(f"worker {self.worker}")
        if self.client_id is not None:
            if repr(self.client_id) not in message:
                places.append(f"client {self.client_id!r}")
        elif position is not None:
            places.append(f"the client at position {position}")
        return printable(f"On {', '.join(places)}: {text}" if places else text)


def facts(error: FedexecError) -> Facts:
    """For fedexec's own code to read and add to. They are not among an error's public names."""
    return error._facts


class ArgumentError(FedexecError, TypeError, ValueError):
    """An argument or an option is not what was needed. No work was started."""


class UnknownClientError(FedexecError):
    """No worker holds a client's ID, or several do."""


class DataError(FedexecError):
    """A site's data cannot be read as the computation asked."""


class ComputationError(FedexecError):
    """A computation failed while running, or is of a kind that fedexec cannot run."""


class PolicyError(FedexecError):
    """A rule or a limit forbids the request."""


class WorkerUnavailableError(FedexecError):
    """A worker cannot be reached, has gone silent, or cannot be spoken to."""


class DeadlineExceededError(FedexecError):
    """A call took longer than its deadline, and was stopped."""
