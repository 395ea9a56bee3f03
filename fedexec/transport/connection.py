"""A long-lived connection to one worker, whichever protocol it speaks."""

from __future__ import annotations

import abc
import threading
import time

import grpc

from fedexec import cancellation
from fedexec.errors import FedexecError, PolicyError, WorkerUnavailableError
from fedexec.limits import Limits
from fedexec.transport.conversation import Traffic
from fedexec.transport.endpoints import Endpoint, endpoint_of
from fedexec.transport.protocol_pb2 import Hello
from fedexec.transport.stub import Stub

# Each refusal is a line in the site's logs.
_HOPELESS_PAUSE = 2.0


class Connection(abc.ABC):
    """Watches its worker from a thread of its own, and redials it until closed.

    Attributes:
        hello: What the worker last said about itself.
        down_since: When it was last heard from, if it is not alive.
    """

    def __init__(
        self, target: str | grpc.Channel | Endpoint, timeout: float, limits: Limits
    ) -> None:
        self._endpoint = endpoint_of(target)
        self.timeout, self.limits = timeout, limits
        self.hello = Hello()
        self.down_since: float | None = time.monotonic()
        self._reason, self._hopeless = self._endpoint.silence, False
        self._refused = False
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._heartbeat_seconds = min(timeout / 6, 2.0)
        self._thread = threading.Thread(target=self._redial, name="fedexec-connection", daemon=True)
        self._thread.start()

    @property
    def address(self) -> str:
        return self._endpoint.address

    @property
    def name(self) -> str:
        return self.hello.name or self.address

    @property
    def alive(self) -> bool:
        return self.down_since is None

    @abc.abstractmethod
    def new_stub(self, traffic: Traffic) -> Stub:
        """Raises `WorkerUnavailableError` unless the worker is alive."""

    @abc.abstractmethod
    def _attend(self, channel: grpc.Channel) -> None:
        """Reports the worker up and down, and returns once it is down or we are closed."""

    def wait_until_alive(self, since: float) -> None:
        """Gives the worker `timeout` from `since`, or from when it was lost if that is later."""
        call = cancellation.current()
        with call.calling(self._notify), self._changed:
            while self.down_since is not None:
                call.check()
                left = max(since, self.down_since) + self.timeout - time.monotonic()
                if left <= 0 or self._hopeless or self._closed.is_set():
                    raise self.unavailable()
                self._changed.wait(left)

    def unavailable(self) -> FedexecError:
        where = self.name if self.name == self.address else f"{self.name} at {self.address}"
        if self._refused:
            return PolicyError(f"Worker {where} refuses us. {self._reason}.", worker=self.name)
        mend = "" if self._hopeless else f" {self._endpoint.mend()}"
        return WorkerUnavailableError(
            f"Worker {where} is unavailable: {self._reason}.{mend}", worker=self.name
        )

    def begin_closing(self) -> None:
        self._closed.set()
        self._notify()

    def close(self) -> None:
        self.begin_closing()
        # A finalizer can call this on any thread, ours included.
        if threading.current_thread() is not self._thread:
            self._thread.join(5)

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _report_up(self) -> None:
        self._endpoint.met()
        with self._changed:
            self.down_since, self._hopeless, self._refused = None, False, False
            self._changed.notify_all()

    def _report_down(
        self, reason: str, last_heard: float, hopeless: bool = False, refused: bool = False
    ) -> None:
        """Nobody waits for a `hopeless` worker, though it is still dialled now and then."""
        with self._changed:
            self.down_since = self.down_since or last_heard
            self._reason, self._hopeless, self._refused = reason.rstrip("."), hopeless, refused
            self._changed.notify_all()

    def _redial(self) -> None:
        pause = 0.05
        while not self._closed.is_set():
            started, down_since = time.monotonic(), self.down_since
            try:
                with self._endpoint.channel(self._closed, self.timeout) as channel:
                    if channel is not None:
                        self._attend(channel)
            except ValueError:  # What gRPC raises once the user has closed their channel.
                self._report_down("its channel has been closed", started, hopeless=True)
            lasted = time.monotonic() - started > 1
            turned_away = self.down_since == down_since and not self._closed.is_set()
            if turned_away and not lasted and (fault := self._endpoint.diagnose()):
                self._report_down(fault, started, hopeless=True)
            pause = 0.05 if lasted else min(2 * pause, 0.5)
            self._closed.wait(_HOPELESS_PAUSE if self._hopeless else pause)
        self._report_down("the connection was closed", time.monotonic(), hopeless=True)
