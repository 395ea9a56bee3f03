"""The training loop, for any learning process."""

from __future__ import annotations

import contextlib
import os
import random
import secrets
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Callable

from fedexec._tff import tf, tff
from fedexec.errors import ArgumentError
from fedexec.learning import options
from fedexec.learning.checkpoint_folder import CheckpointFolder
from fedexec.learning.checkpoint_format import Checkpoint
from fedexec.learning.history import History
from fedexec.learning.metric_rows import make_row
from fedexec.learning.progress import progress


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

    Raises:
        ArgumentError: If an option is wrong, or `checkpoint_dir` is in use or holds a run with
            another seed or type of state.
        FedexecError: If a round fails, or a checkpoint cannot be written or none can be read.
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
    draw = _sampler(clients, clients_per_round)

    with contextlib.ExitStack() as stack:
        folder = run = None
        if checkpoint_dir is not None:
            state_type = process.next.type_signature.parameter[0].member
            folder = stack.enter_context(CheckpointFolder(checkpoint_dir, state_type))
            run = folder.load()
        if run is not None:
            _check_resumable(run, seed, rounds)
        else:
            run = Checkpoint(
                state=process.initialize() if state is None else state,
                seed=secrets.randbits(128) if seed is None else seed,
                rows=[],
            )
            if folder is not None:
                folder.save(run)

        advance = stack.enter_context(progress(done=len(run.rows), total=rounds))
        for number in range(len(run.rows) + 1, rounds + 1):
            run.state, metrics = process.next(run.state, draw(run.seed, number))
            evaluation = None
            if evaluate is not None and number % evaluate_every == 0:
                evaluation = evaluate(process.get_model_weights(run.state))
            run.rows.append(make_row(number, metrics, evaluation))
            if folder is not None:
                folder.save(run)
            advance(run.rows[-1])
    return History(run.state, process.get_model_weights(run.state), run.rows)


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


def _sampler(clients: Any, count: int | None) -> Callable[[int, int], list[Any]]:
    """Returns a function from the seed and the round to that round's clients."""
    if count is not None:
        count = options.whole_number(count, "clients_per_round")
    if callable(clients):
        options.optional_function(clients, "clients", ("round_number",), "federation.client_ids")
    fixed = None if callable(clients) else _as_list(clients, count)
    if fixed == []:
        raise ArgumentError("clients is empty. Check that the workers have found their data.")

    def draw(seed: int, number: int) -> list[Any]:
        candidates = _as_list(clients(number), count) if fixed is None else fixed
        if count is None:
            return candidates
        # A generator for each round leaves nothing to save. Python hashes the text with SHA-512.
        positions = random.Random(f"{seed}/{number}").sample(range(len(candidates)), count)
        return [candidates[position] for position in sorted(positions)]

    return draw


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
