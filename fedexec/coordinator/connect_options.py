"""The options of `connect`, checked."""

from __future__ import annotations

import dataclasses
import numbers
import os
from collections.abc import Mapping
from typing import Any

from fedexec.errors import ArgumentError
from fedexec.executors.remote import DEFAULT_TIMEOUT, connection_class

_GONE = {
    "thread_pool_executor": "every worker has a thread",
    "dispose_batch_size": "disposals travel with the next request",
    "max_fanout": "each worker adds up its own clients",
}


@dataclasses.dataclass(frozen=True)
class Options:
    certs: str | os.PathLike | None = None
    insecure: bool = False
    timeout: float = DEFAULT_TIMEOUT
    deadline: float | None = None
    min_clients: int | None = None
    default_num_clients: int | None = None
    rpc_mode: str = "STREAMING"
    limits: Mapping[str, int] | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Options:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in given:
            if name in _GONE:
                raise ArgumentError(f"Leave out {name}. It is no longer needed: {_GONE[name]}.")
            if name not in known:
                raise ArgumentError(f"There is no option {name!r}. Choose from {', '.join(known)}.")
        return cls(**given)

    def __post_init__(self) -> None:
        connection_class(self.rpc_mode)
        if not isinstance(self.insecure, bool):
            raise ArgumentError(f"insecure must be True or False, not {self.insecure!r}.")
        if not isinstance(self.certs, (str, os.PathLike, type(None))):
            raise ArgumentError(f"certs must be the path of a folder, not {self.certs!r}.")
        if self.insecure and self.certs is not None:
            raise ArgumentError("Pass certs or insecure, not both.")
        for name in ("timeout", "deadline"):
            value = getattr(self, name)
            valid = isinstance(value, numbers.Real) and 0 < float(value) < 1e9
            if not valid and (value is not None or name == "timeout"):
                raise ArgumentError(f"{name} must be a number of seconds above 0, not {value!r}.")
        for name, least in (("min_clients", 1), ("default_num_clients", 0)):
            value = getattr(self, name)
            if value is not None and not (
                isinstance(value, numbers.Integral) and int(value) >= least
            ):
                raise ArgumentError(f"{name} must be a whole number from {least}, not {value!r}.")
