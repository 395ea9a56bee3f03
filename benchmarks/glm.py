"""Regressions over three sites, beside statsmodels: `python -m benchmarks.glm`."""

from __future__ import annotations

import argparse
import functools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import pandas as pd
import statsmodels.api as sm

import fedexec

TERMS = [f"x{number}" for number in range(19)]
SITES = {"north": (0, 0.5), "south": (0.5, 0.8), "west": (0.8, 1)}


class Case(NamedTuple):
    """`pooled` is statsmodels' fastest way. It is given the matrix, and so spared its formula."""

    response: str
    options: dict[str, str]
    pooled: Callable[[np.ndarray, np.ndarray, np.ndarray], Any]


CASES = {
    "Logistic": Case(
        "ill", {"family": "binomial"}, lambda y, x, _: sm.Logit(y, x, check_rank=False).fit(disp=0)
    ),
    "Weighted logistic, HC0": Case(
        "ill",
        {"family": "binomial", "weights": "w"},
        lambda y, x, w: sm.GLM(y, x, sm.families.Binomial(), var_weights=w).fit(
            method="newton", max_start_irls=0, start_params=np.zeros(x.shape[1]), cov_type="HC0"
        ),
    ),
    "Weighted linear, HC0": Case(
        "level", {"weights": "w"}, lambda y, x, w: sm.WLS(y, x, w).fit(cov_type="HC0")
    ),
}


def make_table(rows: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, len(TERMS)))
    linear = x @ np.linspace(-0.5, 0.5, len(TERMS))
    return pd.DataFrame(x, columns=TERMS).assign(
        ill=(random.logistic(size=rows) < linear).astype(float),
        level=random.normal(linear),
        w=random.lognormal(0, 0.5, rows),
    )


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def measure(case: Case, table: pd.DataFrame, cohort: fedexec.stats.Cohort, repeats: int) -> str:
    formula = f"{case.response} ~ {' + '.join(TERMS)}"
    federated = functools.partial(cohort.glm, formula, **case.options)
    arrays = table[case.response], sm.add_constant(table[TERMS]), table["w"]
    pooled = functools.partial(case.pooled, *map(np.asarray, arrays))
    first, fit = timed(federated)
    ours, theirs = [], []
    for _ in range(repeats):
        ours.append(timed(federated)[0])
        seconds, expected = timed(pooled)
        theirs.append(seconds)
        for found, wanted in ((fit.params, expected.params), (fit.bse, expected.bse)):
            np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=1e-9)
    again, baseline = statistics.median(ours), statistics.median(theirs)
    figures = first, again, baseline, first / baseline, again / baseline
    return " | ".join(f"{figure:.2f}" for figure in figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    table = make_table(arguments.rows)
    print("| Model | Sites | First, s | Again, s | statsmodels, s | Ratio, first | Ratio, again |")
    print("|---|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        files, policy = [Path(folder, f"{site}.parquet") for site in SITES], Path(folder, "policy")
        for file, (start, end) in zip(files, SITES.values()):
            table[round(start * len(table)) : round(end * len(table))].to_parquet(file, index=False)
        for sites, rules in {"No rules": {}, "`min_people`": {"min_people": 5}}.items():
            policy.write_text(json.dumps({"version": 1, **rules}))
            with (
                fedexec.LocalCluster(files, share_schema=False, policy=policy) as cluster,
                fedexec.connect(cluster.addresses),
            ):
                cohort = fedexec.stats.Cohort(SITES, dict.fromkeys(table, float))
                # The baseline has its table in memory too.
                cohort.histogram(" + ".join(table), [-np.inf, np.inf])
                for name, case in CASES.items():
                    figures = measure(case, table, cohort, arguments.repeats)
                    print(f"| {name} | {sites} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
