"""The files of a checkpoint.

A checkpoint is a zip archive, whose checksums reveal damage. `run.json` holds the format, the
state's type, the seed and the metrics. `state/N` is the state's Nth tensor, as a `TensorProto`.
Format 2 adds `study`, and `archived`: how many of the first rounds have their metrics in files of
their own. Format 3 adds `best`, `callbacks_done` and each row's report, and leaves the state's
read-only tensors to the file that `arrays` names. Format 4 adds `evaluated`, more digests, and the
registers of a state whose clients keep values.

The file of arrays is a zip archive too, which every checkpoint with those tensors refers to.
`arrays.json` lists each tensor's position N in the state, its dtype and its shape, and `state/N` is
its bytes. The file is named after a digest of all that.
"""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import json
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fedexec._tff import tf, tff
from fedexec.atomic_files import ZIP_DAMAGE
from fedexec.errors import ArgumentError, FedexecError
from fedexec.language import arguments, datasets, read_only, values
from fedexec.learning.algorithms import attendance
from fedexec.learning.loop.best_round import Best
from fedexec.learning.loop.history import Row
from fedexec.learning.loop.identity import Study

_FORMAT = 4
ARRAYS_NAME = re.compile(r"frozen-[0-9a-f]{32}\.arrays")
# With personal layers, a state's `run` is a vector. Older files have a scalar, or any rank.
_RUN, _OLD_RUN = ",run=int64[?],", re.compile(r",run=(int64|'int64'\(shape=None\)),")
# These are a state's last fields, which older files lack.
_REGISTERS = re.compile(rf",\w+{attendance.REGISTER}=int64\[\?,2\]")
_TYPE_TOKEN = re.compile(
    r"(?:(?P<name>[^<>,=]+?)=(?!None\)))?"
    r"(?:(?P<opens><)|'?(?P<dtype>\w+)(?:(?P<shape>\[.*?\])|(?P<any_rank>'\(shape=None\)))?)|>"
)


class DamagedCheckpointError(FedexecError):
    """The file is cut short or altered."""


@dataclasses.dataclass
class Checkpoint:
    """A run after some round.

    Attributes:
        best_state: The state after the best round, which is stored as that round's checkpoint.
        evaluated: False while this round's evaluation is still due.
        callbacks_done: Whether all callbacks have returned from this round, and let the run go on.
    """

    state: Any
    seed: int
    rows: list[Row]
    study: Study
    archived: int = 0
    best: Best | None = None
    best_state: Any = None
    evaluated: bool = True
    callbacks_done: bool = True


def write(
    file: BinaryIO,
    checkpoint: Checkpoint,
    tensors: Sequence[Any],
    state_type: tff.Type,
    arrays: str,
) -> None:
    """`tensors` are the state's. Those that are read-only must be in the file named `arrays`."""
    run = {
        "format": _FORMAT,
        "state_type": str(state_type),
        "seed": checkpoint.seed,
        "study": checkpoint.study,
        "archived": checkpoint.archived,
        "rows": checkpoint.rows[checkpoint.archived :],
        "best": checkpoint.best and dataclasses.asdict(checkpoint.best),
        "evaluated": checkpoint.evaluated,
        "callbacks_done": checkpoint.callbacks_done,
        "arrays": arrays,
    }
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("run.json", json.dumps(run))
        for index, tensor in enumerate(tensors):
            if not read_only.is_read_only(tensor):
                archive.writestr(f"state/{index}", tf.io.serialize_tensor(tensor).numpy())


def read(
    path: Path, state_type: tff.Type | None, arrays_in: Callable[[str], Mapping[int, np.ndarray]]
) -> Checkpoint:
    """Raises `DamagedCheckpointError`, or `ArgumentError` for a sound file that does not fit.

    The rows of archived rounds have only their numbers. Without `state_type`, the file's is taken.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            run = json.loads(archive.read("run.json"))
            _check_format(run, path)
            state_type = _parse_type(run["state_type"]) if state_type is None else state_type
            _check_fits(run, path, state_type)
            arrays = arrays_in(run["arrays"]) if run.get("arrays") else {}
            is_older, leaves = run["state_type"] != str(state_type), datasets.leaf_types(state_type)
            added = len(_REGISTERS.findall(str(state_type))) if is_older else 0
            tensors = [
                arrays[index] if index in arrays else _parse(archive.read(f"state/{index}"), leaf)
                for index, leaf in enumerate(leaves[: len(leaves) - added])
            ] + [attendance.EMPTY] * added
            state = values.with_names(values.unflatten(iter(tensors), state_type), state_type)
            state, study = tff.types.type_to_py_container(state, state_type), run.get("study", {})
            if is_older:
                if _RUN in str(state_type):
                    state = state._replace(run=np.ravel(state.run))
                # These digests changed with the type, though the study has not.
                study = {key: study[key] for key in study.keys() - {"initialize", "next"}}
            archived = run.get("archived", 0)
            rows = [{"round": number} for number in range(1, archived + 1)] + run["rows"]
            return Checkpoint(
                state,
                run["seed"],
                rows,
                study,
                archived,
                best=Best(**run["best"]) if run.get("best") else None,
                evaluated=run.get("evaluated", True),
                callbacks_done=run.get("callbacks_done", True),
            )
    except FedexecError:
        raise
    except PermissionError as error:
        raise ArgumentError(f"The checkpoint {path} cannot be read: {error.strerror}.") from error
    except (*ZIP_DAMAGE, tf.errors.InvalidArgumentError) as error:
        raise DamagedCheckpointError(f"The checkpoint {path} is damaged ({error}).") from error


def read_references(path: Path) -> tuple[int | None, str | None]:
    """The best round and the file of arrays that a checkpoint names. A damaged one names none."""
    try:
        with zipfile.ZipFile(path) as archive:
            run = json.loads(archive.read("run.json"))
    except ZIP_DAMAGE:
        return None, None
    return (run.get("best") or {}).get("round"), run.get("arrays")


def write_rows(file: BinaryIO, rows: list[Row]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("rows.json", json.dumps(rows))


def read_rows(path: Path) -> list[Row]:
    """Raises one of `ZIP_DAMAGE`."""
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("rows.json"))


def _check_format(run: dict[str, Any], path: Path) -> None:
    if run["format"] not in range(1, _FORMAT + 1):
        raise ArgumentError(
            f"The checkpoint {path} has format {run['format']}, and this version of fedexec reads "
            f"formats 1 to {_FORMAT}. Upgrade fedexec."
        )


def _check_fits(run: dict[str, Any], path: Path, state_type: tff.Type) -> None:
    saved, wanted = run["state_type"], str(state_type)
    if saved != wanted and _OLD_RUN.sub(_RUN, saved) != _REGISTERS.sub("", wanted):
        raise ArgumentError(
            f"The checkpoint {path} is of another model, optimizer or aggregator. Build the "
            "process as before to go on with that run, or choose another checkpoint_dir.\n"
            f"Its state:     {saved}\nThe process's: {wanted}"
        )


def _parse_type(text: str) -> tff.Type:
    """Undoes `str`. That lacks Python's classes, so the state is made of plain ones."""
    opened: list[tuple[str | None, list[tuple[str | None, tff.Type]]]] = [(None, [])]
    for token in _TYPE_TOKEN.finditer(text):
        name = token["name"]
        if token["opens"]:
            opened.append((name, []))
            continue
        if token["dtype"] in np.sctypeDict:
            sizes = re.findall(r"\?|[0-9]+", token["shape"] or "")
            shape = None if token["any_rank"] else [None if n == "?" else int(n) for n in sizes]
            part = tff.TensorType(np.sctypeDict[token["dtype"]], shape)
        elif token["dtype"] or len(opened) == 1:
            break
        else:
            name, fields = opened.pop()
            part = tff.StructWithPythonType(fields, _container(fields, is_state=len(opened) == 1))
        opened[-1][1].append((name, part))
    if [str(part) for _, part in opened[0][1]] != [text]:
        raise ArgumentError(
            f"The checkpoint's state can be read only with its process, since its type is {text}. "
            "Call train with this checkpoint_dir."
        )
    return opened[0][1][0][1]


def _container(fields: list[tuple[str | None, tff.Type]], is_state: bool) -> type:
    names = [name for name, _ in fields if name is not None]
    if names == ["trainable", "non_trainable"]:
        return tff.learning.models.ModelWeights
    if is_state and "global_model_weights" in names:
        return collections.namedtuple("State", names)
    return collections.OrderedDict if names else tuple


def tensors_of(value: Any, value_type: tff.Type) -> Iterator[Any]:
    """A state's tensors, checked. Arrays stay as they are, since to convert one is to copy it."""
    if isinstance(value_type, tff.SequenceType):
        raise ArgumentError("A state that holds a dataset cannot be saved to checkpoint_dir.")
    try:
        if isinstance(value_type, tff.StructType):
            fields = arguments.fields(value, value_type, "state")
        else:
            stays = isinstance(value, np.ndarray) and value.dtype == value_type.dtype
            tensor = value if stays else tf.convert_to_tensor(value, tf.as_dtype(value_type.dtype))
            tf.TensorShape(tensor.shape).assert_is_compatible_with(value_type.shape)
    except (TypeError, ValueError, KeyError) as error:
        raise ArgumentError(
            f"state is not a state of this process: a {type(value).__name__} stands where "
            f"{value_type} is needed. Pass history.state, or the result of process.initialize()."
        ) from error
    if isinstance(value_type, tff.StructType):
        for field, field_type, _ in fields:
            yield from tensors_of(field, field_type)
    else:
        yield tensor


def _parse(entry: bytes, value_type: tff.TensorType) -> Any:
    return tf.io.parse_tensor(entry, tf.as_dtype(value_type.dtype)).numpy()


def arrays_name(arrays: Mapping[int, np.ndarray]) -> str:
    parts = [json.dumps(_listing(arrays)).encode(), *map(read_only.digest, arrays.values())]
    return f"frozen-{hashlib.sha256(b''.join(parts)).hexdigest()[:32]}.arrays"


def write_arrays(file: BinaryIO, arrays: Mapping[int, np.ndarray]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("arrays.json", json.dumps(_listing(arrays)))
        for index, array in arrays.items():
            archive.writestr(f"state/{index}", read_only.content(array).data)


def read_arrays(path: Path) -> dict[int, np.ndarray]:
    """Raises `DamagedCheckpointError`."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                index: _read_array(archive, f"state/{index}", np.dtype(dtype), tuple(shape))
                for index, dtype, shape in map(_checked, json.loads(archive.read("arrays.json")))
            }
    except ZIP_DAMAGE as error:
        raise DamagedCheckpointError(
            f"The file {path}, which holds the frozen weights, is missing or damaged ({error})."
        ) from error


def _read_array(archive: zipfile.ZipFile, name: str, dtype: np.dtype, shape: tuple) -> np.ndarray:
    """The process nearly always holds the same array, and then no second one is made."""
    hashed = hashlib.sha256()
    with archive.open(name) as entry:
        while piece := entry.read(2**20):
            hashed.update(piece)
    if (held := read_only.in_memory(hashed.digest(), dtype, shape)) is not None:
        return held
    return read_only.sealed(np.ndarray(shape, dtype, archive.read(name)), copy=False)


def _listing(arrays: Mapping[int, np.ndarray]) -> list[Any]:
    return [[index, array.dtype.name, array.shape] for index, array in arrays.items()]


def _checked(entry: list[Any]) -> list[Any]:
    if np.dtype(entry[1]).hasobject:  # NumPy would take the file's bytes for pointers.
        raise ValueError("It lists an array of objects.")
    return entry
