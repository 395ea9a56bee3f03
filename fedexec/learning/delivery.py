"""Leaves each client a whole `.keras` file at its site."""

from __future__ import annotations

import collections
import io
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedexec._tff import tf, tff
from fedexec.coordinator.reports import call_reports
from fedexec.errors import ArgumentError
from fedexec.graphs.site_calls import site_call
from fedexec.language.delivery import DELIVERY_SERVICE, WEIGHTS_ENTRY, Delivery
from fedexec.learning.algorithms import attendance
from fedexec.learning.algorithms.personal_layers import PersonalWeights, stored_version
from fedexec.learning.keras.adapters import KerasAdapter, version_of
from fedexec.learning.keras.models import (
    ModelFn,
    are_personal,
    freeing_models,
    model_of,
    model_with,
)

_MODEL = (tf.TensorSpec([None], tf.int64), tf.TensorSpec([None], tf.uint8))
_PLACES = tf.TensorSpec([None, 3], tf.int64)
_CLIENT = collections.OrderedDict(client_id=tf.string, last_round=tf.int64)


@freeing_models()
def deliver(
    model_fn: ModelFn, weights: Any = ..., clients: Any = ..., *, name: str, features: Any = None
) -> Any:
    """Leaves `models/NAME/CLIENT.keras` under each site's state folder, and returns who got one.

    The file has the client's own personal layers. It replaces an earlier one of that name.

    Without `weights` and `clients` it sends nothing, and returns the program for
    `Federation.propose`. That program's approval covers any weights of this model.

    Args:
        model_fn: The function that the process was built from.
        weights: `History.weights` or `best_weights`, or those of `from_keras`.
        clients: Their IDs, or pairs of an ID and metadata.
        features: Those of `Cohort.features` that it was trained on. The file then takes a dict
            from their `names` to the site's own values, and scales those itself.

    Raises:
        ArgumentError: If the weights do not fit the model, or Keras could not load its file.
        DataError: If the weights have personal layers, and a site lacks a client's.
    """
    Delivery(name=name, most_bytes=1)
    if features is not None and not hasattr(type(features), "scaling"):
        raise ArgumentError("features must be what Cohort.features returned.")
    # Not None, which `best_weights` can be: that must not pass for a delivery.
    if weights is ... and clients is ...:
        scaling = None if features is None else _any_scaling(features.names)
        program = _program(name, _loadable(model_of(model_fn), scaling))
        program.delivers_unscaled = features is None  # For `Federation.propose`.
        return program
    if weights is ... or weights is None or clients is ...:
        raise ArgumentError(
            "deliver needs weights, such as history.weights, and clients. For the program to "
            "propose, leave out both."
        )
    ids = _ids(clients)
    version, places, rounds = np.zeros([0], np.int64), np.zeros([0, 3], np.int64), [0] * len(ids)
    if is_personal := are_personal(weights):
        own = PersonalWeights(**weights) if isinstance(weights, Mapping) else weights
        version = stored_version(own).numpy()
        rounds = attendance.last_rounds(own.register, ids, int(own.round)).tolist()
    scaling = None if features is None else features.scaling
    file = _loadable(model_with(model_fn, weights), scaling)
    if is_personal:
        places = _places(model_of(model_fn), scaling, file)
    with call_reports() as calls:
        _program(name, file)(
            (version, np.frombuffer(file, np.uint8), places),
            [dict(zip(_CLIENT, pair)) for pair in zip(ids, rounds)],
        )
    return attendance.present(ids, calls)


def _ids(clients: Any) -> list[str]:
    is_list = isinstance(clients, Iterable) and not isinstance(clients, (str, bytes, Mapping))
    given = [c[0] if isinstance(c, (tuple, list)) and c else c for c in clients] if is_list else []
    if not given or not all(isinstance(each, (str, bytes, int, np.integer)) for each in given):
        raise ArgumentError("clients must be a list of IDs, such as federation.client_ids.")
    return list(dict.fromkeys(c.decode() if isinstance(c, bytes) else str(c) for c in given))


def _program(name: str, file: bytes) -> tff.Computation:
    # Rounded up, since the names that Keras makes up change a file's size by a few bytes.
    most_bytes = max(2**20, 1 << len(file).bit_length())
    request = Delivery(name=name, most_bytes=most_bytes).model_dump_json()

    @tff.tensorflow.computation((*_MODEL, _PLACES), _CLIENT)
    def at_client(model: Any, client: Any) -> tf.Tensor:
        inputs = [request, client["client_id"], model[0], client["last_round"], *model[1:]]
        (kept,) = site_call(DELIVERY_SERVICE, inputs, [tf.bool])
        return tf.cast(tf.ensure_shape(kept, []), tf.int64)

    model_type, client_type = at_client.type_signature.parameter

    @tff.federated_computation(
        tff.FederatedType(model_type, tff.SERVER), tff.FederatedType(client_type, tff.CLIENTS)
    )
    def delivery(model: Any, clients: Any) -> Any:
        sent = (tff.federated_broadcast(model), clients)
        return tff.federated_sum(tff.federated_map(at_client, sent))

    return delivery


def _any_scaling(names: list[str]) -> pd.DataFrame:
    """It takes as much room in a file as the real one, which is known only after the approval."""
    numbers = np.random.default_rng(0).uniform(1, 2, (len(names), 2))
    return pd.DataFrame(numbers, names, ["mean", "scale"])


def _whole(model: KerasAdapter, scaling: pd.DataFrame | None) -> Any:
    """The Keras model, behind the steps that `Features.transform` takes after its expressions."""
    if scaling is None:
        return model.model
    keras, factors = model.keras, 1 / scaling["scale"]
    names = [name.replace("/", "%2F") for name in scaling.index]  # Keras takes no slash.
    inputs = {name: keras.Input([1], dtype="float64", name=name) for name in names}
    joined = keras.layers.Concatenate(dtype="float64")([inputs[name] for name in names])
    offsets = -scaling["mean"] * factors
    x = keras.layers.Rescaling(factors.tolist(), offsets.tolist(), dtype="float64")(joined)
    # Each version saves only its own kind of op.
    if version_of(keras) == 2:
        x = tf.cast(tf.where(tf.math.is_nan(x), tf.zeros_like(x), x), tf.float32)
    else:
        x = keras.ops.cast(keras.ops.nan_to_num(x), "float32")
    try:
        return keras.Model(inputs, model.model(x))
    except ValueError as error:
        raise ArgumentError(
            f"The model does not take the {len(scaling)} numbers of these features. Pass those "
            f"that it was trained on. {str(error)[:500]}"
        ) from error


def _saved(whole: Any, folder: str) -> Path:
    whole.save(path := Path(folder, "model.keras"))
    return path


def _loadable(model: KerasAdapter, scaling: pd.DataFrame | None) -> bytes:
    """The model's file, once Keras has read it back as a site would."""
    whole = _whole(model, scaling)
    with tempfile.TemporaryDirectory() as folder:
        try:
            model.keras.models.load_model(path := _saved(whole, folder))
        except Exception as error:  # It runs the user's own classes.
            raise ArgumentError(
                f"Keras cannot save this model and load it back ({type(error).__name__}), so a "
                "site could not use its file. Use no Lambda layer, and give each class of your own "
                f"get_config and @keras.saving.register_keras_serializable(). {str(error)[:500]}"
            ) from error
        return path.read_bytes()


def _places(model: KerasAdapter, scaling: pd.DataFrame | None, file: bytes) -> np.ndarray:
    """A row for each weight that lies in the file as it is: its position, first byte and size.

    Keras does not say which array it stores where. So `model` is filled with random bytes, saved,
    and searched for those.
    """
    random, positions = np.random.default_rng(0), {}
    for position, variable in enumerate(tf.nest.flatten(model.variables())):
        mark = random.bytes(variable.shape.num_elements() * variable.dtype.size)
        variable.assign(np.frombuffer(mark, variable.dtype.as_numpy_dtype).reshape(variable.shape))
        positions[mark] = -1 if mark in positions else position
    with tempfile.TemporaryDirectory() as folder:
        marked = _arrays(_saved(_whole(model, scaling), folder).read_bytes())
    places = [
        (position, start, len(content))
        for path, (start, content) in _arrays(file).items()
        if (position := positions.get(marked[path][1], -1)) >= 0
    ]
    return np.array(places, np.int64).reshape(-1, 3)


def _arrays(file: bytes) -> dict[str, tuple[int, bytes]]:
    """From the path of each array among a file's weights to its first byte, and its bytes."""
    import h5py

    with zipfile.ZipFile(io.BytesIO(file)) as archive:
        weights = archive.read(WEIGHTS_ENTRY)
    found = {}

    def note(path: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and (start := item.id.get_offset()) is not None:
            found[path] = start, weights[start : start + item.nbytes]

    with h5py.File(io.BytesIO(weights)) as store:
        store.visititems(note)
    return found
