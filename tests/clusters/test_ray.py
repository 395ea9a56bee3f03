"""The tests in on_ray, as one of the slow tests."""

import subprocess
import sys

import pytest

from harness.processes import ROOT
from tests.clusters.on_ray.__main__ import reason_to_skip

SECONDS = 1200


@pytest.mark.slow
@pytest.mark.timeout(SECONDS + 60)
def test_on_ray():
    if reason := reason_to_skip():
        pytest.skip(reason)
    command = [sys.executable, "-m", "tests.clusters.on_ray"]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=SECONDS)
    assert ran.returncode == 0 and " skipped" not in ran.stdout, ran.stdout + ran.stderr
