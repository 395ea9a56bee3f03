"""A cluster's replicas get equal amounts of data."""

import pytest

import fedexec
from fedexec.data.data_options import DataOptions
from fedexec.data.site import Site
from harness.processes import PATIENCE
from tests.security.sites import totals, write_data

# In turns, one worker would get both of the large ones.
ROWS = {"a": 1000, "b": 10, "c": 900, "d": 10, "e": 20, "f": 30}


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "site", {name: [1] * rows for name, rows in ROWS.items()})


def shares(addresses):
    with fedexec.connect(addresses, timeout=PATIENCE) as federation:
        assert totals(list(ROWS)) == list(ROWS.values())
        assert totals(["a", "b", "d", "e"]) == [1000, 10, 10, 20]
        return [report.clients for report in federation.last_call.workers.values()]


@pytest.mark.slow
@pytest.mark.parametrize(("has_policy", "expected"), [(False, [1, 3]), (True, [2, 2])])
def test_a_cluster_shares_out_by_size_unless_it_has_a_policy(
    data, start_cluster, tmp_path, has_policy, expected
):
    (policy := tmp_path / "policy.json").write_text('{"version": 1, "min_clients": 1}')
    cluster = start_cluster(data, workers=2, policy=policy if has_policy else None)
    assert shares(cluster.addresses) == expected


def test_a_sites_own_replicas_keep_the_sizes_to_themselves(data, start_worker):
    replicas = [start_worker(name, "--data", data, "--shared") for name in "xy"]
    assert shares([worker.address for worker in replicas]) == [2, 2]


def test_sizes_are_bytes_in_a_folder_and_rows_in_a_file(tmp_path):
    def sizes(**options):
        catalogue = Site(DataOptions(**options), name=None, cache_bytes=2**20).catalogue()
        return {client: catalogue.size_of(client) for client in catalogue.ids}

    (tmp_path / "site/bo").mkdir(parents=True)
    for name in ("ada.csv", "bo/train.csv", "bo/test.csv"):
        (tmp_path / "site" / name).write_text("id\nx\ny\nx\n")
    assert sizes(data=str(tmp_path / "site")) == {"ada": 9, "bo": 18}
    assert sizes(data=str(tmp_path / "site/ada.csv"), client_column="id") == {"x": 2, "y": 1}
