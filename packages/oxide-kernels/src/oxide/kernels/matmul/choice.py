"""Lists the methods that can compute a product, by an estimate of their time."""

import heapq
import math
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import TMA_MAX_LENGTH, divide_up
from oxide.kernels.matmul import estimates, methods, thin
from oxide.kernels.matmul.arranging import line_alignment, nearest_order, swapped
from oxide.kernels.matmul.methods import Method
from oxide.kernels.matmul.tilings import LINE_BYTES, Tiling
from oxide.kernels.matmul.warps import Warps

_TMA_MAX_AXES = 5

WIDE = (
    *(Tiling(128, cols, stacked) for cols in (256, 192, 128) for stacked in (1, 2)),
    *(Tiling(*shape) for shape in [(128, 64), (64, 128), (64, 64)]),
    Tiling(64, 128, stacked=2),
    *(Tiling(64, cols, split=2) for cols in (128, 64)),
)
NARROW = tuple(Tiling(64, cols, split=split) for cols in (16, 32) for split in (1, 2, 4))
"""For a result with up to 128 columns, or as few rows, which is then transposed."""
FITTED = tuple(
    tiling
    for cols in range(64, 257, 16)
    for stacked in (1, 2, 4)
    if (tiling := Tiling(128, cols, stacked)) not in WIDE and cols % (8 * stacked) == 0
)
"""For a size that the others fit badly."""
_TILINGS = *WIDE, *NARROW, *FITTED
_MOST_FITTED = 3
_ALIGNED_COLS = 8
_GAIN, _SAVING = 1.03, 1000
"""A tail has to promise both, and so has an unusual tiling, since each is more to compile."""

# Times are in nanoseconds, fitted on an H200. Only their order matters.
_START = 1700
_SECOND_LAUNCH = 9000
"""With scratch memory. Most of it is spent on the host."""
_MEMORY = 1 / 4100
"""For each byte of the operands."""
_LEAST_SHARE = 512
"""Of the depth, for a part that is worth splitting off."""

_REMEMBERED = 1024

_ranked: dict[object, dict[str, Method]] = {}


class Problem(NamedTuple):
    """A product, of operands with the same number of axes."""

    device: rt.DeviceInfo
    a: rt.ArrayView
    b: rt.ArrayView
    matrices: int
    """Of the result."""
    accumulator: DType
    tf32: bool
    widens: bool

    @property
    def dtype(self) -> DType:
        """In which the tensor cores would take `a`."""
        return dtypes.HALVES[0] if self.widens else self.a.dtype

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The matrices, rows, columns and depth."""
        return self.matrices, self.a.shape[-2], self.b.shape[-1], self.a.shape[-1]

    @property
    def turned(self) -> "Problem":
        return self._replace(a=swapped(self.b), b=swapped(self.a))


_Timed = tuple[float, str, Method]
_Option = tuple[float, Tiling, bool, int]
"""A time, a tiling, whether the product is transposed, and the parts of the tail."""


class _Candidate(NamedTuple):
    name: str
    method: Method
    blocks: int
    fixed: float
    """The time that does not depend on the depth."""
    time: float


def methods_for(problem: Problem) -> dict[str, Method]:
    """By name, with the one that should be fastest first."""
    key = problem._replace(a=problem.a.form, b=problem.b.form)  # type: ignore[arg-type]
    if (found := _ranked.get(key)) is None:
        if len(_ranked) >= _REMEMBERED:
            _ranked.clear()
        found = _ranked[key] = _rank(problem)
    return found


def _rank(problem: Problem) -> dict[str, Method]:
    timed = [*_wgmma(problem), *_without_wgmma(problem)]
    return {name: method for _, name, method in sorted(timed, key=lambda entry: entry[0])}


def _wgmma(problem: Problem) -> list[_Timed]:
    """The usual tilings, each also with its best tail, and a few others if they seem faster."""
    if problem.dtype == ox.f64 or not _suits_hopper(problem):
        return []
    _, rows, cols, _ = problem.sizes
    is_flat = rows < cols and rows <= 128
    usual = {False: {*WIDE, *(NARROW if cols <= 128 else ())}}
    # The short lines of a transposed tile are slow to store unless they are whole vectors.
    if is_flat or cols % _ALIGNED_COLS == 0:
        usual[True] = {*NARROW} if is_flat else set()
    offered: list[_Option] = []
    unusual: list[_Option] = []
    for is_transposed, tilings in usual.items():
        for time, tiling, parts in _estimates(problem, is_transposed):
            is_usual = tiling in tilings
            for _ in range((parts > 1) + (not is_usual)):
                time = time * _GAIN + _SAVING
            (offered if is_usual else unusual).append((time, tiling, is_transposed, parts))
    to_beat = min(entry[0] for entry in offered)
    best = heapq.nsmallest(_MOST_FITTED, unusual, key=lambda entry: entry[0])
    offered += (entry for entry in best if entry[0] < to_beat)
    return [_named(*entry) for entry in offered]


def _estimates(problem: Problem, is_transposed: bool) -> Iterator[tuple[float, Tiling, int]]:
    """The time and the parts of each tiling that can do the work, without a tail and with one."""
    problem = problem.turned if is_transposed else problem
    (count, rows, cols, depth), a, b = problem.sizes, problem.a, problem.b
    itemsize, table = problem.dtype.itemsize, _table(problem.device.sm_count)
    steps = divide_up(depth * itemsize, LINE_BYTES)
    nbytes = (a.size + b.size) * itemsize + count * rows * cols * 2
    alignments = line_alignment(a), line_alignment(b)
    sizes = estimates.Sizes(count, rows, cols, steps, nbytes, alignments, is_transposed)
    most = 128 if problem.dtype in dtypes.FP8 else math.inf  # It needs registers for three sums.
    # Where a slice's lines run across the tile, TMA is slow unless they are whole.
    is_across = itemsize == 2 and nearest_order(b) == "C"
    for tiling, plain, tailed, parts in zip(
        _TILINGS, *estimates.estimate(table, sizes), strict=True
    ):
        if tiling.cols <= most and not (is_across and tiling.rows > 64 and tiling.cols % 64):
            yield plain, tiling, 1
            if parts > 1:
                yield tailed, tiling, parts


@cache
def _table(multiprocessors: int) -> estimates.Table:
    return estimates.Table(_TILINGS, multiprocessors)


def _named(time: float, tiling: Tiling, is_transposed: bool, parts: int) -> _Timed:
    name = f"wgmma-{tiling.name}{'-transposed' * is_transposed}{'-parts' * (parts > 1)}"
    method = partial(methods.by_wgmma, tiling, parts=parts)
    return time, name, partial(methods.transposed, method) if is_transposed else method


def _without_wgmma(problem: Problem) -> Iterator[_Timed]:
    count, rows, cols, depth = problem.sizes
    reading = _MEMORY * sum(x.size * x.dtype.itemsize for x in (problem.a, problem.b))

    def overlapped(time: float) -> float:
        return float((time**3 + reading**3) ** (1 / 3))

    for each in _candidates(problem):
        yield each.fixed + overlapped(each.time), each.name, each.method
        room = problem.device.sm_count * (4 if each.name.startswith("thin") else 1)
        parts = min(room // each.blocks, depth // _LEAST_SHARE)
        if parts > 1 and count * rows * cols and problem.a.ndim < _TMA_MAX_AXES:
            partials = 4 * _MEMORY * parts * count * rows * cols * problem.accumulator.itemsize
            time = each.fixed + overlapped(each.time / parts) + _SECOND_LAUNCH + partials
            yield time, f"{each.name}-parts", partial(methods.in_parts, parts, each.method)


def _candidates(problem: Problem) -> Iterator[_Candidate]:
    _, rows, cols, depth = problem.sizes
    yield from _f64_by_tma(problem)
    yield from _mma(problem)
    if rows <= thin.MOST_ROWS and depth:
        yield _thin(problem)
    elif cols <= thin.MOST_ROWS and depth:
        turned = _thin(problem.turned)
        method = partial(methods.transposed, turned.method)
        yield turned._replace(name="thin-transposed", method=method)
    # A block of the larger side has the registers only for sums of 4 bytes.
    for side in (128, 64) if problem.accumulator.itemsize == 4 else (64,):
        rate = (182 if side == 128 else 125) * 4 / problem.accumulator.itemsize
        method = partial(methods.by_tiles, side)
        yield _of_tiles(problem, f"tiled-{side}x{side}", method, (side, side), rate)


def _suits_tensor_cores(problem: Problem) -> bool:
    left, right = problem.a.dtype, problem.b.dtype
    # A depth of 1 cannot be made the contiguous axis.
    if not problem.a.size or not problem.b.size or problem.a.shape[-1] == 1:
        return False
    if problem.accumulator.itemsize > max(left.itemsize, 4):
        return False
    if left in dtypes.FP8 and right in dtypes.FP8:
        return True
    return left == right and (left in (*dtypes.HALVES, ox.i8, ox.u8, ox.f64) or problem.tf32)


def _suits_hopper(problem: Problem) -> bool:
    device, a, b = problem[:3]
    fits_tma = a.ndim <= _TMA_MAX_AXES and max(*a.shape, *b.shape) < TMA_MAX_LENGTH
    return device.has("wgmma") and fits_tma and _suits_tensor_cores(problem)


def _f64_by_tma(problem: Problem) -> Iterator[_Candidate]:
    if problem.dtype == ox.f64 and _suits_hopper(problem):
        for tiling, rate in ((Tiling(128, 128), 225), (Tiling(128, 64), 218)):
            method, tile = partial(methods.by_wgmma, tiling), (tiling.rows, tiling.cols)
            yield _of_tiles(problem, f"tma-{tiling.name}", method, tile, rate)


def _mma(problem: Problem) -> Iterator[_Candidate]:
    if not (problem.device.has("async_copy") and _suits_tensor_cores(problem)):
        return
    shapes = {Warps(2, 2, 64, 64): 1400, Warps(2, 2, 32, 32): 900}
    if problem.dtype == ox.f64:
        shapes = {Warps(4, 2, 32, 64): 800, Warps(2, 2, 32, 64): 750, Warps(2, 2, 32, 32): 660}
    for shape, rate in shapes.items() if problem.dtype not in dtypes.FP8 else ():
        name, method = f"mma-{shape.tile[0]}x{shape.tile[1]}", partial(methods.by_mma, shape)
        yield _of_tiles(problem, name, method, shape.tile, 2 * rate / problem.dtype.itemsize)


def _of_tiles(
    problem: Problem, name: str, method: Method, tile: tuple[int, int], rate: float
) -> _Candidate:
    """A kernel with a block for each tile, which adds `rate` products in a nanosecond."""
    count, rows, cols, depth = problem.sizes
    blocks = max(count * divide_up(rows, tile[0]) * divide_up(cols, tile[1]), 1)
    waves = divide_up(blocks, problem.device.sm_count)
    fixed = 1.5 * _START + waves * math.prod(tile) / 10
    return _Candidate(name, method, blocks, fixed, waves * depth * math.prod(tile) / rate)


def _thin(problem: Problem) -> _Candidate:
    count, rows, cols, depth = problem.sizes
    width = methods.columns_of_a_block(problem.b)
    blocks = max(count * divide_up(cols, width), 1)
    # One block cannot keep enough loads in flight to have its multiprocessor's share of memory.
    each = (
        depth
        * width
        * max(problem.b.dtype.itemsize, 2)
        / (30 if rows == 1 else 13)
        * (4 / max(problem.b.dtype.itemsize, 2)) ** 0.5
    )
    return _Candidate(
        "thin", methods.by_lines, blocks, _START, each * max(blocks / problem.device.sm_count, 2)
    )
