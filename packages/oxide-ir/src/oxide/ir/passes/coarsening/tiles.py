"""Chooses the tile, the block and each loop's unrolling, from the kernel's access pattern.

A warp should move whole 128-byte lines with each instruction, have enough bytes in flight to cover
the memory's latency, and load only once what its lanes share.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from oxide.ir.dialects.control import estimated_trip_count
from oxide.ir.dialects.core import VECTOR_BYTES
from oxide.ir.dialects.gpu import WARP_SIZE
from oxide.ir.nodes import Constant, Op
from oxide.ir.passes.coarsening.accesses import NEAR, Access, RefusalError, Variable, size_of
from oxide.ir.passes.coarsening.memory import Traffic

_BYTES_IN_FLIGHT = 32
_FEW_THREADS_BYTES = 512
"""What a thread's loop has in flight, if the launch is latency-bound."""
_MAX_STREAMED = 16
"""The most lanes that a tile takes only to have more loads in flight, if those are vectors."""
_MAX_LOOP_BODY = 1500
_BLOCKED = 16
"""An inner loop of this length, as in a blocked sum, has most of the loads in flight already."""
STREAMING_LANES = 64
"""The size class from which a launch's arrays are unlikely to be in L2."""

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
    is_latency_bound: bool = False
    """Whether the launch has too few threads to hide the wait for a load."""
    fetches_lines: bool = False
    """Whether loads that go across rows should have L2 fetch whole lines from memory."""
    of_blocks: bool = False
    """Whether its threads are a block apart along y and z too, and `block` is the logical one."""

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
        down, deep = self.block[1:] if self.of_blocks else (1, 1)
        ranges = map(range, (self.planes, self.rows, self.repeats, self.width))
        return [(run * gap + x, y * down, z * deep) for z, y, run, x in itertools.product(*ranges)]


def _is_near(access: Access, variable: Variable) -> bool:
    return None not in access.slopes and 0 < access.slopes.get(variable, 0) <= NEAR


def _is_long(loop: Op) -> bool:
    """Whether it is over more than the components of a point or a pixel."""
    return estimated_trip_count(loop, 5) > 4


def _vector_width(accesses: Iterable[Access], variable: Variable) -> int:
    """How many consecutive values of `variable` make a vector of the widest elements."""
    widest = 0
    for access in accesses:
        if _is_near(access, variable) and access.op.name != "gpu.atomic":
            slope = math.ceil(access.slopes[variable])
            if slope.bit_count() > 1:
                # A warp's stores are slow if its threads are more than a vector apart.
                slope = 1 << slope.bit_length() if access.op.name == "store" else 0
            widest = max(widest, slope, access.type.size)
    return max(VECTOR_BYTES // widest, 1) if widest else 1


def shares_loads(accesses: Iterable[Access]) -> bool:
    """Whether a loop loads something for all the lanes of a row, as a filter's taps are."""
    return any(a.loops and 0 not in a.slopes and None not in a.slopes for a in accesses)


def unroll_factors(loop: Op, accesses: Sequence[Access], tile: Tile, size: float) -> list[int]:
    """The iterations to run at once, in each of the loops that come before the remainder's."""
    inner = (op for op in loop.body.walk() if op.name == "for")
    if any(not isinstance(op.operands[1], Constant) for op in inner):
        return []
    width, lanes = _vector_width(accesses, loop), tile.lanes
    if tile.is_latency_bound:
        loaded = sum(access.type.size for access in accesses) * math.isqrt(lanes)
        factor = min(1 << max(_FEW_THREADS_BYTES // loaded, 4).bit_length() - 1, 64)
    elif lanes == 1:
        factor = min(max(8 * width, 16), 32)  # Whole cache lines, from a row of its own.
    elif any(access.op.name == "store" for access in accesses):
        factor = max(2 if lanes >= 4 else 4, width)
    elif not shares_loads(accesses):
        loaded = lanes * sum(access.type.size for access in accesses)
        factor = max(4 if loaded <= VECTOR_BYTES else 2, width)
    elif any(access.is_shifted for access in accesses):
        factor = max(16 // lanes, 2)
    else:
        walked = {a.array for a in accesses if _is_near(a, loop) and not _is_near(a, 0)}
        factor = max(4 if len(walked) > 1 else 8, width)
    trips = min((estimated_trip_count(a.loops[-1], 1) for a in accesses), default=1)
    if lanes == 1 and trips >= _BLOCKED and all(a.loops[-1] is not loop for a in accesses):
        factor = max(factor // trips, 2)
    while factor > 1 and factor * lanes * size > _MAX_LOOP_BODY:
        factor //= 2
    second = max(4, width, factor // 8)
    return [factor, second] if factor >= 4 * second else [factor] * (factor > 1)


def is_pipelined(loop: Op, accesses: Sequence[Access], tile: Tile, copies: int) -> bool:
    """Whether the loads of the first half of a loop's copies should start an iteration early."""
    if copies < 2 * max(_vector_width(accesses, loop), 2) or not shares_loads(accesses):
        return False
    if tile.lanes == 1:
        return all(a.slopes.keys().isdisjoint((0, None)) for a in accesses if loop in a.slopes)
    # With more arithmetic, or fewer registers for each thread, other warps cover the wait.
    return tile.lanes >= 16 and size_of(loop.body) < 5


class Planner:
    """Proposes tiles, each smaller or narrower than the last."""

    def __init__(self, accesses: Sequence[Access], limits: Limits, axes: int) -> None:
        """`axes` is how many axes of the launch may be longer than 1."""
        self._accesses = accesses
        loads = (access for access in accesses if access.op.name == "load")
        distinct = {(a.array, a.offset, a.indices): a for a in loads}
        self._loads = list(distinct.values())
        self._lengths = [length if axis < axes else 1 for axis, length in enumerate(limits[1:])]
        if self._lengths[0] < WARP_SIZE:
            raise RefusalError("the launch is narrower than a warp", is_final=False)
        used = {variable for access in accesses for variable in access.slopes}
        self._has_loops = any(loop in used for access in accesses for loop in access.loops)
        self._down = next((n for n in (1, 2) if n in used and self._lengths[n] >= 4), None)
        """The axis along which the tile has rows."""
        self._across = [access for access in accesses if access.is_across]
        self._is_contraction = self._down is not None and self._contracts(self._down)
        along = [access for access in self._loads if access.slopes.get(0) == access.type.size]
        self._is_window = len({access.array for access in along}) < len(along) or any(
            _is_near(access, loop) for access in along for loop in access.loops
        )
        """Whether threads that are adjacent along x load some of the same elements."""
        self._budget, self._has_few_threads = limits.lanes, limits.lanes == 1
        if self._is_contraction:
            self._budget = max(2 * limits.lanes, 4)  # Its threads are long, so fewer will do.
        elif limits.lanes <= 4 and any(None in a.slopes and not a.is_shifted for a in self._loads):
            self._budget = min(self._budget, 2)  # A second wave overlaps a gather's two waits.
        self._width = min(_vector_width(accesses, 0), max(self._lengths[0] // 4, 1))
        if self._is_window and self._down is not None:
            self._width = min(self._width, 4)  # A taller tile shares more than a wider one.
        if self._is_contraction and self._has_few_threads:
            self._width = min(self._width, 2)
        self._is_streaming = limits.lanes >= STREAMING_LANES
        self._is_vectorized = True
        self._is_settled = False

    @property
    def registers(self) -> int:
        """The most that a tile's data may take. Only much reuse makes up for fewer warps."""
        return 144 if self._is_contraction else 96

    def shrink(self, tile: Tile) -> bool:
        """Allow half as many lanes. False if there was only one."""
        self._budget = tile.lanes // 2
        return self._budget > 0

    def is_oversized(self, tile: Tile, traffic: Traffic) -> bool:
        """Whether its rows share nothing, and half of them would keep enough bytes in flight."""
        sizes = {a.array: a.type.size for a in self._accesses if self._down in a.slopes}
        loaded = sum(traffic[array, "loaded"] * size for array, size in sizes.items())
        shares = any(traffic[array, "read"] > traffic[array, "loaded"] for array in sizes)
        is_plain = all(a.slopes.get(0, 0) in range(1, NEAR + 1) for a in self._accesses)
        return (
            tile.lanes > tile.shape[0]
            and is_plain
            and not shares
            and loaded >= 2 * _BYTES_IN_FLIGHT
        )

    def reshape(self, tile: Tile, traffic: Traffic, is_scattered: bool) -> bool:
        """Choose the width again, now that it is known what merged. False if it is good as it is.

        Single elements a vector apart waste most of each cache line, so lanes are adjacent only
        where their accesses merge or where they share a window.
        """
        if self._is_settled:
            return False
        width = tile.width
        near = {a.array: a for a in self._accesses if 0 < a.slopes.get(0, 0) <= NEAR}
        wide = single = 0.0  # The sectors that a warp's stores touch, with this width and with 1.
        reuse, itemsize = 1.0, VECTOR_BYTES
        for array, access in near.items():
            slope, size = access.slopes[0], access.type.size
            wide += traffic[array, "stores"] * min(slope * tile.width, WARP_SIZE)
            single += traffic[array, "stored"] * min(slope, WARP_SIZE)
            if slope <= size and 0 < traffic[array, "loaded"] <= 2 * traffic[array, "alone"]:
                is_shared = slope < size or (self._is_window and self._down is None)
                width = min(width, 4 if is_shared else max(4 // size, 1))
                self._is_vectorized &= slope < size
            if slope == size and (stores := traffic[array, "stores"]):
                width = min(width, 1 << (traffic[array, "stored"] // stores).bit_length() - 1)
            reuse = max(reuse, traffic[array, "read"] / max(traffic[array, "loaded"], 1))
            itemsize = min(itemsize, size)
        self._is_vectorized &= width == tile.width
        if is_scattered:
            width = 1
        elif self._is_window and self._down is None and reuse > 2:
            # With an odd width, the single elements of a warp lie in different banks of L1.
            width = max(tile.width, 8) - (not self._is_vectorized)
            if self._is_streaming and itemsize >= 4:
                # Its stores are staged, and an odd number of vectors has no bank conflicts.
                width += VECTOR_BYTES // itemsize
            self._is_settled = True
        elif self._is_window and self._down is not None and width == 1 < tile.width:
            width, self._is_settled = 3 if itemsize >= 4 else 5, True
        elif wide > 2 * single:
            width = min(width, max(tile.width // 2, 1))
        self._width = width if width != tile.width else self._width
        return width != tile.width

    def tile(self) -> Tile:
        is_read_once = not self._is_contraction
        tile = self._shaped()
        return tile._replace(is_latency_bound=self._has_few_threads, fetches_lines=is_read_once)

    def _shaped(self) -> Tile:
        down, across, columns = self._down, self._across, self._lengths[0]
        if down is None and any(_is_near(a, loop) for a in across for loop in a.loops):
            # Each thread walks along a row of its own, and more rows would only crowd the cache.
            return Tile(1, 1, 1, 1, (128, 1, 1))
        width = min(self._width, self._budget)
        depth = min(self._depth(width), self._budget // width)
        is_streamed = not (self._has_loops or self._is_window or self._shares_rows())
        threads = 256 if is_streamed and (self._is_vectorized or width > 2) else 128
        if is_streamed and width == 1 and depth >= _MAX_STREAMED:
            threads = 64
        if down is None:
            depth = depth if columns >= 1024 else 1
            return Tile(width, depth, 1, 1, (min(threads, columns * 2), 1, 1))
        x, repeats = WARP_SIZE, 1
        if self._is_contraction:
            # The squarer the tile, the more its lanes share.
            x = 4 if across else 16
            repeats = max(min(4, self._budget // depth, columns // x) // width, 1)
        elif across and self._is_vectorized:
            x = 8
        elif across:
            # A block writes long pieces of rows, so that few sectors are written in two parts.
            x, threads, depth = 16, 256, min(depth, 2)
            repeats = max(min(8, self._budget // depth, columns // x) // width, 1)
        elif not self._is_vectorized:
            x = threads  # For the same reason.
            if not (self._is_window or self._shares_rows()) and columns >= 1024:
                repeats, depth = depth, 1
        elif self._is_streaming and self._is_star() and self._lengths[2] >= 4 and down == 1:
            # Rows would share few loads, so L1 does the sharing, in a block that is deep too.
            return Tile(width, 1, 1, 1, (min(WARP_SIZE, max(columns * 2 // width, 8)), 4, 2))
        depth = min(depth, self._lengths[down])
        # A stencil gains more from wide warps than it loses by their idle threads.
        spanned = columns * (2 if self._is_window else 1) // width
        x = min(x, max(1 << spanned.bit_length() - 1, 8))
        y = max(min(threads // x, self._lengths[down] // depth), WARP_SIZE // x, 1)
        if down == 1:
            return Tile(width, repeats, depth, 1, (x, y, 1))
        return Tile(width, repeats, 1, depth, (x, 1, y))

    def _depth(self, width: int) -> int:
        """How many vectors of `width` lanes the tile should have."""
        loads, down = self._loads, self._down
        if down is not None:
            if self._is_contraction:
                return 8
            if (transposed := _vector_width(self._accesses, down)) > 1:
                return transposed
            if self._shares_rows():
                solid = [a for a in loads if {0, 1, 2} <= a.slopes.keys() and a.indices]
                planes = {(a.array, a.indices[0]) for a in solid}
                if solid:  # A stencil in three dimensions has many rows in registers already.
                    return 2 if len(planes) > len({a.array for a in solid}) else 4
                # Three misaligned words are staged, and so take shared memory for each row.
                is_words = min(access.type.size for access in loads) >= 4
                is_wide = width > 4 or (is_words and width >= 4 - self._is_streaming)
                return 4 if is_wide else 8
        if self._is_settled or (self._is_window and down is None and width >= 4):
            return 1
        if looped := [access for access in loads if any(map(_is_long, access.loops))]:
            is_shared = shares_loads(looped)
            lanes = 8 if is_shared and not self._is_vectorized else 4
            return max(lanes // width, 1) if is_shared or _is_near(looped[0], 0) else 1
        if self._budget <= 4 and width > 1 and self._is_vectorized:
            return 1  # A small launch gains more from threads than from a second vector.
        sizes = {a.array: min(a.slopes[0], NEAR) for a in loads if 0 in a.slopes}
        wanted = _BYTES_IN_FLIGHT / max(sum(sizes.values()) * width, 1) if sizes else 4 / width
        most = _MAX_STREAMED * (1 if self._is_vectorized else 2)
        return min(1 << max(round(math.log2(wanted)), 0), max(most // width, 1))

    def _is_star(self) -> bool:
        """Whether it is a stencil in three dimensions, of no more than seven points an array."""
        solid = [a.array for a in self._loads if a.slopes.keys() == {0, 1, 2}]
        is_small = len(solid) <= 7 * len(set(solid)) and not self._has_loops
        return self._is_window and len(solid) >= 6 and is_small

    def _shares_rows(self) -> bool:
        """Whether adjacent rows of threads load some of the same elements, as in a stencil."""
        moving = [access for access in self._loads if {0, self._down} <= access.slopes.keys()]
        return len({a.array for a in moving}) < len(moving) or any(a.loops for a in moving)

    def _contracts(self, down: int) -> bool:
        """Whether a loop loads some values for whole rows of threads, and others for columns."""
        looped = [a.slopes for a in self._accesses if any(loop in a.slopes for loop in a.loops)]
        looped = [slopes for slopes in looped if None not in slopes]
        return any(0 in s and down not in s for s in looped) and any(
            down in s and 0 not in s for s in looped
        )
