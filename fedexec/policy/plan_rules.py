"""What the rules say of a plan: which of them refuse it, and whether it needs an approval.

The guard enforces these answers, and they tell the researcher and the operator where a study
stands. So this module loads no TensorFlow.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from fedexec.policy.audit import Entry, Question
from fedexec.policy.checksummed import checksum
from fedexec.policy.consent import precedence
from fedexec.policy.consent.scope import Scope
from fedexec.policy.consent.study import APPROVED, COHORT, QUESTION, Part, Study
from fedexec.policy.rules import Policy, refusal
from fedexec.site_stats import words
from fedexec.site_stats.expressions import columns_in
from fedexec.site_stats.request import Request

if TYPE_CHECKING:
    from fedexec.policy.analysis import Analysis
    from fedexec.policy.consent.approvals import Approvals

_OUTSIDE_CLIENTS = "it reads the site's data outside a client's own work. Use tff.federated_map"
_ONLY_PRIVATE = (
    "it reads the site's data, and only a private sum may. Pass privacy=fedexec.Privacy(...) "
    "to build_fed_avg, build_evaluation or Cohort.histogram"
)
# A rule, what it will not have in a plan, and why. Of a rule's reasons, the first is given.
_OBJECTIONS: Sequence[tuple[str, Callable[[Analysis], bool], str]] = (
    ("budget", lambda plan: plan.reads_plainly(), _ONLY_PRIVATE),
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
    request = plan.statistic or plan.private_statistic
    scope = Scope.needed_for(request) if request else None
    question = _question_of(plan.statistic) if plan.statistic else None
    plain, private = statistics
    return Part(name, plan.fingerprint, reasons, plain, private, scope, question, plan.as_asked)


def _question_of(request: Request) -> str:
    """Without the defaults, so that a stored decision outlasts a new field."""
    asked = json.loads(request.question)
    if needs := columns_in(request.needed):  # Stored decisions have it.
        asked["needs"] = needs
    return QUESTION + checksum(asked)


def cohort_part(asked: Scope, name: str, default_table: str | None) -> Part:
    scope = dataclasses.replace(asked, table=asked.table or default_table)
    reasons = {} if scope.statistics == ["histogram"] else {"budget": _ONLY_PRIVATE}
    own, as_asked = (COHORT + checksum(each.fields) for each in (scope, asked))
    return Part(
        name, own, reasons, None, scope=scope, as_asked=None if own == as_asked else as_asked
    )


def objections(policy: Policy, part: Part) -> list[tuple[str, str]]:
    """Each rule that refuses a part even if it is approved, and its reason."""
    return [(rule, reason) for rule, reason in part.objections.items() if policy.has(rule)]


def objections_to(policy: Policy, study: Study) -> list[str]:
    """The same for all the parts of a study, in sentences."""
    found = (
        "Under the rule budget, only the cohort's private histograms will run."
        if rule == "budget" and part.cohort and "histogram" in part.cohort.statistics
        else f"The rule {rule} will refuse it, approved or not: {reason}."
        for part in study.parts
        for rule, reason in objections(policy, part)
    )
    return list(dict.fromkeys(found))


def statistics_of(policy: Policy, part: Part) -> list[str]:
    """Those that the rule `statistics` must list for a part to run without approval.

    Only a budget makes up for the checks of each bin that a private histogram skips.
    """
    if part.cohort is not None:
        return part.cohort.statistics
    statistic = part.statistic if policy.budget is None else part.private_statistic
    return [statistic] if statistic else []


def approval_needed(policy: Policy, part: Part) -> str | None:
    """The rule under which a part runs only in an approved study, or None if it needs none."""
    if part.fingerprint in (policy.approved or ()):
        return None
    if (statistics := statistics_of(policy, part)) and policy.statistics is not None:
        return None if policy.statistics.issuperset(statistics) else "statistics"
    return None if policy.approved is None else "approved"


def check(plan: Analysis, policy: Policy, approvals: Approvals, entry: Entry) -> bool:
    """Raises `PolicyError` unless it may run. Returns whether it does so by an approval.

    What the site has decided about this researcher's studies comes before what its policy allows.
    """
    part = as_part(plan, under=policy)
    _note_question(plan, entry)
    if found := objections(policy, part):
        raise refusal(*found[0], part.fingerprint)

    studies = approvals.studies(entry.coordinator, lambda study: study.covers(part))
    deciding, rule = precedence.deciding(studies, part), approval_needed(policy, part)
    if deciding is not None and deciding.status == APPROVED:
        entry.study = deciding.id
        return True
    if deciding is None and rule is None:
        return part.fingerprint in (policy.approved or ())
    reason = deciding.verdict if deciding else "the site has not approved it"
    if rule == "statistics":
        (statistic,) = statistics_of(policy, part)
        reason = f"{statistic} is not among the statistics that it allows, and {reason}"
    way_on = approvals.after_refusal(plan, as_part(plan), studies, entry)
    raise refusal(rule or "approved", reason, part.fingerprint, f" {way_on}")


def _note_question(plan: Analysis, entry: Entry) -> None:
    entry.question, entry.tables = None, plan.tables or None
    if request := plan.statistic or plan.private_statistic:
        entry.statistic, entry.columns = request.statistic, sorted(request.columns)
        text = words.for_log(request, plan.bin_edges())
        text += ", as a private sum" * (plan.statistic is None)
        # A histogram has one step, so each is a new question.
        entry.question = Question(text, None if request.step == "bins" else plan.step())
