"""A worker's side of its policy's `budget`."""

from __future__ import annotations

import math

from fedexec.policy.ledger import Ledger
from fedexec.policy.rules import Policy, refusal
from fedexec.worker.worker_options import WorkerOptions


class SiteBudget:
    """Its methods raise `PolicyError` while the policy has a budget that cannot be kept."""

    def __init__(self, options: WorkerOptions) -> None:
        self._ledger = Ledger(options.state_dir) if options.state_dir else None
        self._is_replica = options.shared

    def check(self, policy: Policy) -> None:
        if policy.budget is not None:
            self.ledger().read()

    def balance(self, policy: Policy) -> dict[str, float]:
        """`epsilon`, `delta` and `spent`, which are NaN without a budget."""
        if (budget := policy.budget) is None:
            return dict.fromkeys(("epsilon", "delta", "spent"), math.nan)
        spent = self.ledger().read().epsilon(budget.delta)
        return {"epsilon": budget.epsilon, "delta": budget.delta, "spent": spent}

    def ledger(self) -> Ledger:
        if self._ledger is None:
            raise refusal("budget", "the worker needs a --state-dir, in which to keep its ledger")
        if self._is_replica:
            reason = (
                "the worker is a replica, and cannot tell that the others charge the same ledger. "
                "Run one worker, without --shared"
            )
            raise refusal("budget", reason)
        return self._ledger


def refuse_surveyed_schema(options: WorkerOptions, policy: Policy) -> None:
    if policy.budget is not None and options.dictionary is None:
        raise refusal("budget", "without a dictionary, the schema would be taken from the data")
