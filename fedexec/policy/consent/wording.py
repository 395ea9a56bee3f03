"""How names, amounts and lists are written for a site, so that no researcher's text can mislead."""

from __future__ import annotations

import dataclasses
import itertools
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from fedexec.display import printable

WIDTH = 80
_LONGEST_NAME = 200


@dataclasses.dataclass(frozen=True)
class Finding:
    """What the worker found in a cohort, or in all of a study's programs.

    Each tab at the start of a section's line is a level of indentation.
    """

    head: str
    sections: dict[str, list[str]]

    @classmethod
    def of(cls, head: str, sections: dict[str, Iterable[str]]) -> Finding:
        whole = {title: list(lines) for title, lines in sections.items()}
        return cls(head, {title: lines for title, lines in whole.items() if lines})

    def __str__(self) -> str:
        return "\n\n".join([self.head, *itertools.starmap(section, self.sections.items())])


def section(title: str, lines: Iterable[str]) -> str:
    return "\n".join([title, *map(_bullet, lines)])


def _bullet(line: str) -> str:
    text = line.lstrip("\t")
    margin = "  " * (1 + len(line) - len(text))
    first, *rest = textwrap.wrap(printable(text, keep=""), WIDTH - len(margin) - 3)
    # So that no part of a name can pass for a bullet.
    rest = ["\\" * part.startswith("-") + part for part in rest]
    return f"\n{margin}  ".join([f"{margin}- {first}", *rest])


def quoted(name: str) -> str:
    """No name can end its own quotes, begin a line, or steer a terminal."""
    shown = printable(name[:_LONGEST_NAME].replace("\\", "\\\\").replace('"', '\\"'), keep="")
    rest = len(name) - _LONGEST_NAME
    return f'"{shown}"' + (f" (and {counted(rest, 'more character')})" if rest > 0 else "")


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(quoted, sorted(set(names))))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def steps(numbers: Sequence[int]) -> str:
    """As in "step 1", or "steps 1, 3-5". The numbers rise."""
    pairs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in pairs]
    text = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"steps {text}" if numbers[1:] else f"step {text}"


def minute(timestamp: str) -> str:
    return timestamp[:16].replace("T", " ")


def one_line(text: str | None, otherwise: str, width: int = 50) -> str:
    """Another's text, in quotes, so that it cannot pass for `otherwise` or for further columns."""
    if text is None:
        return otherwise
    text = " ".join(text.split())
    return quoted(text if len(text) <= width else f"{text[: width - 3]}...")


def paragraphs(text: str) -> list[str]:
    """Without the runs of spaces and of empty lines by which text could lay itself out."""
    return [" ".join(line.split()) for line in text.split("\n") if line.strip()]


def marked(label: str, text: str) -> Iterator[str]:
    """Every line is marked, and short enough that no terminal breaks it into an unmarked one."""
    if not text.strip():
        return
    for paragraph in paragraphs(f"{label}: {text}"):
        shown = printable(paragraph, keep="")
        # Outside ASCII, a character may take two columns.
        width = (WIDTH - 4) // (1 if all(c < "\u1100" for c in shown) else 2)
        yield from (f"  > {line}" for line in textwrap.wrap(shown, width))
