"""A worker's settings. Each field is a flag, a FEDEXEC_* variable and a cluster's option."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from fedexec.data.options import DataOptions
from fedexec.errors import ArgumentError
from fedexec.limits import Limits


def _option(default: Any, text: str, metavar: str | None = None, **extra: Any) -> Any:
    return dataclasses.field(default=default, metadata={"help": text, "metavar": metavar, **extra})


@dataclasses.dataclass(frozen=True)
class WorkerOptions(DataOptions):
    shared: bool = _option(False, "this worker is a replica: others serve the same clients")
    state_dir: str | None = _option(None, "where clients keep their personal layers", "DIR")
    host: str = _option("127.0.0.1", "the address to listen on, or unix:PATH", "HOST")
    port: int = _option(8470, "the port to listen on; 0 picks a free one", "PORT", type=int)
    name: str | None = _option(None, "what coordinators call this worker", "NAME")
    insecure: bool = _option(False, "listen beyond this machine, open to all who can reach it")
    allow_read: Sequence[str] = _option((), "a further folder that graphs may read", "DIR")
    allow_dataset_export: bool = _option(False, "let datasets, and so raw examples, leave")
    share_errors: bool = _option(False, "send whole error messages, which may quote data")
    limit: Sequence[str] = _option((), "change one of the limits", "NAME=VALUE")
    threads: int | None = _option(None, "how many cores to use; all by default", "N", type=int)

    def __post_init__(self) -> None:
        if self.threads is not None and self.threads < 1:
            raise ArgumentError(f"--threads must be at least 1, not {self.threads}.")
        if not 0 <= self.port < 2**16:
            raise ArgumentError(f"--port must be from 0 to 65535, not {self.port}.")
        if self.name is not None and not (
            self.name.isprintable() and self.name and "/" not in self.name
        ):
            raise ArgumentError(
                f"--name must be printable text without a slash, not {self.name!r}."
            )
        if not self.has_data:
            for flag in ("shared", "client_column", "csv_columns", "csv_missing"):
                if getattr(self, flag):
                    raise ArgumentError(f"--{flag.replace('_', '-')} needs --data.")
        self.limits()

    @property
    def has_data(self) -> bool:
        return self.data is not None or self.loader is not None

    @property
    def cores(self) -> int:
        return self.threads or len(os.sched_getaffinity(0))

    def limits(self) -> Limits:
        overrides = {}
        for setting in self.limit:
            name, _, value = setting.partition("=")
            if not value.isdecimal():
                raise ArgumentError(
                    f"--limit takes NAME=NUMBER, as in clients=500, not {setting!r}."
                )
            overrides[name] = int(value)
        return Limits.for_worker(overrides)
