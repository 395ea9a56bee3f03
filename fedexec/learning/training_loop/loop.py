"""The training loop, for any learning process."""

from __future__ import annotations

import contextlib
import os
import secrets
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from fedexec._tff import tff
from fedexec.errors import ArgumentError, PolicyError
from fedexec.learning import options
from fedexec.learning.training_loop import best_round, identity, sampling
from fedexec.learning.training_loop.callbacks import Callback, checked_callbacks
from fedexec.learning.training_loop.checkpoint_folder import CheckpointFolder
from fedexec.learning.training_loop.checkpoint_format import Checkpoint
from fedexec.learning.training_loop.history import History
from fedexec.learning.training_loop.progress import announce, progress
from fedexec.learning.training_loop.run import Run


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
            that lacks dropped clients is passed over.
        mode: Whether the "min" or the "max" is best. "auto" tells from the name, or refuses.
        patience: Stops once `monitor` has been measured this many times without a new best.
        callbacks: Each is called as `callback(round, metrics, weights)` after every round, and may
            return `True` to stop. A resumed run repeats the round's call that stopped it.

    Raises:
        ArgumentError: If an option is wrong, or `checkpoint_dir` is in use or holds a run with
            another seed, here or in `build_fed_avg`, or another type of state.
        FedexecError: If a round fails, or a checkpoint cannot be written or none can be read.
        PolicyError: If a site refuses, as when its privacy budget is spent. The finished rounds
            are its attribute `history`.
        KeyboardInterrupt: On Ctrl-C, with the finished rounds as its attribute `history`.
    """
    if not isinstance(process, tff.learning.templates.LearningProcess):
        raise ArgumentError(
            "process must be a tff.learning.templates.LearningProcess, such as build_fed_avg "
            f"returns, but is a {type(process).__name__}."
        )
    rounds = options.whole_number(rounds, "rounds", least=0)
    evaluate_every = options.whole_number(evaluate_every, "evaluate_every")
    _check_evaluate(evaluate)
    if seed is not None:
        seed = options.whole_number(seed, "seed", least=None)
    if clients_per_round is not None:
        clients_per_round = options.whole_number(clients_per_round, "clients_per_round")
    wanted = best_round.from_options(monitor, mode, patience, evaluates=evaluate is not None)
    callbacks = checked_callbacks(callbacks)
    fixed = None if callable(clients) else sampling.as_list(clients, clients_per_round)
    draw = sampling.sampler(clients if fixed is None else fixed, clients_per_round)

    with contextlib.ExitStack() as stack:
        folder, saved, study = None, None, {}
        if checkpoint_dir is not None:
            state_type = process.next.type_signature.parameter[0].member
            folder = stack.enter_context(CheckpointFolder(checkpoint_dir, state_type))
            saved, study = folder.load(), identity.describe(process, fixed, clients_per_round)
        if saved is not None:
            _check_resumable(saved, seed, rounds)
            saved.study = identity.continued(saved.study, study)
            run = Run(process, saved, folder, callbacks)
            run.resume(wanted)
        else:
            state = process.initialize() if state is None else state
            seed = secrets.randbits(128) if seed is None else seed
            run = Run(process, Checkpoint(state, seed, [], study, best=wanted), folder, callbacks)
            run.save()

        try:
            with progress(done=run.rounds, total=rounds) as advance:
                while run.rounds < rounds and not run.reason_to_stop(patience):
                    number = run.rounds + 1
                    evaluation = None if number % evaluate_every else evaluate
                    advance(run.next_round(draw(run.latest.seed, number), evaluation))
                    if wanted is not None:
                        best_round.check_is_measured(wanted.monitor, run.latest.rows)
        except KeyboardInterrupt as interrupt:
            interrupt.history = run.history()  # type: ignore[attr-defined]
            announce(
                f"Interrupted after round {run.rounds}. The exception's `history` has the run so "
                "far: in a notebook, that is sys.last_value.history."
            )
            raise
        except PolicyError as refusal:
            refusal.history = run.history()  # type: ignore[attr-defined]
            raise
    if run.rounds < rounds:
        announce(f"Stopped after round {run.rounds}: {run.reason_to_stop(patience)}.")
    return run.history()


def _check_evaluate(evaluate: Any) -> None:
    body = "evaluation(weights, clients)"
    options.optional_function(evaluate, "evaluate", ("weights",), body)
    if isinstance(evaluate, tff.Computation):
        parameter = evaluate.type_signature.parameter
        fields = parameter if isinstance(parameter, tff.StructType) else ()
        if any(getattr(field, "placement", None) is tff.CLIENTS for field in fields):
            raise ArgumentError(
                "evaluate is given only the weights, but this one needs clients. Pass "
                f"`lambda weights: {body}`."
            )


def _check_resumable(run: Checkpoint, seed: int | None, rounds: int) -> None:
    if seed is not None and seed != run.seed:
        raise ArgumentError(
            f"checkpoint_dir holds a run with another seed than {seed}. Leave out seed to go on "
            "with that run, or choose another folder for a new one."
        )
    if len(run.rows) > rounds:
        warnings.warn(
            f"checkpoint_dir already holds {len(run.rows)} rounds, more than the {rounds} asked "
            "for. All of them are returned.",
            stacklevel=3,
        )
