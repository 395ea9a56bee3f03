"""A worker without --name is called by its certificate's name."""

import dataclasses
import json
import re

import pytest

import fedexec
from fedexec.cli.main import main
from harness.processes import PATIENCE
from tests.security.sites import add_up, total, write_data


@pytest.fixture(scope="module")
def nameless(launcher, issue, tmp_path_factory):
    """The addresses of clinic-a, clinic-b and a second clinic-b. Each has a client ada."""
    folder, processes = tmp_path_factory.mktemp("nameless"), []
    for number, name in enumerate(["clinic-a", "clinic-b", "clinic-b"]):
        data = write_data(folder / str(number), {"ada": [10**number], f"bad{number}": ["x"]})
        argv = ["worker", "--port", "0", "--data", str(data), "--certs", str(issue(name, "worker"))]
        log = folder / f"{number}.log"
        processes.append(
            launcher.start("harness.workers:serve", [*argv, "--unrestricted"], {}, log=log)
        )
    for process in processes:
        process.wait_for_output("listening on ")
    yield [re.search(r"listening on (\S+)", process.output)[1] for process in processes]
    for process in processes:
        process.kill()


@pytest.mark.parametrize("rpc_mode", ["STREAMING", "REQUEST_REPLY"])
def test_reports_show_the_name(nameless, certs, rpc_mode):
    a, b, _ = nameless
    with fedexec.connect([a, b], certs=certs, timeout=PATIENCE, rpc_mode=rpc_mode) as federation:
        assert add_up([1, 2, 3]) == 6
        for workers in (federation.workers, federation.last_call.workers):
            assert list(workers) == ["clinic-a", "clinic-b"]
            assert set(map(type, workers)) == {str}
        assert '"clinic-a"' in json.dumps(dataclasses.asdict(federation.last_call))
        assert federation.workers["clinic-a"].address == a


def test_ids_and_errors_have_the_name(nameless, certs, capsys):
    a, b, _ = nameless
    with fedexec.connect([a, b], certs=certs, timeout=PATIENCE) as federation:
        assert federation.client_ids == ["bad0", "bad1", "clinic-a/ada", "clinic-b/ada"]
        assert total(["clinic-a/ada", "clinic-b/ada"]) == 11
        with pytest.raises(fedexec.UnknownClientError, match="No worker holds"):
            total([f"{b}/ada"])
        with pytest.raises(fedexec.DataError, match="On worker clinic-b") as caught:
            total(["bad1"])
        assert caught.value.worker == "clinic-b"
    assert main(["status", "--json", "--certs", str(certs), a]) == 0
    assert json.loads(capsys.readouterr().out)["workers"][0]["name"] == "clinic-a"


def test_workers_that_share_a_certificates_name_are_shown_by_address(nameless, certs):
    _, b, twin = nameless
    with fedexec.connect(nameless, certs=certs, timeout=PATIENCE) as federation:
        assert set(federation.workers) == {"clinic-a", b, twin}
        for client_id, address in (("bad1", b), ("bad2", twin)):
            with pytest.raises(fedexec.DataError, match=f"On worker {address}"):
                total([client_id])


@pytest.mark.parametrize("name", ["site", "a", "rule"])
def test_an_error_names_a_worker_whose_name_is_a_word_of_its_message(name):
    error = fedexec.PolicyError("The site's rule approved refuses this.", worker=name)
    assert str(error).startswith(f"On worker {name}: ")
