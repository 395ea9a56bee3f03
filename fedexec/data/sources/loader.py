"""A site's own Python object, which knows its clients and loads their examples."""

from __future__ import annotations

import contextlib
import functools
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from absl import logging

from fedexec.concurrency.cancellation import Cancelled
from fedexec.data.batches import Batch
from fedexec.data.faults import Fault, describe, located
from fedexec.data.readers import in_memory
from fedexec.data.settled import with_signs
from fedexec.data.sources.source import (
    Catalogue,
    Fields,
    Source,
    Table,
    require_train,
    unknown_client,
)
from fedexec.errors import ArgumentError


@dataclass(frozen=True)
class _Listing:
    given: list[Any]
    # From an ID as text to the ID as the loader knows it, which may be a number.
    originals: dict[str, Any]
    catalogue: Catalogue


class Loader(Source):
    """Nothing that it loads is cached, since only the loader can know when its data changes."""

    def __init__(self, reference: str) -> None:
        self._loader = _import(reference)
        self._is_client_data = not hasattr(self._loader, "load")
        self._listing = _Listing([], {}, Catalogue.of([]))
        with located(None):
            self._refresh()

    def catalogue(self) -> Catalogue:
        try:
            self._refresh()
        except Fault as fault:
            message = "Keeping the last known clients: %s %s"
            logging.log_every_n_seconds(logging.WARNING, message, 60, fault.reason, fault.detail)
        return self._listing.catalogue

    def table(self, client_id: str, split: str) -> Table:
        if client_id not in self._listing.originals:
            self._refresh()
        originals = self._listing.originals
        if client_id not in originals:
            raise unknown_client(client_id)
        if self._is_client_data:
            require_train(split)
        elif "/" in split or "\\" in split or "\0" in split or split.startswith("."):
            # The split comes from the network, and a loader is likely to put it in a path.
            raise Fault(f"{split!r} is a path, not the name of a split such as 'train'.")
        read = functools.partial(self._read, originals[client_id], split)
        return Table(None, with_signs(read, None), None)

    def _read(self, client_id: Any, split: str, fields: Fields) -> Iterator[Batch]:
        with _running(f"for the split {split!r}"):
            if self._is_client_data:
                examples = self._loader.create_tf_dataset_for_client(client_id)
            else:
                examples = self._loader.load(client_id, split)
            yield from in_memory.read(examples, fields)

    def _refresh(self) -> None:
        with _running("while listing its clients"):
            ids = self._loader.client_ids
            if isinstance(ids, (str, bytes)):
                raise Fault("the loader's client_ids is one string. Make it a list.")
            given = list(ids() if callable(ids) else ids)
            if given != self._listing.given:
                originals = {i.decode() if isinstance(i, bytes) else str(i): i for i in given}
                self._listing = _Listing(given, originals, Catalogue.of(originals))


@contextlib.contextmanager
def _running(occasion: str) -> Iterator[None]:
    """A loader's own messages may quote data, so only their type is the reason."""
    try:
        yield
    except (Fault, Cancelled):
        raise
    except (Exception, SystemExit) as error:
        raise Fault(
            f"the site's loader raised {type(error).__name__} {occasion}.",
            detail=traceback.format_exc(),
        ) from error


def _import(reference: str) -> Any:
    # `python -m` finds a module in the current folder, and a console script should too.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        loader = pkgutil.resolve_name(reference)
    except Exception as error:
        raise ArgumentError(
            f"--loader must be MODULE:OBJECT, with the module installed, on PYTHONPATH or in the "
            f"current folder, but importing {reference!r} raised {describe(error)}."
        ) from error
    offered = set(dir(loader))
    loads = offered & {"load", "create_tf_dataset_for_client"}
    if isinstance(loader, type) or "client_ids" not in offered or not loads:
        raise ArgumentError(
            "--loader must name an object with client_ids and load(client_id, split), or a "
            f"ClientData, but {reference!r} is a {type(loader).__name__} without them. For a "
            "class, name an instance."
        )
    return loader
