"""The contenders. Each is a function of a `Course` and a `Stopwatch`, in a process of its own."""

from __future__ import annotations

from typing import NamedTuple


class Contender(NamedTuple):
    label: str
    function: str
    most_clients: int | None = None
    # Left out where the model is too large for all the contenders to be in memory at once.
    gives_way: bool = False

    @property
    def is_flower(self) -> bool:
        return self.function.startswith("flower:")


CONTENDERS = {
    "floor": Contender("Bare TensorFlow (the floor)", "floor:run"),
    "fedexec": Contender("fedexec, stock process", "remote:sending_datasets"),
    "fedexec-sites": Contender("fedexec, stock process, data at sites", "remote:reading_at_sites"),
    "fed-avg": Contender("fedexec, build_fed_avg", "remote:build_fed_avg"),
    "stock": Contender("Stock TFF", "stock:default"),
    "stock-iterator": Contender(
        "Stock TFF, DATASET_ITERATOR", "stock:with_iterator", gives_way=True
    ),
    "flower-simulation": Contender("Flower, simulation", "flower:simulation"),
    "flower-grpc": Contender("Flower, gRPC", "flower:over_grpc", most_clients=16, gives_way=True),
}
