"""What a computation asks of a site. Its JSON form is part of the protocol."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import model_validator

from fedexec.errors import ArgumentError, DataError
from fedexec.validation import Count, Items, Model, Number, Whole, must_be

DATASET_SERVICE = "data/1"
METADATA_SERVICE = "metadata/1"

INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
FLOATS = ("float16", "float32", "float64")
DTYPES = ("bool", *INTEGERS, *FLOATS, "string")

# The names of a tuple's parts, in a spec and in what a loader returns.
KERAS_NAMES = ("x", "y", "sample_weight")

Share = Annotated[Number, must_be("a fraction between 0 and 1", lambda share: 0 < share < 1)]
TableName = Annotated[
    str | None,
    must_be(
        'a name of up to 64 letters, digits, _ and -, such as "visits"',
        lambda name: name is None or re.fullmatch(r"[\w-]{1,64}", name),
    ),
]


def table_meant(name: str | None, tables: Collection[str | None]) -> str | None:
    """Which of a site's tables a request means. Its only one may have the name None.

    Raises:
        DataError: It lists them. Only dictionaries name tables, so the schema shows as much.
    """
    if name is None and len(tables) == 1:
        return next(iter(tables))
    if name in tables:
        return name
    if None in tables:
        raise DataError(f"The site has no table {name!r}, only one without a name. Drop table=.")
    trouble = "several tables" if name is None else f"no table {name!r}"
    raise DataError(
        f"The site has {trouble}. Choose from {', '.join(sorted(map(repr, tables)))} with table=, "
        "in client_dataset or Cohort."
    )


class Field(Model):
    """One tensor of an example.

    Attributes:
        columns: The column that holds it, or one column for each of its values.
        classes: The names that its values stand for, if it is a label.
        numbers_too: It is one of several fields that may be the label, so a column that holds
            numbers is taken as it is.
    """

    name: str
    dtype: Annotated[str, must_be(f"one of {', '.join(DTYPES)}", lambda name: name in DTYPES)]
    shape: Items[Count | None]
    columns: Annotated[Items[str], must_be("a column's name or a list of names", len)]
    classes: Items[str] = ()
    numbers_too: bool = False

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if math.prod(size or 1 for size in self.shape) >= 2**31:
            raise ValueError("there must be fewer than 2**31 values")
        count = len(self.columns)
        if count > 1 and self.shape != (None,) and self.size != count:
            raise ValueError(
                f"{count} columns do not fill the shape {list(self.shape)}: make it [{count}]"
            )
        count = len(self.classes)
        if len(set(self.classes)) != count:
            raise ValueError("classes must list each name once")
        if count and (self.dtype not in INTEGERS or count - 1 > np.iinfo(self.dtype).max):
            raise ValueError(f"a {self.dtype} cannot number {count} classes: make it an int32")
        return self

    @classmethod
    def any(cls, column: str) -> Field:
        """Asks a reader for a column as it is stored."""
        return cls(name=column, dtype="string", shape=(), columns=(column,))

    @property
    def size(self) -> int | None:
        """The number of values in one example, unless it varies."""
        known = [size for size in self.shape if size is not None]
        return math.prod(known) if len(known) == len(self.shape) else None


def columns_of(fields: Sequence[Field] | None) -> list[str]:
    return [name for field in fields or () for name in field.columns]


class Request(Model):
    """The arguments of `client_dataset`, with the fields in `tf.nest`'s order."""

    fields: Items[Field]
    split: Annotated[str, must_be('a name such as "train"', len)] = "train"
    missing: Literal["error", "drop", "nan"] = "error"
    holdout: Share | None = None
    seed: Whole = 0
    holdout_by: Annotated[str, must_be("text that names one column", len)] | None = None
    table: TableName = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not self.fields:
            raise ArgumentError("The spec must have at least one field.")
        if self.holdout is None and self.holdout_by is not None:
            raise ArgumentError('holdout_by needs holdout, as in holdout=0.2, holdout_by="id".')
        if self.holdout is not None and self.split not in ("train", "test"):
            raise ArgumentError(
                f'holdout makes the splits "train" and "test", but split is {self.split!r}.'
            )
        return self

    @property
    def stored_split(self) -> str:
        return self.split if self.holdout is None else "train"

    @property
    def stored_fields(self) -> tuple[Field, ...]:
        """What to ask of a reader."""
        if self.holdout_by is None or self.holdout_by in columns_of(self.fields):
            return self.fields
        return (*self.fields, Field.any(self.holdout_by))

    def to_json(self) -> str:
        """Fingerprints cover this text, so it leaves out a holdout_by or table that is None."""
        unused = {key for key in ("holdout_by", "table") if getattr(self, key) is None}
        return json.dumps(self.model_dump(exclude=unused))

    @classmethod
    def from_json(cls, text: bytes) -> Request:
        return cls.received(text, "this request for data", "client_dataset or client_metadata")
