"""Appends operations to a region."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from oxide.ir.location import Location
from oxide.ir.nodes import Op, Region, Value
from oxide.ir.types import Type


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
