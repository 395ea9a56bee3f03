"""The columns that a site shows to coordinators."""

from __future__ import annotations

from collections.abc import Iterable

from fedexec.data.data_options import DataOptions
from fedexec.data.dictionary.draft import draft
from fedexec.data.dictionary.format import Column, Dictionary
from fedexec.data.dictionary.source import DescribedSource
from fedexec.data.sources.source import Source
from fedexec.data.tools.survey import Survey


class SiteSchema:
    """Without a dictionary it reads all of the data, once for each change."""

    def __init__(self, source: Source, options: DataOptions) -> None:
        self._source, self._options = source, options
        self._survey: Survey | None = None

    def columns(self) -> Iterable[Column]:
        """Raises `DataError` if no file can be read, and `PolicyError` for a wrong dictionary."""
        if isinstance(self._source, DescribedSource):
            return self._source.file.current().columns.values()
        if (survey := self._survey) is None or not survey.is_current():
            survey = self._survey = Survey(self._source, self._options)
        if survey.failures and not survey.splits:
            raise survey.failures[0]
        text = draft(survey, self._options.client_column)
        return Dictionary.parse(text.encode()).columns.values() if text else ()
