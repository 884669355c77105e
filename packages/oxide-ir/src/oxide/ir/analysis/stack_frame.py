"""What each call of a `recursion` must keep while the calls that it makes are running."""

import itertools
from dataclasses import dataclass

from oxide.ir.dialects.control import RANGE_OPERANDS
from oxide.ir.nodes import Op, Region, Value

_ALIGN = 16
_RETURN_BYTES = 4


@dataclass(frozen=True)
class StackFrame:
    """Offsets in bytes. The first four are left for saying where the call returns to."""

    saved: dict[Value, int]
    arrays: dict[Op, int]
    size: int
    align: int = _ALIGN


def stack_frame(recursion: Op) -> StackFrame:
    """Give a place to each `local`, and to each value that may be used after a `recurse`."""
    spans = _Spans(recursion)
    saved = [
        v
        for v, first in spans.first.items()
        if any(first < call < spans.last[v] for call in spans.calls)
    ]
    arrays = [op for op in recursion.body.walk() if op.name == "local"]
    end = _RETURN_BYTES

    def place(size: int, align: int) -> int:
        nonlocal end
        start = end + -end % align
        end = start + size
        return start

    return StackFrame(
        {value: place(value.type.size, value.type.size) for value in saved},
        {op: place(op.attributes["bytes"], op.attributes["align"]) for op in arrays},
        end + -end % 8,
    )


class _Spans:
    """When each value is defined and last used, in the order of the text."""

    def __init__(self, recursion: Op) -> None:
        self.recursion, self.clock = recursion, itertools.count()
        self.first: dict[Value, int] = {}
        self.last: dict[Value, int] = {}
        self.calls: list[int] = []
        self._region(recursion.body)

    def _region(self, region: Region) -> None:
        self._define(region.arguments)
        for op in region.ops:
            start = next(self.clock)
            self._use(op.operands)
            if op.name == "recurse" and op.target is self.recursion:
                self.calls.append(next(self.clock))
            for nested in op.regions:
                self._region(nested)
            if op.name in ("for", "loop"):
                # What the loop uses from outside, it may use again on its next pass.
                inner = [value for nested in op.body.walk() for value in nested.operands]
                self._use([value for value in inner if self.first.get(value, start) < start])
                own = op.body.arguments if op.name == "loop" else op.body.arguments[:1]
                self._use([*own, *op.operands[1:RANGE_OPERANDS]])
            self._define(op.results)

    def _define(self, values: list[Value]) -> None:
        now = next(self.clock)
        for value in values:
            self.first[value] = self.last[value] = now

    def _use(self, values: list[Value]) -> None:
        self.last.update(dict.fromkeys(values, next(self.clock)))
