"""Keeps proposals and refused calls for the site's operator, and honours the decisions."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from absl import logging

from fedexec.concurrency.threads import finish
from fedexec.errors import PolicyError
from fedexec.executors.strategies import plan
from fedexec.language import syntax
from fedexec.policy.analysis import private_statistic_in, statistic_in
from fedexec.policy.audit import Entry
from fedexec.policy.consent import study as states
from fedexec.policy.consent.description.derive import describe
from fedexec.policy.consent.study import Part, Store, Study, Unreadable
from fedexec.policy.rules import Policy
from fedexec.transport.streaming import encoding
from fedexec.transport.streaming.framing import ProtocolError, Received
from fedexec.transport.streaming.protocol_pb2 import Decision
from fedexec.worker.guarded_strategy import objections
from fedexec.worker.proposals.answers import after_refusal, answer
from fedexec.worker.proposals.plans import plan_call
from fedexec.worker.worker_options import WorkerOptions

MOST_STAGES = 1000
MOST_DESCRIPTION_BYTES = 2**22

Load = Callable[[bytes, bytes], syntax.Function]


class Proposals:
    """Reads the decisions anew for each request. Without `--state-dir` it keeps nothing."""

    def __init__(
        self, options: WorkerOptions, load: Load, count_clients: Callable[[], int]
    ) -> None:
        self._store = None if options.state_dir is None else Store(options.state_dir)
        self._limits, self._load, self._count_clients = options.limits(), load, count_clients
        policy = options.policy and os.path.expanduser(options.policy)
        paths = {"policy": policy, "audit_log": options.audit_log}
        self._paths = {flag: path and os.path.abspath(path) for flag, path in paths.items()}
        self._lock = threading.Lock()
        # Where to look first, so that a round costs no more at a site with many studies.
        self._approved_by: dict[tuple[str | None, str | None], str] = {}
        # At once, since `review audit` and `review budget` need them before any study has come.
        if self._store is not None and (any(paths.values()) or self._store.folder.is_dir()):
            self._store.note_worker_paths(self._paths)

    def receive(self, received: Received, policy: Policy, entry: Entry) -> Decision:
        """Keeps a proposal, unless it is there already. No fingerprint is taken on trust."""
        if self._store is None:
            raise PolicyError("The site keeps no proposals: its worker needs --state-dir.")
        proposal = received.message.proposal
        self._limits.check("proposal_bytes", received.size, "The size of a proposal in bytes")
        if not 0 < sum(len(call.stages) for call in proposal.calls) <= MOST_STAGES:
            raise PolicyError(f"A study must have from 1 to {MOST_STAGES:,} stages. Split it.")
        states.check_claims(proposal.title, proposal.purpose, [c.name for c in proposal.calls])
        found: dict[str, tuple[Part, dict[str, Any]]] = {}

        def note(name: str, fingerprint: str, roots: Sequence[plan.Node]) -> None:
            if fingerprint not in found:
                found[fingerprint] = _part(name, fingerprint, roots), describe(roots)

        decoder = encoding.Decoder(received.blobs, self._limits, _Functions(self._load).get)
        for call in proposal.calls:
            finish(plan_call(call.stages, decoder, functools.partial(note, call.name)))
        parts, descriptions = zip(*found.values())
        study = self._new(entry, proposal.title, proposal.purpose, parts)
        study = self._keep(self._store, study, lambda: descriptions)
        entry.study = study.id
        return answer(study, policy)

    def decision(self, study_id: str, coordinator: str | None, policy: Policy) -> Decision:
        """An empty one, unless this coordinator has such a study here."""
        study = self._find(study_id)
        return answer(study, policy) if study and study.coordinator == coordinator else Decision()

    def approves(self, entry: Entry) -> bool:
        """Whether an approval covers a call. Its entry then names the study."""
        key = entry.coordinator, entry.fingerprint

        def allows(study: Study | None) -> bool:
            return study is not None and study.covers(*key) and study.status == states.APPROVED

        if not allows(self._find(self._approved_by.get(key, ""))):
            if (study := next(filter(allows, self._studies()), None)) is None:
                return False
            self._approved_by[key] = study.id
        entry.study = self._approved_by[key]
        return True

    def keep_refused(self, roots: Sequence[plan.Node], entry: Entry) -> str:
        """Keeps a call that no study has. Returns where it stands, to follow the refusal."""
        if self._store is None or (fingerprint := entry.fingerprint) is None:
            return ""
        studies = [s for s in self._studies() if s.covers(entry.coordinator, fingerprint)]
        study = max(studies, key=lambda s: s.latest.time if s.latest else s.time, default=None)
        if study is None:
            try:
                study = self._new(entry, None, "", [_part("", fingerprint, roots)])
                study = self._keep(self._store, study, lambda: [describe(roots)])
            except Exception as error:  # Whatever it is, the answer must be the refusal.
                logging.warning("A refused call was not kept for review: %r", str(error))
                return " The site could not keep this call for review: its log says why."
        entry.study = study.id
        return f" {after_refusal(study)}"

    def _new(self, entry: Entry, title: str | None, purpose: str, parts: Sequence[Part]) -> Study:
        asked = entry.coordinator, entry.address, states.timestamp()
        return Study(*asked, title, purpose, self._count_clients(), parts)

    def _keep(self, store: Store, study: Study, derive: Callable[[], Sequence[Any]]) -> Study:
        """What an operator may have read is never replaced, so a full store refuses."""
        with self._lock:
            if (kept := self._find(study.id)) is not None:
                if kept.digest != study.digest:
                    raise PolicyError("Another study has this one's ID. Change the title.")
                with contextlib.suppress(Unreadable):
                    store.descriptions(kept)
                    return kept
            else:
                self._check_room(study)
            descriptions = derive()
            if len(json.dumps(descriptions)) > MOST_DESCRIPTION_BYTES:
                raise PolicyError("The study's description would be too long to read. Split it.")
            store.note_worker_paths(self._paths)
            store.add(kept or study, descriptions)
        logging.info("study %s waits for review, coordinator=%r", study.id, study.coordinator)
        return self._find(study.id) or study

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

    def _find(self, study_id: str) -> Study | None:
        with contextlib.suppress(Unreadable):
            return self._store.find(study_id) if self._store else None
        return None

    def _studies(self) -> list[Study]:
        with contextlib.suppress(Unreadable):
            return list(self._store.studies()) if self._store else []
        return []


class _Functions:
    """A proposal holds each of its computations once, whatever the worker has seen before."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._loaded: dict[bytes, syntax.Function] = {}

    def get(self, digest: bytes, serialized: bytes | None) -> syntax.Function:
        if digest not in self._loaded:
            if serialized is None:
                raise ProtocolError("a proposal that lacks one of its computations")
            self._loaded[digest] = self._load(digest, serialized)
        return self._loaded[digest]


def _part(name: str, fingerprint: str, roots: Sequence[plan.Node]) -> Part:
    requests = statistic_in(roots), private_statistic_in(roots)
    statistics = [request.statistic if request else None for request in requests]
    return Part(name, fingerprint, objections(roots), *statistics)
