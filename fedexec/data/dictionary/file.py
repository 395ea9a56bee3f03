"""A dictionary's file, which is read again whenever it changes."""

from __future__ import annotations

from fedexec.data.batches import name_key
from fedexec.data.dictionary.format import Dictionary
from fedexec.errors import PolicyError
from fedexec.operator_file import OperatorFile

_CLOSED = "The site's dictionary is wrong, so none of its data can be read until it is fixed."


class DictionaryFile(OperatorFile[Dictionary]):
    def __init__(self, path: str, client_column: str | None) -> None:
        self._client_column = client_column
        super().__init__(path, self._checked, "dictionary", _CLOSED)

    def still_is(self, dictionary: Dictionary) -> bool:
        try:
            return self.current() is dictionary
        except PolicyError:
            return False

    def _checked(self, content: bytes) -> Dictionary:
        dictionary = Dictionary.parse(content)
        if dictionary.person and name_key(dictionary.person) == name_key(self._client_column or ""):
            raise ValueError(
                "its person is the --client-column, whose values coordinators see: cut the file "
                "by another column"
            )
        return dictionary
