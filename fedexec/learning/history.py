"""What a run of `train` leaves."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

from fedexec.display import html_table
from fedexec.learning.metric_rows import Row

if TYPE_CHECKING:
    import matplotlib.figure
    import pandas

_ROWS_AT_EACH_END = 4


class History:
    """The result of `train`.

    Attributes:
        state: The process's state after the last round.
        weights: The model's weights in that state, for `to_keras` or an evaluation.
    """

    def __init__(self, state: Any, weights: Any, rows: list[Row]) -> None:
        self.state = state
        self.weights = weights
        self._rows = rows

    def to_dataframe(self) -> pandas.DataFrame:
        """Returns a row for each round: `round`, the round's metrics, and `eval/` for evaluation.

        The names of nested metrics are joined with `/`. Rounds without evaluation have NaN there.
        """
        import pandas

        return pandas.DataFrame(self._rows, columns=self._columns())

    def plot(self) -> matplotlib.figure.Figure:
        """Returns a figure with a panel for each metric, in training and in evaluation.

        Raises:
            FedexecError: If no round has a number to plot.
            ModuleNotFoundError: If matplotlib is not installed.
        """
        if importlib.util.find_spec("matplotlib") is None:
            raise ModuleNotFoundError(
                "History.plot needs matplotlib. Run:\n\n    pip install matplotlib",
                name="matplotlib",
            )
        from fedexec.learning.plot import plot_rounds

        return plot_rounds(self._rows)

    def __repr__(self) -> str:
        last = self._rows[-1] if self._rows else {}
        numbers = [f"{k}={_cell(v)}" for k, v in last.items() if isinstance(v, float)]
        return f"History({', '.join([f'rounds={len(self._rows)}', *numbers])})"

    def _repr_html_(self) -> str:
        columns, end = self._columns(), _ROWS_AT_EACH_END
        rows = self._rows
        if len(rows) > 2 * end + 1:
            rows = [*rows[:end], dict.fromkeys(columns, "…"), *rows[-end:]]
        return html_table(columns, [[_cell(row.get(name, "")) for name in columns] for row in rows])

    def _columns(self) -> list[str]:
        return list(dict.fromkeys(["round", *(name for row in self._rows for name in row)]))


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return f"{len(value)} values"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
