"""`fedexec doctor`, on this installation and on broken ones."""

import errno
import importlib.metadata
import json
import platform
import tempfile

import pytest
import tensorflow as tf

from fedexec.cli import doctor

SOUND_TRIAL = f"print({json.dumps(dict.fromkeys(doctor._TRIAL_STEPS, 'fine'))!r})"


def faults(output):
    """Each failing line, joined to its fix."""
    lines = [" ".join(line.split()) for line in output.splitlines()]
    return [f"{line} / {lines[i + 1]}" for i, line in enumerate(lines) if line.startswith("FAIL")]


@pytest.fixture
def examine(command, monkeypatch):
    def run(trial=SOUND_TRIAL):
        monkeypatch.setattr(doctor, "_TRIAL", trial)
        code, output = command("doctor")
        assert code == 1 and output.endswith(f"{len(faults(output))} to fix.\n")
        return faults(output)

    return run


@pytest.mark.slow
def test_this_installation_is_sound(command, monkeypatch):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    code, output = command("doctor")
    assert (code, faults(output)) == (0, [])
    for fact in (
        platform.python_version(),
        f"tensorflow {tf.__version__}",
        "CPU:0",
        "workers choose oneDNN on this processor, and XLA for",
        "all are on",
        "FedAvg",
    ):
        assert fact in output
    assert output.endswith("All is well.\n")


@pytest.mark.slow
def test_a_users_own_kernels_win(command, monkeypatch):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    monkeypatch.setenv("TF_FUNCTION_JIT_COMPILE_DEFAULT", "false")
    code, output = command("doctor")
    assert code == 0 and "workers use Eigen, with TF_ENABLE_ONEDNN_OPTS=0, and no XLA" in output


def test_each_wrong_package_comes_with_its_command(examine, monkeypatch):
    declared = ["numpy>=2", "psutil>=5.9", "tensorflow==2.21.*", 'ray>=2; extra == "ray"']
    installed = {"numpy": "2.4.6", "tensorflow": "2.14.1"}

    def version(name):
        if name not in installed:
            raise importlib.metadata.PackageNotFoundError(name)
        return installed[name]

    monkeypatch.setattr(importlib.metadata, "requires", lambda name: declared)
    monkeypatch.setattr(importlib.metadata, "version", version)
    psutil, tensorflow = examine()
    assert "psutil is not installed" in psutil and psutil.endswith("pip install 'psutil>=5.9'")
    assert "tensorflow is at 2.14.1" in tensorflow
    assert tensorflow.endswith("pip install 'tensorflow==2.21.*'")


def test_a_wrong_python_platform_and_a_full_disk_are_all_reported(examine, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(doctor, "_PYTHONS", ())
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    python, machine, disk = examine()
    assert "needs Python 3.11 to 3.13" in python
    assert "Windows" in machine and "use WSL" in machine
    assert "No space left" in disk and "TMPDIR" in disk


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("raise ImportError('libm is absent')", "ImportError: libm is absent / Install fedexec"),
        ("os.kill(os.getpid(), 4)", "illegal instruction / TensorFlow needs a processor with AVX"),
        ("os.kill(os.getpid(), 9)", "was killed / That is usually for lack of memory"),
        ("__version__ = '2.14.1'", "needs TensorFlow 2.21, but this is 2.14.1. Run: pip install"),
        ("os.abort()", "crashed: Aborted / Install fedexec"),
    ],
)
def test_a_broken_tensorflow_is_diagnosed(examine, tmp_path, monkeypatch, source, expected):
    no_core = "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    (tmp_path / "tensorflow.py").write_text(f"{no_core}\nprint('noise')\n{source}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (fault,) = examine(doctor._TRIAL)
    assert fault.startswith("FAIL import") and expected in fault


def test_a_trial_that_hangs_is_stopped(examine, monkeypatch):
    monkeypatch.setattr(doctor, "_TRIAL_SECONDS", 0.2)
    (fault,) = examine("import time; time.sleep(600)")
    assert "took over 0.2 s" in fault
