"""What every contender computes: rounds of FedAvg, one epoch of SGD each, with every client."""

from __future__ import annotations

import dataclasses
import gzip
import json
from pathlib import Path

import numpy as np

LEARNING_RATE = 0.05
SIDE, CLASSES = 28, 10
TOKENS, _SHADES = 48, 64
VOCABULARY = TOKENS * _SHADES
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

_WEIGHTS = ("trainable.npz", "untrained.npz")

Examples = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Workload:
    """The largest client has `examples`, and the smallest `spread` times fewer. Batches are full.

    `models.py` has each `network`, and what it makes of `units` and `filters`.
    """

    name: str
    clients: int
    examples: int
    batch_size: int
    units: tuple[int, ...] = ()
    filters: tuple[int, ...] = ()
    spread: int = 1
    network: str = "plain"

    @property
    def input(self) -> tuple[list[int], str]:
        """An example's shape and dtype."""
        reads_tokens = self.network in ("lstm", "transformer")
        return ([TOKENS], "int32") if reads_tokens else ([SIDE * SIDE], "float32")

    def take(self, examples: Examples, rows: np.ndarray) -> Examples:
        """A token stands for one of some pixels, and its shade."""
        x, y = scaled(examples, rows)
        if self.input[1] == "int32":
            shades = x[:, :: SIDE * SIDE // TOKENS][:, :TOKENS] * (_SHADES - 1)
            x = shades.astype(np.int32) + _SHADES * np.arange(TOKENS, dtype=np.int32)
        return x, y

    def sizes(self) -> list[int]:
        """Evenly spaced on a logarithmic scale, and shuffled."""
        batches = np.geomspace(1 / self.spread, 1, self.clients) * self.examples / self.batch_size
        sizes = self.batch_size * np.round(batches).astype(int)
        return np.random.default_rng(0).permutation(sizes).tolist()


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("paper", clients=10, examples=600, batch_size=10, units=(200, 200)),
        Workload("crowd", clients=500, examples=20, batch_size=10, units=(200, 200)),
        Workload("heavy", clients=8, examples=40, batch_size=20, units=(4096, 4096)),
        Workload("conv", clients=10, examples=200, batch_size=20, units=(64,), filters=(16, 32)),
        Workload("uneven", clients=40, examples=1000, batch_size=10, units=(200, 200), spread=100),
        Workload("resnet", 4, 96, 16, filters=(16, 32, 64), network="resnet"),
        Workload("lstm", 4, 96, 16, units=(64, 128), network="lstm"),
        Workload("transformer", 4, 96, 16, units=(64, 64), network="transformer"),
    ]
}


def fashion_mnist(folder: Path, split: str) -> Examples:
    """`split` is "train" or "t10k". Pixels stay bytes until they are dealt out."""

    def read(name: str, header: int) -> np.ndarray:
        if not (folder / name).is_file():
            raise SystemExit(
                f"There is no {folder / name}. Install Debian's dataset-fashion-mnist, or name the "
                "folder that has Fashion-MNIST's four files with --data."
            )
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    images = read(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, SIDE * SIDE)
    return images, read(f"{split}-labels-idx1-ubyte.gz", 8)


def scaled(examples: Examples, rows: np.ndarray) -> Examples:
    images, labels = (np.take(part, rows, axis=0, mode="wrap") for part in examples)
    return images / np.float32(255), labels.astype(np.int32)


class Course:
    """A folder with a workload and its clients' files, which every contender reads."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.data = folder, folder / "clients"
        self.workload = Workload(**json.loads((folder / "workload.json").read_text()))
        self.client_ids = [f"{index:05}" for index in range(self.workload.clients)]

    @classmethod
    def lay_out(cls, folder: Path, workload: Workload, examples: Examples) -> Course:
        (folder / "clients").mkdir(parents=True)
        (folder / "workload.json").write_text(json.dumps(dataclasses.asdict(workload)))
        course = cls(folder)
        for name, weights in zip(_WEIGHTS, _drawn_weights(workload)):
            np.savez(folder / name, *weights)
        bounds = np.cumsum([0, *workload.sizes()])
        for client, first, end in zip(course.client_ids, bounds, bounds[1:]):
            x, y = workload.take(examples, np.arange(first, end))
            np.savez(course.data / client, x=x, y=y)
        return course

    def initial_weights(self, *, untrained: bool = False) -> list[np.ndarray]:
        """The trainable ones, and with `untrained` the others after them."""
        files = _WEIGHTS if untrained else _WEIGHTS[:1]
        return [array for name in files for array in np.load(self.folder / name).values()]

    def examples(self, client: str) -> Examples:
        with np.load(self.data / f"{client}.npz") as arrays:
            return arrays["x"], arrays["y"]


def _drawn_weights(workload: Workload) -> list[list[np.ndarray]]:
    import keras  # Here, since Flower's server has no need of it.

    from benchmarks.compare.models import keras_model

    keras.utils.set_random_seed(0)
    model = keras_model(workload, keras)
    kinds = model.trainable_weights, model.non_trainable_weights
    return [[variable.numpy() for variable in kind] for kind in kinds]
