"""Runs TensorFlow Federated programs on remote workers that keep their own data."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from fedexec._version import __version__ as __version__
from fedexec.errors import (
    ArgumentError,
    ComputationError,
    DataError,
    DeadlineExceededError,
    FedexecError,
    PolicyError,
    UnknownClientError,
    WorkerUnavailableError,
)

if TYPE_CHECKING:
    import fedexec.framework as framework
    import fedexec.learning as learning
    from fedexec.clusters.local import LocalCluster
    from fedexec.clusters.ray_cluster import RayCluster
    from fedexec.coordinator.federation import (
        Federation,
        connect,
        listen,
        set_remote_execution_context,
    )
    from fedexec.data.computations import client_dataset, client_metadata

__all__ = [
    "ArgumentError",
    "ComputationError",
    "DataError",
    "DeadlineExceededError",
    "Federation",
    "FedexecError",
    "LocalCluster",
    "PolicyError",
    "RayCluster",
    "UnknownClientError",
    "WorkerUnavailableError",
    "client_dataset",
    "client_metadata",
    "connect",
    "framework",
    "learning",
    "listen",
    "set_remote_execution_context",
]

# Imported on first use, because TensorFlow takes seconds to load.
_HOMES = {
    "Federation": "coordinator.federation",
    "LocalCluster": "clusters.local",
    "RayCluster": "clusters.ray_cluster",
    "client_dataset": "data.computations",
    "client_metadata": "data.computations",
    "connect": "coordinator.federation",
    "listen": "coordinator.federation",
    "set_remote_execution_context": "coordinator.federation",
}


def __getattr__(name: str) -> Any:
    if name in ("framework", "learning"):
        return importlib.import_module(f"fedexec.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"fedexec.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'fedexec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
