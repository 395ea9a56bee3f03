"""The file in which a site keeps what it has spent of its privacy budget."""

from __future__ import annotations

import dataclasses
import fcntl
import os
from pathlib import Path

from fedexec import atomic_files
from fedexec.errors import PolicyError, facts
from fedexec.policy.checksummed import ChecksummedFile
from fedexec.policy.rules import Budget, refusal
from fedexec.privacy import accounting
from fedexec.privacy.accounting import Spending
from fedexec.privacy.settings import Privacy

VERSION = 1


class Ledger:
    """Any number of threads and processes may share one.

    Its methods raise `PolicyError` while it is damaged, or is known to have been lost.
    """

    def __init__(self, state_dir: str | os.PathLike[str]) -> None:
        self.path = Path(state_dir).absolute() / "budget" / "ledger.json"
        self._file = ChecksummedFile(self.path, VERSION, "spending")
        # It has content once there has been a ledger, and stands outside that one's folder.
        self._lock_file = self.path.parent.with_suffix(".lock")
        self._sums_seen = 0

    def read(self) -> Spending:
        try:
            # These come first, since a charge writes the ledger before either.
            seen = self._sums_seen
            was_used = self._lock_file.exists() and self._lock_file.stat().st_size > 0
            stored = self._file.read()
        except OSError as error:
            raise self._closed(f"cannot be read: {error.strerror}") from None
        except ValueError as error:
            raise self._closed(str(error)) from None
        spending = Spending()
        if stored is not None:
            costs = tuple(stored["earlier"]), tuple(stored["latest"])
            spending = Spending(*costs, stored["repeats"], stored["sums"])
        if spending.sums < max(seen, was_used):
            raise self._closed("has been deleted, or replaced by an older one")
        self._sums_seen = max(self._sums_seen, spending.sums)
        return spending

    def afford(self, privacy: Privacy, budget: Budget) -> Spending:
        """What would be spent after one more sum. Refuses if that is past the budget."""
        before = self.read()
        after = before.after(accounting.cost(privacy.noise_multiplier, privacy.sampling_rate))
        if not (spent := after.epsilon(budget.delta)) <= budget.epsilon:
            raise refusal(
                "budget",
                f"the site has spent epsilon {before.epsilon(budget.delta):.4g} of its "
                f"{budget.epsilon:g} at delta {budget.delta:g}, and this call would bring that to "
                f"{spent:.4g}. More noise or a lower sampling_rate costs less",
            )
        return after

    def charge(self, privacy: Privacy, budget: Budget) -> float:
        """Returns the epsilon spent in all, once that is on disk. Refuses to pass the budget."""
        try:
            self.path.parent.parent.mkdir(parents=True, exist_ok=True)
            with open(self._lock_file, "ab", buffering=0) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                after = self.afford(privacy, budget)
                self._write(after, lock.fileno())
        except OSError as error:
            raise self._closed(f"cannot be written: {error.strerror}") from None
        self._sums_seen = max(self._sums_seen, after.sums)
        return after.epsilon(budget.delta)

    def _write(self, spending: Spending, lock: int) -> None:
        self._file.write(dataclasses.asdict(spending), locked=True)
        if not os.fstat(lock).st_size:
            # Renaming the lock onto itself puts its folder on disk, with the ledger's in it.
            atomic_files.rename(self._lock_file, self._lock_file)
            os.write(lock, b"This site has a ledger, in budget/ledger.json.\n")
            os.fsync(lock)

    def _closed(self, cause: str) -> PolicyError:
        error = PolicyError(
            "The ledger of the site's privacy budget cannot be used, so the worker refuses "
            "everything until its operator has restored it.",
            _detail=f"The ledger {self.path} {cause}.",
        )
        facts(error).rule = "budget"
        return error
