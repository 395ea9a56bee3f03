"""A deadline that passes when a test says so, so that how busy the machine is decides nothing."""

import contextlib

from fedexec.concurrency import alarms

DEADLINE = 1000
_running = []


def watch(monkeypatch):
    after = alarms.after

    @contextlib.contextmanager
    def noting(seconds, expire):
        with after(seconds, expire), contextlib.ExitStack() as stack:
            if seconds == DEADLINE:
                _running.append(expire)
                stack.callback(_running.remove, expire)
            yield

    monkeypatch.setattr(alarms, "after", noting)


def pass_the_deadline():
    (expire,) = _running
    expire()


def wait_for_replies(federation, *workers):
    for worker in workers:
        worker.wait_until(calls=0)
    assert federation.client_ids  # The answers to this follow the replies.
