"""A worker's stack in this process, which can run a computation fused or graph by graph."""

import asyncio
from unittest import mock

import numpy as np
import tensorflow_federated as tff

from fedexec.data.data_options import DataOptions
from fedexec.data.site import Site
from fedexec.executors.eager import EagerTFExecutor
from fedexec.executors.federating import FederatingExecutor
from fedexec.executors.reference_resolving import ReferenceResolvingExecutor
from fedexec.executors.strategies.resolving import FederatedResolvingStrategy
from fedexec.graphs.nodes import all_nodes
from fedexec.graphs.running import joined, loaded
from fedexec.graphs.running.loader import GraphLoader
from fedexec.graphs.safety.files import FileAccess
from fedexec.language import values
from fedexec.policy.counting import ReadTracker
from tests.graphs.running import assert_identical

IDS = tff.FederatedType(np.str_, tff.CLIENTS)
# Each client is named after its number of examples. `y` is the row's number.
SIZES = ["7", "0", "1", "12", "4"]


def write_clients(folder):
    for size in map(int, SIZES):
        x = np.random.default_rng(size).random((size, 3), np.float32)
        np.savez(folder / str(size), x=x, y=np.arange(size, dtype=np.int32))
    return folder


class OneSite:
    """Attributes:
    ran: For each run of a graph in the latest call, the ops that it has.
    loads: How many graphs have been loaded.
    """

    def __init__(self, folder, cache_bytes=2**26, services=()):
        site = Site(DataOptions(data=str(folder)), name=None, cache_bytes=cache_bytes)
        access = FileAccess([site.root], site.root, ReadTracker(site, is_cut=False))
        loader = GraphLoader(services={**site.services, **dict(services)}, access=access)
        self._eager = EagerTFExecutor._with_loader(loader)
        self.ran, self.loads = [], 0

    def fused(self, computation, *arguments, cores=1):
        """The result's tensors. The last argument has an entry for each client."""
        load, run = loaded.LoadedGraph.__init__, loaded.LoadedGraph._run

        def loading(graph, definition, *rest, **options):
            self.loads += 1
            graph.ops = [node.op for node in all_nodes(definition)]
            load(graph, definition, *rest, **options)

        def running(graph, inputs):
            self.ran.append(graph.ops)
            return run(graph, inputs)

        self.ran = []
        with mock.patch.multiple(loaded.LoadedGraph, __init__=loading, _run=running):
            result = asyncio.run(self._call(computation, arguments, cores))
        parts = values.flatten(result)
        members = [each for part in parts for each in (part if type(part) is list else [part])]
        return values.flatten(tuple(members))

    def plain(self, computation, *arguments, cores=1):
        with mock.patch.object(EagerTFExecutor, "_fuse", side_effect=joined.Declined):
            return self.fused(computation, *arguments, cores=cores)

    def compare(self, computation, *arguments):
        """Returns the result, which is the same in every way. `ran` is that of one core, fused."""
        expected = self.plain(computation, *arguments)
        for cores in (3, 1):
            assert_identical(self.fused(computation, *arguments, cores=cores), expected)
        return expected

    def runs_with(self, op):
        return sum(op in ops for ops in self.ran)

    async def _call(self, computation, arguments, cores):
        eager = self._eager
        strategy = FederatedResolvingStrategy(
            eager, eager, [eager] * len(arguments[-1]), cores, may_block=True
        )
        top = ReferenceResolvingExecutor(FederatingExecutor(lambda _: strategy, eager))
        type_ = computation.type_signature
        argument = arguments if len(arguments) > 1 else arguments[0]
        function = await top.create_value(computation, type_)
        result = await top.create_call(function, await top.create_value(argument, type_.parameter))
        return await result.compute()
