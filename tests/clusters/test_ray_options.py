"""What `RayCluster` decides before it starts anything. The tests on Ray itself are in on_ray."""

import importlib.util

import pytest

import fedexec
from fedexec.clusters import ray_cluster
from fedexec.clusters.ray_cluster import RaySession


class Started(Exception):
    pass


@pytest.fixture
def request_of(monkeypatch):
    """Returns what each worker would ask of an existing Ray, and its threads."""

    class Driver:
        def __init__(self, session):
            self.close = lambda: None

        def start(self, planned, request):
            raise Started(*request.values(), planned["worker-0"].threads)

    def ask(**options):
        with pytest.raises(Started) as started:
            fedexec.RayCluster(**{"workers": 2, **options})
        return started.value.args

    monkeypatch.setattr(RaySession, "choose", lambda: RaySession("auto"))
    monkeypatch.setattr(ray_cluster, "_DriverProcess", Driver)
    return ask


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (1, 0, 1)),
        ({"threads": 4}, (4, 0, 4)),
        ({"num_cpus": 3}, (3, 0, 3)),
        ({"num_cpus": 0.5, "threads": 2}, (0.5, 0, 2)),
        ({"device": "gpu:0"}, (1, 1, 1)),
        ({"device": "GPU", "num_gpus": 0.25}, (1, 0.25, 1)),
    ],
)
def test_requests_follow_threads_and_device(request_of, options, expected):
    assert request_of(**options) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_cpus": -1}, "num_cpus must be"),
        ({"num_cpus": float("inf")}, "num_cpus must be"),
        ({"num_gpus": 1.5}, "num_gpus must be"),
        ({"num_gpus": True}, "num_gpus must be"),
        ({"num_gpus": 0, "device": "GPU"}, "Raise num_gpus"),
        ({"certs": "mine"}, "makes its own certificates"),
        ({"unrestricted": False, "allow_read": "."}, "needs a state_dir"),
        ({"insecure": True}, "takes no insecure"),
        ({"thread": 2}, "no option 'thread': write threads"),
        ({"workers": 0}, "workers must be"),
    ],
)
def test_mistakes_are_named(request_of, options, message):
    with pytest.raises(fedexec.ArgumentError, match=message):
        request_of(**options)


def test_without_ray_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'ray>=2\.52'"):
        RaySession.choose()


def test_a_new_ray_is_closed_off_and_an_existing_one_is_left_alone(tmp_path):
    assert RaySession("auto").driver_variables(tmp_path) == {}
    first, second = (RaySession(None).driver_variables(tmp_path) for _ in range(2))
    assert first["HOME"] == str(tmp_path) and (tmp_path / "ray_bootstrap_config.yaml").exists()
    assert first["RAY_USAGE_STATS_ENABLED"] == first["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert first["RAY_AUTH_TOKEN"] != second["RAY_AUTH_TOKEN"]
