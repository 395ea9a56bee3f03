"""What `min_people` costs over a thousand questions: `python -m benchmarks.guard`."""

from __future__ import annotations

import argparse
import json
import os
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import pandas as pd
import psutil

import fedexec

COLUMNS = {"age": float, "score": float, "ill": bool}
QUESTIONS = [
    lambda cohort: cohort.histogram("age", [20, 40, 60, 90]),
    lambda cohort: cohort.glm("score ~ age"),
    lambda cohort: cohort.histogram("score", [-np.inf, 0, np.inf]),
    lambda cohort: cohort.glm("ill ~ age", "binomial"),
    lambda cohort: cohort.describe(by="ill"),
]


def make_table(rows: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    table = {"age": random.integers(20, 90, rows), "score": random.normal(size=rows)}
    return pd.DataFrame(table).assign(ill=random.random(rows) < 0.3)


def ask(folder: Path, scores: np.ndarray, count: int, rules: dict[str, int]) -> np.ndarray:
    """The worker's processor seconds for each. Every seventh is one person from the one before."""
    (folder / "policy.json").write_text(json.dumps({"version": 1, **rules}))
    places = np.random.default_rng(1).integers(len(scores) // 10, size=count)
    places[6::7] = places[5::7][: count // 7] + 1
    options = {"policy": folder / "policy.json", "state_dir": folder / "state", "threads": 1}
    with (
        fedexec.LocalCluster([folder / "site.parquet"], **options) as cluster,
        fedexec.connect(cluster.addresses),
    ):
        cohort, worker = (
            fedexec.stats.Cohort(["site"], COLUMNS),
            psutil.Process(cluster.workers[0].pid),
        )
        cohort.describe()  # Reads the file.
        clock = [sum(worker.cpu_times()[:2])]
        for number, place in enumerate(places):
            QUESTIONS[number % len(QUESTIONS)](cohort.subset(f"score >= {scores[place]}"))
            clock.append(sum(worker.cpu_times()[:2]))
    return np.diff(clock)


def measure(rows: int, count: int) -> str:
    table, some = make_table(rows), min(count, 70)
    with tempfile.TemporaryDirectory() as name:
        folder, scores = Path(name), np.sort(table["score"])
        table.to_parquet(folder / "site.parquet", index=False)
        plain = ask(folder, scores, some, {}).mean()
        guarded = ask(folder, scores, count, {"min_people": 5})
        (store,) = folder.glob("state/**/answers.sqlite")
        size = store.stat().st_size
    added = guarded.mean() - plain
    return (
        f"| {rows:,} | {plain:.3f} | {guarded.mean():.3f} | {1e6 * added / rows:.2f} "
        f"| {guarded[-some:].mean() / guarded[:some].mean():.2f} | {size / 1e6:.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--questions", type=int, default=1000)
    arguments = parser.parse_args()
    print(
        "| Rows | No rules, s | Guarded, s | Added, s per million | Last over first | Store, MB |"
    )
    print("|--:|--:|--:|--:|--:|--:|")
    for rows in arguments.rows:
        print(measure(rows, arguments.questions), flush=True)


if __name__ == "__main__":
    main()
