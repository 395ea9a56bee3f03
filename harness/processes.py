"""Starts real processes quickly, by forking one that has already imported TensorFlow."""

import contextlib
import fcntl
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

# How long any one thing may take on a machine that is very busy.
PATIENCE = 120
ROOT = Path(__file__).parents[1]
_PRELOADED = (
    "fedexec.worker.tff_service",
    "fedexec.worker.streaming_service",
    "fedexec.clusters.forking",
    "fedexec.clusters.child",
    "fedexec.cli.main",
    "harness.workers",
)


def wait_for(condition, what):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited in vain for {what}."
        time.sleep(0.01)
    return value


class Launcher:
    """Its processes end with it, and it ends with this process. It starts when first asked."""

    def __init__(self):
        self._variables = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3"}
        self._requests, self._theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._parent, self._starting = None, threading.Lock()

    def start(self, function, *arguments, log):
        """Calls `function`, given as MODULE:NAME, in a new process that prints to `log`."""
        log.touch()
        return Process(self, self.ask("start", function, arguments, str(log)), log)

    def start_program(self, module, log, *arguments, cwd=None, pass_fds=()):
        """Does what `fedexec.clusters.base.start_program` does, less the imports."""
        log.touch()
        theirs, ours = os.pipe()
        argv = ["-c", str(ROOT), *arguments]
        surroundings = [module, argv, cwd or os.getcwd(), dict(os.environ)]
        try:
            request = ("start", f"{__name__}:_run_program", surroundings, str(log))
            pid = self.ask(*request, [0, *pass_fds], descriptors=[theirs, *pass_fds])
        finally:
            os.close(theirs)
        return Program(self, pid, log, open(ours, "wb"))

    def ask(self, *request, descriptors=()):
        if self._parent is None:
            self._start_parent()
        # A socket for each answer, and no lock: a cluster's finalizer may ask in the middle.
        ours, theirs = socket.socketpair()
        with ours, ours.makefile() as answer:
            with theirs:
                message = json.dumps(request).encode()
                socket.send_fds(self._requests, [message], [theirs.fileno(), *descriptors])
            return json.loads(answer.readline())

    def _start_parent(self):
        with self._starting, self._theirs:
            command = [sys.executable, "-u", "-m", __name__]
            self._parent = self._parent or subprocess.Popen(
                command, cwd=ROOT, env=self._variables, stdin=self._theirs
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._theirs.close()
        self._requests.close()
        if self._parent:
            self._parent.wait(PATIENCE)


class Process:
    def __init__(self, launcher, pid, log):
        self._launcher, self.pid, self._log = launcher, pid, log

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_for_output(self, text, count=1):
        def printed():
            ended = self.exit_code() is not None
            found = self.output.count(text) >= count
            assert found or not ended, f"The process ended without {text!r}:\n{self.output}"
            return found

        wait_for(printed, f"{text!r} in {self._log}")

    def exit_code(self):
        return self._launcher.ask("poll", self.pid)

    def wait(self):
        wait_for(lambda: self.exit_code() is not None, "a process to end")
        return self.exit_code()

    def signal(self, number):
        self._launcher.ask("signal", self.pid, number)

    def freeze(self):
        self._launcher.ask("freeze", self.pid)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()


class Program(Process):
    """What a `LocalCluster` needs of a `subprocess.Popen`."""

    def __init__(self, launcher, pid, log, stdin):
        super().__init__(launcher, pid, log)
        self.stdin = stdin

    poll = Process.exit_code

    def communicate(self):
        self.stdin.close()
        self.wait()


def _run_program(module, argv, folder, variables):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.argv = argv
    importlib.import_module(module).main()


class _Parent:
    """Only it signals the processes, since only it knows that an ID is still theirs."""

    def __init__(self):
        self.codes = {}
        self.received = []  # The descriptors that came with the current request.

    def start(self, function, arguments, log, numbers=()):
        """The process has the descriptors that were sent for it under these `numbers`."""
        if pid := os.fork():
            self.codes[pid] = None
            return pid
        code = 1
        try:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            output = os.open(log, os.O_WRONLY | os.O_APPEND)
            os.dup2(output, 1)
            os.dup2(output, 2)
            _renumber(self.received, numbers)
            importlib.import_module("numpy.random").seed()
            module, name = function.split(":")
            code = getattr(importlib.import_module(module), name)(*arguments) or 0
        except SystemExit as ending:
            if isinstance(ending.code, str):
                print(ending.code, file=sys.stderr)
            else:
                code = ending.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def poll(self, pid, flags=os.WNOHANG):
        if self.codes[pid] is None:
            changed, status = os.waitpid(pid, flags)
            if changed and not os.WIFSTOPPED(status):
                self.codes[pid] = os.waitstatus_to_exitcode(status)
        return self.codes[pid]

    def signal(self, pid, number):
        if self.poll(pid) is None:
            os.kill(pid, number)

    def freeze(self, pid):
        self.signal(pid, signal.SIGSTOP)
        self.poll(pid, os.WUNTRACED)


def _renumber(received, numbers):
    # First out of the way, since one may have the number that another is to get.
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD, max([*numbers, 0]) + 1) for each in received[1:]]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(moved, numbers):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _serve():
    gc.disable()
    for module in _PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    parent, requests = _Parent(), socket.socket(fileno=0)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            while (request := socket.recv_fds(requests, 2**20, 250))[0]:
                (verb, *arguments), parent.received = json.loads(request[0]), request[1]
                answer = json.dumps(getattr(parent, verb)(*arguments))
                with contextlib.suppress(BrokenPipeError):  # The test was interrupted.
                    os.write(parent.received[0], f"{answer}\n".encode())
                for descriptor in parent.received:
                    os.close(descriptor)
    finally:
        for pid in parent.codes:
            parent.signal(pid, signal.SIGKILL)
            parent.poll(pid, 0)
        os._exit(0)


if __name__ == "__main__":
    _serve()
