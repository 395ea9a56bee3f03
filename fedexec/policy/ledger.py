"""The file in which a site keeps what it has spent of its privacy budget."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from fedexec import atomic_files
from fedexec.errors import ArgumentError, PolicyError, facts
from fedexec.policy.checksummed import ChecksummedFile
from fedexec.policy.rules import Budget, refusal
from fedexec.privacy import accounting
from fedexec.privacy.accounting import Spending
from fedexec.privacy.settings import Privacy

VERSION = 2
_START = "fedexec review budget --start"


class Ledger:
    """Any number of threads and processes may share one.

    Its methods raise `PolicyError` while it is damaged, or is known to have been lost.

    Args:
        needs_start: Whether only `start` may make it, so that a new folder is no new budget.
    """

    def __init__(self, state_dir: str | os.PathLike[str], *, needs_start: bool = False) -> None:
        self._state_dir, self._needs_start = Path(state_dir).absolute(), needs_start
        self.path = self._state_dir / "budget" / "ledger.json"
        self._file = ChecksummedFile(self.path, VERSION, "spending")
        # It has content once there has been a charge, and stands outside the ledger's folder.
        self._lock_file = self.path.parent.with_suffix(".lock")
        self._sums_seen = 0

    def start(self) -> bool:
        """Makes the ledger, unless there is one or has been. Returns whether it did."""
        try:
            self._state_dir.mkdir(0o700, parents=True, exist_ok=True)
            with _as_owner_of(self._state_dir), self._locked():
                if is_new := self._stored() is None:
                    self._file.write(dataclasses.asdict(Spending()), locked=True)
        except OSError as error:
            raise ArgumentError(
                f"The ledger {self.path} cannot be made: {error.strerror}. Give the worker's "
                "--state-dir, and run this as the worker's user."
            ) from None
        return is_new

    def unstarted(self) -> PolicyError | None:
        """What `read` raises, if it waits for `start`."""
        return self._not_started() if self._stored() is None and self._needs_start else None

    def read(self) -> Spending:
        if (spending := self._stored()) is None and self._needs_start:
            raise self._not_started()
        return spending or Spending()

    def afford(self, privacy: Privacy, budget: Budget) -> Spending:
        """What would be spent after one more sum. Refuses if that is past the budget."""
        before, limit = self.read(), (budget.epsilon, budget.delta)
        after = before.after(accounting.cost(privacy.noise_multiplier, privacy.sampling_rate))
        if not (spent := after.spent_of(*limit)) <= budget.epsilon:
            reason = (
                f"the site has spent epsilon {before.spent_of(*limit):.4g} of its "
                f"{budget.epsilon:g} at delta {budget.delta:g}, and this call would bring that to "
                f"{spent:.4g}. More noise or a lower sampling_rate costs less"
            )
            if not after.suits(*limit):
                reason += (
                    ". The budget has changed since its first use, so calls may count for more"
                )
            raise refusal("budget", reason)
        return dataclasses.replace(after, order=after.order or accounting.order_for(*limit))

    def charge(self, privacy: Privacy, budget: Budget) -> float:
        """Returns the epsilon spent in all, once that is on disk. Refuses to pass the budget."""
        try:
            self._state_dir.mkdir(parents=True, exist_ok=True)
            with self._locked() as lock:
                after = self.afford(privacy, budget)
                self._file.write(dataclasses.asdict(after), locked=True)
                if not os.fstat(lock).st_size:
                    # Renaming the lock onto itself puts its folder on disk, with the ledger's.
                    atomic_files.rename(self._lock_file, self._lock_file)
                    os.write(lock, b"This site has a ledger, in budget/ledger.json.\n")
                    os.fsync(lock)
        except OSError as error:
            raise _refused(
                f"The ledger of the site's privacy budget cannot be written ({error.strerror}), "
                "so the call has not run. The site's operator must fix that.",
                f"It is {self.path}.",
            ) from None
        self._sums_seen = max(self._sums_seen, after.sums)
        return after.spent_of(budget.epsilon, budget.delta)

    def _stored(self) -> Spending | None:
        try:
            # These come first, since a charge writes the ledger before either.
            seen = self._sums_seen
            was_used = self._lock_file.exists() and self._lock_file.stat().st_size > 0
            stored = self._file.read()
        except OSError as error:
            raise self._closed(f"cannot be read: {error.strerror}") from None
        except ValueError as error:
            raise self._closed(str(error)) from None
        if (stored["sums"] if stored else 0) < max(seen, was_used):
            raise self._closed("has been deleted, or replaced by an older one")
        if stored is None:
            return None
        self._sums_seen = max(self._sums_seen, stored["sums"])
        costs = tuple(stored["earlier"]), tuple(stored["latest"])
        # Version 1 has the costs at every order, and no order. Its next charge fixes one.
        return Spending(*costs, stored["repeats"], stored["sums"], stored.get("order"))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        with open(self._lock_file, "ab", buffering=0) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock.fileno()

    def _not_started(self) -> PolicyError:
        return _refused(
            "The site has a privacy budget but no ledger, so the worker refuses everything until "
            f"its operator has run `{_START}`.",
            "If the site has spent anything, give the worker the --state-dir that it had then. If "
            f"not, run: {_START} --state-dir {shlex.quote(str(self._state_dir))}",
        )

    def _closed(self, cause: str) -> PolicyError:
        return _refused(
            "The ledger of the site's privacy budget cannot be used, so the worker refuses "
            "everything until its operator has restored it.",
            f"The ledger {self.path} {cause}.",
        )


def _refused(message: str, detail: str) -> PolicyError:
    error = PolicyError(message, _detail=detail)
    facts(error).rule = "budget"
    return error


@contextlib.contextmanager
def _as_owner_of(folder: Path) -> Iterator[None]:
    """What root made, the worker could not write. Nor may root follow the worker's links."""
    user = os.geteuid()
    os.seteuid(folder.stat().st_uid if user == 0 else user)
    try:
        yield
    finally:
        os.seteuid(user)
