"""TFF computations, parsed once into objects that are cheap to interpret."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from fedexec._tff import ComputationProto as Proto
from fedexec._tff import array, computation_pb2, tff
from fedexec.errors import ComputationError
from fedexec.graphs import site_calls
from fedexec.graphs.nodes import all_nodes
from fedexec.graphs.safety import check, files
from fedexec.language import sql_clients
from fedexec.language.delivery import DELIVERY_SERVICE

# A name, and the selections made from it.
Path = tuple[Any, ...]
# Before the URI of an intrinsic whose type gives the order of its sequences' fields.
SETTLED = "fedexec_settled_"
# The services that refuse a client whom their site does not hold.
_BY_ID = ("data/", "metadata/", DELIVERY_SERVICE)

UNSUPPORTED = {
    "xla": "JAX computations cannot run on fedexec. Write it with tff.tensorflow.computation.",
    "data": "Data URIs (tff.framework.CreateDataDescriptor) cannot run on fedexec. Pass client "
    "IDs, and read them with fedexec.client_dataset.",
}


class Function(tff.framework.ConcreteComputation):
    """A computation that can be called, or handed to any executor. Equal if its bytes are."""

    def __init__(self, proto: Proto) -> None:
        # TFF's constructor would parse the type, which for most parts nobody asks for.
        self.proto = self._computation_proto = proto

    @functools.cached_property
    def type_signature(self) -> tff.FunctionType:
        return tff.types.deserialize_type(self.proto.type)

    @functools.cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.proto.SerializeToString(deterministic=True)).digest()

    @functools.cached_property
    def size(self) -> int:
        return self.proto.ByteSize()

    @functools.cached_property
    def _graphs(self) -> list[_Facts]:
        return [part.facts for part in walk(self) if isinstance(part, Graph)]

    @functools.cached_property
    def marks(self) -> set[str]:
        """The name scopes `fedexec_*` of its graphs, by which builders tell the strategies."""
        return {mark for graph in self._graphs for mark in graph.marks}

    @functools.cached_property
    def prints(self) -> bool:
        return any(graph.prints for graph in self._graphs)

    @functools.cached_property
    def reads_site(self) -> bool:
        return any(graph.reads_site for graph in self._graphs)

    @functools.cached_property
    def reads_data(self) -> bool:
        """As `reads_site`, but for a delivery: that needs its site, and brings nothing back."""
        return any(graph.reads_data for graph in self._graphs)

    @functools.cached_property
    def asks_statistic(self) -> bool:
        """Whether it has a step of `fedexec.stats`, which a worker answers for its whole site."""
        return any(graph.asks_statistic for graph in self._graphs)

    @functools.cached_property
    def saves_state(self) -> bool:
        return any(graph.saves_state for graph in self._graphs)

    @functools.cached_property
    def names_its_client(self) -> bool:
        """Whether it asks its site for a client by ID, and opens no file by itself."""
        facts = self._graphs
        return any(each.names_client for each in facts) and not any(f.opens_files for f in facts)

    @functools.cached_property
    def settled(self) -> dict[tff.Type | None, Function]:
        """From a type that it was declared with, to what `lower` made of it."""
        return {}

    @functools.cached_property
    def uses_clients(self) -> bool:
        parts = [self, *(part for part in walk(self) if isinstance(part, Intrinsic))]
        return any(tff.types.contains(part.type_signature, _is_at_clients) for part in parts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


def _is_at_clients(type_: tff.Type) -> bool:
    return isinstance(type_, tff.FederatedType) and type_.placement is tff.CLIENTS


class _Facts(NamedTuple):
    prints: bool
    reads_site: bool
    reads_data: bool
    opens_files: bool
    names_client: bool
    asks_statistic: bool
    saves_state: bool
    marks: set[str]


class Graph(Function):
    @property
    def serialized(self) -> bytes:
        """The graph that is to run."""
        return sql_clients.as_requests(self.proto.tensorflow.graph_def.value)

    @functools.cached_property
    def facts(self) -> _Facts:
        graph = check.parse(self.serialized)
        nodes = list(all_nodes(graph))
        services = {name for name in map(site_calls.service_of, nodes) if name is not None}
        opens_files = any(node.op in files.READS for node in nodes)
        return _Facts(
            check.prints(graph),
            check.reads_site(graph),
            reads_data=opens_files or bool(services - {DELIVERY_SERVICE}),
            opens_files=opens_files,
            names_client=any(service.startswith(_BY_ID) for service in services),
            asks_statistic="data/statistic/1" in services,
            saves_state="state.save/2" in services,
            marks={s for node in nodes for s in node.name.split("/") if s.startswith("fedexec_")},
        )

    @property
    def input_names(self) -> list[str]:
        return _tensor_names(self.proto.tensorflow.parameter)

    @property
    def output_names(self) -> list[str]:
        return _tensor_names(self.proto.tensorflow.result)


def _tensor_names(binding: computation_pb2.TensorFlow.Binding) -> list[str]:
    if binding.HasField("tensor"):
        return [binding.tensor.tensor_name]
    if binding.HasField("sequence"):
        return [binding.sequence.variant_tensor_name]
    return [name for element in binding.struct.element for name in _tensor_names(element)]


class Intrinsic(Function):
    def __init__(self, proto: Proto) -> None:
        super().__init__(proto)
        self.uri: str = proto.intrinsic.uri.removeprefix(SETTLED)
        self.is_settled = self.uri != proto.intrinsic.uri


class Lambda(Function):
    def __init__(self, proto: Proto) -> None:
        super().__init__(proto)
        self.parameter: str = getattr(proto, "lambda").parameter_name
        self.body = parse(getattr(proto, "lambda").result)

    @functools.cached_property
    def captures(self) -> frozenset[Path]:
        return frozenset(path for path in _free_paths(self.body) if path[0] != self.parameter)

    @functools.cached_property
    def captured_names(self) -> list[str]:
        return sorted({path[0] for path in self.captures})

    @functools.cached_property
    def only_rearranges(self) -> bool:
        """Whether it does nothing but select from its parameter and build structs."""
        kinds = (Reference, Selection, Struct)
        return not self.captures and all(isinstance(part, kinds) for part in walk(self.body))


@dataclasses.dataclass(frozen=True)
class Reference:
    name: str


@dataclasses.dataclass(frozen=True)
class Selection:
    source: Expression
    index: int


@dataclasses.dataclass(frozen=True)
class Struct:
    names: tuple[str | None, ...]
    elements: tuple[Expression, ...]


@dataclasses.dataclass(frozen=True)
class Call:
    function: Expression
    argument: Expression | None


@dataclasses.dataclass(frozen=True)
class Block:
    bindings: tuple[tuple[str, Expression], ...]
    result: Expression


@dataclasses.dataclass(frozen=True)
class Literal:
    value: object
    type: tff.TensorType


Expression = Function | Reference | Selection | Struct | Call | Block | Literal


def parse(proto: Proto) -> Expression:
    """Raises `ComputationError` for the kinds of computation that cannot run."""
    kind = proto.WhichOneof("computation")
    if kind == "reference":
        return Reference(proto.reference.name)
    if kind == "selection":
        return Selection(parse(proto.selection.source), proto.selection.index)
    if kind == "struct":
        elements = proto.struct.element
        names = tuple(element.name or None for element in elements)
        return Struct(names, tuple(parse(element.value) for element in elements))
    if kind == "call":
        call = proto.call
        return Call(
            parse(call.function), parse(call.argument) if call.HasField("argument") else None
        )
    if kind == "block":
        bindings = tuple((local.name, parse(local.value)) for local in proto.block.local)
        return Block(bindings, parse(proto.block.result))
    if kind == "literal":
        return Literal(
            array.from_proto(proto.literal.value), tff.types.deserialize_type(proto.type)
        )
    if kind in _FUNCTIONS:
        return _FUNCTIONS[kind](proto)
    raise ComputationError(UNSUPPORTED.get(kind, f"A computation of kind {kind} cannot run."))


_FUNCTIONS = {"tensorflow": Graph, "intrinsic": Intrinsic, "lambda": Lambda}
# By identity, since hashing a TFF computation serialises it.
_parsed: dict[int, Expression] = {}


def as_expression(value: object) -> Expression | None:
    """Parses a value if it is a computation."""
    if isinstance(value, Function):
        return value
    if isinstance(value, Proto):
        return parse(value)
    if not isinstance(value, tff.framework.ConcreteComputation):
        return None
    if id(value) not in _parsed:
        _parsed[id(value)] = parse(tff.framework.ConcreteComputation.get_proto(value))
        weakref.finalize(value, _parsed.pop, id(value), None)
    return _parsed[id(value)]


def as_function(value: object) -> Function | None:
    """Like `as_expression`, but wraps an expression that only yields a function in a lambda."""
    expression = as_expression(value)
    if expression is None or isinstance(expression, Function):
        return expression
    proto = (
        value if isinstance(value, Proto) else tff.framework.ConcreteComputation.get_proto(value)
    )
    if not proto.type.HasField("function"):
        return None
    call, name = {"function": proto}, ""
    if proto.type.function.HasField("parameter"):
        name = "fedexec_parameter"
        call["argument"] = Proto(type=proto.type.function.parameter, reference={"name": name})
    body = Proto(type=proto.type.function.result, call=call)
    return Lambda(Proto(type=proto.type, **{"lambda": {"parameter_name": name, "result": body}}))


def walk(expression: Expression) -> Iterator[Expression]:
    pending = [expression]
    while pending:
        yield (part := pending.pop())
        pending.extend(_children(part))


def _children(expression: Expression) -> list[Expression]:
    if isinstance(expression, Lambda):
        return [expression.body]
    if isinstance(expression, Selection):
        return [expression.source]
    if isinstance(expression, Struct):
        return list(expression.elements)
    if isinstance(expression, Call):
        return [part for part in (expression.function, expression.argument) if part is not None]
    if isinstance(expression, Block):
        return [*(value for _, value in expression.bindings), expression.result]
    return []


def _free_paths(expression: Expression) -> set[Path]:
    indices: list[int] = []
    while isinstance(expression, Selection):
        indices.insert(0, expression.index)
        expression = expression.source
    if isinstance(expression, Reference):
        return {(expression.name, *indices)}
    if isinstance(expression, Lambda):
        return set(expression.captures)
    if isinstance(expression, Block):
        free = _free_paths(expression.result)
        for name, value in reversed(expression.bindings):
            free = {path for path in free if path[0] != name} | _free_paths(value)
        return free
    return set().union(*map(_free_paths, _children(expression)))
