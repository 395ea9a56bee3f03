"""Runs private sums by the worker's own code, and under a `budget` lets nothing else read."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from absl import logging

from fedexec.data.request import Request
from fedexec.display import printable
from fedexec.errors import DataError, PolicyError
from fedexec.executors.strategies import plan
from fedexec.executors.strategies.strategy import Stage
from fedexec.policy import analysis
from fedexec.policy.rules import refusal
from fedexec.privacy.mechanism import Mechanism, PrivateSum, private_sums
from fedexec.site_stats import request as statistics
from fedexec.worker.budget import SiteBudget
from fedexec.worker.guarded_strategy import GuardedStrategy

_BY_POSITION = (
    "the site's dictionary names no person, so a holdout goes by each row's position, and one row "
    "would move the others. Pass holdout_by, or read a split that the site has stored"
)


class PrivateStrategy(GuardedStrategy):
    """`mechanism` is None on a worker without data. The other arguments are the guard's."""

    def __init__(
        self, *parts: Any, mechanism: Mechanism | None, budget: SiteBudget, **options: Any
    ) -> None:
        super().__init__(*parts, **options)
        self._mechanism, self._budget = mechanism, budget
        # The executor may hold values that were made before the policy had a budget.
        self._ran_without_budget = False

    def _check(self, roots: Sequence[plan.Node]) -> None:
        if self.policy.budget is None:
            self._ran_without_budget = True
        elif self._ran_without_budget:
            raise self._refusal("the call began before the site had a budget. Run it again", roots)
        elif analysis.reads_plainly(roots):
            raise self._refusal(analysis.NOT_PRIVATE, roots)
        elif analysis.may_show_memory(roots):
            raise self._refusal("outside a private sum, DynamicStitch could show old memory", roots)
        super()._check(roots)

    def _refusal(self, reason: str, roots: Sequence[plan.Node]) -> PolicyError:
        if self._fingerprints is not None:
            self.entry.fingerprint = self._fingerprints.of(roots)
        return refusal("budget", reason)

    def _statistic_in(self, roots: Sequence[plan.Node]) -> statistics.Request | None:
        """Only a budget makes up for the checks of each bin that a private histogram skips."""
        if self.policy.budget is None:
            return super()._statistic_in(roots)
        return analysis.private_statistic_in(roots)

    async def run_stage(self, stage: Stage) -> dict[plan.Node, Any]:
        if not (sums := private_sums(stage)):
            return await super().run_stage(stage)
        await self._settle(stage.sinks)
        return {asked.sink: await self._aggregate(asked) for asked in sums}

    async def _aggregate(self, asked: PrivateSum) -> Any:
        if (mechanism := self._mechanism) is None:
            raise DataError("A private sum needs a worker that was started with --data.")
        request = asked.graph.request
        by_position = isinstance(request, Request) and request.holdout and not request.holdout_by
        if (budget := self.policy.budget) is not None:
            if by_position and not mechanism.site.names_people():
                raise refusal("budget", _BY_POSITION)
            # A refusal may rest only on the coordinator's own list.
            self._require(len(asked.client_ids()), self.policy.min_clients or 0)
            self._budget.ledger().afford(asked.graph.privacy, budget)
        with self._without_places():
            total = await mechanism.run(asked, functools.partial(self._permit, asked))
        # The program's own aggregate is given the noised total as if it were one client's value.
        value, zero, accumulate, _ = asked.sink.inputs
        pair = plan.Pack([None, None], [zero, plan.Source(total, value.type)])
        return await (await plan.embed(self._server, plan.Call(accumulate, pair), {})).compute()

    def _permit(self, asked: PrivateSum, people: Sequence[np.ndarray]) -> None:
        policy = self.policy
        if policy.budget is not None:
            ledger = self._budget.ledger()
            self.entry.epsilon_spent = ledger.charge(asked.graph.privacy, policy.budget)
            return
        self._require(sum(len(own) > 0 for own in people), policy.min_clients or 0)
        least = policy.min_people
        if least and len(np.unique(np.concatenate([np.empty(0, np.uint64), *people]))) < least:
            reason = f"an aggregate needs {least} people of this site, and has fewer. Add clients"
            raise refusal("min_people", reason, self.entry.fingerprint)

    @contextlib.contextmanager
    def _without_places(self) -> Iterator[None]:
        """An error's row, file or cell may tell of someone, also under --share-errors."""
        try:
            yield
        except DataError as error:
            if self.policy.budget is None:
                raise
            logging.error("A private sum cannot read its data. %s", printable(str(error)))
            raise DataError(
                "The site cannot read this: a file is damaged, or lacks a column or the split. "
                "Check the request against federation.schema(). The site's log has the cause.",
                client_id=error.client_id,
            ) from None
