"""Shared workers, and the checks that no test leaves anything behind."""

import contextlib
import gc
import itertools
import os
import tempfile
import threading
import time
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# As a worker would choose. Those of the tests are forked after TensorFlow has loaded.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import fedexec  # isort: skip  First, since it need not be installed for TFF to be adapted.

import psutil
import pytest
import tensorflow_federated as tff

from fedexec.clusters import base, forking, local
from fedexec.transport.channels.addresses import open_channel
from harness.processes import Launcher
from harness.stock import stock_context, worker_binary
from harness.workers import Worker
from tests.stack_fixtures import context_for, on, stack  # noqa: F401


class NoContext(tff.framework.SyncContext):
    """In place of TFF's default, which would start a worker that outlives the tests."""

    def invoke(self, comp, arg):
        raise AssertionError("This test has not connected to any workers.")


tff.framework.set_default_context(NoContext())


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk all that TensorFlow and TFF have imported.


def leftovers(folder):
    gc.collect()
    threads = [thread.name for thread in threading.enumerate() if thread.name.startswith("fedexec")]
    return [*threads, *folder.glob("fedexec-*")]


def assert_none_soon(find):
    deadline = time.monotonic() + 10
    while find() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert find() == []


def start_clusters_with(patch, start):
    for module in (forking, local):
        patch.setattr(module, "start_program", start)


@pytest.fixture(scope="session", autouse=True)
def launcher():
    """Forks the tests' processes, and those of every `LocalCluster`. Nothing may outlive it."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder)
        patch.setenv("XDG_STATE_HOME", f"{folder}/state")
        patch.setattr(tempfile, "tempdir", folder)
        with Launcher() as started:
            start_clusters_with(patch, started.start_program)
            yield started
            tff.framework.set_default_context(NoContext())
            assert_none_soon(lambda: leftovers(Path(folder)))
        assert_none_soon(lambda: psutil.Process().children(recursive=True))


@pytest.fixture
def new_pythons(monkeypatch):
    """A `LocalCluster` starts as it does for a user, which takes seconds."""
    start_clusters_with(monkeypatch, base.start_program)


@pytest.fixture(scope="session")
def bare_cluster():
    """Two workers without data. Shared, so do not harm them."""
    with fedexec.LocalCluster(workers=2, threads=2) as cluster:
        yield cluster


@pytest.fixture
def bare_federation(bare_cluster):
    with fedexec.connect(bare_cluster.addresses) as federation:
        yield federation


@pytest.fixture
def start_cluster():
    """`LocalCluster`, for workers that end with the test."""
    with contextlib.ExitStack() as started:
        yield lambda *args, **options: started.enter_context(fedexec.LocalCluster(*args, **options))


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as ending:
        yield ending


@pytest.fixture
def start_worker(launcher, tmp_path, cleanup):
    def start(name, *flags, **options):
        worker = Worker(launcher, tmp_path, name, *flags, **options)
        cleanup.callback(lambda: worker.process.kill())
        return worker

    return start


@pytest.fixture
def run_worker(launcher, tmp_path, cleanup):
    """Starts `fedexec worker` with exactly these flags, and does not wait for it."""
    numbers = itertools.count()

    def run(*flags):
        log = tmp_path / f"run-{next(numbers)}.log"
        argv = ["worker", *map(str, flags)]
        process = launcher.start("harness.workers:serve", argv, {}, log=log)
        cleanup.callback(process.kill)
        return process

    return run


@pytest.fixture(scope="session")
def stock_address():
    with worker_binary() as (address, _):
        yield address


@pytest.fixture(scope="session")
def on_stock(stock_address):
    """`with on_stock():` runs computations on stock TFF."""
    with open_channel(stock_address) as channel:
        context = stock_context(channel)
        yield lambda: tff.framework.get_context_stack().install(context)
