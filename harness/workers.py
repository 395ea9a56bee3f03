"""`fedexec worker` as a process that can be killed, frozen, restarted and looked into."""

import collections
import gc
import importlib
import re
import signal

from harness.processes import wait_for


class Worker:
    """Listens on a free port of loopback, and on the same one after a restart.

    Unless it is `closed` it is unrestricted, and each row is a person if nothing else is said.
    `constants` changes what no flag does, as in {"fedexec.worker.calls.STOP_SECONDS": 1}.
    """

    def __init__(self, launcher, folder, name, *flags, constants=None, closed=False):
        self.name, self.port = name, 0
        if not closed:
            unsaid = "--data" in flags and not {"--person", "--dictionary"} & set(flags)
            flags = ["--unrestricted", *["--person", "row"] * unsaid, *flags]
        self._launcher, self._folder, self._starts = launcher, folder, 0
        self._flags, self._constants = ["--name", name, *map(str, flags)], constants or {}
        self.start()

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def start(self):
        self._starts += 1
        self.process = self._launcher.start(
            "harness.workers:serve",
            ["worker", "--port", str(self.port), *self._flags],
            self._constants,
            log=self._folder / f"{self.name}-{self._starts}.log",
        )
        self.process.wait_for_output("listening on ")
        listening = wait_for(
            lambda: re.search(r"listening on \S+:(\d+)\n", self.process.output), "the port"
        )
        self.port = int(listening[1])

    def restart(self):
        self.process.kill()
        self.start()

    def census(self):
        """How many streams, executors and running calls the worker has in its memory."""
        asked = self.process.output.count("end of census")
        self.process.signal(signal.SIGUSR1)
        self.process.wait_for_output("end of census", asked + 1)
        counts = re.findall(r"census (\d+) (\d+) (\d+)", self.process.output)[-1]
        return dict(zip(("streams", "executors", "calls"), map(int, counts)))

    def wait_until(self, **expected):
        wait_for(lambda: expected.items() <= self.census().items(), f"{self.name}: {expected}")


def serve(argv, constants):
    """What runs in the worker's process."""
    from fedexec.cli.main import main

    for path, value in constants.items():
        module, _, name = path.rpartition(".")
        assert hasattr(importlib.import_module(module), name)
        setattr(importlib.import_module(module), name, value)
    signal.signal(signal.SIGUSR1, _print_census)
    return main(argv)


def _print_census(*_):
    from fedexec.transport.streaming.framing import Link
    from fedexec.worker.calls import _Call
    from fedexec.worker.session import Session

    gc.collect()
    alive = collections.Counter(map(type, gc.get_objects()))
    print(f"census {alive[Link]} {alive[Session]} {alive[_Call]} end of census", flush=True)
