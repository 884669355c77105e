"""Memory analyses: the arrays read and written, shared memory's layout, and stack frames."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import RANGE_OPERANDS, flows
from oxide.ir.nodes import Kernel, Op, Parameter, Region, Value, reachable


def written_parameters(kernel: Kernel) -> set[Parameter]:
    """The pointer parameters that the kernel may write through."""
    return accessed_parameters(kernel, lambda op: DEFINITIONS[op.name].writes(op))


def read_parameters(kernel: Kernel) -> set[Parameter]:
    """The pointer parameters that the kernel may read through."""
    return accessed_parameters(kernel, _reads)


def _reads(op: Op) -> Sequence[Value]:
    definition = DEFINITIONS[op.name]
    if definition.pure or op.regions or definition.terminator:
        return ()
    is_write_only = not op.results and op.name in ("store", "target.asm")
    written = definition.writes(op) if is_write_only else ()
    return [value for value in op.operands if value.type.is_pointer and value not in written]


def accessed_parameters(
    kernel: Kernel, accessed: Callable[[Op], Sequence[Value]]
) -> set[Parameter]:
    """The parameters from which any pointer that `accessed` gives may be derived."""
    sources: dict[Value, list[Value]] = defaultdict(list)
    pointers: list[Value] = []
    for op in kernel.body.walk():
        pointers += accessed(op)
        if op.regions or op.target:
            for source, receiver in flows(op):
                sources[receiver].append(source)
        elif op.results and op.results[0].type.is_pointer:
            sources[op.results[0]] += [value for value in op.operands if value.type.is_pointer]
    return set(kernel.parameters) & reachable(pointers, sources)


_DYNAMIC_ALIGN = 16
_BOX_ALIGN = 128


@dataclass(frozen=True)
class SharedLayout:
    """Each static allocation's byte offset in shared memory. Dynamic memory follows, at `size`."""

    offsets: dict[Op, int]
    size: int
    align: int
    """The alignment that the base address needs."""


def shared_layout(kernel: Kernel) -> SharedLayout:
    """Lay out the allocations in order of decreasing alignment, which minimises padding.

    Allocations with the same `pool` attribute overlay one another.
    """
    ops = list(kernel.body.walk())
    # An unswizzled TMA box may be copied to or from any allocation, or the dynamic part, so all of
    # them then need its alignment. Swizzled tiles declare their own.
    has_boxes = any(op.name == "gpu.tensor_map" and not op.attributes["swizzle"] for op in ops)
    least = _BOX_ALIGN if has_boxes else 1
    aligns = {op: max(op.attributes["align"], least) for op in ops if op.name == "gpu.shared"}
    pools: dict[object, list[Op]] = {}
    for op in sorted(aligns, key=lambda op: -aligns[op]):
        pools.setdefault(op.attributes.get("pool", op), []).append(op)
    offsets: dict[Op, int] = {}
    end = 0
    for pool in pools.values():
        start = end + -end % aligns[pool[0]]
        offsets |= dict.fromkeys(pool, start)
        end = start + max(op.attributes["bytes"] for op in pool)
    dynamic_align = max(least, _DYNAMIC_ALIGN)
    return SharedLayout(offsets, end + -end % dynamic_align, max([dynamic_align, *aligns.values()]))


_ALIGN = 16
_RETURN_BYTES = 4


@dataclass(frozen=True)
class StackFrame:
    """The byte offsets in one call's frame. The first four bytes hold the return address."""

    saved: dict[Value, int]
    arrays: dict[Op, int]
    size: int
    align: int = _ALIGN


def stack_frame(recursion: Op) -> StackFrame:
    """Lay out a `recursion`'s frame: its local arrays, and the values live across its calls."""
    live = _LiveRanges(recursion)
    saved = [
        v
        for v, first in live.first.items()
        if any(first < call < live.last[v] for call in live.calls)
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


class _LiveRanges:
    """The live range of each value, from its definition to its last use in program order."""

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
                # A value from outside the loop stays live to its end, for the next iteration.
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
