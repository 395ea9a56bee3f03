"""Tells one study from another, so that a checkpoint is not taken for the wrong one's.

A study is a mapping of digests. Another program is refused. Another setting, or other clients,
hold from the next round on, so they are refused only if there is no such round.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np
from google.protobuf.message import Message

from fedexec._tensorflow import GraphDef
from fedexec._tff import Struct, computation_pb2, tf, tff
from fedexec._version import __version__
from fedexec.coordinator import late_constants
from fedexec.errors import ArgumentError
from fedexec.graphs.nodes import all_nodes
from fedexec.language import datasets
from fedexec.learning.loop.history import Row
from fedexec.policy.fingerprints import digest, graph_digest
from fedexec.site_stats.request import FEATURES_SERVICE

Study = dict[str, Any]

CHANGES = {
    "settings": "another batch_size, number of epochs or learning rate",
    "clients": "other clients, other metadata or another clients_per_round",
    "start": "another state to begin from",
    # Before format 4, one digest stood for the program and its settings.
    "next": "another setting or program",
}
_WAY_OUT = "For a new study, choose another checkpoint_dir. This error's `history` has the old run."
_HANDLES = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)
# Programs that draw, or read a cohort's features, had other graphs before format 4.
_RETRACED = re.compile(f"StatelessRandom|{FEATURES_SERVICE}".encode())
_TRIES_TO_SEE_CHANCE = 20


class SeededProcess(tff.learning.templates.LearningProcess):
    """A process that remembers the `seed` that it was built with."""

    def __init__(self, seed: int, *computations: tff.Computation) -> None:
        super().__init__(*computations)
        self._seed = seed


def describe(process: Any) -> Study:
    parts = _parts_of(process.next)
    serialized = tff.framework.ConcreteComputation.get_proto(process.next).SerializeToString()
    study = {
        "initialize": digest_of(process.initialize),
        "program": digest([part for part in parts if not isinstance(part, bytes)]),
        "settings": digest([part for part in parts if isinstance(part, bytes)]),
        "next": None if _RETRACED.search(serialized) else digest(_without_structure(parts)),
        "libraries": [__version__, tf.__version__, importlib.metadata.version("keras")],
    }
    return {**study, "seed": process._seed} if isinstance(process, SeededProcess) else study


def of_state(state: Any) -> str:
    """Only by its weights, if it names them: the rest may hold a number that is drawn for a run."""
    return digest(_content(getattr(state, "global_model_weights", state)))


def of_clients(clients: list[Any], per_round: int | None) -> str:
    return digest(sorted(str(_content(client)) for client in clients), per_round)


def changes(saved: Study, given: Study) -> list[str]:
    """Refuses another study, and returns the keys of `CHANGES` in which this one has changed."""
    changed = {key for key in saved.keys() & given.keys() if saved[key] != given[key]}
    if "seed" in changed:
        raise refusal(f"another study, built with seed={saved['seed']} and not {given['seed']}")
    if "program" in saved:
        changed.discard("next")
    # Other libraries make other graphs of the same program. Older formats do not name theirs.
    graphs = {"initialize", "program", "next"}
    seems_upgraded = "initialize" in changed or given["next"] is None
    if "libraries" in changed or ("libraries" not in saved and seems_upgraded):
        if changed & graphs:
            warnings.warn(
                "checkpoint_dir holds a run from other versions of fedexec, TensorFlow or Keras, "
                "whose program cannot be compared with this one. It is taken to be the same.",
                stacklevel=3,
            )
        changed -= graphs
    if "program" in changed:
        raise refusal(
            "another program: the model, the data, the loss, the metrics, preprocess, privacy or "
            "another option has changed"
        )
    if "initialize" in changed:
        raise refusal(
            "a run that began with other weights, or other settings of the server's optimizer or "
            "the aggregator. Those are part of its saved state, and the new ones would be ignored. "
            "If that is what you want, pass the old run's state as state="
        )
    return [key for key in CHANGES if key in changed]


def check_privacy(process: Any, rows: list[Row]) -> None:
    """The metrics show this also where the digests cannot be compared."""
    if not isinstance(process, SeededProcess) or not rows or "loss" not in rows[-1]:
        return
    metrics = process.next.type_signature.result.metrics.member
    if (was := "num_people" in rows[-1]) != ("num_people" in tff.structure.name_list(metrics)):
        raise refusal(f"another program, which trained with{'' if was else 'out'} privacy")


def gives_others(saved: Study, listed: Callable[[], str]) -> bool:
    """Whether a function gives other clients than it did, and not because it draws by chance."""
    with contextlib.suppress(Exception):  # It may have run out of rounds.
        if saved["clients"] != (first := listed()):
            return all(listed() == first for _ in range(_TRIES_TO_SEE_CHANCE))
    return False


def refusal(what: str) -> ArgumentError:
    return ArgumentError(f"checkpoint_dir holds {what}. {_WAY_OUT}")


def digest_of(computation: tff.Computation) -> str:
    """The same in every process that builds the same computation."""
    return digest(_without_structure(_parts_of(computation)))


def _without_structure(parts: list[Any]) -> list[Any]:
    return [part for part in parts if not isinstance(part, tuple)]


def _parts_of(computation: tff.Computation) -> list[Any]:
    """Text for each graph, bytes for each literal, and tuples for how they are put together."""
    computation = late_constants.filled(computation)
    return list(_parts(tff.framework.ConcreteComputation.get_proto(computation)))


def _parts(message: Any) -> Iterator[Any]:
    if isinstance(message, computation_pb2.TensorFlow):
        yield graph_digest(message.graph_def.value)
    elif isinstance(message, computation_pb2.Literal):
        yield message.SerializeToString(deterministic=True)
    else:
        for field, value in message.ListFields():
            if field.name in ("uri", "index"):
                yield field.name, value
            elif field.message_type is not None and field.name != "type":
                for child in [value] if isinstance(value, Message) else value:
                    yield from _parts(child)


def _content(value: Any) -> Any:
    """What a value holds, as plain values that print alike in every process."""
    if isinstance(value, (np.ndarray, np.generic, tf.Tensor)):
        array = np.asarray(value)
        if array.ndim and array.dtype != object:
            return array.shape, hashlib.sha256(array.tobytes()).hexdigest()
        value = array.tolist()
    if isinstance(value, tf.data.Dataset):
        # Its examples are the constants. The rest has names that differ from process to process.
        nodes = all_nodes(GraphDef.FromString(datasets.serialize(value).graph))
        tensors = [node.attr["value"].tensor for node in nodes if node.op == "Const"]
        plain = [each.SerializeToString() for each in tensors if each.dtype not in _HANDLES]
        return sorted(hashlib.sha256(each).hexdigest() for each in plain)
    if attrs.has(type(value)):
        value = attrs.asdict(value, recurse=False)
    elif dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return sorted((str(key), _content(part)) for key, part in value.items())
    if isinstance(value, (list, tuple, Struct)):
        return [_content(part) for part in value]
    return value if isinstance(value, (str, bytes, int, float)) else type(value).__name__
