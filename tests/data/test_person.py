"""`--person`, and a dictionary's `person`, which says the same."""

import json

import pytest
import tensorflow as tf

import fedexec
from fedexec.data.request import METADATA_SERVICE, Field, Request
from tests.consent.sites import command
from tests.data.reading import SECRET, open_site, read, refused, write
from tests.data.test_people import HELD, VISITS, sides

# Two wards, with three and two rows, of the people 1, 2 and 3. Each column says who they are.
WARDS = {"east": [1, 1, 2], "west": [2, 3]}


@pytest.fixture
def data(tmp_path):
    for ward, people in WARDS.items():
        rows = "".join(f"{n},{n},{n},50\n" for n in people)
        write(tmp_path / f"data/{ward}.csv", f"id,row,client,age\n{rows}")
    return tmp_path / "data"


def dictionary(data, column="age", **person):
    content = {"version": 1, "columns": {column: {"type": "number"}}, **person}
    return write(data.with_name("dictionary"), json.dumps(content))


def without_their_columns(data):
    for file in data.glob("*.csv"):
        write(file, file.read_text().replace("row,client", "a,b"))


def count(site):
    return len({person for ward in WARDS for person in site.people(ward, None)})


@pytest.mark.parametrize(
    ("person", "people"), [("row", 5), ("client", 2), ("ID", 3), ("Row", 3), ("Client", 3)]
)
def test_the_flag_and_the_dictionary_say_the_same(data, person, people):
    if person.islower():
        without_their_columns(data)
    found = set()
    for flag, own in [(person, None), (person, {}), (None, {"person": person})]:
        file = None if own is None else dictionary(data, **own)
        site = open_site(data, person=flag, dictionary=file)
        assert (count(site), site.names_people()) == (people, person != "row")
        found.add(tuple(site.table("east", {"age": "number"}).index))
        found.add(tuple(site.readable_table("east", {"age": "number"}).index))
    assert len(found) == 1
    assert count(open_site(data, person=person, dictionary=file)) == people


def test_a_person_can_come_once_for_each_row(data):
    site = open_site(data, person="id")
    first, again, second = site.people("east", None, each_row=True)
    assert first == again and sorted(site.people("east", None)) == sorted([first, second])


@pytest.mark.parametrize(("person", "people"), [("row", 5), ("client", 2)])
def test_in_a_dictionary_a_column_of_that_name_comes_first(data, person, people):
    assert count(open_site(data, dictionary=dictionary(data, person=person))) == 3
    assert count(open_site(data, person=person, dictionary=dictionary(data))) == people
    assert count(open_site(data, person=person)) == people


def test_holdouts_stay_where_they_were(tmp_path):
    path = write(tmp_path / "c.csv", VISITS.to_csv())
    assert sides(open_site(path, person="id"))[1] == HELD
    assert sides(open_site(path, person="row")) == sides(open_site(path))
    assert sorted(map(len, sides(open_site(path, person="client")))) == [0, 200]


def test_only_the_persons_column_is_hidden(data):
    write(data / "east.json", '{"id": 1, "gain": 2}')
    site = open_site(data, person="id")
    assert read(site, "west", {"row": tf.int32}) == {"row": [2, 3]}
    assert [column.name for column in site.schemas[None].columns()] == ["row", "client", "age"]

    def metadata(key):
        request = Request(fields=[Field(name=key, dtype="int32", shape=(), columns=(key,))])
        return site.services[METADATA_SERVICE](tf.constant(request.to_json()), tf.constant("east"))

    assert metadata("gain") == [2]
    for attempt in (
        lambda: read(site, "west", {" ID": tf.int32}),
        lambda: read(site, "west", {"age": tf.int32}, holdout=0.5, holdout_by="id"),
        lambda: site.table("west", {"id": ["a"]}),
        lambda: site.readable_table("west", {"id": "number"}),
        lambda: metadata("id"),
    ):
        with refused("no study may read"):
            attempt()


def test_a_row_without_its_id_is_refused_and_the_column_is_not_named(tmp_path):
    path = write(tmp_path / "c.csv", f"{SECRET},age\n1,50\n,60\n")
    with refused("row 3", "ID is missing"):
        open_site(path, person=SECRET).people("c", None)
    assert list(open_site(path, person=SECRET).readable_table("c", {"age": "number"}).age) == [50]
    with refused("names as --person"):
        open_site(path, person="patient").people("c", None)


def test_what_would_show_the_ids_is_refused(data):
    with pytest.raises(fedexec.ArgumentError, match="pass --person client"):
        open_site(data / "east.csv", client_column="id", person="ID")
    with pytest.raises(fedexec.ArgumentError, match="no study may read"):
        open_site(data, dictionary=dictionary(data, column="id"), person="id")
    cut = open_site(data / "east.csv", client_column="client", person="client")
    assert len(cut.people("1", None)) == 1


def test_a_dictionary_that_loses_its_person_does_not_fall_back_to_rows(data):
    without_their_columns(data)
    site = open_site(data, dictionary=dictionary(data, person="id"))
    assert count(site) == 3
    dictionary(data)
    with pytest.raises(fedexec.PolicyError, match="no longer has a person"):
        count(site)
    dictionary(data, person="row")
    assert count(site) == 5


def test_the_check_takes_the_flag_and_drafts_it(data):
    draft = data.with_name("draft")
    assert command("data", "check", data, "--person", "id", "--write-dictionary", draft).code == 0
    assert count(open_site(data, dictionary=draft)) == 3
    checked = command("data", "check", data, "--person", "patient")
    assert checked.code == 1
    assert "names as --person" in checked.out
