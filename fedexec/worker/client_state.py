"""The layers that clients keep for themselves, under a worker's `--state-dir`.

A file holds one client's layers after one round of one run, so running a round again replaces
its result instead of building on it:

    RUN/SHA-256 OF THE CLIENT'S ID/ROUND.npz
"""

from __future__ import annotations

import fcntl
import hashlib
import io
import os
import re
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.lib.format import read_array

from fedexec import durable
from fedexec._tff import tf
from fedexec.errors import ArgumentError, DataError
from fedexec.graphs.site_calls import SiteServices

_FORMAT = 1
_FILE_NAME = re.compile(r"([0-9]+)\.npz")


class ClientState:
    """Serves the site calls of `local_layers`. Safe to use from several threads.

    Raises:
        ArgumentError: If the folder cannot be made or written to.
    """

    def __init__(self, directory: str) -> None:
        self._directory = Path(directory).absolute()
        try:
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._directory).close()
        except OSError as error:
            raise ArgumentError(
                f"--state-dir must be a folder that the worker can write to, but {directory} is "
                f"not: {error.strerror}."
            ) from error
        self.services: SiteServices = {"state.load/1": self._load, "state.save/1": self._save}

    def _load(self, *inputs: tf.Tensor) -> list[tf.Tensor]:
        """Returns the client's latest layers up to the round, or else the ones given."""
        request = _Request(self._directory, inputs)
        rounds = [number for number in request.saved_rounds() if number <= request.round]
        if not rounds:
            return list(request.layers)
        stored = request.read(max(rounds))
        if _layout(stored) != _layout(request.arrays()):
            raise DataError(
                "The personal layers that this run saved are not the ones asked for. Use the "
                "model_fn and local_layers that it was trained with.",
                client_id=request.client_id,
            )
        return [tf.constant(stored[name]) for name in request.names]

    def _save(self, *inputs: tf.Tensor) -> list[tf.Tensor]:
        request = _Request(self._directory, inputs)
        try:
            request.folder.mkdir(parents=True, exist_ok=True)
            with open(request.folder / ".lock", "wb") as lock:
                # A client that was drawn twice in a round takes turns, also across replicas.
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not request.is_saved():
                    request.write()
        except OSError as error:
            raise DataError(
                f"Personal layers cannot be saved under --state-dir: {error.strerror}.",
                client_id=request.client_id,
            ) from error
        return [tf.constant(True)]


class _Request:
    """A run, a client, a round, the layers' positions in the model, and their tensors."""

    def __init__(self, directory: Path, inputs: Sequence[tf.Tensor]) -> None:
        head, self.layers = inputs[:4], inputs[4:]
        expected = [(tf.int64, []), (tf.string, []), (tf.int64, []), (tf.int32, [len(self.layers)])]
        numeric = all(t.dtype.is_numeric or t.dtype.is_bool for t in self.layers)
        if [(t.dtype, list(t.shape)) for t in head] != expected or not numeric:
            raise ArgumentError("The request for personal layers is malformed.")
        run, client_id, round_number, positions = (tensor.numpy() for tensor in head)
        if run < 0 or round_number < 0:
            raise ArgumentError("The run and the round of personal layers cannot be negative.")
        self.round = int(round_number)
        self.client_id = client_id.decode(errors="replace")
        self.names = [f"weight_{position}" for position in positions]
        # Hashed, so that no ID can act as a path.
        self.folder = directory / str(run) / hashlib.sha256(client_id).hexdigest()

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(layer) for name, layer in zip(self.names, self.layers)}

    def path(self, round_number: int) -> Path:
        return self.folder / f"{round_number}.npz"

    def saved_rounds(self) -> list[int]:
        try:
            names = os.listdir(self.folder)
        except FileNotFoundError:
            return []
        return [int(match[1]) for match in map(_FILE_NAME.fullmatch, names) if match]

    def read(self, round_number: int) -> dict[str, np.ndarray]:
        path = self.path(round_number)
        name = Path(*path.parts[-3:])
        try:
            with zipfile.ZipFile(path) as archive:
                # np.load can stop short of an entry's end, where its checksum is compared.
                stored = {
                    entry.removesuffix(".npy"): read_array(io.BytesIO(archive.read(entry)))
                    for entry in archive.namelist()
                }
            version = int(stored.pop("format"))
        except durable.ZIP_DAMAGE as error:
            raise DataError(
                f"The personal layers in {name}, under --state-dir, are damaged. Restore that "
                "file, or delete it to go on from the client's previous round.",
                client_id=self.client_id,
                _detail=str(error),
            ) from error
        if version != _FORMAT:
            raise DataError(
                f"The personal layers in {name}, under --state-dir, have format {version}, and "
                f"this worker reads format {_FORMAT}. Upgrade fedexec at the site.",
                client_id=self.client_id,
            )
        return stored

    def is_saved(self) -> bool:
        """Whether this very result is there already, as when a round is run again."""
        try:
            stored = self.read(self.round)
        except DataError:
            return False
        arrays = self.arrays()
        return stored.keys() == arrays.keys() and all(
            np.array_equal(stored[name], array) for name, array in arrays.items()
        )

    def write(self) -> None:
        with durable.replacing(self.path(self.round)) as file:
            np.savez(file, format=_FORMAT, **self.arrays())
            file.flush()
            # Later rounds grew from other layers: the run has gone back and turned off.
            for number in self.saved_rounds():
                if number > self.round:
                    self.path(number).unlink()


def _layout(arrays: dict[str, np.ndarray]) -> dict[str, object]:
    return {name: (array.dtype, array.shape) for name, array in arrays.items()}
