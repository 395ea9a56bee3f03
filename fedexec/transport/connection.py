"""A long-lived connection to one worker, whichever protocol it speaks."""

from __future__ import annotations

import abc
import threading
import time

import grpc

from fedexec import cancellation
from fedexec.errors import WorkerUnavailableError
from fedexec.limits import Limits
from fedexec.transport import addresses
from fedexec.transport.conversation import Traffic
from fedexec.transport.protocol_pb2 import Hello
from fedexec.transport.stub import Stub


class Connection(abc.ABC):
    """Watches its worker from a thread of its own, and redials it until closed.

    Attributes:
        hello: What the worker last said about itself.
        down_since: When it was last heard from, if it is not alive.
    """

    def __init__(self, target: str | grpc.Channel, timeout: float, limits: Limits) -> None:
        self._given_channel = None if isinstance(target, str) else target
        # A plain copy: an address may keep its cluster alive, and our thread must not.
        self.address = "".join(target) if isinstance(target, str) else addresses.of_channel(target)
        self.timeout, self.limits = timeout, limits
        self.hello = Hello()
        self.down_since: float | None = time.monotonic()
        self._reason, self._hopeless = "it has not answered", False
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._heartbeat_seconds = min(timeout / 6, 2.0)
        self._thread = threading.Thread(target=self._redial, name="fedexec-connection", daemon=True)
        self._thread.start()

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

    def unavailable(self) -> WorkerUnavailableError:
        where = self.name if self.name == self.address else f"{self.name} at {self.address}"
        mend = " Check that it is running, and its address." + addresses.proxy_hint(self.address)
        return WorkerUnavailableError(
            f"Worker {where} is unavailable: {self._reason}.{'' if self._hopeless else mend}",
            worker=self.name,
        )

    def close(self) -> None:
        self._closed.set()
        self._notify()
        # A finalizer can call this on any thread, ours included.
        if threading.current_thread() is not self._thread:
            self._thread.join(5)

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _report_up(self) -> None:
        with self._changed:
            self.down_since, self._hopeless = None, False
            self._changed.notify_all()

    def _report_down(self, reason: str, last_heard: float, hopeless: bool = False) -> None:
        with self._changed:
            self.down_since = self.down_since or last_heard
            self._reason, self._hopeless = reason.rstrip("."), hopeless
            self._changed.notify_all()

    def _redial(self) -> None:
        pause = 0.05
        while not self._closed.is_set():
            channel = self._given_channel or addresses.open_channel(self.address)
            started = time.monotonic()
            try:
                self._attend(channel)
            except ValueError:  # What gRPC raises once the user has closed their channel.
                self._report_down("its channel has been closed", started, hopeless=True)
            finally:
                if channel is not self._given_channel:
                    channel.close()
            pause = 0.05 if time.monotonic() - started > 1 else min(2 * pause, 0.5)
            self._closed.wait(pause)
        self._report_down("the connection was closed", time.monotonic(), hopeless=True)
