"""Runs TensorFlow Federated programs on remote workers that keep their own data."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from fedexec._version import __version__ as __version__
from fedexec.compat import importing as _importing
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
    import fedexec.stats as stats
    from fedexec.clusters.local import LocalCluster
    from fedexec.clusters.ray_cluster import RayCluster
    from fedexec.coordinator.federation import (
        Federation,
        connect,
        listen,
        set_remote_execution_context,
    )
    from fedexec.data.computations import client_dataset, client_metadata
    from fedexec.language.client_state import client_state
    from fedexec.privacy.settings import Privacy

__all__ = [
    "ArgumentError",
    "ComputationError",
    "DataError",
    "DeadlineExceededError",
    "Federation",
    "FedexecError",
    "LocalCluster",
    "PolicyError",
    "Privacy",
    "RayCluster",
    "UnknownClientError",
    "WorkerUnavailableError",
    "client_dataset",
    "client_metadata",
    "client_state",
    "connect",
    "framework",
    "learning",
    "listen",
    "set_remote_execution_context",
    "stats",
]

# Imported on first use, because TensorFlow takes seconds to load.
_HOMES = {
    "Federation": "coordinator.federation",
    "LocalCluster": "clusters.local",
    "Privacy": "privacy.settings",
    "RayCluster": "clusters.ray_cluster",
    "client_dataset": "data.computations",
    "client_metadata": "data.computations",
    "client_state": "language.client_state",
    "connect": "coordinator.federation",
    "listen": "coordinator.federation",
    "set_remote_execution_context": "coordinator.federation",
}

_importing.install()


def __getattr__(name: str) -> Any:
    if name in ("framework", "learning", "stats"):
        return importlib.import_module(f"fedexec.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"fedexec.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'fedexec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
