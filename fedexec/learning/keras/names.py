"""Names for metrics that do not depend on what else the process has built.

Keras numbers whatever has no name: a second `AUC()` is `auc_1`, though it is another builder's.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import re
import sys
from collections.abc import Iterator
from typing import Any

from fedexec.learning.keras.adapters import PACKAGES, adapter_class
from fedexec.learning.keras.tracing import replaced_method

_renamed: contextvars.ContextVar[dict[str, str]] = contextvars.ContextVar("fedexec_names")


@contextlib.contextmanager
def numbered_afresh() -> Iterator[None]:
    """Notes each name that Keras makes up. It keeps them, since a model's layers must differ."""
    renamed: dict[str, str] = {}
    counts: collections.Counter[str] = collections.Counter()

    def note(original: Any, stem: str, *args: Any, **kwargs: Any) -> str:
        name = original(stem, *args, **kwargs)
        renamed[name] = f"{stem}_{counts[stem]}" if counts[stem] else stem
        counts[stem] += 1
        return name

    with contextlib.ExitStack() as stack:
        stack.callback(_renamed.reset, _renamed.set(renamed))
        for keras in filter(None, map(sys.modules.get, PACKAGES)):
            module, function = adapter_class(keras).NAMER
            stack.enter_context(
                replaced_method(sys.modules[f"{keras.__name__}.{module}"], function, note)
            )
        yield


def stable(name: str) -> str:
    """A metric's name, which may begin with its output's, as it would be in a new process."""
    renamed = _renamed.get()
    made_up = "|".join(map(re.escape, sorted(renamed, key=len, reverse=True)))
    pattern = rf"(?<![^_])({made_up})(?![^_])(?!_\d)"
    return re.sub(pattern, lambda match: renamed[match[1]], name) if renamed else name
