"""Tells one study from another, so that a checkpoint is not taken for the wrong one's."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import Message

from fedexec._tff import computation_pb2, tff
from fedexec.coordinator import late_constants
from fedexec.errors import ArgumentError
from fedexec.policy.fingerprints import digest, graph_digest

Study = dict[str, Any]

_ANOTHER_FOLDER = "For a new study, choose another checkpoint_dir."
_CHANGES = {
    "next": "whose rounds were computed otherwise: a setting such as the learning rate has "
    "changed, or the model, the data or a library's version. It goes on with the new ones.",
    "initialize": "that began with other weights, or other settings of the server's optimizer or "
    "the aggregator. Those are part of its saved state, so the new ones are not used.",
    "clients": "that had other clients, or another clients_per_round. It goes on with the new.",
}


class SeededProcess(tff.learning.templates.LearningProcess):
    """A process that remembers the `seed` that it was built with."""

    def __init__(self, seed: int, *computations: tff.Computation) -> None:
        super().__init__(*computations)
        self._seed = seed


def describe(process: Any, clients: list[Any] | None, per_round: int | None) -> Study:
    """Leaves out what cannot be told, such as the clients if they are datasets or a function."""
    study: Study = {"initialize": digest_of(process.initialize), "next": digest_of(process.next)}
    if isinstance(process, SeededProcess):
        study["seed"] = process._seed
    if clients is not None and all(isinstance(client, (str, int)) for client in clients):
        study["clients"] = digest(sorted(map(str, clients)), per_round)
    return study


def continued(saved: Study, given: Study) -> Study:
    """Refuses another study, warns of changes to this one, and returns it as it goes on."""
    changed = {key for key in saved.keys() & given.keys() if saved[key] != given[key]}
    if "seed" in changed:
        raise ArgumentError(
            f"checkpoint_dir holds another study, which was built with seed={saved['seed']} "
            f"and not {given['seed']}. Build it as before to go on with it. {_ANOTHER_FOLDER}"
        )
    for key in sorted(changed & _CHANGES.keys()):
        warnings.warn(f"checkpoint_dir holds a run {_CHANGES[key]} {_ANOTHER_FOLDER}", stacklevel=3)
    return {**saved, **given, "initialize": saved.get("initialize", given["initialize"])}


def digest_of(computation: tff.Computation) -> str:
    """The same in every process that builds the same computation."""
    computation = late_constants.filled(computation)
    return digest(list(_parts(tff.framework.ConcreteComputation.get_proto(computation))))


def _parts(message: Any) -> Iterator[Any]:
    if isinstance(message, computation_pb2.TensorFlow):
        yield graph_digest(message.graph_def.value)
    elif isinstance(message, computation_pb2.Literal):
        yield message.SerializeToString(deterministic=True)
    else:
        for field, value in message.ListFields():
            if field.message_type is not None and field.name != "type":
                for child in [value] if isinstance(value, Message) else value:
                    yield from _parts(child)
