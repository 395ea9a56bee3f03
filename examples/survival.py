"""Survival in a made-up trial at three hospitals, none of which shares a patient's time."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import fedexec

# Each hospital's patients, and its deaths per day without the drug.
HOSPITALS = {"north": (900, 1 / 700), "south": (600, 1 / 500), "west": (400, 1 / 900)}
HAZARD_RATIO = 0.7
COLUMNS = {"arm": ["placebo", "drug"], "age": float, "days": float, "died": bool}
POLICY = {"version": 1, "min_people": 5, "statistics": ["kaplan_meier", "log_rank", "cox"]}


def make_patients(count, rate, random):
    treated, age = random.random(count) < 0.5, random.normal(62, 9, count).round()
    death = random.exponential(1 / (rate * HAZARD_RATIO**treated * np.exp(0.03 * (age - 62))))
    last_seen = np.minimum(random.exponential(1500, count), 3 * 365)
    return pd.DataFrame(
        {
            "arm": np.where(treated, "drug", "placebo"),
            "age": age,
            "days": np.ceil(np.minimum(death, last_seen)),
            "died": death <= last_seen,
        }
    )


def study(hospitals):
    cohort = fedexec.stats.Cohort(hospitals, COLUMNS)
    # In a notebook, curves.plot() and fit.plot() draw these.
    curves = cohort.kaplan_meier("days", "died", by="arm", times=[365, 730, 1095])
    print(f"{curves.round(3)}\n")
    test = cohort.log_rank("days", "died", by="arm", strata="client")
    print(f"log-rank statistic {test.statistic:.2f}, p = {test.pvalue:.1e}\n")
    fit = cohort.cox("arm + age", duration="days", event="died", strata="client")
    print(f"{fit.summary()}\n")
    print(f"hazard ratio {np.exp(fit.params['arm[T.drug]']):.3f}")


def main():
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{name}.csv") for name in HOSPITALS]
        for file, (count, rate) in zip(files, HOSPITALS.values()):
            make_patients(count, rate, random).to_csv(file, index=False)
        policy = Path(folder, "policy.json")
        policy.write_text(json.dumps(POLICY))
        with (
            fedexec.LocalCluster(files, policy=policy) as cluster,
            fedexec.connect(cluster.addresses) as federation,
        ):
            study(federation.client_ids)


if __name__ == "__main__":
    main()
