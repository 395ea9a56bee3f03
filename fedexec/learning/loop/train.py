"""The training loop, for any learning process."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import random
import secrets
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

from fedexec._tff import tf, tff
from fedexec.coordinator.reports import CallReport, call_reports
from fedexec.errors import ArgumentError
from fedexec.learning.loop import best_round, identity
from fedexec.learning.loop.best_round import Best, check_is_measured
from fedexec.learning.loop.callbacks import Callback, any_says_stop, checked_callbacks
from fedexec.learning.loop.checkpoint_folder import CheckpointFolder
from fedexec.learning.loop.checkpoint_format import Checkpoint
from fedexec.learning.loop.history import (
    EVALUATION,
    REPORT,
    SITE_SECONDS,
    History,
    Row,
    lacks_clients,
    make_row,
)
from fedexec.learning.loop.outages import sitting_out
from fedexec.learning.loop.progress import announce, progress
from fedexec.learning.loop.resuming import Resumption, has_not_begun
from fedexec.learning.option_checks import Natural, check_function
from fedexec.validation import Count, Model, Number, Whole, must_be


def train(
    process: tff.learning.templates.LearningProcess,
    clients: Iterable[Any] | Callable[[int], Iterable[Any]],
    *,
    rounds: int,
    clients_per_round: int | None = None,
    state: Any = None,
    evaluate: Callable[[Any], Any] | None = None,
    evaluate_every: int = 1,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    monitor: str | None = None,
    mode: str = "auto",
    patience: int | None = None,
    callbacks: Iterable[Callback] = (),
    wait: float | None = None,
) -> History:
    """Runs rounds of a process in the default context, showing progress, and returns a `History`.

    Args:
        process: The result of `build_fed_avg`, or of one of TFF's own builders.
        clients: What `process.next` takes for the clients, or a function from the number of the
            round, counted from 1, to that.
        rounds: The total, including those that a checkpoint already holds.
        clients_per_round: How many of the clients to draw, without replacement, for each round.
        state: The state to begin from, if there is no checkpoint. By default, the initial one.
        evaluate: A function from the model's weights to metrics.
        evaluate_every: Evaluates in the rounds that are multiples of this.
        checkpoint_dir: A folder in which each round is saved. If it holds a run, that run goes on
            as though it had never stopped.
        seed: Fixes the drawing of clients. By default it is a secret, kept in the checkpoints.
        monitor: The column of the history, such as "eval/loss", that picks the best round. A value
            that lacks dropped or diverged clients is passed over.
        mode: Whether the "min" or the "max" is best. "auto" tells from the name, or refuses.
        patience: Stops once `monitor` has been measured this many times without a new best.
        callbacks: Each is called as `callback(round, metrics, weights)` after every round, and may
            return `True` to stop. A resumed run repeats the round's call that stopped it.
        wait: The seconds for which a round or an evaluation is tried again while a site is away.

    Raises:
        ArgumentError: If an option is wrong, or `checkpoint_dir` is in use, holds another program's
            run, or holds one that has finished under other settings.
        FedexecError: If a round fails, or a checkpoint cannot be written or none can be read.
        PolicyError: If a site refuses, as when its privacy budget is spent.
        KeyboardInterrupt: On Ctrl-C. Like any error once a run has begun or been loaded, it has
            the finished rounds as its attribute `history`.
    """
    if not isinstance(process, tff.learning.templates.LearningProcess):
        raise ArgumentError(
            "process must be a tff.learning.templates.LearningProcess, such as build_fed_avg "
            f"returns, but is a {type(process).__name__}."
        )
    options = _Options.of({k: v for k, v in locals().items() if k in _Options.model_fields})
    # These two are stored, so they must be Python's integers and not NumPy's.
    seed, clients_per_round = options.seed, options.clients_per_round
    _check_evaluate(evaluate)
    wanted = best_round.from_options(monitor, mode, patience, evaluates=evaluate is not None)
    callbacks = checked_callbacks(callbacks)
    candidates = _Candidates(clients, clients_per_round)

    def evaluation_in(number: int) -> Callable[[Any], Any] | None:
        return None if number % evaluate_every else evaluate

    with contextlib.ExitStack() as stack:
        folder, saved, study = None, None, {}
        if checkpoint_dir is not None:
            state_type = process.next.type_signature.parameter[0].member
            folder = stack.enter_context(CheckpointFolder(checkpoint_dir, state_type))
            # In this order, the checkpoint's frozen weights share the memory of the process's.
            study, saved = {**identity.describe(process), **candidates.study}, folder.load()
            study.update(identity.of_evaluate(evaluate, process), stop=[monitor, mode, patience])
        if saved is not None and has_not_begun(saved, state):
            saved = None
        run = Run(
            process, saved or _begin(process, state, seed, study, wanted), folder, callbacks, wait
        )

        try:
            if saved is None:
                study = run.latest.study
                run.save()
            else:
                resumed = Resumption(saved, candidates.digest_in if callable(clients) else None)
                resumed.check(process, study, state, seed, rounds, wanted)
                if run.rounds == rounds:
                    resumed.check_finished()
                    resumed.check_stop(study, wanted, patience)
                run.resume(wanted, evaluation_in(run.rounds))
                if run.rounds < rounds and run.reason_to_stop(patience):
                    resumed.check_finished()
                resumed.warn()
                del saved, resumed  # They would hold on to a state for the whole run.
            with progress(done=run.rounds, total=rounds) as advance:
                while run.rounds < rounds and not run.reason_to_stop(patience):
                    number = run.rounds + 1
                    listed = candidates.in_round(number)
                    if study and not candidates.study:
                        study = identity.scheduled(study, number, candidates.digest(listed))
                    drawn = candidates.draw(listed, run.latest.seed, number)
                    advance(run.next_round(drawn, study, evaluation_in(number)))
                    if wanted is not None:
                        check_is_measured(wanted.monitor, run.latest.rows)
        except BaseException as error:
            with contextlib.suppress(Exception):  # The first error is the one to see.
                error.history = run.history()  # type: ignore[attr-defined]
            if isinstance(error, KeyboardInterrupt):
                announce(
                    f"Interrupted after round {run.rounds}. The exception's `history` has the run "
                    "so far: in a notebook, that is sys.last_value.history."
                )
            raise
    if run.rounds < rounds:
        announce(f"Stopped after round {run.rounds}: {run.reason_to_stop(patience)}.")
    return run.history()


def _begin(
    process: Any, state: Any, seed: int | None, study: identity.Study, wanted: Best | None
) -> Checkpoint:
    first = process.initialize() if state is None else state
    study = study and {**study, "start": identity.of_state(first), "initial": state is None}
    return Checkpoint(
        first, secrets.randbits(128) if seed is None else seed, [], study, best=wanted
    )


class _Options(Model):
    rounds: Natural
    clients_per_round: Count | None
    evaluate_every: Count
    seed: Whole | None
    monitor: Annotated[str, must_be('a name, such as "eval/loss"')] | None
    mode: Literal["auto", "min", "max"]
    patience: Natural | None
    wait: Annotated[Number, must_be("a number of seconds from 0", lambda n: n >= 0)] | None


def _check_evaluate(evaluate: Any) -> None:
    body = "evaluation(weights, clients)"
    check_function(evaluate, "evaluate", ("weights",), body)
    if isinstance(evaluate, tff.Computation):
        parameter = evaluate.type_signature.parameter
        fields = parameter if isinstance(parameter, tff.StructType) else ()
        if any(getattr(field, "placement", None) is tff.CLIENTS for field in fields):
            raise ArgumentError(
                "evaluate is given only the weights, but this one needs clients. Pass "
                f"`lambda weights: {body}`."
            )


class Run:
    """`latest` is replaced in one step, so that an interrupt finds state and rows in agreement."""

    def __init__(
        self,
        process: Any,
        latest: Checkpoint,
        folder: CheckpointFolder | None,
        callbacks: Sequence[Callback],
        wait: float | None,
    ) -> None:
        self.latest, self._wait = latest, wait
        self._process, self._folder, self._callbacks = process, folder, callbacks

    @property
    def rounds(self) -> int:
        return len(self.latest.rows)

    def resume(self, wanted: Best | None, evaluate: Callable[[Any], Any] | None) -> None:
        """Without `wanted`, the run goes on with the monitor that it had."""
        latest, best = self.latest, self.latest.best
        if wanted and (not best or (best.monitor, best.mode) != (wanted.monitor, wanted.mode)):
            check_is_measured(wanted.monitor, latest.rows)
            latest.best = best = functools.reduce(Best.after, latest.rows, wanted)
        elif best:
            latest.best = best = best.corrected(latest.rows)
        if best and best.round and self._folder:
            is_latest = best.round == self.rounds
            latest.best_state = latest.state if is_latest else self._folder.load_state(best.round)
            if latest.best_state is None:
                warnings.warn(
                    f"Round {best.round} is the best so far by {best.monitor}, but checkpoint_dir "
                    "no longer has its weights. best_weights is None until a round does better.",
                    stacklevel=3,
                )
        if not latest.evaluated:
            self._finish_round(evaluate)
        elif not latest.callbacks_done:
            self._call_back()

    def reason_to_stop(self, patience: int | None) -> str | None:
        if (best := self.latest.best) and best.has_run_out_of(patience):
            return f"{best.monitor} has not improved since round {best.round or 0}"
        return None if self.latest.callbacks_done else "a callback returned True"

    def next_round(
        self, clients: list[Any], study: identity.Study, evaluate: Callable[[Any], Any] | None
    ) -> Row:
        latest, started = self.latest, time.monotonic()
        (state, metrics), calls = self._patiently(
            f"Round {self.rounds + 1}", self._process.next, latest.state, clients
        )
        report = _report(calls, len(clients), time.monotonic() - started)
        row = {**make_row(self.rounds + 1, metrics, None), REPORT: report}
        earlier = {key: latest.study[key] for key in latest.study.keys() & {"start", "evaluate"}}
        self.latest = _judged(
            dataclasses.replace(
                latest,
                state=state,
                rows=[*latest.rows, row],
                study={**earlier, **study},
                evaluated=evaluate is None,
                callbacks_done=False,
            )
        )
        if evaluate is not None:
            self.save()  # A private round is paid for, and an evaluation may fail or be killed.
        return self._finish_round(evaluate)

    def _finish_round(self, evaluate: Callable[[Any], Any] | None) -> Row:
        latest = dataclasses.replace(self.latest, evaluated=True)
        if evaluate is not None:
            weights, trained = self._process.get_model_weights(latest.state), latest.rows[-1]
            result, calls = self._patiently(
                f"The evaluation of round {self.rounds}", evaluate, weights
            )
            row = {**trained, **make_row(self.rounds, {}, result)}
            row[REPORT] = {**trained[REPORT], f"{EVALUATION}dropped": _dropped(calls)}
            latest.rows = [*latest.rows[:-1], row]
            if latest.best and latest.best.monitor not in trained:
                latest = _judged(latest)
        self.latest = latest
        try:
            self._call_back()
        finally:  # A callback that fails must not cost the round.
            self.save()
        _warn_of_doubtful_round(latest.rows[-1], latest.best)
        return latest.rows[-1]

    def _patiently(
        self, what: str, function: Callable[..., Any], *arguments: Any
    ) -> tuple[Any, list[CallReport]]:
        __tracebackhide__ = True

        def attempt() -> tuple[Any, list[CallReport]]:
            __tracebackhide__ = True
            with call_reports() as calls:
                return function(*arguments), calls

        return sitting_out(self._wait, what, attempt)

    def save(self) -> None:
        if self._folder is not None:
            self._folder.save(self.latest)

    def history(self) -> History:
        latest, weights_of = self.latest, self._process.get_model_weights
        return History(
            latest.state,
            weights_of(latest.state),
            latest.rows,
            latest.best.round if latest.best else None,
            None if latest.best_state is None else weights_of(latest.best_state),
        )

    def _call_back(self) -> None:
        latest = self.latest
        weights = self._process.get_model_weights(latest.state) if self._callbacks else None
        latest.callbacks_done = not any_says_stop(self._callbacks, latest.rows[-1], weights)


def _judged(run: Checkpoint) -> Checkpoint:
    """Holds the latest row against the best so far."""
    best = run.best and run.best.after(run.rows[-1])
    is_best = best and best.round == len(run.rows)
    return dataclasses.replace(run, best=best, best_state=run.state if is_best else run.best_state)


def _report(calls: Sequence[CallReport], clients: int, seconds: float) -> dict[str, Any]:
    dropped = _dropped(calls)
    report: Row = {"clients": clients - len(dropped), "dropped": dropped, "seconds": seconds}
    if calls:  # Other runtimes do not count their traffic.
        report["clients"] = max(call.clients for call in calls)
        report["bytes_sent"] = sum(call.bytes_sent for call in calls)
        report["bytes_received"] = sum(call.bytes_received for call in calls)
        for name, site in (pair for call in calls for pair in call.workers.items()):
            if site.clients:
                report[SITE_SECONDS + name] = report.get(SITE_SECONDS + name, 0) + site.seconds
    return report


def _dropped(calls: Sequence[CallReport]) -> list[str | int]:
    return list(dict.fromkeys(client for call in calls for client in call.dropped))


def _warn_of_doubtful_round(row: Row, best: Best | None) -> None:
    if best and best.monitor in row and lacks_clients(row, best.monitor):
        warnings.warn(
            f"A value of {best.monitor} that lacks dropped or diverged clients cannot be compared "
            "with the others, so it counts neither for the best round nor towards patience.",
            RuntimeWarning,
            stacklevel=5,
        )
    # For TFF's own processes. Ours warn by themselves.
    if row.get("finalizer/update_non_finite"):
        warnings.warn(
            "This round learnt nothing, because a client's training gave NaN or infinity. Look for "
            "infinite or missing values in the data, or lower the learning rate.",
            RuntimeWarning,
            stacklevel=5,
        )


class _Candidates:
    """The meaning of the options `clients` and `clients_per_round`."""

    def __init__(self, clients: Any, count: int | None) -> None:
        if callable(clients):
            check_function(clients, "clients", ("round_number",), "federation.client_ids")
        elif not (clients := _as_list(clients, count)):
            raise ArgumentError("clients is empty. Check that the workers have found their data.")
        self._clients, self._count = clients, count

    @functools.cached_property
    def study(self) -> identity.Study:
        """Empty for a function, whose clients are known only round by round."""
        return {} if callable(self._clients) else {"clients": self.digest(self._clients)}

    def digest(self, listed: list[Any]) -> str:
        return identity.of_clients(listed, self._count)

    def digest_in(self, number: int) -> str:
        return self.digest(self.in_round(number))

    def in_round(self, number: int) -> list[Any]:
        clients = self._clients
        return _as_list(clients(number), self._count) if callable(clients) else clients

    def draw(self, listed: list[Any], seed: int, number: int) -> list[Any]:
        if self._count is None:
            return listed
        # A generator for each round leaves nothing to save. Python hashes the text with SHA-512.
        positions = random.Random(f"{seed}/{number}").sample(range(len(listed)), self._count)
        return [listed[position] for position in sorted(positions)]


def _as_list(clients: Any, count: int | None) -> list[Any]:
    single = (str, bytes, Mapping, tf.data.Dataset)
    if isinstance(clients, single) or not isinstance(clients, Iterable):
        raise ArgumentError(
            "clients must be a list with an entry for each client, or a function from the round "
            f"to such a list, but gives a {type(clients).__name__}. For one client, pass [client]."
        )
    # A set's order changes from process to process, and a resumed run would draw other clients.
    listed = sorted(clients, key=str) if isinstance(clients, (set, frozenset)) else list(clients)
    if count is not None and count > len(listed):
        raise ArgumentError(
            f"clients_per_round is {count}, but there are only {len(listed)} clients."
        )
    return listed
