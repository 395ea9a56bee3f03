"""The command line. It exits with 1 if the losses differ, or a contender beats the floor."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.compare import chart, kernels, report, workloads
from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.entrant import ContenderFailed, reason_to_skip
from benchmarks.compare.race import race
from benchmarks.compare.workloads import WORKLOADS, Course

_TEST_EXAMPLES = 2000


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.compare",
        description="Times FedAvg on fedexec, stock TFF, Flower, pfl-research and bare TensorFlow.",
    )
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--turns", type=int, default=3, help="how often each contender has its turn (3)")
    add("--turn-seconds", type=float, default=2, help="for how long a turn begins rounds (2)")
    add("--data", type=Path, default=workloads.FASHION_MNIST, help="the folder of Fashion-MNIST")
    add("--chart", type=Path, help="where to draw the times, as PNG or SVG")
    options = parser.parse_args()
    if options.turns < 1:
        parser.error("--turns must be at least 1.")
    if options.chart and not (
        options.chart.suffix in (".png", ".svg") and options.chart.parent.is_dir()
    ):
        parser.error("--chart must name a .png or .svg file in a folder that exists.")
    return options


def main() -> None:
    options = _parse()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    train = workloads.fashion_mnist(options.data, "train")
    held_out = workloads.fashion_mnist(options.data, "t10k")
    print(f"Processor: {kernels.processor()}", end="\n\n", flush=True)
    results, failures = {}, []
    for workload in map(WORKLOADS.get, options.workloads):
        test = workload.take(held_out, np.arange(_TEST_EXAMPLES))
        with tempfile.TemporaryDirectory() as folder:
            course = Course.lay_out(Path(folder), workload, train)
            names = []
            for name in dict.fromkeys(options.contenders):
                if reason := reason_to_skip(CONTENDERS[name], course):
                    print(f"{workload.name}: skipping {name}: {reason}.", file=sys.stderr)
                else:
                    names.append(name)
            if not names:
                continue
            try:
                results[workload.name] = race(
                    course, names, test, turns=options.turns, turn_seconds=options.turn_seconds
                )
            except ContenderFailed as error:  # The other workloads' results still stand.
                failures.append(f"{workload.name}: {error}")
                continue
        print(report.details(workload.name, results[workload.name]), end="\n\n", flush=True)
    if not results:
        sys.exit("\n".join(failures) or "No contender could run.")
    for name in options.contenders:
        if CONTENDERS[name].function.startswith("remote:"):
            print(report.ratios(name, results), end="\n\n")
    if options.chart:
        chart.draw(results, options.chart)
    if not all(result.same_loss for found in results.values() for result in found.values()):
        failures.append("The contenders' losses differ, so their times do not compare.")
    sys.exit("\n".join([*failures, *report.under_the_floor(results)]) or None)


if __name__ == "__main__":
    main()
