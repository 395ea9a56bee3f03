"""Lets TFF load without `worker_binary`, its 300 MB runtime for Linux on x86-64.

Importing TFF makes a default context for that program, and fails if it is missing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

from fedexec.errors import WorkerUnavailableError


@contextlib.contextmanager
def allow_missing_binary(executor_factory: Any) -> Iterator[None]:
    yield
    factory = executor_factory.python_executor_stacks.ResourceManagingExecutorFactory
    executor_factory.local_cpp_executor_factory = lambda **options: factory(_refuse)


def _refuse(cardinalities: object) -> NoReturn:
    raise WorkerUnavailableError(
        "There is no worker to run this computation, and TFF's own worker_binary is not "
        "installed. Call fedexec.connect(addresses) first. For workers on this machine: "
        "cluster = fedexec.LocalCluster(); fedexec.connect(cluster.addresses)"
    )
