"""A long-lived connection to one worker and its stubs, whichever protocol it speaks."""

from __future__ import annotations

import abc
import collections
import dataclasses
import os
import threading
import time
from typing import Any, ClassVar

import grpc

from fedexec._tff import executor_pb2, tff
from fedexec.concurrency import cancellation
from fedexec.concurrency.threads import start_thread
from fedexec.errors import FedexecError, PolicyError, WorkerUnavailableError, facts
from fedexec.limits import Limits
from fedexec.transport.channels.endpoints import Endpoint, NoChannel, endpoint_of
from fedexec.transport.streaming.conversation import Traffic
from fedexec.transport.streaming.protocol_pb2 import Hello

# Each refusal is a line in the site's logs.
_PERMANENT_PAUSE = 2.0
FORKED = (
    "This process was forked, and its parent's connections do not work in it. Call fedexec.connect "
    'again here. Processes that start by multiprocessing\'s "spawn" are safer.'
)


@dataclasses.dataclass(frozen=True)
class ValueRequest:
    """In place of TFF's request, which would hold a serialised copy of the value."""

    value: Any
    type: tff.Type


@dataclasses.dataclass(frozen=True)
class ComputeRequest:
    """In place of TFF's request. The reply is the value itself, read by this type."""

    name: str
    type: tff.Type


class Stub(tff.framework.RemoteExecutorStub):
    """Serves one executor at one worker, from one thread at a time."""

    def __init__(self) -> None:
        self._disposed: collections.deque[str] = collections.deque()

    def dispose(self, request: executor_pb2.DisposeRequest) -> executor_pb2.DisposeResponse:
        # The garbage collector calls this, on any thread and under any lock.
        self._disposed.extend(reference.id for reference in request.value_ref)
        return executor_pb2.DisposeResponse()

    def _take_disposed(self) -> list[str]:
        return [self._disposed.popleft() for _ in range(len(self._disposed))]


class Connection(abc.ABC):
    """Watches its worker from a thread of its own, and redials it until closed.

    Attributes:
        hello: What the worker last said about itself.
        down_since: When it was last heard from, if it is not alive.
        namesakes: From each name to the addresses that lay claim to it, for a whole federation.
    """

    rpc_mode: ClassVar[str]

    def __init__(
        self,
        target: str | grpc.Channel | Endpoint,
        timeout: float,
        limits: Limits,
        namesakes: dict[str, set[str]] | None = None,
    ) -> None:
        self._endpoint = endpoint_of(target)
        self.timeout, self.limits = timeout, limits
        self.hello = Hello()
        self.down_since: float | None = time.monotonic()
        self._reason, self._permanent = self._endpoint.silence, False
        self._refused = False
        self._owner = os.getpid()
        self._changed = threading.Condition()
        self._namesakes = {} if namesakes is None else namesakes
        # Set to give up the current channel. It is cleared for the next, until we have `_ended`.
        self._closed, self._ended = threading.Event(), False
        self._heartbeat_seconds = min(timeout / 6, 2.0)
        self._thread = start_thread(self._redial, name="connection")

    @property
    def address(self) -> str:
        return self._endpoint.address

    @property
    def name(self) -> str:
        """Its `--name`; or else its certificate's, unless that is shared; or else its address."""
        if name := self._endpoint.required_name or self.hello.name:
            return name
        certified = self._endpoint.certified_name
        usable = certified.isprintable() and "/" not in certified
        if usable and self._namesakes.get(certified) == {self.address}:
            return certified
        return self.address

    @property
    def alive(self) -> bool:
        return self.down_since is None

    @abc.abstractmethod
    def new_stub(self, traffic: Traffic) -> Stub:
        """Raises `WorkerUnavailableError` unless the worker is alive."""

    @abc.abstractmethod
    def _attend(self, channel: grpc.Channel) -> None:
        """Reports the worker up and down, and returns once it is down or we are closed."""

    def check_process(self) -> None:
        """A forked child has none of the threads that serve a connection."""
        if os.getpid() != self._owner:
            raise FedexecError(FORKED)

    def recheck(self) -> bool:
        """Dials anew if our certificates call for it. Returns whether an answer is due soon."""
        if self._closed.is_set() or not self._endpoint.is_outdated():
            return False
        with self._changed:
            due = self.alive or self._permanent
            if due and not self._ended:
                self.down_since, self._permanent, self._refused = time.monotonic(), False, False
                self._reason = "it has not answered since our certificates changed"
            self._closed.set()
        return due

    def wait_until_alive(self, since: float) -> None:
        """Gives the worker `timeout` from `since`, or from when it was lost if that is later."""
        self.check_process()
        self.recheck()
        call = cancellation.current()
        with call.calling(self._notify), self._changed:
            while self.down_since is not None:
                call.check()
                left = max(since, self.down_since) + self.timeout - time.monotonic()
                if left <= 0 or self._permanent or self._ended:
                    raise self.unavailable()
                self._changed.wait(left)

    def unavailable(self) -> FedexecError:
        where = self.name if self.name == self.address else f"{self.name} at {self.address}"
        if self._refused:
            return PolicyError(f"Worker {where} refuses us. {self._reason}.", worker=self.name)
        fix = "" if self._permanent else f" {self._endpoint.advice()}"
        error = WorkerUnavailableError(
            f"Worker {where} is unavailable: {self._reason}.{fix}", worker=self.name
        )
        facts(error).is_outage = not (self._permanent or self._ended)
        return error

    def begin_closing(self) -> None:
        if os.getpid() == self._owner:
            with self._changed:
                self._ended = True
                self._closed.set()
                self._changed.notify_all()

    def close(self) -> None:
        self.begin_closing()
        self._thread.join(5)

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _report_up(self) -> None:
        self._endpoint.met()
        if not self.alive:
            self._claim(self.hello.name)
            self.recheck()  # They may have changed while it was being dialled.
        with self._changed:
            if not self._closed.is_set():
                self.down_since, self._permanent, self._refused = None, False, False
                self._changed.notify_all()

    def _claim(self, name: str) -> None:
        if name:
            self._namesakes.setdefault(name, set()).add(self.address)

    def _report_down(
        self, reason: str, last_heard: float, permanent: bool = False, refused: bool = False
    ) -> None:
        """Nobody waits out a `permanent` fault, though the worker is still dialled now and then."""
        with self._changed:
            self.down_since = self.down_since or last_heard
            if self._closed.is_set() and not self._ended:
                return  # That was under the certificates as they were.
            self._reason, self._permanent, self._refused = reason.rstrip("."), permanent, refused
            self._changed.notify_all()

    def _redial(self) -> None:
        pause = 0.05
        while self._goes_on():
            started, down_since = time.monotonic(), self.down_since
            try:
                with self._endpoint.channel(self._closed, self.timeout) as channel:
                    if channel is not None:
                        self._claim(self._endpoint.certified_name)
                        self._attend(channel)
            except NoChannel as error:
                self._report_down(str(error), started, error.permanent)
                down_since = None  # It needs no diagnosis.
            except ValueError:  # What gRPC raises once the user has closed their channel.
                self._report_down("its channel has been closed", started, permanent=True)
            except Exception as error:  # Such as a thread that cannot start. It may pass.
                self._report_down(f"dialling it failed here ({error!r})", started)
            lasted = time.monotonic() - started > 1
            turned_away = self.down_since == down_since and not self._closed.is_set()
            if turned_away and not lasted and (fault := self._endpoint.diagnose()):
                self._report_down(fault, started, permanent=True)
            pause = 0.05 if lasted else min(2 * pause, 0.5)
            self._closed.wait(_PERMANENT_PAUSE if self._permanent else pause)
        self._report_down("the connection was closed", time.monotonic(), permanent=True)

    def _goes_on(self) -> bool:
        with self._changed:
            if not self._ended:
                self._closed.clear()
            return not self._ended
