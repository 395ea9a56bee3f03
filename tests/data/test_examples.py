"""The examples about data, on real workers."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from examples import heart_disease, image_folders, text_sequences
from tests.data.reading import open_site, read

pytestmark = pytest.mark.slow

NAMES = heart_disease.COLUMNS.split(",")


def final_accuracy(output):
    return float(re.fullmatch(r"test accuracy (\d\.\d+)", output.splitlines()[-1])[1])


def rows_used(output):
    return [int(re.search(rf"{name} +(\d+)", output)[1]) for name in heart_disease.HOSPITALS]


def pooled_accuracy(folder, seed):
    """scikit-learn on all the hospitals' rows, read by pandas. Only the holdout is fedexec's."""
    parts = []
    for path in sorted(Path(folder).glob("processed.*.data")):
        table = pd.read_csv(path, names=NAMES, na_values="?").drop(columns=["slope", "ca", "thal"])
        site = open_site(path, csv_columns=heart_disease.COLUMNS)
        spec = dict.fromkeys(table.columns, tf.float64)
        held_out = read(site, path.stem, spec, split="test", holdout=0.34, seed=seed, missing="nan")
        marked = pd.DataFrame(held_out).drop_duplicates().assign(held_out=True)
        parts.append(table.astype(float).dropna().merge(marked, how="left"))
    table = pd.concat(parts)
    test, y = table.pop("held_out").notna(), table.pop("num") > 0
    x = pd.get_dummies(table, columns=["cp", "restecg"], drop_first=True)
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(x[~test], y[~test])
    return model.score(x[test], y[test])


def test_heart_disease_on_made_up_hospitals(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(heart_disease, "ROUNDS", 3)
    random = np.random.default_rng(0)
    for hospital, count in zip(heart_disease.HOSPITALS, [200, 150, 40, 100]):
        table = pd.DataFrame(random.normal(100, 20, [count, 14]).round(), columns=NAMES)
        table["cp"], table["restecg"] = random.integers([1, 0], [5, 3], [count, 2]).T
        table["num"] = random.integers(2, size=count) * random.integers(1, 5, count)
        table[["age", "oldpeak"]] += 50 * (table[["num", "num"]].to_numpy() > 0)
        table["ca"] = table.loc[:4, "chol"] = np.nan
        table["oldpeak"] = (table["oldpeak"] - 100) / 10
        text = table.to_csv(header=False, index=False, na_rep="?")
        if hospital != "cleveland":  # As in the real files, the others write 63 and .7.
            text = re.sub(r"\.0\b|\b0(?=\.[1-9])", "", text)
        (tmp_path / f"processed.{hospital}.data").write_text(text)
    heart_disease.main([str(tmp_path), "--seeds", "1"])
    output = capsys.readouterr().out
    assert rows_used(output) == [195, 145, 35, 95]
    assert final_accuracy(output) == pytest.approx(pooled_accuracy(tmp_path, 0), abs=0.05)
    assert final_accuracy(output) > 0.9


def test_a_site_learns_the_class_that_it_lacks(capsys):
    image_folders.main()
    output = capsys.readouterr().out
    alone, together = map(float, re.findall(r"fours (\S+)", output))
    assert alone == 0 and together > 0.5
    assert final_accuracy(output) > 0.88


def test_text_of_varying_length(capsys):
    text_sequences.main()
    # About two lines in three are code.
    assert final_accuracy(capsys.readouterr().out) > 0.85
