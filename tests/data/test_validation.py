"""What a user is told about a wrong option or file."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import Field

from fedexec.errors import ArgumentError
from fedexec.operator_file import parse_versioned
from fedexec.validation import Count, Items, Model, Number, PathText, must_be

Text = Annotated[str, must_be("text that is not empty", str.strip)]


class Ward(Model):
    beds: Count


class Clinic(Model):
    floors: Count | None = None
    share: Annotated[Number, Field(gt=0), must_be("a share", lambda share: share < 1)] = 0.5
    folder: PathText = "."
    names: Items[Text] = ()
    kind: Literal["day", "night"] = "day"
    open: bool = True
    wards: dict[str, Ward] = {}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"floors": 0}, "floors must be a whole number from 1, not 0."),
        ({"floors": True}, "floors must be a whole number from 1, not True."),
        ({"floors": 2.0}, "floors must be a whole number from 1, not 2.0."),
        ({"share": np.True_}, f"share must be a share, not {np.True_!r}."),
        ({"share": 1}, "share must be a share, not 1."),
        ({"share": "0.1"}, "share must be a share, not '0.1'."),
        ({"share": float("nan")}, "share must be a share, not nan."),
        ({"share": 10**400}, f"share must be a share, not 1{'0' * 99}...."),
        ({"folder": 3}, "folder must be a path, not 3."),
        ({"names": "ab"}, "names must be a list, not 'ab'."),
        ({"names": ["a", " "]}, "each of names must be text that is not empty, not ' '."),
        ({"kind": "Day"}, "kind must be 'day' or 'night', not 'Day'."),
        ({"open": 1}, "open must be true or false, not 1."),
        ({"wards": {"a\x1b\n": {}}}, r"wards.a\x1b\n.beds is missing."),
        ({"wards": {"a": 3}}, "wards.a must be a mapping of names to values, not 3."),
        (
            {"wards": {"a": {"bed": 3}}},
            "In wards.a, there is no key 'bed': write beds, or choose from beds.",
        ),
        (
            {"x": 1},
            "There is no key 'x': choose from floors, share, folder, names, kind, open, wards.",
        ),
    ],
)
def test_a_mistake_names_the_key_the_value_and_what_is_needed(given, message):
    for build in (lambda: Clinic(**given), lambda: Clinic.of(given)):
        with pytest.raises(ArgumentError) as caught:
            build()
        assert str(caught.value) == message


def test_numpys_values_and_paths_become_plain_ones():
    clinic = Clinic(
        floors=np.uint8(3), share=np.float32(0.25), folder=Path("a\udcff"), names=[np.str_("b")]
    )
    assert clinic == Clinic(floors=3, share=Fraction(1, 4), folder="a\udcff", names=("b",))
    assert (type(clinic.floors), type(clinic.share)) == (int, float)


def test_a_files_value_is_quoted_as_json():
    with pytest.raises(ValueError, match="^beds must be a whole number from 1, not null$"):
        parse_versioned(Ward, b'{"version": 1, "beds": null}', 1)
