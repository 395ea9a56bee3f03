"""Work that reads a site's data runs at that site, or not at all."""

from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from harness.processes import wait_for
from harness.workers import Worker
from tests.end_to_end.failures.programs import write_site
from tests.stacks import at_clients, mapped

local = tff.tensorflow.computation
SITES = {"north": {"1": 1.0}, "south": {"2": 100.0}}


def site_value(_):
    return tf.strings.to_number(tf.io.read_file("value.txt"))


def summed(function):
    member = function.type_signature.parameter
    return tff.federated_computation(
        lambda each: tff.federated_sum(tff.federated_map(function, each)), at_clients(member)
    )


sum_of_sites = summed(local(site_value, np.float32))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("placement")
    for name, values in SITES.items():
        (write_site(root / name, values) / "value.txt").write_text(str(*values.values()))
    return root


@pytest.fixture(scope="module")
def both(launcher, folders):
    workers = [Worker(launcher, folders, name, "--data", folders / name) for name in SITES]
    yield workers
    for worker in workers:
        worker.process.kill()


@pytest.fixture
def to_south(both, relay_to):
    return relay_to(both[1])


@pytest.mark.parametrize(
    "how",
    [
        "computation",
        *(pytest.param(how, marks=pytest.mark.slow) for how in ("plain protocol", "dataset")),
    ],
)
def test_a_lost_sites_client_without_an_id_is_dropped(how, both, to_south, connect):
    mode = "REQUEST_REPLY" if how == "plain protocol" else "STREAMING"
    federation = connect(both[0], to_south, timeout=2, min_clients=1, rpc_mode=mode)
    run, clients = sum_of_sites, [0.0, 0.0]
    if how == "dataset":
        clients = [tf.data.TextLineDataset("value.txt").map(tf.strings.to_number)] * 2
        run = summed(local(lambda x: x.reduce(0.0, tf.add), tff.SequenceType(np.float32)))
    assert run(clients) == 101
    to_south.cut()
    with pytest.warns(RuntimeWarning, match="1 of 2 clients were dropped"):
        assert run(clients) == 1
    assert federation.last_call.dropped == [1]


@pytest.mark.slow
def test_a_site_that_has_never_answered_is_not_stood_in_for(both, to_south, connect):
    to_south.cut()
    with pytest.warns(RuntimeWarning, match="joins when it answers"):
        federation = connect(both[0], to_south, timeout=2, min_clients=1)
    with pytest.raises(fedexec.WorkerUnavailableError, match="without IDs"):
        sum_of_sites([0.0, 0.0])
    one_each = tff.federated_computation(
        lambda: tff.federated_sum(tff.federated_eval(local(lambda: site_value(None)), tff.CLIENTS))
    )
    with pytest.warns(RuntimeWarning, match="1 of 2 clients were dropped"):
        assert one_each() == 1
    to_south.mend()
    wait_for(lambda: "2" in federation.client_ids, "south to join")
    assert one_each() == 101


@pytest.mark.slow
def test_only_a_replica_of_the_same_site_takes_over(start_worker, folders, connect):
    names = {"north": "north", "south": "south", "spare": "south"}
    workers = [start_worker(n, "--data", folders / site, "--shared") for n, site in names.items()]
    connect(*workers, timeout=2)
    workers[1].process.kill()
    with pytest.warns(RuntimeWarning, match="other workers ran all"):
        assert sum_of_sites([0.0] * 3) == 201


def rows(**columns):
    return [dict(zip(columns, row)) for row in zip(*columns.values())]


def with_fields(read, columns):
    return mapped(local(read, OrderedDict.fromkeys(columns, np.int32), unpack=False))


@pytest.mark.parametrize("epochs", [[1, 1], [2, 1]])
def test_two_fields_that_lead_to_different_sites_are_an_error(epochs, both, connect):
    connect(*both)
    columns = {"epochs": epochs, "patient": [1, 2]}
    examples = fedexec.client_dataset({"x": tf.float32})
    for read in (site_value, lambda c: examples(tf.as_string(c["patient"])).cardinality()):
        with pytest.raises(fedexec.UnknownClientError, match="'epochs' or in 'patient'.*client_id"):
            with_fields(read, columns)(rows(**columns))
    named = {"epochs": epochs, "client_id": [1, 2]}
    assert with_fields(site_value, named)(rows(**named)) == [1, 100]


def test_a_likely_guess_is_taken_only_if_the_site_confirms_it(both, connect, recwarn):
    connect(*both)
    columns = {"patient": [1, 2], "epochs": [1, 1]}
    examples = fedexec.client_dataset({"x": tf.float32})
    read = with_fields(lambda c: examples(tf.as_string(c["patient"])).get_single_element(), columns)
    assert read(rows(**columns)) == [{"x": 1}, {"x": 100}]
    assert not [each for each in recwarn if each.category is RuntimeWarning]
    for patients in ([1, 2], [1, 3]):
        with pytest.raises(fedexec.UnknownClientError, match="could be in .*'epochs'.*client_id"):
            with_fields(site_value, columns)(rows(patient=patients, epochs=[1, 1]))
