"""Tells a researcher where a study stands at this site."""

from __future__ import annotations

from fedexec.policy.consent import study as states
from fedexec.policy.consent.study import Study
from fedexec.policy.rules import Policy
from fedexec.transport.streaming.protocol_pb2 import Decision

# A site's decision is one of three to a coordinator. What is not here is pending.
_TOLD = {
    states.APPROVED: states.APPROVED,
    states.REJECTED: states.REJECTED,
    states.REVOKED: states.REJECTED,
}


def answer(study: Study, policy: Policy) -> Decision:
    """Where no decision is needed none may ever come, so there a study counts as approved."""
    status, note = _TOLD.get(study.status, states.PENDING), _note(study)
    if status == states.PENDING and study.needs_no_decision(policy):
        status, note = states.APPROVED, "The site's policy asks for no approval."
    note = " ".join(filter(None, (note, *study.objections(policy))))
    return Decision(id=study.id, status=status, note=note, fingerprints=study.fingerprints)


def after_refusal(study: Study) -> str:
    if study.status != states.PENDING:
        verdict = " The site rejected it." * (study.status == states.REJECTED)
        return f"It belongs to the study {study.id}.{verdict} {_note(study)[:1000]}".rstrip()
    waits = f"It waits for the site's review as {study.id}."
    if study.title is not None:
        return waits
    if (statistic := study.refused_statistic) is None:
        return f"{waits} Federation.propose asks for a whole study at once."
    return (
        f"{waits} That is one step of {statistic}, and any further step needs an approval of its "
        f'own. The site can allow them all with "statistics": ["{statistic}"] in its policy.'
    )


def _note(study: Study) -> str:
    """The operator's note, after what the researcher could not tell from the status."""
    if (latest := study.latest) is None:
        damaged = study.status == states.DAMAGED
        return "The record of the site's decision is damaged, so it must decide again." * damaged
    start = {
        states.REVOKED: "The site revoked its approval.",
        states.EXPIRED: f"The site's approval ended on {latest.until}.",
        states.APPROVED: latest.until and f"Until {latest.until}.",
    }.get(study.status)
    return " ".join(filter(None, (start, latest.note)))
