"""Stages a warp's stores through shared memory, so that each instruction writes whole sectors.

If a thread needs several stores for its part of a row, each of them writes a piece of every sector
of the warp's part, and L2 takes as long for a piece as for the whole.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from oxide.ir.dialects.core import VECTOR_BYTES
from oxide.ir.dialects.gpu import WARP_SIZE
from oxide.ir.nodes import Value
from oxide.ir.passes.coarsening.addressing import Place, Row
from oxide.ir.passes.coarsening.numbering import Numbering
from oxide.ir.types import I64, SHARED, U32

_MAX_BYTES = 128
"""Of shared memory, for each thread."""


class Segment(NamedTuple):
    """A thread's adjacent elements, which the next thread's follow with no gap."""

    first: Place
    values: list[Value]
    align: int
    """Of the warp's first element."""

    @property
    def size(self) -> int:
        return len(self.values) * self.values[0].type.size


class Stager:
    """Stages the last stores of a tile that is `width` threads wide, in a block of whole warps.

    Attributes:
        arrays: Those whose stores have been staged.
    """

    def __init__(
        self, out: Numbering, origin: Sequence[Value], width: int, block: Sequence[int]
    ) -> None:
        self._out, self._origin, self.width, self._block = out, origin, width, block
        self._free = _MAX_BYTES
        self.arrays: dict[Value, None] = {}

    def segments(self, row: Row, values: Mapping[Place, Value], align: int) -> list[Segment]:
        """A row's stores as segments, or none if they cannot be. `align` is that of its start."""
        out, places = self._out, sorted(values, key=lambda place: place.distance)
        bases = {out.split(subscript.position)[0] for subscript in row.outer}
        if row.base is not self._origin[0] or not bases <= {None, *self._origin[1:]}:
            return []
        size = values[places[0]].type.size
        count, rest = divmod(self.width * row.stride, size)
        if rest or len(places) % count or len(places) * size > self._free:
            return []
        found = []
        for part in (places[at : at + count] for at in range(0, len(places), count)):
            start = part[0].distance
            is_dense = [place.distance for place in part] == [
                start + n * size for n in range(count)
            ]
            if not is_dense or math.gcd(align, start) < max(size, U32.size):
                return []
            found.append(
                Segment(part[0], [values[place] for place in part], math.gcd(align, start))
            )
        self._free -= len(places) * size
        self.arrays[row.array] = None
        return found

    def stage(self, segment: Segment) -> Value:
        """Store a segment to shared memory. Gives the thread's address there."""
        out, size = self._out, segment.size
        total = size * math.prod(self._block)
        buffer = out.value("gpu.shared", (), SHARED, bytes=total, align=VECTOR_BYTES)
        rank: Value = out.constant(0)
        for axis in (2, 1, 0):
            if self._block[axis] > 1:
                rank = out.pure("mul", (rank, out.constant(self._block[axis])), I64)
                rank = out.pure("add", (rank, out.physical("thread_idx", axis)), I64)
        own = self._moved(buffer, rank, size)
        align = math.gcd(size, VECTOR_BYTES)
        count = align // segment.values[0].type.size
        for number, at in enumerate(range(0, len(segment.values), count)):
            pointer = self._moved(own, out.constant(number), align)
            out.emit("store", [pointer, *segment.values[at : at + count]], align=align)
        return own

    def vote(self, is_whole: Value) -> Value:
        """Whether that holds in all 32 threads, which can then see what the others have staged."""
        out = self._out
        return out.compare(
            "eq", out.value("gpu.ballot", [is_whole], U32), out.constant(2**32 - 1, U32)
        )

    def drain(self, segment: Segment, source: Value, destination: Value) -> None:
        """Copy this thread's share of the warp's segments, given the addresses of its own."""
        out, size, align = self._out, segment.size, segment.align
        lane = out.pure("mod", (out.physical("thread_idx", 0), out.constant(WARP_SIZE)), I64)
        ends = [self._moved(pointer, lane, align - size) for pointer in (source, destination)]
        for done in range(0, WARP_SIZE * size // align, WARP_SIZE):
            left = WARP_SIZE * size // align - done
            with out.branch(
                out.compare("lt", lane, out.constant(left)) if left < WARP_SIZE else out.true
            ):
                start, end = (self._moved(each, out.constant(done), align) for each in ends)
                words = out.emit("load", [start], [U32] * (align // U32.size), align=align).results
                out.emit("store", [end, *words], align=align)

    def _moved(self, pointer: Value, count: Value, step: int) -> Value:
        distance = self._out.pure("mul", (count, self._out.constant(step)), I64)
        return self._out.pure("offset", (pointer, distance), pointer.type)
