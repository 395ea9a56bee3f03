"""The default stack, built anew for each attempt at a call."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from fedexec._tff import Executor
from fedexec.executors.composing_strategy import FederatedComposingStrategy
from fedexec.executors.eager import EagerTFExecutor
from fedexec.executors.federating import FederatingExecutor
from fedexec.executors.reference_resolving import ReferenceResolvingExecutor
from fedexec.executors.thread_delegating import ThreadDelegatingExecutor
from fedexec.transport.connection import Connection
from fedexec.transport.conversation import Traffic
from fedexec.transport.remote_executor import RemoteExecutor


def build_stack(
    server: EagerTFExecutor,
    groups: Mapping[Connection, Sequence[int]],
    traffic: Mapping[Connection, Traffic],
) -> Executor:
    """`groups` has the positions of each worker's clients among the call's arguments."""
    workers = [
        ReferenceResolvingExecutor(
            ThreadDelegatingExecutor(RemoteExecutor._on(worker, len(group), traffic[worker]))
        )
        for worker, group in groups.items()
    ]
    strategy = functools.partial(
        FederatedComposingStrategy, server=server, children=workers, positions=list(groups.values())
    )
    return ReferenceResolvingExecutor(FederatingExecutor(strategy, server))
