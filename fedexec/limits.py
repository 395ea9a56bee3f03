"""The sizes past which a request is refused."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from fedexec.errors import ArgumentError, PolicyError
from fedexec.validation import Count, Model

GIB = 2**30
# Not a setting: protobuf cannot parse structures nested much deeper.
MAX_NESTING = 30
TOO_DEEP = (
    f"Structures may be nested {MAX_NESTING} deep at most, counting the two levels that a call "
    "adds. Flatten this one."
)


class Limits(Model):
    noun = "limit"
    # How a user raises a limit at this end, for error messages.
    setting: ClassVar[str] = 'connect(..., limits={{"{name}": N}})'

    value_bytes: Count = 64 * GIB
    computation_bytes: Count = GIB
    graph_nodes: Count = 2_000_000
    buffer_elements: Count = 2**26
    clients: Count = 1_000_000
    workers: Count = 1024
    running_calls: Count = 16
    waiting_calls: Count = 256
    coordinators: Count = 256
    graph_cache_bytes: Count = 2 * GIB
    data_cache_bytes: Count = 2 * GIB
    array_cache_bytes: Count = 2 * GIB
    line_bytes: Count = 64 * 2**20
    row_bytes: Count = 256 * 2**20
    expanded_bytes: Count = GIB
    image_pixels: Count = 2**27
    json_depth: Count = 100
    query_seconds: Count = 600
    model_bytes: Count = 4 * GIB
    proposal_bytes: Count = 256 * 2**20
    pending_studies: Count = 32
    remembered_groups: Count = 500_000
    # Zero stands for the protocol's own default.
    idle_seconds: Count = 0
    call_seconds: Count = 24 * 60 * 60

    @property
    def dataset_cache_bytes(self) -> int:
        """The room for datasets that come as arguments, in each of their two forms."""
        return self.graph_cache_bytes // 16

    def check(self, name: str, amount: int, what: str) -> None:
        if amount > getattr(self, name):
            raise PolicyError(
                f"{what} ({amount:,}) is past the limit {name} of {getattr(self, name):,}. "
                f"Raise it with {self.setting.format(name=name)}."
            )


class CoordinatorLimits(Limits):
    @classmethod
    def known_keys(cls, given: Mapping[Any, Any]) -> Sequence[str]:
        known = (
            *("value_bytes", "computation_bytes", "graph_nodes", "buffer_elements", "clients"),
            *("workers", "graph_cache_bytes", "call_seconds"),
        )
        for name in given:
            if name in cls.model_fields and name not in known:
                raise ArgumentError(f"The limit {name} is a worker's: set it with --limit.")
        return known


class WorkerLimits(Limits):
    setting = "the worker's --limit {name}=N"

    @staticmethod
    def spell(key: str) -> str:
        return f"--limit {key}"

    @classmethod
    def known_keys(cls, given: Mapping[Any, Any]) -> Sequence[str]:
        return [name for name in cls.model_fields if name != "workers"]
