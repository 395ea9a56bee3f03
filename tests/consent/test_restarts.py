"""A site that is restarting is waited for, whatever it is asked."""

import pytest

import fedexec
from fedexec.concurrency.threads import start_thread
from harness.processes import PATIENCE, wait_for
from tests.consent.sites import COLUMNS, Operator, listed


def test_a_proposal_and_questions_wait_for_a_restart(start_worker, tmp_path, cleanup):
    site = Operator(tmp_path, "north")
    worker = start_worker("north", *site.flags, "--share-schema")
    federation = cleanup.enter_context(fedexec.connect([worker.address], timeout=PATIENCE))
    cohort = fedexec.stats.Cohort(["ada"], COLUMNS)
    worker.process.kill()
    wait_for(lambda: not federation.workers["north"].alive, "the loss to be noticed")
    asked = [
        start_thread(question)
        for question in (
            lambda: federation.propose(cohort, title="Ages"),
            federation.schema,
            federation.budgets,
        )
    ]
    worker.start()
    proposal, schema, budgets = (job.result(PATIENCE) for job in asked)
    assert listed(site) == {proposal.id: "pending"}
    assert set(schema.worker) == set(budgets.worker) == {"north"}

    brief = cleanup.enter_context(fedexec.connect([worker.address], timeout=1))
    worker.process.kill()
    with pytest.raises(fedexec.WorkerUnavailableError, match="can be reached"):
        brief.propose(cohort, title="Ages")
