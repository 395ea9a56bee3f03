"""Keeps proposals and refused calls for the site's operator, and honours the decisions."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from absl import logging

from fedexec.errors import PolicyError
from fedexec.limits import Limits
from fedexec.policy.analysis import Analysis
from fedexec.policy.audit import Entry
from fedexec.policy.consent import study as states
from fedexec.policy.consent.description import describe
from fedexec.policy.consent.study import Part, Store, Study, Unreadable

MOST_DESCRIPTION_BYTES = 2**22


class Approvals:
    """Reads the decisions anew for each request. Without `--state-dir` it keeps nothing."""

    def __init__(
        self,
        state_dir: str | None,
        limits: Limits,
        count_clients: Callable[[], int],
        *,
        policy: str | None,
        audit_log: str | None,
        **more: Any,
    ) -> None:
        self._store = None if state_dir is None else Store(state_dir)
        self._limits, self._count_clients = limits, count_clients
        paths = {"policy": policy and os.path.expanduser(policy), "audit_log": audit_log}
        self._paths = {flag: path and os.path.abspath(path) for flag, path in paths.items()}
        self._paths.update(more)
        self._lock = threading.Lock()
        # Where to look first, so that a round costs no more at a site with many studies.
        self._approved_by: dict[tuple[str | None, str | None], str] = {}
        # At once, since `review audit` and `review budget` need them before any study has come.
        if self._store is not None and (any(paths.values()) or self._store.folder.is_dir()):
            self._store.note_worker_paths(self._paths)

    def approves(self, entry: Entry) -> bool:
        """Whether an approval covers a call. Its entry then names the study."""
        key = entry.coordinator, entry.fingerprint

        def allows(study: Study | None) -> bool:
            return study is not None and study.covers(*key) and study.status == states.APPROVED

        if not allows(self.find(self._approved_by.get(key, ""))):
            if (study := next(filter(allows, self._studies()), None)) is None:
                return False
            self._approved_by[key] = study.id
        entry.study = self._approved_by[key]
        return True

    def keep_refused(
        self, plan: Analysis, as_part: Callable[[Analysis], Part], entry: Entry
    ) -> str:
        """Keeps a call that no study has. Returns where it stands, to follow the refusal."""
        if self._store is None:
            return ""
        studies = [s for s in self._studies() if s.covers(entry.coordinator, plan.fingerprint)]
        study = max(studies, key=lambda s: s.latest.time if s.latest else s.time, default=None)
        if study is None:
            try:
                study = self.keep(entry, None, "", [as_part(plan)], [describe(plan)])
            except Exception as error:  # Whatever it is, the answer must be the refusal.
                logging.warning("A refused call was not kept for review: %r", str(error))
                return " The site could not keep this call for review: its log says why."
        entry.study = study.id
        return f" {_after_refusal(study)}"

    def store(self) -> Store:
        if self._store is None:
            raise PolicyError("The site keeps no proposals: its worker needs --state-dir.")
        return self._store

    def keep(
        self,
        entry: Entry,
        title: str | None,
        purpose: str,
        parts: Sequence[Part],
        descriptions: Sequence[dict[str, Any]],
    ) -> Study:
        """What an operator may have read is never replaced, so a full store refuses."""
        store, asked = self.store(), (entry.coordinator, entry.address, states.timestamp())
        study = Study(*asked, title, purpose, self._count_clients(), parts)
        with self._lock:
            if (kept := self.find(study.id)) is not None:
                if kept.digest != study.digest:
                    raise PolicyError("Another study has this one's ID. Change the title.")
                with contextlib.suppress(Unreadable):
                    store.descriptions(kept)
                    return kept
            else:
                self._check_room(study)
            if len(json.dumps(descriptions)) > MOST_DESCRIPTION_BYTES:
                raise PolicyError("The study's description would be too long to read. Split it.")
            store.note_worker_paths(self._paths)
            store.add(kept or study, descriptions)
        logging.info("study %s waits for review, coordinator=%r", study.id, study.coordinator)
        return self.find(study.id) or study

    def _check_room(self, new: Study) -> None:
        """Refused calls are counted apart, so that they cannot crowd out a proposal."""
        waiting = sum(
            study.status == states.PENDING
            for study in self._studies()
            if study.coordinator == new.coordinator and (study.title is None) == (new.title is None)
        )
        what = "refused calls" if new.title is None else "proposals"
        self._limits.check(
            "pending_studies", waiting + 1, f"The number of {what} that wait for the site's review"
        )

    def find(self, study_id: str) -> Study | None:
        with contextlib.suppress(Unreadable):
            return self._store.find(study_id) if self._store else None
        return None

    def _studies(self) -> list[Study]:
        with contextlib.suppress(Unreadable):
            return list(self._store.studies()) if self._store else []
        return []


def _after_refusal(study: Study) -> str:
    if study.status != states.PENDING:
        verdict = " The site rejected it." * (study.status == states.REJECTED)
        note = note_for_researcher(study)[:1000]
        return f"It belongs to the study {study.id}.{verdict} {note}".rstrip()
    waits = f"It waits for the site's review as {study.id}."
    if study.title is not None:
        return waits
    if (statistic := study.refused_statistic) is None:
        return f"{waits} Federation.propose asks for a whole study at once."
    return (
        f"{waits} That is one step of {statistic}, and any further step needs an approval of its "
        f'own. The site can allow them all with "statistics": ["{statistic}"] in its policy.'
    )


def note_for_researcher(study: Study) -> str:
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
