"""The executor layers that TFF once shipped in Python, for building stacks by hand.

`fedexec.connect` builds its own stack from these same classes.
"""

from __future__ import annotations

from fedexec._tff import Executor, ExecutorValue, tff
from fedexec.coordinator.contexts import ExecutionContext
from fedexec.coordinator.factories import create_executor_factory, remote_executor_factory
from fedexec.executors.eager import EagerTFExecutor
from fedexec.executors.federating import FederatingExecutor
from fedexec.executors.reference_resolving import ReferenceResolvingExecutor
from fedexec.executors.remote import RemoteExecutor
from fedexec.executors.strategies.composing import FederatedComposingStrategy
from fedexec.executors.strategies.resolving import FederatedResolvingStrategy
from fedexec.executors.thread_delegating import ThreadDelegatingExecutor

__all__ = [
    "EagerTFExecutor",
    "ExecutionContext",
    "Executor",
    "ExecutorValue",
    "FederatedComposingStrategy",
    "FederatedResolvingStrategy",
    "FederatingExecutor",
    "ReferenceResolvingExecutor",
    "RemoteExecutor",
    "ThreadDelegatingExecutor",
    "create_executor_factory",
    "remote_executor_factory",
    "set_default_context",
]


def set_default_context(context: tff.framework.SyncContext | tff.framework.AsyncContext) -> None:
    """Makes a context the one that computations run on, for this thread.

    Raises:
        TypeError: If it is not one of TFF's contexts.
    """
    tff.framework.set_default_context(context)
