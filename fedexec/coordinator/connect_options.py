"""The options of `connect`, checked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from fedexec.errors import ArgumentError
from fedexec.executors.remote import DEFAULT_TIMEOUT
from fedexec.limits import CoordinatorLimits
from fedexec.transport.dial_out.route import Route
from fedexec.validation import Count, Model, Number, PathText, Whole, must_be

# Options of TFF's own remote context.
_GONE = {
    "thread_pool_executor": "every worker has a thread",
    "dispose_batch_size": "disposals travel with the next request",
    "max_fanout": "each worker adds up its own clients",
}
_Seconds = Annotated[Number, must_be("a number of seconds above 0", lambda n: 0 < n < 1e9)]
_FromZero = Annotated[Whole, must_be("a whole number from 0", lambda n: n >= 0)]
_Limits = Annotated[CoordinatorLimits, BeforeValidator(lambda given: given or {})]


class Options(Model):
    noun = "option"

    via: str | None = None
    certs: PathText | None = None
    insecure: bool = False
    timeout: _Seconds = DEFAULT_TIMEOUT
    deadline: _Seconds | None = None
    min_clients: Count | None = None
    default_num_clients: _FromZero | None = None
    rpc_mode: Literal["STREAMING", "REQUEST_REPLY"] = "STREAMING"
    limits: _Limits = CoordinatorLimits()

    @classmethod
    def known_keys(cls, given: Mapping[Any, Any]) -> Sequence[str]:
        for name in given:
            if name in _GONE:
                raise ArgumentError(f"Leave out {name}. It is no longer needed: {_GONE[name]}.")
        return super().known_keys(given)

    @model_validator(mode="after")
    def _check_network(self) -> Self:
        if self.insecure and self.certs is not None:
            raise ArgumentError("Pass certs or insecure, not both.")
        if self.via is not None and Route.to_hub(self.via, "via") and self.certs is None:
            raise ArgumentError("A hub admits only members. Pass certs= as well as via=.")
        return self
