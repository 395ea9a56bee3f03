"""The results as Markdown tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.race import CHECKED_ROUND, Result

Results = Mapping[str, Mapping[str, Result]]

_RIVALS = {
    "Times as fast as stock TFF": ["stock"],
    "Times as fast as stock TFF with DATASET_ITERATOR": ["stock-iterator"],
    "Times as fast as Flower's best mode": ["flower-simulation", "flower-grpc"],
    "Times as fast as pfl-research's best mode": ["pfl", "pfl-processes"],
}
_CLEARLY = 0.9


def details(workload: str, results: Mapping[str, Result]) -> str:
    header = [
        workload,
        "Kernels",
        "Round, s",
        "Busy cores",
        "Setup, s",
        "First round, s",
        "Peak, MB",
        "Held, MB",
        "Wire, MB",
    ]
    rows = [
        [
            CONTENDERS[name].label,
            str(result.kernels or "its own"),
            f"{result.median():.3f}",
            f"{result.busy_cores():.2f}",
            f"{result.setup_seconds:.1f}",
            f"{result.first_round.seconds:.2f}",
            f"{result.peak_bytes / 1e6:,.0f}",
            f"{result.held_bytes / 1e6:,.0f}",
            "" if not (wire := result.median("wire_bytes")) else f"{wire / 1e6:,.1f}",
            "" if not (trips := result.median("round_trips")) else f"{trips:,.0f}",
            f"{result.loss:.4f}{'' if result.same_loss else ' (differs)'}",
        ]
        for name, result in results.items()
    ]
    return table([*header, "Round trips", f"Loss after round {CHECKED_ROUND}"], rows)


def ratios(name: str, results: Results) -> str:
    """How one contender compares with its rivals and the floor, on each workload."""

    def cell(found: Mapping[str, Result], rivals: Sequence[str], inverse: bool = False) -> str:
        present = [found[rival] for rival in rivals if rival in found]
        if not present or name not in found:
            return ""
        pair = [min(present, key=Result.median), found[name]]
        return "{:.2f} ({:.2f}–{:.2f})".format(*Result.over(*(pair[::-1] if inverse else pair)))

    rows = [
        [title, *(cell(r, rivals) for r in results.values())] for title, rivals in _RIVALS.items()
    ]
    rows.append(["Time over the floor's", *(cell(r, ["floor"], True) for r in results.values())])
    return table([CONTENDERS[name].label, *results], [row for row in rows if any(row[1:])])


def under_the_floor(results: Results) -> list[str]:
    """Whoever clearly beats the floor in every turn shows that it is no floor."""
    return [
        f"{workload}: {name} beats the floor, so the floor needs tuning."
        for workload, found in results.items()
        for name, result in found.items()
        if "floor" in found and result.over(found["floor"])[2] < _CLEARLY
    ]


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    first, *widths = [max(map(len, column)) for column in zip(header, *rows)]
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in widths)]
    return "\n".join(
        f"| {' | '.join([title.ljust(first), *map(str.rjust, cells, widths)])} |"
        for title, *cells in [header, rule, *rows]
    )
