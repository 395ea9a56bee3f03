"""The release speaks protocol 1, so it and today's code refuse each other."""

import re
import subprocess
import sys

import pytest

import fedexec
from harness.processes import PATIENCE, wait_for
from tests.end_to_end.installing.environments import RELEASED_VERSION, run, variables

pytestmark = pytest.mark.slow


def test_each_refuses_the_others_worker_and_names_both_versions(
    released, start_worker, tmp_path, cleanup
):
    old = f"fedexec {RELEASED_VERSION!r} with protocol 1"
    new = f"fedexec {fedexec.__version__!r} with protocol 2"
    log = tmp_path / "released.log"
    with log.open("w") as output:
        command = [sys.executable, "-m", "fedexec", "worker", "--port", "0"]
        old_worker = subprocess.Popen(
            command, cwd=released, env=variables(), stdout=output, stderr=output
        )
    cleanup.enter_context(old_worker)
    cleanup.callback(old_worker.kill)

    worker = start_worker("new")
    program = f"import fedexec; fedexec.connect([{worker.address!r}], timeout={PATIENCE})"
    refused = run(sys.executable, "-c", program, cwd=released, succeeds=False)
    assert re.search(f"WorkerUnavailableError: .*runs {new}, and this is {old}", refused.stderr)
    worker.process.wait_for_output(f"runs {old}, and this is {new}")

    listening = wait_for(lambda: re.search(r"listening on (\S+)\n", log.read_text()), "the port")
    with pytest.raises(fedexec.WorkerUnavailableError, match=f"runs {old}, and this is {new}"):
        fedexec.connect([listening[1]], timeout=PATIENCE)
