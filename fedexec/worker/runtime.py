"""What all of a worker's coordinators share: its data, its rules and its loaded graphs."""

from __future__ import annotations

import contextlib
import hashlib
import secrets
import threading
import traceback
from pathlib import Path
from typing import Any

import cachetools
from absl import logging
from google.protobuf.message import DecodeError

from fedexec._tff import tff
from fedexec.cancellation import Cancelled
from fedexec.data.site import Site
from fedexec.errors import ArgumentError, ComputationError, FedexecError
from fedexec.executors import syntax
from fedexec.executors.compiling import lower
from fedexec.executors.eager import EagerTFExecutor
from fedexec.executors.federating import FederatingExecutor
from fedexec.executors.reference_resolving import ReferenceResolvingExecutor
from fedexec.graphs.files import FileAccess
from fedexec.graphs.loader import GraphLoader
from fedexec.security.audit import Entry
from fedexec.security.masks import Masker
from fedexec.transport import wire_errors
from fedexec.transport.kept import KeptDatasets, Missing
from fedexec.transport.link import ProtocolError
from fedexec.transport.protocol_pb2 import Error
from fedexec.worker.calls import Calls
from fedexec.worker.client_state import ClientState
from fedexec.worker.devices import prepare_device
from fedexec.worker.gate import Gate
from fedexec.worker.guarded_strategy import GuardedStrategy
from fedexec.worker.options import WorkerOptions
from fedexec.worker.read_tracking import ReadTracker
from fedexec.worker.records import Records
from fedexec.worker.session import Session


class Runtime:
    """With `trusted`, a worker without data reads whatever its user can, as TFF does."""

    def __init__(
        self, options: WorkerOptions, gate: Gate, records: Records, *, trusted: bool = False
    ) -> None:
        self.options, self.limits = options, options.limits()
        self.gate, self.records = gate, records
        self.instance = secrets.token_hex(16)
        self.calls = Calls(self.limits)
        self.datasets = KeptDatasets(self.limits.dataset_cache_bytes)
        device = prepare_device(options.device)
        self.site: Site | None = None
        self._tracker: ReadTracker | None = None
        services: dict[str, Any] = {}
        if options.has_data:
            self.site = Site(options, name=options.name, cache_bytes=self.limits.data_cache_bytes)
            self._tracker = ReadTracker(self.site)
            services.update((self._tracker if options.policy else self.site).services)
        if options.state_dir is not None:
            services.update(ClientState(options.state_dir).services)
        confined = not trusted or options.has_data or options.allow_read
        access = self._file_access() if confined else None
        loader = GraphLoader(self.limits, services=services, access=access)
        self._eager = EagerTFExecutor._with_loader(loader, device)
        self._computations: cachetools.LRUCache = cachetools.LRUCache(
            self.limits.graph_cache_bytes, getsizeof=lambda entry: entry[1]
        )
        self._lock = threading.Lock()

    def _file_access(self) -> FileAccess:
        readable = [Path(folder) for folder in self.options.allow_read]
        for folder in readable:
            if not folder.exists():
                raise ArgumentError(f"--allow-read names {str(folder)!r}, which does not exist.")
        root = self.site.root if self.site else None
        if root is None or self._tracker is None:
            return FileAccess(readable)
        base = root if root.is_dir() else root.parent
        return FileAccess([root, *readable], base, self._tracker.note_file)

    def count_clients(self) -> int:
        """Zero while the data cannot be listed: a call would say why."""
        with contextlib.suppress(FedexecError):
            return len(self.site.catalogue().ids) if self.site else 0
        return 0

    def new_session(self, clients: int) -> Session:
        self.limits.check("clients", clients, "The number of clients")
        eager, options = self._eager, self.options
        strategy = GuardedStrategy(
            eager,
            server=eager,
            clients=[eager] * clients,
            cores=options.cores,
            fingerprinted=bool(options.policy or options.audit_log),
        )
        return Session(
            ReferenceResolvingExecutor(FederatingExecutor(lambda _: strategy, eager)),
            strategy,
            Masker(self.gate.credentials, self.gate.check_secure_peers),
            exports_datasets=self.site is None or options.allow_dataset_export,
        )

    def computation(self, digest: bytes, serialized: bytes | None) -> syntax.Function:
        with self._lock:
            if (entry := self._computations.get(digest)) is not None:
                return entry[0]
        if serialized is None:
            raise Missing
        self.limits.check(
            "computation_bytes", len(serialized), "The size of a computation in bytes"
        )
        # Checked, or one coordinator could plant a computation under another's digest.
        if hashlib.sha256(serialized).digest() != digest:
            raise ProtocolError("a computation that does not match its digest")
        try:
            function = syntax.as_function(syntax.Proto.FromString(serialized))
        except DecodeError:
            raise ProtocolError("a computation that cannot be parsed") from None
        if function is None or not isinstance(function.type_signature, tff.FunctionType):
            raise ProtocolError("a computation that is not a function")
        function = lower(function)
        if len(serialized) <= self._computations.maxsize:
            with self._lock:
                self._computations[digest] = (function, len(serialized))
        return function

    def report(self, entry: Entry, failure: Exception) -> Error:
        """Records a failed request, and returns its answer."""
        try:
            self.records.write(entry, failure)
        except FedexecError as unrecorded:
            failure = unrecorded
        return self._explain(failure)

    def _explain(self, failure: Exception) -> Error:
        """What a coordinator is told of a failure. What may quote data goes to the log instead."""
        if isinstance(failure, FedexecError):
            error = failure
        elif isinstance(failure, Cancelled):
            error = FedexecError("The call was cancelled.")
        elif isinstance(failure, ProtocolError):
            error = ComputationError(f"The worker received {failure}.")
        else:
            error = ComputationError(
                f"The worker could not run the request ({type(failure).__name__}).",
                _detail="".join(traceback.format_exception(None, failure, failure.__traceback__)),
            )
        if not error._detail:
            return wire_errors.to_proto(error, error._message)
        if self.options.share_errors:
            return wire_errors.to_proto(error, f"{error._message}\n{error._detail}")
        reference = f"error-{secrets.token_hex(4)}"
        text = wire_errors.printable(f"{error._message} {error._detail}")
        logging.error("%s: %s", reference, text.replace("\n", "\n    "))
        return wire_errors.to_proto(
            error, f"{error._message} The site's log has the rest, under {reference}."
        )
