"""One checkpoint as a file.

Format 1 is a zip archive, whose checksums reveal damage. `run.json` holds the format, the state's
type, the seed and the metrics so far. `state/N` is the state's Nth tensor, as a `TensorProto`.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import attrs

from fedexec._tff import tf, tff
from fedexec.durable import ZIP_DAMAGE
from fedexec.errors import ArgumentError, FedexecError
from fedexec.learning.metric_rows import Row

_FORMAT = 1


class DamagedCheckpointError(FedexecError):
    """The file is cut short or altered."""


@dataclasses.dataclass
class Checkpoint:
    state: Any
    seed: int
    rows: list[Row]


def write(file: BinaryIO, checkpoint: Checkpoint, state_type: tff.Type) -> None:
    run = {
        "format": _FORMAT,
        "state_type": str(state_type),
        "seed": checkpoint.seed,
        "rows": checkpoint.rows,
    }
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("run.json", json.dumps(run))
        for index, tensor in enumerate(_tensors(checkpoint.state, state_type)):
            archive.writestr(f"state/{index}", tf.io.serialize_tensor(tensor).numpy())


def read(path: Path, state_type: tff.Type) -> Checkpoint:
    """Raises `DamagedCheckpointError`, or `ArgumentError` for a sound file that does not fit."""
    try:
        with zipfile.ZipFile(path) as archive:
            run = json.loads(archive.read("run.json"))
            _check_fits(run, path, state_type)
            entries = (archive.read(f"state/{i}") for i in itertools.count())
            state = tff.types.type_to_py_container(_rebuild(entries, state_type), state_type)
            return Checkpoint(state, run["seed"], run["rows"])
    except ArgumentError:
        raise
    except PermissionError as error:
        raise ArgumentError(f"The checkpoint {path} cannot be read: {error.strerror}.") from error
    except (*ZIP_DAMAGE, tf.errors.InvalidArgumentError) as error:
        raise DamagedCheckpointError(f"The checkpoint {path} is damaged ({error}).") from error


def _check_fits(run: dict[str, Any], path: Path, state_type: tff.Type) -> None:
    if run["format"] != _FORMAT:
        raise ArgumentError(
            f"The checkpoint {path} has format {run['format']}, and this version of fedexec reads "
            f"format {_FORMAT}. Upgrade fedexec."
        )
    if run["state_type"] != str(state_type):
        raise ArgumentError(
            f"The checkpoint {path} is of another model, optimizer or aggregator. Build the "
            "process as before to go on with that run, or choose another checkpoint_dir.\n"
            f"Its state:     {run['state_type']}\nThe process's: {state_type}"
        )


def _tensors(value: Any, value_type: tff.Type) -> Iterator[tf.Tensor]:
    if isinstance(value_type, tff.SequenceType):
        raise ArgumentError("A state that holds a dataset cannot be saved to checkpoint_dir.")
    try:
        if isinstance(value_type, tff.StructType):
            fields = _fields(value, value_type)
        else:
            tensor = tf.convert_to_tensor(value, tf.as_dtype(value_type.dtype))
            tensor.shape.assert_is_compatible_with(value_type.shape)
    except (TypeError, ValueError, KeyError) as error:
        raise ArgumentError(
            f"state is not a state of this process: a {type(value).__name__} stands where "
            f"{value_type} is needed. Pass history.state, or the result of process.initialize()."
        ) from error
    if isinstance(value_type, tff.StructType):
        for field, field_type in zip(fields, value_type):
            yield from _tensors(field, field_type)
    else:
        yield tensor


def _fields(value: Any, value_type: tff.StructType) -> list[Any]:
    if isinstance(value, Mapping):
        fields = [value[name] for name in tff.structure.name_list(value_type)]
    elif attrs.has(type(value)):
        fields = list(attrs.astuple(value, recurse=False))
    else:
        fields = list(tff.structure.from_container(value))
    if len(fields) != len(value_type):
        raise ValueError("The numbers of fields differ.")
    return fields


def _rebuild(entries: Iterator[bytes], value_type: tff.Type) -> Any:
    if isinstance(value_type, tff.StructType):
        fields = tff.structure.iter_elements(value_type)
        return tff.structure.Struct([(name, _rebuild(entries, field)) for name, field in fields])
    return tf.io.parse_tensor(next(entries), tf.as_dtype(value_type.dtype)).numpy()
