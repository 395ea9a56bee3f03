"""Decides whom a worker serves."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import grpc

from fedexec.errors import ArgumentError, PolicyError, facts
from fedexec.pki.certificates import COORDINATOR, WORKER, Certificate
from fedexec.pki.folders import MemberFolder
from fedexec.policy.rules import Policy, PolicyFile, refusal
from fedexec.transport.channels import addresses
from fedexec.worker.budget import SiteBudget
from fedexec.worker.worker_options import WorkerOptions

# With two, each could work out the other's part from the total.
_SECURE_WORKERS = 3
_certificate = functools.lru_cache(maxsize=256)(Certificate)


@dataclasses.dataclass(frozen=True)
class Caller:
    address: str
    certificate: Certificate | None

    @property
    def name(self) -> str | None:
        return self.certificate.name if self.certificate else None


class Admission:
    """Raises `ArgumentError` if the certificates or the policy cannot be used."""

    def __init__(self, options: WorkerOptions) -> None:
        self.credentials = MemberFolder(options.certs, WORKER) if options.certs else None
        self._policy = PolicyFile(options.policy, knows_callers=self.credentials is not None)
        self._options, self.budget = options, SiteBudget(options)
        try:
            self.budget.check(self._policy.current())
        except PolicyError as error:
            raise ArgumentError(facts(error).detail or facts(error).message) from None

    def identify(self, context: grpc.ServicerContext) -> Caller:
        proven = context.auth_context().get("x509_pem_cert") if self.credentials else None
        return Caller(self._options.join or context.peer(), proven and _certificate(proven[0]))

    def admit(self, caller: Caller) -> Policy:
        """The rules for a request. Asked every time, since connections outlive certificates."""
        policy = self._policy.current()
        self.budget.check(policy)
        if self.credentials is None:
            return policy
        if (certificate := caller.certificate) is None:
            raise PolicyError("The coordinator's certificate is missing.")
        member = self.credentials.current()
        if trouble := member.why_unusable():
            raise PolicyError(f"The site's {trouble}.")
        if fault := member.revoked(certificate):
            raise PolicyError(f"The certificate of the coordinator {caller.name!r} {fault}.")
        if fault := certificate.date_fault():
            raise PolicyError(f"The coordinator's certificate {fault}. Issue a new one.")
        if certificate.role not in (None, COORDINATOR):
            raise PolicyError(f"A certificate with the role {certificate.role!r} cannot command.")
        if self._options.join and certificate.hosts:
            host = addresses.split(self._options.join)[0]
            if not certificate.names_host(host):
                raise PolicyError(
                    f"The coordinator's certificate is wrongly named: it is for "
                    f"{certificate.hosts}, and the worker dialled {host!r}. Issue it again with "
                    "that --host."
                )
        if policy.coordinators is None and certificate.role is None:
            reason = f"the certificate of {caller.name!r} has no role, so the policy must name it"
            raise refusal("coordinators", reason)
        if policy.coordinators is not None and caller.name not in policy.coordinators:
            raise refusal("coordinators", f"it does not name {caller.name!r}")
        return policy

    def balance(self) -> dict[str, float]:
        return self.budget.balance(self._policy.current())

    def check_secure_peers(self, names: Sequence[str]) -> None:
        """One certificate is one worker, however many processes use it."""
        policy = self._policy.current()
        least = policy.min_secure_workers or (_SECURE_WORKERS if self._options.has_data else 1)
        # Another authority's certificates may serve in either role.
        count = len(set(names) - (policy.coordinators or frozenset()))
        if count < least:
            raise refusal(
                "min_secure_workers",
                f"a secure sum needs {least} workers with clients in the call, and has {count}. "
                "Add sites, or ask the site to lower that in its --policy",
            )
