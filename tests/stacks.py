"""The stacks that the conformance tests run on, and how their answers are compared."""

import functools

import attrs
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from fedexec import framework as fw

OURS = ("in_process", "hand_built", "composed", "default", "plain")
# "stock" has no fedexec in it, and shows that the expected values are TFF's.
ALL = (*OURS, "worker_binary", "stock_coordinator", "stock")


def runs_on(*names):
    def mark(test):
        test = pytest.mark.usefixtures("stack")(test)
        return pytest.mark.parametrize("stack", names, indirect=True)(test)

    return mark


# Each intrinsic, and each kind of value, has a test that runs everywhere. Its variants do not.
everywhere = runs_on(*ALL)
against_stock = runs_on("default", "stock")
beyond_stock = runs_on(*OURS)


def context_of(build, *arguments):
    return fw.ExecutionContext(fw.create_executor_factory(functools.partial(build, *arguments)))


def resolving(clients):
    server = fw.EagerTFExecutor()
    strategy = fw.FederatedResolvingStrategy.factory({tff.SERVER: server, tff.CLIENTS: clients})
    return fw.ReferenceResolvingExecutor(fw.FederatingExecutor(strategy, server))


def remote(address, clients=1, rpc_mode="STREAMING"):
    executor = fw.RemoteExecutor(address, rpc_mode)
    executor.set_cardinalities({tff.CLIENTS: clients})
    return fw.ReferenceResolvingExecutor(fw.ThreadDelegatingExecutor(executor))


def in_process(cardinalities):
    return resolving([fw.EagerTFExecutor() for _ in range(cardinalities[tff.CLIENTS])])


def one_for_each_client(addresses, cardinalities):
    return resolving([remote(addresses[i % 2]) for i in range(cardinalities[tff.CLIENTS])])


def in_groups(addresses, groups, cardinalities):
    """The last group is in this process. With few clients, some groups are empty."""
    *sizes, last = map(len, np.array_split(range(cardinalities[tff.CLIENTS]), groups))
    children = [remote(addresses[i % 2], size) for i, size in enumerate(sizes)]
    server = fw.EagerTFExecutor()
    strategy = fw.FederatedComposingStrategy.factory(
        server, [*children, in_process({tff.CLIENTS: last})]
    )
    return fw.ReferenceResolvingExecutor(fw.FederatingExecutor(strategy, server))


def at_clients(member):
    return tff.FederatedType(member, tff.CLIENTS)


def at_server(member):
    return tff.FederatedType(member, tff.SERVER)


def mapped(function):
    """The federated computation that calls a function at every client."""
    return tff.federated_computation(
        lambda values: tff.federated_map(function, values),
        at_clients(function.type_signature.parameter),
    )


def elements(dataset):
    return list(dataset.as_numpy_iterator())


def assert_same(actual, expected, tolerance=0.0, path="result"):
    """Containers, keys, dtypes and shapes must be equal too."""
    if isinstance(expected, tf.data.Dataset):
        assert actual.element_spec == expected.element_spec, path
        actual, expected = elements(actual), elements(expected)
    assert type(actual) is type(expected), path
    if attrs.has(type(expected)):
        actual, expected = (attrs.asdict(each, recurse=False) for each in (actual, expected))
    if isinstance(expected, dict):
        assert list(actual) == list(expected), path
        for key in expected:
            assert_same(actual[key], expected[key], tolerance, f"{path}.{key}")
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected)):
            assert_same(*pair, tolerance, f"{path}[{index}]")
    else:
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=path)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=path)
