"""Chooses the tile, the block and each loop's unrolling, from the kernel's access pattern.

A warp should move whole 128-byte lines with each instruction, have enough bytes in flight to cover
the memory's latency, and load only once what its lanes share.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from oxide.ir.dialects.core import VECTOR_BYTES
from oxide.ir.nodes import Constant, Op
from oxide.ir.passes.coarsening.accesses import Access, RefusalError, Variable
from oxide.ir.passes.coarsening.memory import Traffic

_NEAR = 64
"""Threads whose addresses are at most this many bytes apart share cache lines."""
_BYTES_IN_FLIGHT = 32
_MAX_STREAMED = 16
"""The most lanes that a tile takes only to have more loads in flight."""
_MAX_LOOP_BODY = 1100
_WARP = 32

Dim3 = tuple[int, int, int]


class Limits(NamedTuple):
    """The most lanes that still leave enough threads, and the least threads along each axis."""

    lanes: int
    x: int
    y: int
    z: int


class Tile(NamedTuple):
    """The logical threads of one GPU thread, and the block of such threads.

    Along x it has `repeats` runs of `width` adjacent threads. The runs are a block's width apart,
    so that the warp's accesses stay coalesced. Along y and z its threads are adjacent.
    """

    width: int
    repeats: int
    rows: int
    planes: int
    block: Dim3

    @property
    def shape(self) -> Dim3:
        return self.width * self.repeats, self.rows, self.planes

    @property
    def lanes(self) -> int:
        return math.prod(self.shape)

    @property
    def offsets(self) -> list[Dim3]:
        """Each lane's position, from the first lane's."""
        gap = self.block[0] * self.width
        ranges = map(range, (self.planes, self.rows, self.repeats, self.width))
        return [(run * gap + x, y, z) for z, y, run, x in itertools.product(*ranges)]


def _is_near(access: Access, variable: Variable) -> bool:
    return None not in access.slopes and 0 < access.slopes.get(variable, 0) <= _NEAR


def _vector_width(accesses: Iterable[Access], variable: Variable) -> int:
    """How many consecutive values of `variable` make a vector of the widest elements."""
    widest = 0
    for access in accesses:
        if _is_near(access, variable) and access.op.name != "gpu.atomic":
            slope = math.ceil(access.slopes[variable])
            widest = max(widest, slope if slope.bit_count() == 1 else 0, access.type.size)
    return max(VECTOR_BYTES // widest, 1) if widest else 1


def unroll_factor(loop: Op, accesses: Sequence[Access], lanes: int, size: float) -> int:
    """The iterations to run at once: a vector's worth, or four, as far as the code stays small."""
    inner = (op for op in loop.body.walk() if op.name == "for")
    if any(not isinstance(op.operands[1], Constant) for op in inner):
        return 1
    width = _vector_width(accesses, loop)
    # A thread that walks along a row of its own should take whole cache lines from it.
    factor = max(4, min(4 * width, 32) if lanes == 1 else width)
    while factor > 1 and factor * lanes * size > _MAX_LOOP_BODY:
        factor //= 2
    return factor


class Planner:
    """Proposes tiles, each smaller or narrower than the last."""

    def __init__(self, accesses: Sequence[Access], limits: Limits, axes: int) -> None:
        """`axes` is how many axes of the launch may be longer than 1."""
        self._accesses = accesses
        self._lengths = [length if axis < axes else 1 for axis, length in enumerate(limits[1:])]
        self._budget = limits.lanes
        self._width = min(_vector_width(accesses, 0), max(self._lengths[0] // 4, 1))
        if self._lengths[0] < _WARP:
            raise RefusalError("the launch is narrower than a warp", is_final=False)

    @property
    def registers(self) -> int:
        """The most that a tile's data may take. Only much reuse makes up for fewer warps."""
        return 112 if self._is_contraction(1) or self._is_contraction(2) else 96

    def shrink(self, tile: Tile) -> bool:
        """Allow half as many lanes. False if there was only one."""
        self._budget = tile.lanes // 2
        return self._budget > 0

    def is_oversized(self, tile: Tile, traffic: Traffic) -> bool:
        """Whether its rows share nothing, and half of them would keep enough bytes in flight."""
        sizes = {access.array: access.type.size for access in self._accesses}
        loaded = sum(traffic[array, "loaded"] * size for array, size in sizes.items())
        shares = any(traffic[array, "read"] > traffic[array, "loaded"] for array in sizes)
        is_plain = all(a.slopes.get(0, 0) in range(1, _NEAR + 1) for a in self._accesses)
        return (
            tile.lanes > tile.shape[0]
            and is_plain
            and not shares
            and loaded >= 2 * _BYTES_IN_FLIGHT
        )

    def narrow(self, tile: Tile, traffic: Traffic, is_scattered: bool) -> bool:
        """Give up adjacent lanes if their accesses did not merge, since single elements a vector
        apart waste most of each cache line. False if the tile is good as it is."""
        width, near = tile.width, {a.array: a for a in self._accesses if _is_near(a, 0)}
        wide = single = 0.0  # The sectors that a warp's stores touch, with this width and with 1.
        for array, access in near.items():
            slope, size = access.slopes[0], access.type.size
            wide += traffic[array, "stores"] * min(slope * tile.width, _WARP)
            single += traffic[array, "stored"] * min(slope, _WARP)
            if slope <= size and 0 < traffic[array, "loaded"] <= 2 * traffic[array, "alone"]:
                width = min(width, max(4 // size, 1))
            if slope == size and (stores := traffic[array, "stores"]):
                width = min(width, 1 << (traffic[array, "stored"] // stores).bit_length() - 1)
            # Adjacent lanes share most of a sliding window, which pays even with scalar loads.
            if tile.lanes == tile.width and traffic[array, "read"] > 3 * traffic[array, "loaded"]:
                return False
        if is_scattered:
            width = 1
        elif wide > 2 * single:
            width = min(width, max(tile.width // 2, 1))
        self._width = width if width < tile.width else self._width
        return width < tile.width

    def tile(self) -> Tile:
        used = {variable for access in self._accesses for variable in access.slopes}
        down = next((axis for axis in (1, 2) if axis in used and self._lengths[axis] >= 4), None)
        across = [a for a in self._accesses if a.slopes.get(0, 0) > _NEAR and None not in a.slopes]
        if down is None and any(_is_near(a, loop) for a in across for loop in a.loops):
            # Each thread walks along a row of its own, and more rows would only crowd the cache.
            return Tile(1, 1, 1, 1, (128, 1, 1))
        width = min(self._width, self._budget)
        depth = min(self._depth(width, down), self._budget // width)
        has_loops = any(variable in used for a in self._accesses for variable in a.loops)
        if down is None:
            threads = 128 if has_loops else 256
            depth = depth if self._lengths[0] >= threads * 4 else 1
            return Tile(width, depth, 1, 1, (min(threads, self._lengths[0] * 2), 1, 1))
        depth = min(depth, self._lengths[down])
        # A warp spans fewer columns if each column has a cache line of its own.
        x = 8 if across else 16 if self._is_contraction(down) else _WARP
        x = max(min(x, self._lengths[0] // width), 8)
        y = max(min((128 if has_loops else 256) // x, self._lengths[down] // depth), _WARP // x)
        repeats = 1
        if self._is_contraction(down):  # The squarer the tile, the more its lanes share.
            repeats = max(min(4, self._budget // depth, self._lengths[0] // x) // width, 1)
        if down == 1:
            return Tile(width, repeats, depth, 1, (x, y, 1))
        return Tile(width, repeats, 1, depth, (x, 1, y))

    def _depth(self, width: int, down: int | None) -> int:
        """How many vectors of `width` lanes the tile should have."""
        loads = [access for access in self._accesses if access.op.name == "load"]
        if down is not None:
            if self._is_contraction(down):
                return 8
            if (transposed := _vector_width(self._accesses, down)) > 1:
                return transposed
            moving = [access for access in loads if down in access.slopes]
            arrays = {access.array for access in moving}
            if len(arrays) < len(moving) or any(access.loops for access in moving):
                return 4 if width > 1 else 8  # Neighbouring rows share a stencil's loads.
        if looped := [access for access in loads if access.loops]:
            is_shared = any(0 not in a.slopes and None not in a.slopes for a in looped)
            return max(4 // width, 1) if is_shared or _is_near(looped[0], 0) else 1
        sizes = {a.array: min(a.slopes[0], _NEAR) for a in loads if 0 in a.slopes}
        wanted = _BYTES_IN_FLIGHT / max(sum(sizes.values()) * width, 1) if sizes else 4 / width
        return min(1 << max(math.ceil(math.log2(wanted)), 0), max(_MAX_STREAMED // width, 1))

    def _is_contraction(self, down: int) -> bool:
        """Whether a loop loads some values for whole rows of threads, and others for columns."""
        looped = [a.slopes for a in self._accesses if any(loop in a.slopes for loop in a.loops)]
        return any(0 in s and down not in s for s in looped) and any(
            down in s and 0 not in s for s in looped
        )
