"""Coordinators that tests run as processes, in order to kill them."""

import os
import signal

import fedexec


def hold_a_call(address, gate_path):
    from tests.failure.programs import deviation

    fedexec.connect([address], timeout=3)
    deviation(gate_path, ["ann", "art"])


def own_a_cluster():
    """Forks, as `multiprocessing` does, so that another process has a copy of every pipe."""
    cluster = fedexec.LocalCluster()
    if not (bystander := os.fork()):
        signal.alarm(600)
        signal.pause()
    (worker,) = cluster.workers
    print("started", worker.pid, bystander, worker.log_path.parent, "ready", flush=True)
    signal.pause()
