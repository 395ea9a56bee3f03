"""Runs the contenders on one workload by turns, so that a busy moment falls on them all."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import statistics
import sys
from collections.abc import Sequence

import numpy as np

from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.entrant import Entrant, Round, all_fit_in_memory
from benchmarks.compare.kernels import SETTINGS, Kernels
from benchmarks.compare.workloads import Course, Examples

# Every contender runs at least this many rounds, and its loss is taken after the last of them.
CHECKED_ROUND = 2
# How far a loss may be from the first contender's, as a share of how far that one has moved.
_TOLERANCE = 0.01
# Its steps agree one by one, but a dozen of them magnify a difference in rounding.
_TOLERANCE_OF_RESNET = 0.1
_NOISE = 1.05


@dataclasses.dataclass
class Result:
    setup_seconds: float
    first_round: Round
    kernels: Kernels | None = None
    turns: dict[int, list[Round]] = dataclasses.field(default_factory=dict)
    peak_bytes: int = 0
    held_bytes: int = 0
    loss: float = float("nan")
    same_loss: bool = False

    def median(self, field: str = "seconds") -> float | None:
        """Over the warm rounds."""
        found = [getattr(round_, field) for turn in self.turns.values() for round_ in turn]
        return None if None in found else statistics.median(found)

    def busy_cores(self) -> float:
        rounds = [round_ for turn in self.turns.values() for round_ in turn]
        return sum(r.cpu_seconds for r in rounds) / sum(r.seconds for r in rounds)

    def over(self, other: Result) -> tuple[float, float, float]:
        """This one's time over the other's: the median over the turns, the least and the most."""
        ratios = [
            statistics.median(r.seconds for r in self.turns[turn])
            / statistics.median(r.seconds for r in other.turns[turn])
            for turn in self.turns.keys() & other.turns.keys()
        ]
        return statistics.median(ratios), min(ratios), max(ratios)


def race(
    course: Course, names: Sequence[str], test: Examples, *, turns: int, turn_seconds: float
) -> dict[str, Result]:
    """A turn is as many rounds as begin within `turn_seconds`, and at least one.

    Where they do not all fit in memory, the rivals come one at a time, each for its own turns.
    """
    results: dict[str, Result] = {}
    numbers = itertools.count()
    kernels = _choose_kernels(course, names, turn_seconds)

    def start(name: str, running: contextlib.ExitStack) -> Entrant:
        _progress(f"{course.workload.name}: starting {name}")
        entrant = running.enter_context(Entrant(CONTENDERS[name], course, kernels[name]))
        results[name] = Result(entrant.setup_seconds, entrant.run_round(), kernels[name])
        return entrant

    def take_turns(entrants: dict[str, Entrant]) -> None:
        for turn in itertools.islice(numbers, turns):
            _progress(f"{course.workload.name}: turn {turn + 1}")
            for name, entrant in entrants.items():
                result = results[name]
                rounds = [
                    entrant.run_round(None if result.turns else course.folder / f"{name}.npz")
                ]
                while sum(round_.seconds for round_ in rounds) < turn_seconds:
                    rounds.append(entrant.run_round())
                result.turns[turn] = rounds
                result.peak_bytes, result.held_bytes = entrant.peak_bytes(), entrant.held_bytes()

    crowded = not all_fit_in_memory(course)
    visitors = [name for name in names if crowded and CONTENDERS[name].is_rival]
    with contextlib.ExitStack() as running:
        staying = {name: start(name, running) for name in names if name not in visitors}
        for name in visitors:
            with contextlib.ExitStack() as visit:
                take_turns({**staying, name: start(name, visit)})
        if not visitors:
            take_turns(staying)
    judge(course, results, test)
    return results


def _choose_kernels(
    course: Course, names: Sequence[str], seconds: float
) -> dict[str, Kernels | None]:
    """The floor tries every setting, and the rivals get its fastest. fedexec is told nothing."""
    chosen: dict[str, Kernels | None] = dict.fromkeys(names)
    if not (told := [name for name in names if name == "floor" or CONTENDERS[name].is_rival]):
        return chosen
    ranking = _rank("floor", course, SETTINGS, seconds)
    best, best_without_xla = ranking[0], next(each for each in ranking if not each.xla)
    for name in told:
        chosen[name] = best_without_xla if CONTENDERS[name].is_stock else best
    # pfl-research has a step of its own, which XLA may not suit.
    if best.xla and (own := [name for name in told if CONTENDERS[name].environment == "pfl"]):
        chosen |= dict.fromkeys(own, _rank(own[-1], course, [best, best_without_xla], seconds)[0])
    return chosen


def _rank(name: str, course: Course, settings: Sequence[Kernels], seconds: float) -> list[Kernels]:
    """The fastest first, by each one's quickest round. They take turns for `seconds` each."""
    times: dict[Kernels, list[float]] = {each: [] for each in settings}
    with contextlib.ExitStack() as running:
        entrants = [running.enter_context(Entrant(CONTENDERS[name], course, s)) for s in settings]
        for entrant in entrants:
            entrant.run_round()
        for turn in itertools.count():
            if turn >= 2 and all(sum(spent) >= seconds for spent in times.values()):
                break
            for spent, entrant in zip(times.values(), entrants):
                if turn < 2 or sum(spent) < seconds:
                    spent.append(entrant.run_round().seconds)
    quickest = {each: min(spent) for each, spent in times.items()}
    tried = ", ".join(f"{each} {time:.3f} s" for each, time in quickest.items())
    _progress(f"{course.workload.name}: {name} with {tried}")
    # Within the noise oneDNN wins, since the rivals lose more without it than the floor does.
    return sorted(settings, key=lambda each: quickest[each] * (1 if each.onednn else _NOISE))


def judge(course: Course, results: dict[str, Result], test: Examples) -> None:
    """Fills in each contender's loss, from the weights that it saved."""
    from benchmarks.compare.training import Network  # So that --help needs no TensorFlow.

    network, initial = Network(course.workload), course.initial_weights(untrained=True)

    def loss(weights: Sequence[np.ndarray]) -> float:
        # Batch norm uses the batch's own statistics, since not every contender trains its others.
        return float(network.mean_loss([*weights, *initial[len(weights) :]], *test)[0])

    for name, result in results.items():
        with np.load(course.folder / f"{name}.npz") as saved:
            result.loss = loss(list(saved.values()))
    untrained = loss(initial)
    reference = next(iter(results.values())).loss
    tolerance = _TOLERANCE_OF_RESNET if course.workload.network == "resnet" else _TOLERANCE
    for result in results.values():
        result.same_loss = abs(result.loss - reference) < tolerance * abs(untrained - reference)


def _progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
