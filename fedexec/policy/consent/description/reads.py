"""What graphs ask of a site: columns, files and clients' state."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterable, Iterator
from typing import Any

from fedexec.data import request as examples
from fedexec.errors import ArgumentError
from fedexec.graphs import site_calls
from fedexec.graphs.safety import files
from fedexec.policy.consent.description.conditions import condition
from fedexec.policy.consent.description.tensors import Place, Tensors
from fedexec.privacy.person_graph import PRIVATE_SERVICE
from fedexec.site_stats import request as summaries

# For each service that reads columns: its kind of read, and which of its inputs is the client's ID.
_TABLES = {
    examples.DATASET_SERVICE: ("examples", 1),
    examples.METADATA_SERVICE: ("metadata", 1),
    summaries.STATISTIC_SERVICE: ("statistic", 2),
    summaries.FEATURES_SERVICE: ("features", 2),
}
_STATE = {"state.load": "state read", "state.save": "state kept"}
_FILES = {"open": "file", "match": "file names"}


def reads_of(graphs: Iterable[Tensors]) -> list[dict[str, Any]]:
    """Each has a `kind`. Where the program computes a `name` or the `columns`, they are None."""
    # By identity: hashing a long constant again for each of its users would take quadratic time.
    asked: dict[str, dict[int, tuple[bytes | None, ...]]] = collections.defaultdict(dict)
    for tensors in graphs:
        for place in tensors:
            for kind, constants in _asked_at(place, tensors):
                asked[kind][id(constants)] = constants
    found = (
        _read(kind, text)
        for kind, constants in asked.items()
        for text in set().union(*constants.values())
    )
    distinct = {json.dumps(read): read for read in found}
    return [distinct[key] for key in sorted(distinct)]


def _asked_at(place: Place, tensors: Tensors) -> Iterator[tuple[str, tuple[bytes | None, ...]]]:
    def given(kind: str, position: int) -> Iterator[tuple[str, tuple[bytes | None, ...]]]:
        constants, computed = tensors.constants(place, position)
        yield from ((kind, strings) for strings in constants)
        if computed and kind != "named client":
            yield kind, (None,)

    if place.node.op in files.READS:
        position, guard = files.READS[place.node.op]
        yield from given(_FILES[guard], position)
    if (service := site_calls.service_of(place.node)) is None or service == PRIVATE_SERVICE:
        return
    family, _, version = service.partition("/")
    if service in _TABLES:
        yield from given(_TABLES[service][0], 0)
        yield from given("named client", _TABLES[service][1])
    elif service == "sql/1":
        yield from given("file", 0)
    elif family in _STATE and version == "2":
        yield from given(_STATE[family], 0)
        yield from given("named client", 1)
    elif family in _STATE and version == "1":
        yield _STATE[family], (b"",)
    else:
        yield "unknown", (service.encode(),)


def _read(kind: str, text: bytes | None) -> dict[str, Any]:
    if not any(kind == table for table, _ in _TABLES.values()):
        name = None if text is None else text.decode(errors="backslashreplace")
        return {"kind": kind, "name": name}
    try:
        if text is not None and kind in ("examples", "metadata"):
            return {"kind": kind, **_of_examples(examples.Request.from_json(text))}
        if text is not None:
            return {"kind": kind, **_of_statistic(summaries.Request.from_json(text))}
    except ArgumentError:  # A later worker may understand it.
        pass
    return {"kind": kind, "columns": None}


def _of_examples(request: examples.Request) -> dict[str, Any]:
    return {
        "columns": sorted({column for field in request.stored_fields for column in field.columns}),
        "split": request.split,
        "holdout": request.holdout,
    }


def _of_statistic(request: summaries.Request) -> dict[str, Any]:
    # Anything but a truth could pick rows from both sides.
    holdout = request.holdout if isinstance(request.held_out, bool) else None
    return {
        "columns": sorted(request.columns),
        "split": "test" if holdout is not None and request.held_out else "train",
        "holdout": holdout,
        "where": None if request.where is None else condition(request.where, request.columns),
        "statistic": request.statistic,
        "step": request.step,
    }
