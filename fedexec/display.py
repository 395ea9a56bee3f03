"""How fedexec's objects look in a notebook."""

from __future__ import annotations

import html
from collections.abc import Iterable


def html_table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    """Returns an HTML table. Every cell is escaped, since sites choose their own names."""
    body = "".join(_row("td", row) for row in rows)
    # Jupyter would otherwise typeset text between dollar signs as mathematics.
    return (
        '<table class="tex2jax_ignore mathjax_ignore">'
        f"<thead>{_row('th', header)}</thead><tbody>{body}</tbody></table>"
    )


def _row(tag: str, cells: Iterable[object]) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"
