"""What `min_people` means for a computation that is not a built-in statistic."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import numpy as np

from fedexec.executors.strategies import plan
from fedexec.executors.strategies.strategy import Stage
from fedexec.graphs.safety import reads

_NOBODY = np.empty(0, np.uint64)


class PeopleCount:
    """Of one executor. A value that a stage keeps is known by the people who were read for it."""

    def __init__(self) -> None:
        self._kept: weakref.WeakKeyDictionary[plan.Node, list[tuple[int, np.ndarray]]]
        self._kept = weakref.WeakKeyDictionary()

    def objection(
        self, stage: Stage, read: Sequence[tuple[int, np.ndarray]], clients: int, least: int
    ) -> str | None:
        """Why what the stage has made must not leave.

        Args:
            read: For each read, the position of the client whose work it was, and its people.
            clients: How many clients' work may read data: all of the stage's, or none.
        """
        inputs = {source for node in (*stage.steps, *stage.sinks) for source in node.inputs}
        earlier = [pair for node in inputs for pair in self._kept.get(node, ())]
        # Of a client's several reads, its value may rest on any one.
        fewest: dict[int, np.ndarray] = {}
        for position, people in (*read, *earlier):
            fewest[position] = min(fewest.get(position, people), people, key=len)
        fewest.pop(reads.NO_CLIENT, None)
        fewest = {**dict.fromkeys(range(clients), _NOBODY), **fewest}
        if not fewest:
            return None
        for node in stage.retained:
            self._kept[node] = [(position, people[:least]) for position, people in fewest.items()]
        if stage.gathers and any(len(people) < least for people in fewest.values()):
            return (
                f"it asks for a value for each client, and one has fewer than {least} people. "
                "Aggregate them, as with tff.federated_sum"
            )
        everyone = np.unique(np.concatenate([people[:least] for people in fewest.values()]))
        if stage.aggregates and len(everyone) < least:
            return f"an aggregate needs {least} people of this site, and has fewer. Add clients"
        return None
