"""The results as a picture: a panel for each workload, a bar for each contender."""

from __future__ import annotations

import math
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.report import Results

_COLUMNS = 4
_COLOURS = {
    "floor": "#444444",
    "remote": "#0072b2",
    "stock": "#e69f00",
    "flower": "#cc79a7",
    "pfl_research": "#009e73",
}


def draw(results: Results, path: Path) -> None:
    names = [name for name in CONTENDERS if any(name in found for found in results.values())]
    columns, rows = min(len(results), _COLUMNS), math.ceil(len(results) / _COLUMNS)
    size = (2.8 + 2 * columns, rows * (0.7 + 0.27 * len(names)))
    figure = Figure(size, dpi=130, layout="constrained")
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    for unused in panels[len(results) :]:
        unused.set_visible(False)
    for panel, (workload, found) in zip(panels, results.items()):
        bars = panel.barh(
            [CONTENDERS[name].label for name in names],
            [found[name].median() if name in found else 0 for name in names],
            color=[_COLOURS[CONTENDERS[name].function.partition(":")[0]] for name in names],
        )
        labels = [f"{bar.get_width():.2f}" if bar.get_width() else "not run" for bar in bars]
        panel.bar_label(bars, labels, padding=3, fontsize=9)
        panel.set(title=workload, xticks=[], xmargin=0.3)
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Seconds for a warm round (shorter is better)", fontsize=10)
    figure.savefig(path)
