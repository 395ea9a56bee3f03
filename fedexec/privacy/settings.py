"""What a researcher asks the sites to apply."""

from __future__ import annotations

import dataclasses
import json
from typing import Annotated, Any

from fedexec.errors import ArgumentError
from fedexec.privacy import accounting
from fedexec.validation import Model, Number, Whole, must_be


class _Settings(Model):
    """Beyond these ranges, the sums would overflow or the accountant lose its precision."""

    clip_norm: Annotated[
        Number, must_be("a number from 1e-12 to 1e12", lambda n: 1e-12 <= n <= 1e12)
    ]
    noise_multiplier: Annotated[
        Number, must_be("0, or a number from 0.001 to 1000", lambda n: n == 0 or 1e-3 <= n <= 1e3)
    ]
    sampling_rate: Annotated[
        Number, must_be("a number from 1e-6 to 1", lambda n: 1e-6 <= n <= 1)
    ] = 1.0


class _Calls(Model):
    rounds: Annotated[Whole, must_be("a whole number from 0", lambda n: n >= 0)]
    delta: Annotated[Number, must_be("a number between 0 and 1", lambda n: 0 < n < 1)]


@dataclasses.dataclass(frozen=True)
class Privacy:
    """Differential privacy for each person, applied by each site's own worker.

    Attributes:
        clip_norm: The greatest L2 norm that one person's result may have.
        noise_multiplier: The noise's standard deviation, in units of `clip_norm`. 0 adds none,
            and no site with a budget allows that.
        sampling_rate: The chance with which each person is drawn for a call.

    Raises:
        ArgumentError: If a setting is out of its range.
    """

    clip_norm: float
    noise_multiplier: float
    sampling_rate: float = 1.0

    def __post_init__(self) -> None:
        vars(self).update(_Settings(**vars(self)))

    def epsilon(self, rounds: int, delta: float) -> float:
        """The least budget with which a site that has spent nothing yet allows that many calls."""
        calls = _Calls(rounds=rounds, delta=delta)
        cost = accounting.cost(self.noise_multiplier, self.sampling_rate)
        return accounting.Spending(latest=cost, repeats=calls.rounds).least_budget(calls.delta)


def checked(privacy: Any) -> Privacy:
    if not isinstance(privacy, Privacy):
        raise ArgumentError(
            "privacy must be a fedexec.Privacy, such as fedexec.Privacy(clip_norm=1.0, "
            f"noise_multiplier=2.0), but is {privacy!r}."
        )
    return privacy


def to_json(privacy: Privacy) -> str:
    """This form is part of the protocol."""
    return json.dumps(dataclasses.asdict(privacy))


def from_json(text: bytes) -> Privacy:
    return Privacy(**dict(_Settings.received(text, "this setting of privacy", "fedexec.Privacy")))
