"""Prefetches to L2 the input of the blocks that will start next.

A tile with much arithmetic has few warps on an SM, and those have no loads in flight while they
compute. Blocks start in the order of their rows, so each asks for what lies a little further on.
"""

from collections.abc import Sequence

from oxide.ir.nodes import Constant, Parameter, Value
from oxide.ir.passes.coarsening.accesses import Access, Pattern, size_of
from oxide.ir.passes.coarsening.numbering import Numbering
from oxide.ir.passes.coarsening.tiles import Tile
from oxide.ir.types import I64

_DISTANCE_BITS = 21
"""It reaches about 2 MB ahead. From 6 MB, an H100 evicts the lines before they are used."""
_LEAST_INTENSITY = 4
"""Instructions for each byte that a thread moves. A kernel with fewer is bound by bandwidth."""


def streamed_loads(pattern: Pattern, axes: int) -> list[Access]:
    """One load from each array that the launch reads from end to end, if prefetching them pays."""
    found = (a for a in pattern.accesses.values() if _is_streamed(pattern, a, axes))
    streams = {(access.array, access.op.name): access for access in found}
    moved = sum(access.slopes[0] for access in streams.values())
    if any(None in access.slopes for access in pattern.accesses.values()):
        return []
    if size_of(pattern.body) < _LEAST_INTENSITY * moved:
        return []
    return [access for access in streams.values() if access.op.name == "load"]


def _is_streamed(pattern: Pattern, access: Access, axes: int) -> bool:
    """Whether its subscripts are the thread's row and column, give or take a window."""
    subscripts = access.subscripts[:axes]
    if axes > 2 or len(subscripts) < axes or not isinstance(access.array, Parameter):
        return False
    for axis, (position, _, _) in enumerate(reversed(subscripts)):
        slopes = pattern.slopes[position]
        if [slopes.get(each, 0) for each in range(3)] != [each == axis for each in range(3)]:
            return False
    stride = subscripts[-1].stride
    return isinstance(stride, Constant) and 0 < stride.value == access.slopes.get(0, 0) <= 16


def prefetch_ahead(out: Numbering, access: Access, tile: Tile, origin: Sequence[Value]) -> None:
    """One instruction serves the tile, since each thread of a warp takes another row of it."""
    has_rows = access.slopes.get(1, 0) > 0
    *outer, (_, length, stride) = access.subscripts[: 1 + has_rows]
    assert isinstance(stride, Constant)

    def compute(name: str, left: Value, right: Value | int) -> Value:
        return out.pure(name, (left, out.constant(right) if isinstance(right, int) else right), I64)

    thread = out.physical("thread_idx", 0)
    run = compute("mod", compute("floordiv", thread, tile.rows), tile.repeats)
    column = compute("add", origin[0], compute("mul", run, tile.width * tile.block[0]))
    if has_rows:
        zeros = out.pure("clz", (compute("mul", length, stride),), I64)
        ahead = compute(
            "shr", out.constant(3 << _DISTANCE_BITS >> 1), compute("sub", out.constant(64), zeros)
        )
        row = compute("add", compute("add", origin[1], ahead), compute("mod", thread, tile.rows))
        places = [(row, *outer[0][1:]), (column, length, stride)]
    else:
        places = [(out.shifted(column, (1 << _DISTANCE_BITS) // int(stride.value)), length, stride)]
    with out.branch(out.conjunction(out.compare("lt", at, end) for at, end, _ in places)):
        pointer = access.array
        for position, _, step in places:
            pointer = out.pure("offset", (pointer, compute("mul", position, step)), pointer.type)
        out.emit("gpu.prefetch", [pointer], level="L2")
