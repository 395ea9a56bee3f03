"""Data frames that hold a site's text as it is, and spell out its control characters in print."""

from __future__ import annotations

from typing import Any

import pandas as pd

from fedexec.display import printable


class _Printable:
    def to_string(self, *arguments: Any, **options: Any) -> Any:
        """pandas' `repr` comes through here."""
        text = super().to_string(*arguments, **options)  # type: ignore[misc]
        return text and printable(text, keep="\n")


class SiteSeries(_Printable, pd.Series):
    _constructor = property(lambda _: SiteSeries)
    _constructor_expanddim = property(lambda _: SiteFrame)


class SiteFrame(_Printable, pd.DataFrame):
    _constructor = property(lambda _: SiteFrame)
    _constructor_sliced = property(lambda _: SiteSeries)
