"""Emits IR: `Builder`, and helpers for the predicates that passes insert."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from oxide.ir.nodes import Constant, Location, Op, Region, Value
from oxide.ir.types import BOOL, Type


class Builder:
    """Emits operations at the end of `region`, each labelled with `location`."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.location: Location | None = None

    def emit(
        self,
        name: str,
        operands: Sequence[Value] = (),
        results: Sequence[Type] = (),
        /,
        *,
        regions: Sequence[Region] = (),
        target: Op | None = None,
        **attributes: Any,
    ) -> Op:
        """Append an operation whose results have the given types."""
        values = [Value(type) for type in results]
        op = Op(name, list(operands), values, attributes, regions, target, self.location)
        self.region.ops.append(op)
        return op

    def value(
        self, name: str, operands: Sequence[Value], type: Type, /, **attributes: Any
    ) -> Value:
        """Append an operation with one result, and return that."""
        return self.emit(name, operands, (type,), **attributes).results[0]

    @contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        """Emit into `region` for the length of a `with` block."""
        outer, self.region = self.region, region
        try:
            yield
        finally:
            self.region = outer


TRUE = Constant(BOOL, 1)


def conjunction(builder: Builder, conditions: Sequence[Value]) -> Value:
    """Emit the `and` of `conditions`, skipping duplicates and the constant `TRUE`."""
    total: Value = TRUE
    for condition in dict.fromkeys(conditions):
        if condition is not TRUE:
            total = condition if total is TRUE else builder.value("and", [total, condition], BOOL)
    return total


def compare(builder: Builder, predicate: str, left: Value, right: Value | int) -> Value:
    """Emit a comparison. A Python `int` on the right becomes a constant of `left`'s type."""
    operand = Constant(left.type, right) if isinstance(right, int) else right
    return builder.value("compare", [left, operand], BOOL, predicate=predicate)


def wrapped(builder: Builder, index: Value, length: Value) -> Value:
    """Emit Python's negative indexing: `index + length` if `index < 0`, else `index`."""
    from_end = builder.value("add", [index, length], index.type)
    return builder.value("select", [compare(builder, "lt", index, 0), from_end, index], index.type)
