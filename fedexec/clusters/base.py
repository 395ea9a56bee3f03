"""What the two kinds of cluster have in common."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import fedexec
from fedexec.display import release_outputs

_LONGEST_SOCKET_PATH = 107


class Cluster:
    workers: Sequence[Any]
    _finalizer: weakref.finalize

    def close(self) -> None:
        """Ends the workers and all that was started for them, and removes their files."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.workers}>"

    @contextlib.contextmanager
    def _starting(self) -> Iterator[contextlib.ExitStack]:
        """For the block that starts `workers`. It ends once they are listening.

        What it puts on the stack is undone by `close`, and must not refer to the cluster.
        """
        release_outputs(type(self))
        ending = contextlib.ExitStack()
        self._finalizer = weakref.finalize(self, _end, ending, os.getpid())
        try:
            yield ending
            for worker in self.workers:
                worker._wait_until_ready()
        except BaseException:
            self.close()
            raise

    def _relay_output(self) -> None:
        """Prints what the workers have printed so far, unless that is done as it arrives."""


def _end(ending: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # Or a forked child is exiting.
        ending.close()


def folder_for_sockets(depth: int) -> Path:
    """A new private folder, for sockets whose paths go `depth` bytes further."""
    room = _LONGEST_SOCKET_PATH - depth - len("/fedexec-12345678")
    # Only plain characters, since gRPC reads the path as a URI.
    fits = re.fullmatch(rf"[\w./-]{{1,{room}}}", tempfile.gettempdir(), re.ASCII)
    return Path(tempfile.mkdtemp(prefix="fedexec-", dir=None if fits else "/tmp"))


def command_for(module: str) -> list[str]:
    """Runs a module's `main`. With `-m`, files in the working folder would shadow its imports."""
    program = f"import sys; del sys.path[0]; sys.path.append(sys.argv[1]); import {module} as m"
    return [
        sys.executable,
        "-u",
        "-c",
        f"{program}; m.main()",
        str(Path(fedexec.__file__).parents[1]),
    ]


def start_program(
    module: str, log_path: Path, *arguments: str, cwd: str | None = None, pass_fds: Collection = ()
) -> subprocess.Popen:
    """Runs a module's `main` in a new process, which prints to a log."""
    with log_path.open("ab") as log:
        return subprocess.Popen(
            [*command_for(module), *arguments],
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=pass_fds,
            env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3"},
            start_new_session=True,  # Ctrl-C is for the call, not for the workers.
        )
