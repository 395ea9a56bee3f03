"""Words a study's descriptions for the person who decides on it. It needs no TensorFlow."""

from __future__ import annotations

import collections
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fedexec.policy.consent.wording import Finding, counted, listed, quoted, steps
from fedexec.policy.rules import Policy

CLIENT = "A client is one set of this site's rows, such as a ward's, and researchers see its ID."
SPLIT = 'A split is a named part of a client: one with a single file has only the split "train".'
_WAYS = {
    "not aggregated": "As it is, not combined over clients",
    "each client": "A separate value for each client",
    "other aggregate": "Another kind of aggregate: combined over clients, but not by a plain sum",
    "sum": "A plain sum over this site's clients, which the researcher sees",
    "secure sum": "A secure sum: masked, so that the researcher sees only the total of all sites",
    "private sum": "A private sum over people, made by this site's own code",
    "no data": "Values that do not come from this site's data",
}
# From this many numbers on, one answer could hold a small table.
_LARGE = 100
# With less, one answer alone can show what one person gave.
_LITTLE_NOISE = 1
_MOST_VALUES = 8
_KINDS = {"int": "whole number", "uint": "whole number", "bool": "yes-or-no value"}
# The parts of what `describe` gives.
Stage = dict[str, Any]
Read = dict[str, Any]
Value = dict[str, Any]


def render(stages: Sequence[Stage], policy: Policy | None = None) -> Finding:
    """For all the stages of one study."""
    reads = [read for stage in stages for read in stage["reads"]]
    leaves = [leaf for stage in stages for leaf in stage["leaves"] or ()]
    facts = {fact for stage in stages for fact in stage["facts"]}
    policy = policy or Policy()
    warnings = [*_of_leaves(stages, facts), *_of_reads(reads, facts), *_of_sums(leaves, policy)]
    sections: dict[str, Iterable[str]] = {
        "Warnings": warnings or ["None."],
        "What it reads": [*_columns(reads), *_files(reads)] or ["No columns and no files."],
        "What it keeps at this site": [*_state(reads), *_models(reads)] or ["Nothing."],
        "What leaves this site": _leaves(stages),
        "What the researcher can still choose after approval": _choices(stages, reads, facts),
        "What this description cannot tell": _cannot_tell(reads, leaves, facts),
    }
    return Finding.of("Programs, which the researcher has written.", sections)


def _columns(reads: Sequence[Read]) -> Iterator[str]:
    groups = collections.defaultdict(set)
    for read in reads:
        if read.get("columns") is not None:
            groups[_rows(read)].update(read["columns"])
        elif "columns" in read:
            tables = f", of the tables {listed(read['tables'])}" if "tables" in read else ""
            groups[f"Any columns that it chooses while it runs{tables}"].update(())
    for rows, columns in sorted(groups.items()):
        yield f"{rows}: {listed(columns)}" if columns else f"{rows}."
    yield from dict.fromkeys(filter(None, map(_use, reads)))


def _use(read: Read) -> str | None:
    if read.get("label"):
        inputs = ", ".join(read["inputs"])
        return f"Its examples have the inputs {inputs} and the label {read['label']}"
    return read.get("question") and f"It asks for {read['question']}"


def _rows(read: Read) -> str:
    if read["kind"] == "metadata":
        return "These entries of each client's metadata"
    columns = "These columns" if read["columns"] else "The number of rows"
    if "table" in read:
        columns += f" of the table {quoted(read['table'])},"
    rows = f"{columns} of the split {quoted(read['split'])}"
    if (share := read["holdout"]) is not None:
        side = "the" if read["split"] == "test" else "all but the"
        part = "people" if share == "any" else f"{share * 100:g}%"
        rows = f'{columns} of the split "train", in {side} {part} held out for testing'
    if read.get("where"):
        rows += f", where {read['where']}"
    if read["kind"] == "statistic":
        rows += f", for the built-in statistic {read['statistic']}"
    return rows


def _named(reads: Sequence[Read], kind: str) -> set[Any]:
    return {read["name"] for read in reads if read["kind"] == kind}


def _files(reads: Sequence[Read]) -> Iterator[str]:
    for kind, known, computed in (
        ("file", "These files, whole", "Any file whose path it computes while it runs."),
        ("file names", "The names of files that match", "The names of any files."),
        ("unknown", "Whatever these services give", ""),
    ):
        names = _named(reads, kind)
        if names - {None}:
            yield f"{known}: {listed(names - {None})}"
        if None in names:
            yield computed


def _state(reads: Sequence[Read]) -> Iterator[str]:
    for kind, verb in (("state kept", "stores"), ("state read", "reads back")):
        names = _named(reads, kind)
        parts = ["its own layers of the model"] * ("" in names)
        if named := names - {None, ""}:
            parts.append(f"the values named {listed(named)}")
        parts += ["values whose names it computes"] * (None in names)
        if parts:
            yield f"For each client it {verb} {' and '.join(parts)}."


def _models(reads: Sequence[Read]) -> Iterable[str]:
    def text(read: Read) -> str:
        where, size = "under a name that it chooses while it runs", "the limit model_bytes"
        if read["name"] is not None:
            where = f"as models/{read['name']}/CLIENT.keras"
            size = f"{math.ceil(read['most_bytes'] / 2**20):,} MiB"
        return (
            f"For each client it stores a Keras model {where}, of at most {size}, with that "
            "client's own layers if it has any. It replaces an earlier file of that name."
        )

    return dict.fromkeys(text(read) for read in reads if read["kind"] == "model kept")


def _leaves(stages: Sequence[Stage]) -> Iterator[str]:
    alike = collections.defaultdict(list)
    for number, stage in enumerate(stages, 1):
        alike[json.dumps(stage["leaves"])].append(number)
    for text, numbers in alike.items():
        margin = "\t" * (len(stages) > 1)
        if margin:
            yield f"Each time that {'one of ' * (len(numbers) > 1)}{steps(numbers)} runs:"
        if not (leaves := json.loads(text)):
            yield margin + ("Unknown." if leaves is None else "Nothing.")
        for way, values in _by_way(leaves or ()).items():
            yield f"{margin}{way}:"
            yield from (f"{margin}\t{line}" for line in _summed_up(values))


def briefly(stage: Stage) -> tuple[list[str], list[str]]:
    """What it reads and keeps; and what leaves, unless that could not be worked out."""
    reads, ways = stage["reads"], _by_way(stage["leaves"] or ())
    read = "; ".join(
        line[0].lower() + line[1:].rstrip(".") for line in [*_columns(reads), *_files(reads)]
    )
    does = [*[f"It reads {read}."] * bool(read), *_state(reads), *_models(reads)]
    return does, [f"{way}: {_amount(values)}." for way, values in ways.items()]


def _by_way(leaves: Iterable[Value]) -> dict[str, list[Value]]:
    groups = collections.defaultdict(list)
    for leaf in sorted(leaves, key=lambda leaf: list(_WAYS).index(leaf["how"])):
        groups[_way(leaf)].append(leaf)
    return groups


def _way(leaf: Value) -> str:
    if "privacy" not in leaf:
        return _WAYS[leaf["how"]]
    clip, noise, rate = map(leaf["privacy"].get, ("clip_norm", "noise_multiplier", "sampling_rate"))
    who = "everyone" if rate == 1 else f"each person with a chance of {rate * 100:g}%"
    return (
        f"{_WAYS[leaf['how']]}. It takes {who}, limits each person's part to a size (clip norm) "
        f"of {clip:g}, and adds " + (f"noise of {noise:g} times that" if noise else "no noise")
    )


def _choices(stages: Sequence[Stage], reads: Sequence[Read], facts: set[str]) -> Iterator[str]:
    yield "Which clients take part, and how often the program runs."
    for each_client, title in (
        (True, "For each client, such as its ID"),
        (False, "For all clients, such as a model's weights, settings or a secure sum's limits"),
    ):
        lines: dict[str, None] = {}
        for stage in stages:
            values = [value for value in stage["inputs"] if value["each_client"] == each_client]
            lines.update(dict.fromkeys(_summed_up(values)))
        if lines:
            yield f"{title}:"
            yield from (f"\t{line}" for line in lines)
    if any(read["kind"] == "statistic" for read in reads):
        yield "The bins, times and coefficients of a built-in statistic."
    if any("inputs" in read for read in reads):
        yield (
            "Who is held out for testing (any share, and any seed), and the means and scales by "
            "which the inputs are standardised."
        )
    if "seeds" in facts:
        yield "The seeds of the program's random numbers."
    yield "The wording of the program's own error messages."


def _cannot_tell(reads: Sequence[Read], leaves: Sequence[Value], facts: set[str]) -> Iterator[str]:
    if "earlier stage" in facts:
        yield (
            "It goes on from values that an earlier step of the same run left in the worker's "
            "memory. What that step read is listed above only if it is part of this study."
        )
    if _named(reads, "state read"):
        yield "What is in the values that it reads back: another program may have stored them."
    if _named(reads, "model kept"):
        yield (
            "What is in a model's file. The researcher makes it, and the worker never runs it. "
            "Open it only in Keras's safe mode, which is the default."
        )
    if any(leaf["how"] == "secure sum" for leaf in leaves):
        yield (
            "Which other sites take part in a secure sum. It hides this site's part only if they "
            "keep theirs to themselves. The policy's min_secure_workers says how many it takes."
        )
    yield "What the numbers mean. A sum can be built so that one person's values show in it."
    yield "What many runs reveal together, such as two sums that differ by one person."
    yield "Which of the rows and clients that it can read the program really uses."
    yield "What the researcher learns from errors, and from how long a run takes."


def _can_show_data(leaf: Value) -> bool:
    has_noise = "privacy" in leaf and leaf["privacy"]["noise_multiplier"] >= _LITTLE_NOISE
    return leaf["how"] != "no data" and not has_noise


def _of_leaves(stages: Sequence[Stage], facts: set[str]) -> Iterator[str]:
    sent = [[x for x in stage["leaves"] or () if _can_show_data(x)] for stage in stages]
    ways = {leaf["how"] for leaves in sent for leaf in leaves}
    if any(stage["leaves"] is None for stage in stages):
        yield "What leaves could not be worked out. Assume that all that it reads can leave."
    if "not aggregated" in ways:
        yield "Values leave that are not combined over clients. They can be the records themselves."
    if "each client" in ways:
        yield "A separate value leaves for each client. It can be that client's own records."
    if "lists values" in facts:
        yield "An aggregate lists or picks clients' own values, as a sample does."
    elif "other aggregate" in ways:
        yield (
            "An aggregate is not a plain sum. Like a maximum or a sample, it can be one client's "
            "own values, or a list of them."
        )
    if any(_size(leaf) is None for leaves in sent for leaf in leaves):
        yield "Nothing limits the size of what leaves, so it can hold all that is read."
    elif (most := max(map(_numbers_in, sent), default=0)) >= _LARGE:
        yield (
            f"{counted(most, 'number')} can leave at once. That is room enough to hide records "
            "in, and records can sometimes be worked out from a model's update."
        )


def _of_reads(reads: Sequence[Read], facts: set[str]) -> Iterator[str]:
    computed = {read["kind"] for read in reads if read.get("name", read.get("columns")) is None}
    if services := _named(reads, "unknown"):
        yield f"It asks for {listed(services)}, which cannot be described. It may read anything."
    if computed & {"examples", "metadata", "statistic", "features"}:
        yield "It chooses columns while it runs, so it can read any column of any split."
    if computed & {"file", "file names"}:
        yield (
            "It computes a path while it runs, so it can read any file inside the worker's --data "
            "and --allow-read."
        )
    elif _named(reads, "file"):
        yield "It opens files itself, so it sees every column in them."
    if computed & {"state read", "state kept"}:
        yield "It chooses while it runs which of the clients' stored values to use."
    if clients := _named(reads, "named client"):
        yield f"It singles out clients by name, whichever take part: {listed(clients)}."
    if "reads outside clients" in facts:
        yield "It reads the site's data outside any one client's own work."
    asked = {read.get("step") for read in reads}
    if asked & {"distinct", "event_times"}:
        yield "A statistic lists the values that occur in a column, such as each time of an event."
    if asked & {"at_times", "risk_sets"}:
        yield "A statistic sends sums for each time of an event, which can be one person's values."
    if "ranks" in asked:
        yield "Quartiles can be used to find one person's value, unless the policy has min_people."
    if "prints" in facts:
        yield "It prints to the worker's log, so records can end up there."


def _of_sums(leaves: Sequence[Value], policy: Policy) -> Iterator[str]:
    if private := [leaf for leaf in leaves if "privacy" in leaf]:
        if any(map(_can_show_data, private)):
            yield "A private sum has little or no noise, so one person's part can show in it."
        yield "Each run of a private sum reveals more. Only the policy's budget limits the total."
    if any(leaf["how"] in ("sum", "secure sum") for leaf in leaves):
        least = {"clients": policy.min_clients, "people": policy.min_people}
        few = " or ".join(f"fewer than {n} {what}" for what, n in least.items() if (n or 1) > 1)
        yield (
            "The researcher chooses the clients, and a sum over one client is that client's own "
            "value. "
        ) + (
            f"The site refuses a sum that has read {few}."
            if few
            else "Without the rule min_clients or min_people, no group is too small."
        )


def _size(value: Value) -> int | None:
    """How many numbers it holds, or None if nothing limits its size."""
    shape = value["shape"]
    if shape is None or None in shape or value["dtype"] == "string":
        return None
    # No machine holds more, and Python refuses to print a number of thousands of digits.
    return 2**63 if sum(n.bit_length() - 1 for n in shape) >= 63 else math.prod(shape)


def _numbers_in(values: Iterable[Value]) -> int:
    return sum(_size(value) or 0 for value in values)


def _summed_up(values: Sequence[Value]) -> list[str]:
    """A line for each name, up to a few. Those without a limit come first, then the largest."""
    groups = collections.defaultdict(list)
    for value in values:
        groups[_size(value) is None, value["name"]].append(value)
    keys = sorted(groups, key=lambda key: (not key[0], -_numbers_in(groups[key])))
    shown = keys if len(keys) <= _MOST_VALUES + 1 else keys[:_MOST_VALUES]
    lines = [f"{quoted(key[1])}: " * bool(key[1]) + _amount(groups[key]) for key in shown]
    if rest := [value for key in keys[len(shown) :] for value in groups[key]]:
        lines.append(f"under {len(keys) - len(shown):,} more names: {_amount(rest)}")
    return lines


def _amount(values: Sequence[Value]) -> str:
    dtypes = sorted({value["dtype"] for value in values})
    if len(values) > 1:
        endless = sum(_size(value) is None for value in values)
        sizes = [counted(_numbers_in(values), "number")] * (endless < len(values))
        sizes += [f"{counted(endless, 'value')} of any size"] * bool(endless)
        return f"{' and '.join(sizes)} ({len(values):,} arrays of {', '.join(dtypes)})"
    (dtype,), shape = dtypes, values[0]["shape"]
    if dtype == "dataset":
        return "a table with any number of rows"
    if dtype == "string":
        return "a text of any length" if shape == [] else "texts of any length"
    noun, count = _KINDS.get(dtype.rstrip("0123456789"), "number"), _size(values[0])
    layout = " x ".join("any" if n is None else str(n) for n in (shape or [])[:8])
    details = f"{dtype}, {layout}" if 1 < len(shape or []) <= 8 else dtype
    return f"{f'any amount of {noun}s' if count is None else counted(count, noun)} ({details})"
