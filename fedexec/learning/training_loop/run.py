"""A run of `train`, as it goes from round to round."""

from __future__ import annotations

import dataclasses
import functools
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from fedexec.coordinator.reports import CallReport
from fedexec.errors import PolicyError, facts
from fedexec.learning import call_reports
from fedexec.learning.training_loop.best_round import Best, check_is_measured
from fedexec.learning.training_loop.callbacks import Callback, any_says_stop
from fedexec.learning.training_loop.checkpoint_folder import CheckpointFolder
from fedexec.learning.training_loop.checkpoint_format import Checkpoint
from fedexec.learning.training_loop.history import History
from fedexec.learning.training_loop.metric_rows import (
    EVALUATION,
    REPORT,
    Row,
    lost_clients,
    make_row,
)


class Run:
    """`latest` is replaced in one step, so that an interrupt finds state and rows in agreement."""

    def __init__(
        self,
        process: Any,
        latest: Checkpoint,
        folder: CheckpointFolder | None,
        callbacks: Sequence[Callback],
    ) -> None:
        self.latest = latest
        self._process, self._folder, self._callbacks = process, folder, callbacks
        self._last_round: CallReport | None = None

    @property
    def rounds(self) -> int:
        return len(self.latest.rows)

    def resume(self, wanted: Best | None) -> None:
        """Without `wanted`, the run goes on with the monitor that it had."""
        latest, best = self.latest, self.latest.best
        if wanted and (not best or (best.monitor, best.mode) != (wanted.monitor, wanted.mode)):
            check_is_measured(wanted.monitor, latest.rows)
            latest.best = best = functools.reduce(Best.after, latest.rows, wanted)
        if best and best.round and self._folder:
            is_latest = best.round == self.rounds
            latest.best_state = latest.state if is_latest else self._folder.load_state(best.round)
            if latest.best_state is None:
                warnings.warn(
                    f"Round {best.round} is the best so far by {best.monitor}, but checkpoint_dir "
                    "no longer has its weights. best_weights is None until a round does better.",
                    stacklevel=3,
                )
        if not latest.callbacks_done:
            self._call_back()

    def reason_to_stop(self, patience: int | None) -> str | None:
        if (best := self.latest.best) and best.has_run_out_of(patience):
            return f"{best.monitor} has not improved since round {best.round or 0}"
        return None if self.latest.callbacks_done else "a callback returned True"

    def next_round(self, clients: list[Any], evaluate: Callable[[Any], Any] | None) -> Row:
        latest, started = self.latest, time.monotonic()
        with call_reports.collecting() as calls:
            state, metrics = self._process.next(latest.state, clients)
        report, evaluation = _report(calls, len(clients), time.monotonic() - started), None
        unaffordable = None
        if evaluate is not None:
            weights = self._process.get_model_weights(state)
            with call_reports.collecting() as evaluating:
                try:
                    evaluation = evaluate(weights)
                except PolicyError as refusal:
                    if facts(refusal).rule != "budget":
                        raise
                    unaffordable = refusal  # The round is paid for, and could not be run again.
            report[f"{EVALUATION}dropped"] = _dropped(evaluating)
        row = {**make_row(self.rounds + 1, metrics, evaluation), REPORT: report}
        best = latest.best and latest.best.after(row)
        self._last_round = max(calls, key=lambda call: call.clients, default=None)
        self.latest = dataclasses.replace(
            latest,
            state=state,
            rows=[*latest.rows, row],
            best=best,
            best_state=state if best and best.round == row["round"] else latest.best_state,
            callbacks_done=False,
        )
        try:
            self._call_back()
        finally:  # A callback that fails must not cost the round.
            self.save()
        if unaffordable is not None:
            raise unaffordable
        _warn_of_trouble(row, best)
        return row

    def save(self) -> None:
        if self._folder is not None:
            self._folder.save(self.latest)

    def history(self) -> History:
        latest, weights_of = self.latest, self._process.get_model_weights
        history = History(
            latest.state,
            weights_of(latest.state),
            latest.rows,
            latest.best.round if latest.best else None,
            None if latest.best_state is None else weights_of(latest.best_state),
        )
        if self._last_round is not None:
            # Evaluating and fetching the weights are calls too, but not the one people ask about.
            call_reports.current_factory().last_call = self._last_round
        return history

    def _call_back(self) -> None:
        latest = self.latest
        weights = self._process.get_model_weights(latest.state) if self._callbacks else None
        latest.callbacks_done = not any_says_stop(self._callbacks, latest.rows[-1], weights)


def _report(calls: Sequence[CallReport], clients: int, seconds: float) -> dict[str, Any]:
    dropped = _dropped(calls)
    report = {"clients": clients - len(dropped), "dropped": dropped, "seconds": seconds}
    if calls:  # Other runtimes do not count their traffic.
        report["clients"] = max(call.clients for call in calls)
        report["bytes_sent"] = sum(call.bytes_sent for call in calls)
        report["bytes_received"] = sum(call.bytes_received for call in calls)
    return report


def _dropped(calls: Sequence[CallReport]) -> list[str | int]:
    return list(dict.fromkeys(client for call in calls for client in call.dropped))


def _warn_of_trouble(row: Row, best: Best | None) -> None:
    if best and best.monitor in row and lost_clients(row, best.monitor):
        warnings.warn(
            f"A value of {best.monitor} that lacks dropped clients cannot be compared with the "
            "others, so it counts neither for the best round nor towards patience.",
            RuntimeWarning,
            stacklevel=4,
        )
    # For TFF's own processes. Ours warn by themselves.
    if row.get("finalizer/update_non_finite"):
        warnings.warn(
            "This round learnt nothing, because a client's training gave NaN or infinity. Look for "
            "infinite or missing values in the data, or lower the learning rate.",
            RuntimeWarning,
            stacklevel=4,
        )
