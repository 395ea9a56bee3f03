"""Keeps what a graph prints from steering the terminal of the site that runs it."""

from __future__ import annotations

import re

from fedexec.graphs.nodes import AttrValue, GraphDef, bodies, intercept

# All control characters but tabs and line ends.
_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"
_REPLACING = {
    "pattern": AttrValue(s=_CONTROL.encode()),
    "rewrite": AttrValue(s=b"?"),
    "replace_global": AttrValue(b=True),
}


def tame_prints(graph: GraphDef) -> None:
    for nodes, in_function in bodies(graph):
        for node in [node for node in nodes if node.op in ("Print", "PrintV2")]:
            for key in {"end", "message"} & set(node.attr):
                text = node.attr[key].s.decode(errors="replace")
                node.attr[key].s = re.sub(_CONTROL, "?", text).encode()
            if node.op == "PrintV2" and node.input:  # The other escapes its tensors itself.
                intercept(nodes, in_function, node, 0, "tamed", "StaticRegexReplace", **_REPLACING)
