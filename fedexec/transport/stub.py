"""What a `RemoteExecutor` needs from either protocol."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

from fedexec._tff import executor_pb2, tff


@dataclasses.dataclass(frozen=True)
class ValueRequest:
    """In place of TFF's request, which would hold a serialised copy of the value."""

    value: Any
    type: tff.Type


@dataclasses.dataclass(frozen=True)
class ComputeRequest:
    """In place of TFF's request. The reply is the value itself, read by this type."""

    name: str
    type: tff.Type


class Stub(tff.framework.RemoteExecutorStub):
    """Serves one executor at one worker, from one thread at a time."""

    def __init__(self) -> None:
        self._disposed: collections.deque[str] = collections.deque()

    def dispose(self, request: executor_pb2.DisposeRequest) -> executor_pb2.DisposeResponse:
        # The garbage collector calls this, on any thread and under any lock.
        self._disposed.extend(reference.id for reference in request.value_ref)
        return executor_pb2.DisposeResponse()

    def _take_disposed(self) -> list[str]:
        return [self._disposed.popleft() for _ in range(len(self._disposed))]
