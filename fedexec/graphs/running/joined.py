"""Several graphs that are loaded and run as one."""

from __future__ import annotations

import functools
import secrets
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fedexec._tff import tf
from fedexec.concurrency.cancellation import Cancelled
from fedexec.errors import ComputationError, FedexecError, facts
from fedexec.graphs import site_calls
from fedexec.graphs.nodes import all_nodes
from fedexec.graphs.running.loaded import RERUN_SIGNS, LoadedGraph
from fedexec.graphs.safety import reads
from fedexec.graphs.safety.bind import Callbacks
from fedexec.graphs.speed import passes
from fedexec.graphs.speed.columns import columns_of
from fedexec.graphs.speed.fewer_nodes import use_fewer_nodes
from fedexec.graphs.speed.joining import INPUT, Joint, Read, Wire, take_out_reads
from fedexec.graphs.speed.sliced_loops import NOT_SLICED, slice_reductions
from fedexec.graphs.speed.speedups import Draft
from fedexec.graphs.speed.xla.steps import compile_steps

# The services that change nothing at the site.
_READING = ("data/", "metadata/")


class Declined(Exception):
    """The graphs have to run one by one. Nothing that they did so far has had an effect.

    Attributes:
        failure: Set if one of them failed. Alone it can say better why.
    """

    def __init__(self, failure: ComputationError | None = None) -> None:
        self.failure = failure


class Part(NamedTuple):
    """A graph, and where its arguments come from. `key` stands for its content."""

    key: bytes
    inputs: tuple[Wire, ...]
    draft: Callable[[], Draft]


class Run(NamedTuple):
    """One that is ready to start. `nbytes` is the size of the examples that it holds."""

    graph: Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]
    inputs: list[tf.Tensor]
    nbytes: float

    def __call__(self) -> list[tf.Tensor]:
        """Raises `Declined`."""
        try:
            return self.graph(self.inputs)
        except ComputationError as error:
            asked = any(sign in facts(error).detail for sign in (*RERUN_SIGNS, NOT_SLICED))
            raise Declined(None if asked else error) from None


class JoinedGraph:
    """Runs on flat lists of eager tensors. Any number of threads may use it at once.

    Raises:
        Declined: If the graphs cannot run as one.
    """

    def __init__(self, parts: Sequence[Part], results: Sequence[Wire], callbacks: Callbacks):
        self._parts, self._results, self._callbacks = parts, results, callbacks
        joint, self._reads = self._join()
        self._tagged = any(draft.tagged for draft in joint.parts)
        names = [read.name for read in self._reads]
        # From the name of each dataset that is given as an argument to its position.
        self._datasets = {
            argument.name: position
            for position, argument in enumerate(joint.main.signature.input_arg)
            if argument.type == tf.variant.as_datatype_enum and argument.name not in names
        }
        self._sliced = slice_reductions(joint, [*names, *self._datasets], batched=self._datasets)
        self._loaded = self._load(joint)
        self.size = self._loaded.size * (2 if self._sliced else 1)

    def _join(self) -> tuple[Joint, list[Read]]:
        drafts = [part.draft() for part in self._parts]
        if not all(_only_reads(draft, self._callbacks) for draft in drafts):
            raise Declined
        for draft in drafts:
            compile_steps(draft)  # Slicing would hide the reductions from it.
        tag = Wire(INPUT, sum(wire.part == INPUT for part in self._parts for wire in part.inputs))
        wiring = [[*part.inputs, *[tag] * draft.tagged] for part, draft in zip(self._parts, drafts)]
        if any(len(w) != len(d.main.signature.input_arg) for w, d in zip(wiring, drafts)):
            raise Declined
        joint = Joint(f"fedexec_{secrets.token_hex(8)}", drafts, wiring, self._results)
        return joint, take_out_reads(joint, self._callbacks)

    def _load(self, joint: Joint) -> LoadedGraph:
        for draft in joint.parts:
            for rewrite in passes.PASSES:
                rewrite(draft)
            if not draft.on_calling_thread:
                raise Declined
        graph = joint.merged()
        use_fewer_nodes(graph, joint.main)
        try:
            return LoadedGraph(
                graph, joint.main, self._callbacks, straight=True, tagged=False, load_plain=None
            )
        except tf.errors.OpError:
            raise Declined from None

    @functools.cached_property
    def _with_iterators(self) -> LoadedGraph:
        """For examples that are not held as columns, such as those too large for memory."""
        return self._load(self._join()[0])

    def prepare(self, inputs: Sequence[tf.Tensor]) -> Run:
        """Reads the examples that a run needs, for the client at `reads.position`."""
        given = [*inputs, reads.current_tag()] if self._tagged else [*inputs]
        found = {name: columns_of(given[place]) for name, place in self._datasets.items()}
        for name, service, arguments in self._reads:
            given += _ask(service, [given[a] if isinstance(a, int) else a for a in arguments])
            found[name] = columns_of(given[-1])
        nbytes = sum([columns.nbytes for columns in found.values()])
        if any(
            found[name].dtypes != dtypes or found[name].are_batched != are_batched
            for name, dtypes, are_batched in self._sliced
        ):
            return Run(lambda inputs: self._with_iterators(inputs), given, nbytes)
        given += [tensor for name, _, _ in self._sliced for tensor in found[name].tensors]
        return Run(self._loaded, given, nbytes)


def _ask(
    service: Callable[..., Sequence[tf.Tensor]], inputs: list[tf.Tensor]
) -> Sequence[tf.Tensor]:
    try:
        return service(*inputs)
    except (FedexecError, Cancelled):
        raise
    except Exception as error:  # Its text may quote data.
        raise ComputationError(
            f"The site could not read a client's data ({type(error).__name__}).",
            _detail=traceback.format_exc(),
        ) from None


def _only_reads(draft: Draft, callbacks: Callbacks) -> bool:
    requests = [node for node in all_nodes(draft.graph) if node.op == site_calls.OP]
    services = [callbacks.service_with_token(node.attr["token"].s) for node in requests]
    return draft.can_rerun and all(name.startswith(_READING) for name, _ in filter(None, services))
