"""Keeps a checkpoint from being taken for another study's.

Another program is refused. Another setting, or other clients, hold from the next round on, so they
are refused only if there is no such round.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

from fedexec._tff import tff
from fedexec.errors import ArgumentError
from fedexec.learning.keras.models import starts_by_chance
from fedexec.learning.loop.best_round import Best
from fedexec.learning.loop.checkpoint_format import Checkpoint
from fedexec.learning.loop.history import EVALUATION, Row
from fedexec.learning.loop.identity import SeededProcess, Study, comparable, of_state, scheduled

_CHANGES = {
    "settings": "another batch_size, steps_per_round, number of epochs or learning rate",
    "clients": "other clients, other metadata or another clients_per_round",
    "start": "another state or other weights to begin from",
    "evaluate": "another evaluation, or other clients for it",
}
_WAY_OUT = "For a new study, choose another checkpoint_dir. This error's `history` has the old run."
_VOUCH = "pass state=error.history.state to go on"
_TRIES_TO_SEE_CHANCE = 20


def has_not_begun(run: Checkpoint, state: Any) -> bool:
    """A first round that failed leaves nothing to lose, and its mistake may be corrected."""
    if run.rows:
        return False
    is_same = state is not None and of_state(state) == run.study.get("start")
    return is_same or run.study.get("initial", False)


class Resumption:
    """`clients_in` gives the digest of a round's clients, if they come from a function."""

    def __init__(self, run: Checkpoint, clients_in: Callable[[int], str] | None) -> None:
        self._run, self._clients_in = run, clients_in
        self._changes: list[str] = []

    def check(
        self,
        process: Any,
        study: Study,
        state: Any,
        seed: int | None,
        rounds: int,
        wanted: Best | None,
    ) -> None:
        """Refuses a run that cannot go on under these options, and notes what else has changed."""
        run = self._run
        if seed is not None and seed != run.seed:
            raise _refusal(f"a run with another seed than {seed}. Leave out seed to go on")
        if len(run.rows) > rounds:
            raise _refusal(f"{len(run.rows)} rounds, more than the {rounds} asked for")
        _check_privacy(process, run.rows)
        start = None if state is None else of_state(state)
        # Whoever passes the run's own latest state means to go on from it.
        vouched = bool(start and run.rows) and start == of_state(run.state)
        if start and not vouched:
            study = {**study, "start": start}
        if "evaluate" in study and not any(n.startswith(EVALUATION) for r in run.rows for n in r):
            run.study["evaluate"] = study["evaluate"]  # An earlier one has left no values.
        self._changes = _changes(run.study, comparable(study, run.study, process), process, vouched)
        monitor = best.monitor if (best := wanted or run.best) else ""
        if "evaluate" in self._changes and monitor.startswith(EVALUATION) and not vouched:
            raise _refusal(
                f"a run that had {_CHANGES['evaluate']}, so new values of {monitor} may not be "
                f"comparable with its own. If they are, {_VOUCH}"
            )

    def check_finished(self) -> None:
        if changes := self._changes or ["clients"] * self._gives_others():
            raise _refusal(
                f"a run that has finished, and that had {_CHANGES[changes[0]]}. A change holds "
                "only for further rounds"
            )

    def check_stop(self, study: Study, wanted: Best | None, patience: int | None) -> None:
        if wanted is None or self._run.study.get("stop") == study["stop"]:
            return
        bests = itertools.accumulate(self._run.rows[:-1], Best.after, initial=wanted)
        for number, best in enumerate(bests):
            if best.has_run_out_of(patience):
                raise _refusal(
                    "a run that has finished, and that this monitor and patience would have "
                    f"stopped after round {number}"
                )

    def warn(self) -> None:
        for change in self._changes:
            taken = "from its own latest state" if change == "start" else "with the new"
            warnings.warn(
                f"checkpoint_dir holds a run that had {_CHANGES[change]}. It goes on {taken}. "
                "For a new study, choose another checkpoint_dir.",
                stacklevel=3,
            )

    def _gives_others(self) -> bool:
        """Whether a function gives other clients than it did, and not by chance."""
        saved, rounds = self._run.study, len(self._run.rows)
        if (clients_in := self._clients_in) is None or not rounds:
            return False
        numbers = range(saved.get("schedule", [rounds])[0], rounds + 1)

        def asked() -> Study:
            return functools.reduce(
                lambda study, n: scheduled(study, n, clients_in(n)), numbers, {}
            )

        with contextlib.suppress(Exception):  # It may have run out of rounds.
            first, tries = asked(), 1 + _TRIES_TO_SEE_CHANCE // len(numbers)
            if any(saved.get(key, value) != value for key, value in first.items()):
                return all(asked() == first for _ in range(tries))
        return False


def _changes(saved: Study, given: Study, process: Any, vouched: bool) -> list[str]:
    """Refuses another study, and returns the keys of `_CHANGES` in which this one has changed."""
    changed = {key for key in saved.keys() & given.keys() if saved[key] != given[key]}
    changed = {"initialize" if key == "first_state" else key for key in changed}
    if "seed" in changed:
        raise _refusal(f"another study, built with seed={saved['seed']} and not {given['seed']}")
    if "program" in saved:
        changed.discard("next")
    only_weights = "initialize" in changed and "server" not in changed
    is_ours = isinstance(process, SeededProcess)
    if only_weights and is_ours and starts_by_chance(process._model_fn, process._seed):
        changed.remove("initialize")
        if not vouched and "start" not in given:
            changed.add("start")
    graphs = changed & {"initialize", "program", "next"}
    if "next" in changed and given["next"] is None:
        warnings.warn(
            "checkpoint_dir holds a run from before fedexec 0.3, which traced this program "
            "otherwise, so the two cannot be compared. They are taken to be the same.",
            stacklevel=4,
        )
    elif graphs and changed & {"libraries", "next"}:
        if not vouched:
            raise _refusal(
                "a run from other versions of fedexec, TensorFlow or Keras, and its program or "
                "settings differ from these. An upgrade alone can cause that: if it is the same "
                f"study, {_VOUCH}"
            )
        changed.discard("evaluate")
    elif "program" in changed:
        raise _refusal(
            "another program: the model, the data, the loss, the metrics, preprocess, privacy or "
            "another option has changed"
        )
    elif graphs and not vouched:
        raise _refusal(
            "a run that began with other weights, or other settings of the server's optimizer or "
            "the aggregator. Those are part of its saved state, and the new ones would be ignored. "
            f"If that is what you want, {_VOUCH}"
        )
    return [key for key in _CHANGES if key in changed]


def _check_privacy(process: Any, rows: list[Row]) -> None:
    """The metrics show this also where the digests cannot be compared."""
    if not isinstance(process, SeededProcess) or not rows or "loss" not in rows[-1]:
        return
    metrics = process.next.type_signature.result.metrics.member
    if (was := "num_people" in rows[-1]) != ("num_people" in tff.structure.name_list(metrics)):
        raise _refusal(f"another program, which trained with{'' if was else 'out'} privacy")


def _refusal(what: str) -> ArgumentError:
    return ArgumentError(f"checkpoint_dir holds {what}. {_WAY_OUT}")
