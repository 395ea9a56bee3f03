"""What the rules say of a plan: which of them refuse it, and whether it needs an approval.

The guard enforces these answers, and they tell the researcher and the operator where a study
stands. So this module loads no TensorFlow.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from fedexec.policy.audit import Entry
from fedexec.policy.consent.study import Part, Study
from fedexec.policy.rules import Policy, refusal

if TYPE_CHECKING:
    from fedexec.policy.analysis import Analysis
    from fedexec.policy.consent.approvals import Approvals

_OUTSIDE_CLIENTS = "it reads the site's data outside a client's own work. Use tff.federated_map"
# A rule, what it will not have in a plan, and why. Of a rule's reasons, the first is given.
_OBJECTIONS: Sequence[tuple[str, Callable[[Analysis], bool], str]] = (
    (
        "budget",
        lambda plan: plan.reads_plainly(),
        "it reads the site's data, and only a private sum may. Pass privacy=fedexec.Privacy(...) "
        "to build_fed_avg, build_evaluation or Cohort.histogram",
    ),
    (
        "budget",
        lambda plan: plan.may_show_memory(),
        "outside a private sum, DynamicStitch could show old memory",
    ),
    (
        "aggregates_only",
        lambda plan: plan.gathers(),
        "it asks for a value for each client. Aggregate them, as with tff.federated_sum",
    ),
    ("aggregates_only", lambda plan: plan.reads_outside_clients(), _OUTSIDE_CLIENTS),
    (
        "aggregates_only",
        lambda plan: plan.aggregates() and plan.outputs().lists_values,
        "its aggregate lists or picks clients' values, as a sample does. Combine them, as with "
        "tff.federated_sum or tff.federated_max",
    ),
    (
        "aggregates_only",
        lambda plan: plan.aggregates() and plan.outputs().leaves is None,
        "its aggregate is too intricate to follow",
    ),
    ("min_people", lambda plan: plan.reads_outside_clients(), _OUTSIDE_CLIENTS),
)


def as_part(plan: Analysis, name: str = "", under: Policy | None = None) -> Part:
    """What the rules need to know of a plan: those `under` one policy, or all that there are."""
    reasons: dict[str, str] = {}
    for rule, finds, reason in _OBJECTIONS:
        if rule not in reasons and (under is None or under.has(rule)) and finds(plan):
            reasons[rule] = reason
    statistics = [r.statistic if r else None for r in (plan.statistic, plan.private_statistic)]
    return Part(name, plan.fingerprint, reasons, *statistics)


def objections(policy: Policy, part: Part) -> list[tuple[str, str]]:
    """Each rule that refuses a part even if it is approved, and its reason."""
    return [(rule, reason) for rule, reason in part.objections.items() if policy.has(rule)]


def objections_to(policy: Policy, study: Study) -> list[str]:
    """The same for all the parts of a study, in sentences."""
    found = dict.fromkeys(each for part in study.parts for each in objections(policy, part))
    return [f"The rule {rule} will refuse it, approved or not: {reason}." for rule, reason in found]


def statistic_of(policy: Policy, part: Part) -> str | None:
    """Only a budget makes up for the checks of each bin that a private histogram skips."""
    return part.statistic if policy.budget is None else part.private_statistic


def approval_needed(policy: Policy, part: Part) -> str | None:
    """The rule under which a part runs only in an approved study, or None if it needs none."""
    if part.fingerprint in (policy.approved or ()):
        return None
    if (statistic := statistic_of(policy, part)) and policy.statistics is not None:
        return None if statistic in policy.statistics else "statistics"
    return None if policy.approved is None else "approved"


def check(plan: Analysis, policy: Policy, approvals: Approvals, entry: Entry) -> bool:
    """Raises `PolicyError` unless it may run. Returns whether it does so by an approval."""
    part = as_part(plan, under=policy)
    statistic = statistic_of(policy, part)
    if statistic and (request := plan.statistic or plan.private_statistic):
        entry.statistic, entry.columns = statistic, sorted(request.columns)
    if found := objections(policy, part):
        raise refusal(*found[0], part.fingerprint)

    if approvals.approves(entry) or part.fingerprint in (policy.approved or ()):
        return True
    if rule := approval_needed(policy, part):
        kept = approvals.keep_refused(plan, as_part, entry)
        reason = "the site has not approved it"
        if rule == "statistics":
            reason = (
                f"{statistic} is not among the statistics that it allows, and {reason}. Ask "
                "the site to add it"
            )
        elif not kept:
            reason += ". Ask the site to add its fingerprint"
        raise refusal(rule, reason, part.fingerprint, kept)
    return False
