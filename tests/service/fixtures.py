import pytest

from fedexec.cli.main import main
from fedexec.pki import authority
from tests.end_to_end.failures.programs import Gate
from tests.service.study import write_sites
from tests.service.watched import WatchedWorker


@pytest.fixture(scope="session")
def site_folders(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"))


@pytest.fixture(scope="session")
def members(tmp_path_factory):
    """A folder with the certificates of the worker north and the coordinators lab and other."""
    folder = tmp_path_factory.mktemp("members")
    authority.create(folder / "authority")
    for name, role in {"north": "worker", "lab": "coordinator", "other": "coordinator"}.items():
        authority.issue(folder / "authority", name, role, ["127.0.0.1"], folder / name)
    return folder


@pytest.fixture
def start_worker(launcher, tmp_path, cleanup):
    """As the usual one, but with a metrics port."""

    def start(name, *flags):
        worker = WatchedWorker(launcher, tmp_path, name, *flags)
        cleanup.callback(lambda: worker.process.kill())
        return worker

    return start


@pytest.fixture
def north(start_worker, site_folders):
    return start_worker("north", "--data", site_folders[0])


@pytest.fixture
def gate(tmp_path):
    (tmp_path / "gate").mkdir()
    made = Gate(tmp_path / "gate")
    yield made
    made.release()


@pytest.fixture
def command(capsys):
    """Runs `fedexec`, and returns its exit status and what it printed."""

    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, "".join(capsys.readouterr())

    return run
