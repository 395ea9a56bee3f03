"""The contenders. Each is a function of a `Course` and a `Stopwatch`, in a process of its own."""

from __future__ import annotations

from typing import NamedTuple


class Contender(NamedTuple):
    label: str
    function: str
    most_clients: int | None = None
    # Left out where the model is too large for it to be in memory beside fedexec.
    gives_way: bool = False
    # The name of its own environment, of the target that makes it, and of its requirements.
    environment: str | None = None

    @property
    def is_rival(self) -> bool:
        return not self.function.startswith(("floor:", "remote:"))

    @property
    def is_stock(self) -> bool:
        """Whether it runs TFF's own FedAvg, which does not train batch norm's statistics."""
        return self.function.startswith(("stock:", "remote:sending", "remote:reading"))


CONTENDERS = {
    "floor": Contender("Bare TensorFlow (the floor)", "floor:run"),
    "fedexec": Contender("fedexec, stock process", "remote:sending_datasets"),
    "fedexec-sites": Contender("fedexec, stock process, data at sites", "remote:reading_at_sites"),
    "fed-avg": Contender("fedexec, build_fed_avg", "remote:build_fed_avg"),
    "fed-avg-3": Contender("fedexec, build_fed_avg, Keras 3", "remote:build_fed_avg_on_keras_3"),
    "stock": Contender("Stock TFF", "stock:default"),
    "stock-iterator": Contender(
        "Stock TFF, DATASET_ITERATOR", "stock:with_iterator", gives_way=True
    ),
    "flower-simulation": Contender("Flower, simulation", "flower:simulation", environment="flower"),
    "flower-grpc": Contender(
        "Flower, gRPC", "flower:over_grpc", most_clients=16, gives_way=True, environment="flower"
    ),
    "pfl": Contender("pfl-research, one process", "pfl_research:one_process", environment="pfl"),
    "pfl-processes": Contender(
        "pfl-research, a process for each core",
        "pfl_research:process_for_each_core",
        environment="pfl",
    ),
}
