"""A worker that says when it has fused a stage, that fuses none, or that has no speed-ups."""

import os

from fedexec.executors.eager import EagerTFExecutor
from fedexec.graphs.running.joined import JoinedGraph
from fedexec.graphs.speed import speedups
from harness import workers

FUSED = "has fused a stage"


def serve(argv, way):
    join = JoinedGraph._join

    def join_and_say_so(self):
        joined = join(self)
        print(FUSED, flush=True)
        return joined

    JoinedGraph._join = join_and_say_so
    if way == "unfused":
        del EagerTFExecutor._traits
    if way == "plain":
        os.environ[speedups.VARIABLE] = "1"
    return workers.serve(argv, {})
