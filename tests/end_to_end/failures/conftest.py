"""Workers that a test may harm: whatever it does to the shared ones is undone after it."""

import tempfile
from pathlib import Path

import pytest
import tensorflow_federated as tff

import fedexec
from fedexec.concurrency.threads import start_thread
from harness.processes import PATIENCE
from harness.relay import Relay
from harness.workers import Worker
from tests.end_to_end.failures import deadlines, programs


@pytest.fixture(scope="session")
def gates(tmp_path_factory):
    return tmp_path_factory.mktemp("gates")


@pytest.fixture
def gate(gates):
    made = programs.Gate(Path(tempfile.mkdtemp(dir=gates)))
    yield made
    made.release()


@pytest.fixture(scope="session")
def site_flags(gates, tmp_path_factory):
    """From a site's name to the flags of a worker that serves it."""
    folder = tmp_path_factory.mktemp("sites")
    common = ["--allow-read", gates, "--threads", 2]
    return {
        name: ["--data", programs.write_site(folder / name, values), *common]
        for name, values in programs.SITES.items()
    }


@pytest.fixture(scope="session")
def shared_sites(launcher, site_flags, tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    return [Worker(launcher, logs, name, *flags) for name, flags in site_flags.items()]


@pytest.fixture
def sites(shared_sites):
    """The workers north, south and west."""
    for worker in shared_sites:
        worker.process.thaw()
        if worker.process.exit_code() is not None:
            worker.start()
    return shared_sites


@pytest.fixture
def watched_deadlines(monkeypatch):
    deadlines.watch(monkeypatch)


@pytest.fixture
def relay_to(cleanup):
    return lambda worker: cleanup.enter_context(Relay(worker.port))


@pytest.fixture
def connect(cleanup):
    """Takes workers or relays. Only tests of `timeout` should meet it, so the default is long."""

    def connected(*targets, timeout=PATIENCE, **options):
        addresses = [target.address for target in targets]
        return cleanup.enter_context(fedexec.connect(addresses, timeout=timeout, **options))

    return connected


@pytest.fixture
def in_background():
    """Starts a call on another thread, and returns a function that waits for its outcome."""

    def start(federation, computation, *arguments):
        def call():
            with tff.framework.get_context_stack().install(federation.context):
                return computation(*arguments)

        future = start_thread(call)
        return lambda: future.result(PATIENCE)

    return start
