"""A dialling worker and its coordinator, without the calls that only Linux has."""

import os
import platform
import socket

import numpy as np
import portpicker
import tensorflow_federated as tff

import fedexec
from fedexec.transport.channels import addresses
from harness.processes import PATIENCE

LINUX_ONLY = [
    (os, "sched_getaffinity"),
    *((socket, name) for name in ("SO_PEERCRED", "TCP_KEEPIDLE", "TCP_USER_TIMEOUT")),
]


def serve(address):
    from fedexec.cli.main import main

    for module, name in LINUX_ONLY:
        delattr(module, name)
    addresses.ABSTRACT, platform.libc_ver = False, lambda: ("", "")
    return main(["worker", "--join", address])


def test_a_call_runs(launcher, tmp_path, monkeypatch, cleanup):
    address = f"127.0.0.1:{portpicker.pick_unused_port()}"
    worker = launcher.start(
        "tests.compat.test_other_platforms:serve", address, log=tmp_path / "log"
    )
    cleanup.callback(worker.kill)
    for module, name in LINUX_ONLY:
        monkeypatch.delattr(module, name)
    monkeypatch.setattr(addresses, "ABSTRACT", False)
    total = tff.federated_computation(tff.federated_sum, tff.FederatedType(np.int32, tff.CLIENTS))
    with fedexec.listen(address, workers=1, timeout=PATIENCE):
        assert total([1, 2, 3]) == 6
    worker.signal(15)
    assert worker.wait() == 0
