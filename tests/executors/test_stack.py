"""Every call from `connect` runs through the same three layers for each worker."""

import asyncio
import threading

import numpy as np
import pytest
import tensorflow_federated as tff

import fedexec
from fedexec import framework as fw
from fedexec.coordinator import call
from harness.processes import PATIENCE
from tests.stacks import at_clients

total = tff.federated_computation(tff.federated_sum, at_clients(np.int32))
LAYERS = [fw.ReferenceResolvingExecutor, fw.ThreadDelegatingExecutor, fw.RemoteExecutor]
PROTOCOLS = ["STREAMING", "REQUEST_REPLY"]


def layers(executor):
    below = getattr(executor, "_target", None)
    return [type(executor), *(layers(below) if below else ())]


@pytest.fixture
def threads(monkeypatch):
    """From a layer and one of its operations to the thread of each time that it ran."""
    found = {}

    def watch(layer, name):
        operation = getattr(layer, name)

        async def watched(*arguments):
            found.setdefault((layer, name), []).append(threading.get_ident())
            return await operation(*arguments)

        monkeypatch.setattr(layer, name, watched)

    for layer in LAYERS[1:]:
        for name in ("create_value", "create_call", "_compute"):
            watch(layer, name)
    return found


@pytest.mark.parametrize("rpc_mode", PROTOCOLS)
def test_each_worker_is_behind_the_three_layers(bare_cluster, monkeypatch, threads, rpc_mode):
    built, build = [], call.build_stack
    monkeypatch.setattr(call, "build_stack", lambda *a: built.append(build(*a)) or built[-1])
    with fedexec.connect(bare_cluster.addresses, rpc_mode=rpc_mode):
        assert total([1, 2, 3]) == 6
    (stack,) = built
    assert layers(stack) == [fw.ReferenceResolvingExecutor, fw.FederatingExecutor]
    assert [layers(worker) for worker in stack._target._strategy._children] == [LAYERS] * 2
    assert issubclass(fw.RemoteExecutor, tff.framework.RemoteExecutor)

    # Nothing reaches a worker past the middle layer, and whatever blocks has changed thread.
    for name in ("create_value", "create_call", "_compute"):
        above, below = (threads[layer, name] for layer in LAYERS[1:])
        assert len(above) == len(below) >= 2
        blocks = name == "_compute" or rpc_mode == "REQUEST_REPLY"
        assert set(above).isdisjoint(below) if blocks else above == below


def test_the_target_runs_one_operation_at_a_time():
    entered, release, order = threading.Event(), threading.Event(), []

    class Slow(fw.EagerTFExecutor):
        _traits = fw.EagerTFExecutor()._traits._replace(only_queues=True)

        async def create_value(self, value, type_spec=None):
            order.append(value)
            return await super().create_value(value, type_spec)

        async def _compute(self, value):
            entered.set()
            assert release.wait(PATIENCE)
            order.append("computed")
            return await super()._compute(value)

    async def run():
        executor = fw.ThreadDelegatingExecutor(Slow())
        computing = asyncio.create_task((await executor.create_value(1, np.int32)).compute())
        assert await asyncio.to_thread(entered.wait, PATIENCE)
        creating = asyncio.create_task(executor.create_value(2, np.int32))
        await asyncio.sleep(0)
        release.set()
        return await computing, await (await creating).compute()

    assert asyncio.run(run()) == (1, 2)
    assert order == [1, "computed", 2, "computed"]
