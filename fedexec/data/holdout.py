"""Whose each row is, and on which side of a holdout it falls.

A person is a uint64. Studies rely on their holdouts staying as they are, so none of the hashes here
may change.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator

import numpy as np

from fedexec.data.batches import Batch
from fedexec.data.convert import levels
from fedexec.data.convert.spelling import read_ids
from fedexec.data.data_options import CLIENT, ROW
from fedexec.data.faults import Fault
from fedexec.data.request import Request

_STEP = np.uint64(0x9E3779B97F4A7C15)
_GROUPED = re.compile(r"\d{1,3}([.,'\u2019\s]\d{3})+")


def is_held_out(people: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Each person's side depends on nobody else, and on no client."""
    return _draws(_key(f"{seed}"), np.asarray(people, np.uint64)) < fraction


def rows_held_out(people: np.ndarray, client_id: str, fraction: float, seed: int) -> np.ndarray:
    """From the person of each of a client's rows: what `Holdout` decides without `holdout_by`."""
    places = np.arange(len(people), dtype=np.uint64)
    if np.array_equal(people[:1], _row_people(client_id, places[:1])):
        return _places_held_out(places, client_id, fraction, seed)
    return is_held_out(people, fraction, seed)


def _places_held_out(places: np.ndarray, client_id: str, fraction: float, seed: int) -> np.ndarray:
    return _draws(_key(f"{seed}/{client_id}"), places) < fraction


def _row_people(client_id: str, places: np.ndarray) -> np.ndarray:
    return _mixed(_key(f"rows/{client_id}"), places)


def people_named(batch: Batch, person: str | None, client_id: str) -> np.ndarray | None:
    """The person of each row, by the site's `person`. None where each row is its own."""
    if person is None or person == ROW:
        return None
    if person == CLIENT:
        return np.full(len(batch.rows), _key(f"client/{client_id}"))
    people, missing = _hashes(batch, person, "person")
    batch.refuse(missing, "the person's ID is missing. Fill it in, or remove the row.", person)
    return people


def with_places(batches: Iterable[Batch]) -> Iterator[tuple[Batch, np.ndarray]]:
    """Each of a client's batches, and the number of rows before each of its rows."""
    before = 0
    for batch in batches:
        yield batch, np.arange(before, before + len(batch.rows), dtype=np.uint64)
        before += len(batch.rows)


def people_of(batch: Batch, client_id: str, places: np.ndarray) -> np.ndarray:
    """Where no column names them, each row is a person."""
    return _row_people(client_id, places) if batch.people is None else batch.people


class Holdout:
    """Picks the rows on a request's side, from the batches of one client in turn."""

    def __init__(self, request: Request, client_id: str) -> None:
        self._request, self._client_id = request, client_id
        self._sides: tuple[list[np.ndarray], list[np.ndarray]] = ([], [])

    def keeps(self, batch: Batch, places: np.ndarray) -> np.ndarray:
        request, known = self._request, np.ones(len(batch.rows), bool)
        if request.holdout is None:
            return known
        if request.holdout_by is not None:
            groups, missing = _hashes(batch, request.holdout_by, "group")
            if request.missing != "drop":
                reason = 'holdout_by needs a value here. Fill it in, or pass missing="drop".'
                batch.refuse(missing, reason, request.holdout_by)
            held, known = is_held_out(groups, request.holdout, request.seed), ~missing
            if batch.people is not None:
                self._sides[0].append(batch.people[known & held])
                self._sides[1].append(batch.people[known & ~held])
        elif batch.people is not None:
            held = is_held_out(batch.people, request.holdout, request.seed)
        else:
            held = _places_held_out(places, self._client_id, request.holdout, request.seed)
        return known & (held == (request.split == "test"))

    def finish(self) -> None:
        held, others = self._sides
        if held and np.isin(np.concatenate(held), np.concatenate(others)).any():
            raise Fault(
                "holdout_by puts some people on both sides. Leave it out, and the site "
                "keeps each person on one.",
                column=self._request.holdout_by,
            )


def _hashes(batch: Batch, column: str, owner: str) -> tuple[np.ndarray, np.ndarray]:
    """A hash of each cell, and a mask of the missing ones."""
    keys, rows = levels.distinct(read_ids(batch.single_values(column), column, owner))
    digests = b"".join(hashlib.sha256(_plain_id(key).encode()).digest()[:8] for key in keys)
    missing = np.array(list(map(levels.is_marker, keys)), bool)
    return np.frombuffer(digests, "<u8")[rows], missing[rows]


def _plain_id(key: str) -> str:
    """Saving a file again may group an ID's digits or drop its zeros, and must move nobody."""
    if not key.isdecimal() and _GROUPED.fullmatch(key):
        key = re.sub(r"\D", "", key)
    return (key.lstrip("0") or "0") if key.isdecimal() else key


def _key(text: str) -> np.uint64:
    return np.frombuffer(hashlib.sha256(text.encode()).digest(), "<u8")[0]


def _draws(key: np.uint64, numbers: np.ndarray) -> np.ndarray:
    """A number in [0, 1) for each."""
    return (_mixed(key, numbers) >> 11) / 2.0**53


def _mixed(key: np.uint64, numbers: np.ndarray) -> np.ndarray:
    """The hashes at these places of the key's sequence."""
    return mixed(key + (numbers - np.uint64(1)) * _STEP)


def mixed(bits: np.ndarray) -> np.ndarray:
    """SplitMix64, which no NumPy release can change. Stored sketches rest on it too."""
    bits = bits + _STEP
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
