"""The layer that interprets lambdas, blocks and references."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from fedexec._tff import Executor, ExecutorValue, tff
from fedexec.errors import ComputationError
from fedexec.executors.base import LayerValue, named_elements, struct_type, traits_of, type_of
from fedexec.executors.lowering import lower
from fedexec.language import builders, caches, syntax, values
from fedexec.language.arguments import conform
from fedexec.language.values import struct_of


class _Tuple:
    """A struct that the target has not needed yet."""

    def __init__(self, names: Sequence[str | None], items: Sequence[_Content]) -> None:
        self.names, self.items = names, items

    @property
    def type_signature(self) -> tff.Type:
        return struct_type(self.names, self.items)()


class _Closure:
    def __init__(self, function: syntax.Lambda, captured: dict[str, _Content]) -> None:
        self.function, self.captured = function, captured

    @property
    def type_signature(self) -> tff.Type:
        return self.function.type_signature


_Content: TypeAlias = _Tuple | _Closure | ExecutorValue


class ReferenceResolvingExecutor(Executor):
    """Evaluates the structure of computations, and leaves the rest to its target.

    A lambda that the target needs as a value is closed over what it captures. A closed lambda
    goes whole to a target that can run it, such as a remote worker.

    Raises:
        ArgumentError: From `create_value`, for a computation of another type than was named.
        ComputationError: From an operation on a computation of a kind that cannot run.
    """

    def __init__(self, target_executor: Executor) -> None:
        self._target = target_executor

    async def create_value(self, value: object, type_spec: Any = None) -> ExecutorValue:
        type_ = type_of(value, type_spec)
        return LayerValue(self, await self._create(value, type_), type_)

    async def create_call(self, comp: LayerValue, arg: LayerValue | None = None) -> ExecutorValue:
        result = await self._call(comp.content, None if arg is None else arg.content)
        return LayerValue(self, result, comp.type_signature.result)

    async def create_struct(self, elements: Any) -> ExecutorValue:
        names, parts = named_elements(elements)
        content = _Tuple(names, [part.content for part in parts])
        return LayerValue(self, content, struct_type(names, parts))

    async def create_selection(self, source: LayerValue, index: int) -> ExecutorValue:
        selected = await self._select(source.content, index)
        return LayerValue(self, selected, source.type_signature[index])

    def close(self) -> None:
        self._target.close()

    async def _compute(self, value: LayerValue) -> Any:
        return await (await self._embed(value.content)).compute()

    async def _create(self, value: object, type_: tff.Type) -> _Content:
        if isinstance(type_, tff.FunctionType):
            return await self._evaluate(lower(conform(value, type_)), {})
        if (expression := syntax.as_expression(value)) is not None:
            return await self._evaluate(expression, {})
        if isinstance(type_, tff.StructType) and values.contains(type_, tff.FunctionType):
            parts = zip(conform(value, type_), type_)
            items = [await self._create(part, field) for part, field in parts]
            return _Tuple(tff.structure.name_list_with_nones(type_), items)
        return await self._target.create_value(value, type_)

    async def _apply(
        self, function: syntax.Lambda, arguments: Iterable[ExecutorValue | None]
    ) -> ExecutorValue:
        """Calls a closed lambda, then its result, and so on, on values of the target."""
        result: _Content = _Closure(function, {})
        for argument in arguments:
            result = await self._call(result, argument)
        return await self._embed(result)

    async def _evaluate(self, expression: syntax.Expression, scope: Any) -> _Content:
        if isinstance(expression, syntax.Reference):
            return _look_up(scope, expression.name)
        if isinstance(expression, syntax.Selection):
            source = await self._evaluate(expression.source, scope)
            return await self._select(source, expression.index)
        if isinstance(expression, syntax.Struct):
            items = [await self._evaluate(element, scope) for element in expression.elements]
            return _Tuple(expression.names, items)
        if isinstance(expression, syntax.Call):
            function = await self._evaluate(expression.function, scope)
            if expression.argument is None:
                return await self._call(function, None)
            return await self._call(function, await self._evaluate(expression.argument, scope))
        if isinstance(expression, syntax.Block):
            scope = ChainMap({}, scope)
            for name, value in expression.bindings:
                scope[name] = await self._evaluate(value, scope)
            return await self._evaluate(expression.result, scope)
        if isinstance(expression, syntax.Literal):
            return await self._target.create_value(expression.value, expression.type)
        if isinstance(expression, syntax.Lambda):
            # Holding the whole scope would make a cycle, and keep every value in it alive.
            captured = {name: _look_up(scope, name) for name in expression.captured_names}
            return _Closure(expression, captured)
        return await self._target.create_value(expression, expression.type_signature)

    async def _call(self, function: _Content, argument: _Content | None) -> _Content:
        if isinstance(function, _Closure) and (
            function.captured or not traits_of(self._target).runs_lambdas
        ):
            scope = {**function.captured, function.function.parameter: argument}
            return await self._evaluate(function.function.body, scope)
        embedded = None if argument is None else await self._embed(argument)
        return await self._target.create_call(await self._embed(function), embedded)

    async def _select(self, source: _Content, index: int) -> _Content:
        if isinstance(source, _Tuple):
            return source.items[index]
        return await self._target.create_selection(source, index)

    async def _embed(self, content: _Content) -> ExecutorValue:
        if isinstance(content, _Tuple):
            items = [await self._embed(item) for item in content.items]
            return await self._target.create_struct(struct_of(content.names, items))
        if not isinstance(content, _Closure):
            return content
        function = content.function
        if not content.captured:
            return await self._target.create_value(function, function.type_signature)
        parts = [
            await self._prune(value, [path[1:] for path in function.captures if path[0] == name])
            for name, value in content.captured.items()
        ]
        captured = await self._embed(_Tuple([None] * len(parts), parts))
        type_ = captured.type_signature
        lifted = caches.current().written(
            (function.digest, type_), lambda: builders.lifted(function, type_)
        )
        embedded = await self._target.create_value(lifted, lifted.type_signature)
        return await self._target.create_call(embedded, captured)

    async def _prune(self, content: _Content, paths: Sequence[syntax.Path]) -> _Content:
        """Empties the parts that no path reaches: they may be large, or placed."""
        if not paths:
            return _Tuple((), ())
        if not all(paths):
            return content
        items = [
            await self._prune(
                await self._select(content, index), [path[1:] for path in paths if path[0] == index]
            )
            for index in range(1 + max(path[0] for path in paths))
        ]
        return _Tuple([None] * len(items), items)


def _look_up(scope: Any, name: str) -> _Content:
    if name not in scope:
        raise ComputationError(f"A computation refers to {name!r}, which is not defined in it.")
    return scope[name]
