"""The examples and the manual's page about algorithms."""

import gzip
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def figure(label, printed):
    return float(re.search(rf"{label} ([\d.]+)", printed)[1])


def test_the_four_methods_are_compared_in_one_plot(tmp_path, monkeypatch, capsys):
    labels = np.arange(400, dtype=np.uint8) % 10
    images = 255 * (np.arange(784) % 10 == labels[:, None]).astype(np.uint8)
    for part in ("train", "t10k"):
        for name, header, array in (("images-idx3", 16, images), ("labels-idx1", 8, labels)):
            content = gzip.compress(bytes(header) + array.tobytes())
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(content)
    monkeypatch.chdir(tmp_path)
    main = runpy.run_path(str(ROOT / "examples/compare_methods.py"))["main"]
    main.__globals__.update(SEEDS=(0,), ROUNDS=25)
    main(tmp_path)

    printed = capsys.readouterr().out
    assert all(figure(name, printed) > 0.5 for name in ("FedAvg", "FedProx", "SCAFFOLD", "FedAdam"))
    assert (tmp_path / "methods.png").read_bytes().startswith(b"\x89PNG")


def test_the_autoencoder_beats_the_mean_picture(capsys):
    runpy.run_path(str(ROOT / "examples/variational_autoencoder.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert figure("of the autoencoder", printed) < 0.8 * figure("of the mean picture", printed)
    assert figure("from the prior", printed) > 0.5


def test_the_manuals_code_runs_and_prints_what_it_says(federation, tmp_path, capsys):
    page = (ROOT / "docs/algorithms.md").read_text()
    # AutoGraph reads a function's source from its file.
    script = tmp_path / "page.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    runpy.run_path(str(script), {"federation": federation})
    printed = capsys.readouterr().out
    for output in re.findall(r"```text\n(.*?)```", page, re.DOTALL):
        assert output in printed
