"""Describes a study as a mapping of digests, which are the same in every process."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import inspect
import re
from collections.abc import Iterator, Mapping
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
from fedexec.language import datasets, read_only
from fedexec.language.bound import Bound
from fedexec.learning.keras.models import ModelFn
from fedexec.learning.keras.randomness import REDRAWN
from fedexec.learning.result_warnings import Watched
from fedexec.policy.fingerprints import digest, graph_digest
from fedexec.site_stats.request import FEATURES_SERVICE

Study = dict[str, Any]

_HANDLES = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)
# Programs that use tf.random, or read a cohort's features, had other graphs before format 4.
_RETRACED = re.compile(f"{REDRAWN}|{FEATURES_SERVICE}".encode())


class SeededProcess(tff.learning.templates.LearningProcess):
    """A process that remembers what it was built from.

    `server` gives the part of the initial state that is the optimizer's and the aggregator's.
    """

    def __init__(
        self, *computations: tff.Computation, seed: int, model_fn: ModelFn, server: tff.Computation
    ) -> None:
        super().__init__(*computations)
        self._seed, self._model_fn, self._server = seed, model_fn, server

    @property
    def set_hparams(self) -> tff.Computation:
        return Watched(super().set_hparams, prepare=_refuse_hparams)


def _refuse_hparams(arguments: dict[str, Any]) -> None:
    if isinstance(given := arguments["hparams"], Mapping) and given:
        raise ArgumentError(
            f"set_hparams cannot set {list(given)}, since this process's state holds no settings. "
            "Build the process again with the new value and go on from the same state, or give "
            "clients a learning_rate in their metadata."
        )


def describe(process: Any) -> Study:
    parts = _parts_of(process.next)
    serialized = tff.framework.ConcreteComputation.get_proto(process.next).SerializeToString()
    study: Study = {
        **_of_initialize(process.initialize),
        "program": digest([part for part in parts if not isinstance(part, bytes)]),
        "settings": digest([part for part in parts if isinstance(part, bytes)]),
        # Before format 4, this one stood for the program and its settings.
        "next": None if _RETRACED.search(serialized) else digest(_without_structure(parts)),
        "libraries": [__version__, tf.__version__, importlib.metadata.version("keras")],
    }
    if isinstance(process, SeededProcess):
        study.update(seed=process._seed, server=digest_of(process._server))
    return study


def _of_initialize(initialize: tff.Computation) -> Study:
    if isinstance(initialize, Bound):
        return {
            "first_state": digest(digest_of(initialize.function), of_state(initialize.argument))
        }
    return {"initialize": digest_of(initialize)}


def comparable(study: Study, saved: Study, process: Any) -> Study:
    """An earlier run knows the initial weights by a graph that holds them."""
    if "initialize" in saved and isinstance(process.initialize, Bound):
        return {**study, "initialize": digest_of(process.initialize.whole())}
    if "first_state" in saved and "first_state" not in study:
        return {**study, "first_state": study["initialize"]}
    return study


def of_evaluate(evaluate: Any, process: Any) -> Study:
    """By the computations and the lists of IDs that it names. Its own code may be edited."""
    found, pending, seen = [], [evaluate], {id(process): process}
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, tff.framework.ConcreteComputation):
            found.append(digest_of(value))
        elif isinstance(value, tff.templates.IterativeProcess):
            pending.append(value.next)
        elif isinstance(value, functools.partial):
            pending += [value.func, *value.args, *value.keywords.values()]
        elif inspect.isfunction(value):
            with contextlib.suppress(ValueError):  # One of its variables is not assigned yet.
                named = inspect.getclosurevars(value)
                pending += [*named.nonlocals.values(), *(value.__defaults__ or ())]
                # A library's functions are not followed into the rest of that library.
                if value.__module__ == getattr(evaluate, "func", evaluate).__module__:
                    pending += named.globals.values()
        elif isinstance(value, list) and value and all(isinstance(each, str) for each in value):
            found.append(of_clients(value, None))
    return {"evaluate": digest(sorted(found))} if found else {}


def of_state(state: Any) -> str:
    """Only by its weights, if it names them: the rest may hold a number that is drawn for a run."""
    return digest(_content(getattr(state, "global_model_weights", state)))


def of_clients(clients: list[Any], per_round: int | None) -> str:
    return digest(sorted(str(_content(client)) for client in clients), per_round)


def scheduled(study: Study, number: int, clients: str) -> Study:
    """Notes the digest of a function's clients for a round, and of all since this call's first."""
    first, earlier = study.get("schedule", (number, ""))
    return {**study, "clients": clients, "schedule": [first, digest(earlier, clients)]}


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
            return array.shape, read_only.digest(array).hex()
        value = array.tolist()
    if isinstance(value, bytes):  # An ID comes back from a computation as bytes.
        return value.decode(errors="backslashreplace")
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
    return value if isinstance(value, (str, int, float)) else type(value).__name__
