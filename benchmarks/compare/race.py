"""Runs the contenders on one workload by turns, so that a busy moment falls on them all."""

from __future__ import annotations

import contextlib
import dataclasses
import statistics
import sys
from collections.abc import Sequence

import numpy as np

from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.entrant import Entrant, Round
from benchmarks.compare.workloads import Course, Examples

# Every contender runs at least this many rounds, and its loss is taken after the last of them.
CHECKED_ROUND = 2
# How far a loss may be from the first contender's, as a share of how far that one has moved.
_TOLERANCE = 0.01


@dataclasses.dataclass
class Result:
    setup_seconds: float
    first_round: Round
    turns: list[list[Round]] = dataclasses.field(default_factory=list)
    peak_bytes: int = 0
    loss: float = float("nan")
    same_loss: bool = False

    def median(self, field: str = "seconds") -> float | None:
        """Over the warm rounds."""
        found = [getattr(round_, field) for turn in self.turns for round_ in turn]
        return None if None in found else statistics.median(found)

    def over(self, other: Result) -> tuple[float, float, float]:
        """This one's time over the other's: the median over the turns, the least and the most."""
        ratios = [
            statistics.median(r.seconds for r in mine)
            / statistics.median(r.seconds for r in theirs)
            for mine, theirs in zip(self.turns, other.turns)
        ]
        return statistics.median(ratios), min(ratios), max(ratios)


def race(
    course: Course, names: Sequence[str], test: Examples, *, turns: int, turn_seconds: float
) -> dict[str, Result]:
    """A turn is as many rounds as begin within `turn_seconds`, and at least one."""
    results, entrants = {}, {}
    with contextlib.ExitStack() as running:
        for name in names:
            _progress(f"{course.workload.name}: starting {name}")
            entrant = entrants[name] = running.enter_context(Entrant(CONTENDERS[name], course))
            results[name] = Result(entrant.setup_seconds, entrant.run_round())
        for turn in range(turns):
            _progress(f"{course.workload.name}: turn {turn + 1} of {turns}")
            for name, entrant in entrants.items():
                rounds = [entrant.run_round(None if turn else course.folder / f"{name}.npz")]
                while sum(round_.seconds for round_ in rounds) < turn_seconds:
                    rounds.append(entrant.run_round())
                results[name].turns.append(rounds)
        for name, entrant in entrants.items():
            results[name].peak_bytes = entrant.peak_bytes()
    judge(course, results, test)
    return results


def judge(course: Course, results: dict[str, Result], test: Examples) -> None:
    """Fills in each contender's loss, from the weights that it saved."""
    from benchmarks.compare.training import mean_loss  # So that --help needs no TensorFlow.

    for name, result in results.items():
        with np.load(course.folder / f"{name}.npz") as saved:
            result.loss = float(mean_loss(course.workload, list(saved.values()), *test))
    untrained = float(mean_loss(course.workload, course.workload.initial_weights(), *test))
    reference = next(iter(results.values())).loss
    for result in results.values():
        result.same_loss = abs(result.loss - reference) < _TOLERANCE * abs(untrained - reference)


def _progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
