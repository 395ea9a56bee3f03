"""A site's dictionary: what its columns mean, and which can be read. Nothing in it is guessed."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from fedexec.data.batches import name_key
from fedexec.data.convert.dates import is_whole_date
from fedexec.data.convert.levels import first_twins, level_key
from fedexec.data.data_options import FILE_OPTIONS, DataOptions, person_column
from fedexec.data.images.grid import IMAGE, MASK
from fedexec.data.request import TableName
from fedexec.errors import PolicyError
from fedexec.operator_file import OperatorFile, once_each, parse_versioned
from fedexec.validation import Items, Model, Number, must_be

VERSION = 1
# What each type takes beside the keys that all do.
_KEYS = {
    "number": ("scale", "offset"),
    "category": ("levels",),
    "boolean": ("levels",),
    "date": ("format",),
    "text": (),
    IMAGE: (),
    MASK: (),
}
# The worker's flags that are keys too.
LAYOUT = ("client_column", *FILE_OPTIONS)
# The keys that say which rows a table has. Approvals rest on them, so they hold until a restart.
_FIXED = ("table", "file", "sql", "database", "refresh_seconds", *LAYOUT)
_CLOSED = "The site's dictionary is wrong, so none of its data can be read until it is fixed."


def _is_text(text: Any) -> bool:
    return isinstance(text, str) and bool(_spelled(text).strip())


def _spelled(value: Any) -> Any:
    # JSON can spell half of a character, which could not be sent.
    return str(value).encode().decode() if type(value) in (str, int, float) else value


def _as_one_text(lines: Any) -> Any:
    """JSON has no line breaks in text."""
    is_lines = isinstance(lines, list) and all(isinstance(line, str) for line in lines)
    return "\n".join(lines) if is_lines else lines


# The key may be left out, but not be null.
_Text = Annotated[str | None, must_be("text", _is_text)]
_Type = Annotated[str, must_be(f"one of {', '.join(_KEYS)}", lambda name: name in _KEYS)]
_Code = Annotated[
    str, BeforeValidator(_spelled), must_be("text or a number"), AfterValidator(level_key)
]


class Column(Model):
    """One column of the study.

    Attributes:
        name: Its key among the dictionary's columns.
        source: Its name in the site's files.
        missing: The `level_key` of each further spelling of a missing value.
        codes: From the `level_key` of a cell to its level, or to a boolean.
    """

    name: str = ""
    type: _Type = Field(None, validate_default=True)
    source: Annotated[str, must_be("text", _is_text)] = Field("", alias="from")
    unit: _Text = None
    missing: Items[_Code] = ()
    scale: Annotated[Number, must_be("a number other than 0", bool)] = 1.0
    offset: Number = 0.0
    codes: dict[str, Any] = Field({}, alias="levels")
    format: _Text = None

    @property
    def levels(self) -> list[str] | None:
        return list(dict.fromkeys(self.codes.values())) if self.type == "category" else None

    @property
    def is_image(self) -> bool:
        """Its cells are then paths, which no study sees."""
        return self.type in (IMAGE, MASK)

    @classmethod
    def known_keys(cls, given: Mapping[Any, Any]) -> Sequence[str]:
        own = _KEYS.get(str(given.get("type")), ("scale", "offset", "levels", "format"))
        return ("type", "from", "missing", "unit", *own)

    @field_validator("codes", mode="plain")
    @classmethod
    def _to_codes(cls, levels: Any, info: ValidationInfo) -> dict[str, Any]:
        if info.data.get("type") == "boolean":
            if not isinstance(levels, dict) or set(map(type, levels.values())) != {bool}:
                raise ValueError('map cells to true or false, as in {"ja": true}')
            return once_each((level_key(cell), truth) for cell, truth in levels.items())
        if not isinstance(levels, (dict, list)):
            return {}
        given = levels.items() if isinstance(levels, dict) else zip(levels, levels)
        pairs = [(_spelled(cell), _spelled(level)) for cell, level in given]
        if not all(_is_text(level) for _, level in pairs):
            raise ValueError("each level must be a number, or text that is not empty")
        return once_each((level_key(cell), level) for cell, level in pairs)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.type == "category" and not self.codes:
            raise ValueError('levels must list them, or map cells to them as in {"w": "female"}')
        if twins := first_twins(self.levels or ()):
            raise ValueError(f"a study could not tell the levels {twins} apart: rename one")
        if both := set(self.missing) & set(self.codes):
            raise ValueError(f"{min(both)!r} is both missing and one of the levels")
        if self.format is not None and not is_whole_date(self.format):
            raise ValueError(
                'format must give the day, the month and the whole year, as "%d.%m.%Y"'
            )
        return self


_FLAGS: dict[str, Any] = {
    key: (field.annotation, field)
    for key, field in DataOptions.model_fields.items()
    if key in LAYOUT
}
_Layout: Any = create_model("_Layout", __base__=Model, **_FLAGS)


class Dictionary(_Layout):
    """`columns` has each under the `name_key` of its name."""

    table: TableName = None
    file: _Text = None
    sql: Annotated[_Text, BeforeValidator(_as_one_text)] = None
    database: str | None = None
    refresh_seconds: Annotated[Number, Field(ge=0)] = 0
    person: _Text = None
    columns: dict[str, Column] = Field({}, validate_default=True)

    @property
    def is_located(self) -> bool:
        """Whether it says where its table is. Otherwise that is all of the worker's data."""
        return self.file is not None or self.sql is not None

    @property
    def kind_of_person(self) -> str | None:
        """What all of a site's tables must agree on, or one person would count as two."""
        return "a column" if person_column(self.person) else self.person

    @property
    def images(self) -> list[Column]:
        return [column for column in self.columns.values() if column.is_image]

    @classmethod
    def parse(cls, content: bytes) -> Dictionary:
        """Raises `ValueError`, with what to fix."""
        return parse_versioned(cls, content, VERSION)

    @classmethod
    def known_keys(cls, given: Mapping[Any, Any]) -> Sequence[str]:
        if "image_folders" in given:
            raise ValueError("image_folders is for data without a dictionary: remove it")
        return [key for key in super().known_keys(given) if key != "image_folders"]

    @field_validator("database", mode="before")
    @classmethod
    def _names_a_variable(cls, name: Any) -> str:
        """The value is not quoted, since it may be the URL with its password."""
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError('give the name of the variable that holds the URL, as "CLINIC_URL"')
        return name

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        given = self.model_fields_set
        if self.is_located and self.table is None:
            raise ValueError('with a file or a query it needs a name, as in "table": "visits"')
        if self.sql is None and (stray := given & {"database", "refresh_seconds"}):
            raise ValueError(f"{min(stray)} is for a query: add sql, or remove it")
        if self.sql is not None and self.database is None:
            raise ValueError("sql needs database, the name of the variable that holds the URL")
        if self.sql is not None and (stray := given & {"file", *FILE_OPTIONS}):
            raise ValueError(f"{min(stray)} is for a file, and the table is a query: remove one")
        return self

    @field_validator("columns")
    @classmethod
    def _named(cls, given: dict[str, Column], info: ValidationInfo) -> dict[str, Column]:
        if not given:
            raise ValueError('describe some, as in {"age": {"type": "number"}}')
        person, columns = info.data.get("person"), {}
        for name, column in given.items():
            source = column.source or name
            if not name.strip() or not name.isprintable():
                raise ValueError(f"the name {name!r} must be printable text")
            if name_key(name) in columns:
                raise ValueError(f"another has the same name as {name!r} but for case or spaces")
            _check_is_no_id(name, source, person)
            columns[name_key(name)] = column.model_copy(update={"name": name, "source": source})
        sources = [name_key(column.source) for column in columns.values()]
        for column in columns.values():
            if column.is_image and sources.count(name_key(column.source)) > 1:
                raise ValueError(f"the paths of {column.name!r} are another column too: remove one")
        return columns


def _check_is_no_id(name: str, source: str, person: str | None) -> None:
    if is_person_column(source, person):
        raise ValueError(f"{name!r} is the person's, which no study may read: remove it")


def is_person_column(name: str | None, person: str | None) -> bool:
    column = person_column(person)
    return name is not None and column is not None and name_key(name) == name_key(column)


class DictionaryFile(OperatorFile[Dictionary]):
    """A dictionary without its own `person` takes over the worker's `--person`.

    Attributes:
        first: As it was at the start.
        options: The worker's, with those that the dictionary gives for its table.
    """

    def __init__(self, path: str, options: DataOptions) -> None:
        self.path, self._flags, self._person = path, options, options.person
        self._named_one = self._names_images = False
        self._fixed: dict[str, Any] = {}
        super().__init__(path, self._checked, "dictionary", _CLOSED)
        self.first = self.current()
        own = {key: value for key in LAYOUT if (value := getattr(self.first, key))}
        self.options = options.replace(**own)

    def still_is(self, dictionary: Dictionary) -> bool:
        try:
            return self.current() is dictionary
        except PolicyError:
            return False

    def names_images(self) -> bool:
        """While it has a mistake, the answer is that of its last good version."""
        with contextlib.suppress(PolicyError):
            self._names_images = bool(self.current().images)
        return self._names_images

    def _checked(self, content: bytes) -> Dictionary:
        dictionary = self._with_person(Dictionary.parse(content))
        for key in LAYOUT:
            own, flag = getattr(dictionary, key), getattr(self._flags, key)
            if own and flag and own != flag:
                raise ValueError(
                    f"its {key} is not that of {self._flags.spell(key)}: give only one"
                )
        fixed = {key: getattr(dictionary, key) for key in _FIXED}
        if len(self._flags.dictionary) > 1:
            fixed["person"] = dictionary.kind_of_person
        if changed := [key for key, value in self._fixed.items() if fixed[key] != value]:
            raise ValueError(f"its {changed[0]} has changed: start the worker again, or undo that")
        self._fixed, self._named_one = fixed, "person" in dictionary.model_fields_set
        return dictionary

    def _with_person(self, dictionary: Dictionary) -> Dictionary:
        client_column = dictionary.client_column or self._flags.client_column
        if name_key(client_column or "") in (name_key(c.source) for c in dictionary.images):
            raise ValueError("the --client-column holds paths, which coordinators would see")
        own, given = dictionary.person, self._person
        if is_person_column(client_column, own or given):
            raise ValueError(
                "its person is the --client-column, whose values coordinators see: cut the file "
                'by another column, or make the person "client"'
            )
        if own is None and given is not None:
            for column in dictionary.columns.values():
                _check_is_no_id(column.name, column.source, given)
            # Not among the fields that are set, which tells the flag from the file's own word.
            return Dictionary.model_construct(set(), **{**vars(dictionary), "person": given})
        if given not in (None, own) and not is_person_column(person_column(own), given):
            raise ValueError(f"its person is {own!r}, and --person is {given!r}: give only one")
        if own is None and self._named_one:
            raise ValueError('it no longer has a person: name the column, or "row" or "client"')
        return dictionary
