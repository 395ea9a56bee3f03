"""The stack of executors that every call from `connect` runs on."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from fedexec._tff import Executor
from fedexec.executors.eager import EagerTFExecutor
from fedexec.executors.federating import FederatingExecutor
from fedexec.executors.reference_resolving import ReferenceResolvingExecutor
from fedexec.executors.remote import RemoteExecutor
from fedexec.executors.strategies.composing import FederatedComposingStrategy
from fedexec.executors.strategies.latecomers import Latecomers
from fedexec.executors.thread_delegating import ThreadDelegatingExecutor
from fedexec.transport.connection import Connection
from fedexec.transport.streaming.conversation import Traffic
from fedexec.transport.streaming.merge_window import MergeWindow, PlaceInWindow


def build_stack(
    server: EagerTFExecutor,
    groups: Mapping[Connection, Sequence[int]],
    traffic: Mapping[Connection, Traffic],
    latecomers: Latecomers,
) -> Executor:
    """For one attempt at a call. `groups` has the positions of each worker's clients."""
    window, workers = MergeWindow(), []
    for index, (worker, group) in enumerate(groups.items()):
        traffic[worker].place = PlaceInWindow(window, index)
        remote = RemoteExecutor._on(worker, len(group), traffic[worker])
        workers.append(ReferenceResolvingExecutor(ThreadDelegatingExecutor(remote)))
    strategy = functools.partial(
        FederatedComposingStrategy,
        server=server,
        children=workers,
        positions=list(groups.values()),
        on_merged=window.note_merged,
        latecomers=latecomers,
    )
    return ReferenceResolvingExecutor(FederatingExecutor(strategy, server))
