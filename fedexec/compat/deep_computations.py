"""Lets TFF build computations that nest more than 100 messages deep.

TFF passes each part to the constructor of its parent's message, which writes the part out and
parses it again, within protobuf's limit on depth. FedAvg with `ddp_secure_aggregator` is past that.
`CopyFrom` makes the same message without parsing, so the limit stays for what comes from a network.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def copy_without_parsing(building_blocks: Any) -> Iterator[None]:
    yield

    def method(kind: str, fill: Callable[[Any, Any], None]) -> Callable[[Any], Any]:
        def _proto(block: Any) -> Any:
            type_ = building_blocks.type_serialization.serialize_type(block.type_signature)
            proto = building_blocks.pb.Computation(type=type_)
            getattr(proto, kind).SetInParent()
            fill(getattr(proto, kind), block)
            return proto

        return _proto

    for kind, fill in _FILLERS.items():
        getattr(building_blocks, kind.title())._proto = method(kind, fill)


def _selection(message: Any, block: Any) -> None:
    message.source.CopyFrom(block.source.proto)
    message.index = block.as_index()


def _struct(message: Any, block: Any) -> None:
    for name, part in block._elements():
        message.element.add(name=name).value.CopyFrom(part.proto)


def _call(message: Any, block: Any) -> None:
    message.function.CopyFrom(block.function.proto)
    if block.argument is not None:
        message.argument.CopyFrom(block.argument.proto)


def _lambda(message: Any, block: Any) -> None:
    message.parameter_name = block.parameter_name or ""
    message.result.CopyFrom(block.result.proto)


def _block(message: Any, block: Any) -> None:
    for name, part in block.locals:
        message.local.add(name=name).value.CopyFrom(part.proto)
    message.result.CopyFrom(block.result.proto)


_FILLERS = {
    "selection": _selection,
    "struct": _struct,
    "call": _call,
    "lambda": _lambda,
    "block": _block,
}
