"""Warns an operator where the policy or an earlier decision bears on the one at hand."""

from __future__ import annotations

from collections.abc import Iterator

from fedexec.consent.review import REQUIRE, Review
from fedexec.consent.study import APPROVED, REJECTED, REVOKED, Study
from fedexec.policy.rules import Policy


def of_site(review: Review) -> Iterator[str]:
    if not review.store.folder.exists():
        yield "No worker with a policy has used this folder. Is it the worker's --state-dir?"
    elif isinstance(policy := review.rules(), str):
        yield policy
    elif policy.approved is None:
        yield f"The policy does not require approval, so studies run without it. {REQUIRE}"


def if_approved(review: Review, study: Study) -> Iterator[str]:
    for other in _sharing_a_step(review, study):
        if other.status in (REJECTED, REVOKED):  # A new title makes a new study of the same steps.
            yield f"Some or all of it is also part of {other.id}, which was {other.status}."
    if isinstance(policy := review.rules(), str):
        yield policy
        return
    yield from _ways_round(study, policy)
    if policy.coordinators is not None and study.coordinator not in policy.coordinators:
        yield "The rule coordinators will refuse it: it does not name this researcher."
    if (least := policy.min_clients) is not None and study.clients < least:
        yield (
            f"The rule min_clients will refuse its aggregates: they need {least} clients, and "
            f"the site had {study.clients} when it was asked."
        )
    yield from study.objections(policy)


def if_closed(review: Review, study: Study) -> Iterator[str]:
    """Why a study's programs may run although it is not approved."""
    if isinstance(policy := review.rules(), str):
        yield policy
    else:
        yield from _ways_round(study, policy)
    for other in _sharing_a_step(review, study):
        if other.status == APPROVED:
            yield f"Some of it still runs as part of {other.id}. Revoke that study too."


def _sharing_a_step(review: Review, study: Study) -> Iterator[Study]:
    for other in review.store.studies():
        if other.id != study.id and any(
            other.covers(study.coordinator, f) for f in study.fingerprints
        ):
            yield other


def _ways_round(study: Study, policy: Policy) -> Iterator[str]:
    """How the policy lets a study run, whatever is decided here."""
    allowed = [part for part in study.parts if part.is_allowed(policy)]
    if allowed and policy.approved is None:
        yield f"The policy does not require approval, so this runs whatever you decide. {REQUIRE}"
        return
    for part in allowed:
        listed = part.fingerprint in (policy.approved or ())
        entry = part.fingerprint if listed else part.statistic_under(policy)
        rule = "approved" if listed else "statistics"
        yield f"The policy has {entry} under {rule}, so that part runs whatever you decide."
