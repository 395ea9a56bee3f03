"""A folder of checkpoints that survives a kill at any instant."""

from __future__ import annotations

import fcntl
import os
import re
import warnings
from pathlib import Path

from fedexec import durable
from fedexec._tff import tff
from fedexec.errors import ArgumentError, FedexecError
from fedexec.learning import checkpoint_format
from fedexec.learning.checkpoint_format import Checkpoint, DamagedCheckpointError

_KEPT = 3
_FILE_NAME = re.compile(r"round-([0-9]+)\.checkpoint")


class CheckpointFolder:
    """A context manager that holds the folder's lock. Other files there are left alone."""

    def __init__(self, directory: str | os.PathLike[str], state_type: tff.Type) -> None:
        if not isinstance(directory, (str, os.PathLike)) or not os.fspath(directory):
            raise ArgumentError(f"checkpoint_dir must be a folder's path, but is {directory!r}.")
        self._directory = Path(directory).expanduser().absolute()
        self._state_type = state_type

    def __enter__(self) -> CheckpointFolder:
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self._directory / ".lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise ArgumentError(
                f"checkpoint_dir must be a folder that you can write to, but {self._directory} is "
                f"not: {error.strerror}."
            ) from error
        try:
            # The kernel releases this lock however the process ends.
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(self._lock)
            busy = isinstance(error, BlockingIOError)
            raise ArgumentError(
                f"checkpoint_dir {self._directory} cannot be locked: "
                f"{'another run is using it' if busy else error.strerror}. Choose another folder."
            ) from error
        return self

    def __exit__(self, *exception: object) -> None:
        # Closing alone would leave the lock with any child that was forked meanwhile.
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        os.close(self._lock)

    def load(self) -> Checkpoint | None:
        """Returns the latest sound checkpoint, and warns of damaged ones that it passes over."""
        damaged: dict[Path, DamagedCheckpointError] = {}
        for path in self._newest_first():
            try:
                checkpoint = checkpoint_format.read(path, self._state_type)
            except DamagedCheckpointError as error:
                damaged[path] = error
                continue
            for bad, reason in damaged.items():
                warnings.warn(f"{reason} Going on from round {len(checkpoint.rows)}.", stacklevel=3)
                # Under its own name it would count among the few that are kept.
                bad.replace(bad.with_suffix(".damaged"))
            return checkpoint
        if damaged:
            raise FedexecError(
                f"{' '.join(map(str, damaged.values()))} There is no earlier one. Restore a copy, "
                "or choose another checkpoint_dir to start again."
            )
        return None

    def save(self, checkpoint: Checkpoint) -> None:
        number = len(checkpoint.rows)
        try:
            # The file is private, because differential privacy needs the seed to stay a secret.
            with durable.replacing(self._directory / f"round-{number:06}.checkpoint") as file:
                checkpoint_format.write(file, checkpoint, self._state_type)
            for path in self._newest_first()[_KEPT:]:
                path.unlink()
        except OSError as error:
            raise FedexecError(
                f"Round {number} cannot be saved in {self._directory}: {error.strerror}. Earlier "
                "checkpoints are intact. Mend that, and call train again to go on from them."
            ) from error

    def _newest_first(self) -> list[Path]:
        matches = map(_FILE_NAME.fullmatch, os.listdir(self._directory))
        numbered = sorted(((int(match[1]), match[0]) for match in matches if match), reverse=True)
        return [self._directory / name for _, name in numbered]
