"""Lists the methods that can compute a product, by an estimate of their time."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels import dtypes
from oxide.kernels.dtypes import DType
from oxide.kernels.indexing import divide_up
from oxide.kernels.matmul import methods, thin
from oxide.kernels.matmul.arranging import swapped
from oxide.kernels.matmul.methods import Method
from oxide.kernels.matmul.tilings import Tiling
from oxide.kernels.matmul.warps import Warps

_TMA_MAX_LENGTH = 2**31 - 2**12
"""Coordinates have 32 bits, and the last tile reaches past the edge."""
_TMA_MAX_AXES = 5

WIDE = [
    *(Tiling(128, cols) for cols in (256, 192, 128, 64)),
    *(Tiling(128, cols, stacked=2) for cols in (256, 128)),
    *(Tiling(64, cols) for cols in (128, 64)),
    *(Tiling(128, 128, split=split) for split in (2, 4)),
    *(Tiling(64, 128, split=split) for split in (2, 4)),
    *(Tiling(64, 64, split=split) for split in (2, 4, 8)),
]
NARROW = [Tiling(64, cols, split=split) for cols in (16, 32) for split in (1, 2, 4, 8)]

# The times below are in cycles of one multiprocessor of an H200.
_LAUNCH = 12_000
"""What a further launch with scratch memory costs, most of it on the host."""
_LEAST_SHARE = 512
"""Of the depth, for a part that is worth splitting off."""


class Problem(NamedTuple):
    """A product, of operands with the same number of axes."""

    device: rt.Device
    a: rt.ArrayView
    b: rt.ArrayView
    accumulator: DType
    tf32: bool

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The matrices, rows, columns and depth."""
        count = math.prod(map(max, self.a.shape[:-2], self.b.shape[:-2]))
        return count, self.a.shape[-2], self.b.shape[-1], self.a.shape[-1]


class _Candidate(NamedTuple):
    name: str
    method: Method
    blocks: int
    fixed: float
    """Cycles that do not depend on the depth."""
    cycles: float
    """The others."""


def methods_for(problem: Problem) -> dict[str, Method]:
    """By name, with the one that should be fastest first."""
    count, rows, cols, depth = problem.sizes
    candidates = [*_candidates(problem)]
    if rows < cols:
        turned = problem._replace(a=swapped(problem.b), b=swapped(problem.a))
        candidates += map(_transposed, _wgmma(turned, NARROW if rows <= 64 else []))
    elif cols <= thin.MOST_ROWS < rows and depth:
        turned = problem._replace(a=swapped(problem.b), b=swapped(problem.a))
        candidates.append(_transposed(_thin(turned)))

    timed = [(each.fixed + each.cycles, each.name, each.method) for each in candidates]
    for each in candidates if count * rows * cols and problem.a.ndim < _TMA_MAX_AXES else ():
        room = problem.device.sm_count * (4 if each.name.startswith("thin") else 1)
        parts = min(room // each.blocks, depth // _LEAST_SHARE)
        if parts > 1 and "split" not in each.name:
            time = each.fixed + each.cycles / parts + _LAUNCH + 30 * parts
            timed.append(
                (time, f"{each.name}-parts", partial(methods.in_parts, parts, each.method))
            )
    return {name: method for _, name, method in sorted(timed, key=lambda entry: entry[0])}


def _transposed(each: _Candidate) -> _Candidate:
    method = partial(methods.transposed, each.method)
    return each._replace(name=f"{each.name}-transposed", method=method)


def _candidates(problem: Problem) -> Iterator[_Candidate]:
    _, rows, cols, depth = problem.sizes
    yield from _wgmma(problem, WIDE + (NARROW if cols <= 64 else []))
    yield from _mma(problem)
    if rows <= thin.MOST_ROWS and depth:
        yield _thin(problem)
    # A block of the larger side has the registers only for sums of 4 bytes.
    for side in (128, 64) if problem.accumulator.itemsize == 4 else (64,):
        rate = (100 if side == 128 else 60) * 4 / problem.accumulator.itemsize
        method = partial(methods.by_tiles, side)
        yield _of_tiles(problem, f"tiled-{side}x{side}", method, (side, side), rate)


def _suits_tensor_cores(problem: Problem) -> bool:
    left, right = problem.a.dtype, problem.b.dtype
    # A depth of 1 cannot be made the contiguous axis.
    if not problem.a.size or not problem.b.size or problem.a.shape[-1] == 1:
        return False
    if left in dtypes.FP8 and right in dtypes.FP8:
        return True
    return left == right and (left in (*dtypes.HALVES, ox.i8, ox.u8, ox.f64) or problem.tf32)


def _wgmma(problem: Problem, tilings: list[Tiling]) -> Iterator[_Candidate]:
    device, a, b = problem[:3]
    if not (device.has("wgmma") and _suits_tensor_cores(problem)) or a.dtype == ox.f64:
        return
    if a.ndim > _TMA_MAX_AXES or max(*a.shape, *b.shape) >= _TMA_MAX_LENGTH:
        return
    count, rows, cols, depth = problem.sizes
    for tiling in tilings:
        if a.dtype in dtypes.FP8 and tiling.cols > 128:  # It needs registers for two sums.
            continue
        stacks = (
            count * divide_up(rows, tiling.rows * tiling.stacked) * divide_up(cols, tiling.cols)
        )
        blocks = stacks * tiling.cluster
        waves = divide_up(blocks, device.sm_count - device.sm_count % tiling.cluster or 1)
        lines = divide_up(depth * a.dtype.itemsize, 128 * tiling.split)
        # For each line of 128 bytes: the tensor cores' time, or else that of its copies.
        step = max(tiling.rows * tiling.cols / 32, 2.4 * (tiling.rows + tiling.cols))
        fixed = 3000 + 300 * (tiling.cluster > 1) + waves * (200 + tiling.rows * tiling.cols / 40)
        fixed += waves * (tiling.split - 1) * (200 + tiling.rows * tiling.cols / 16)
        method = partial(methods.by_wgmma, tiling)
        yield _Candidate(f"wgmma-{tiling.name}", method, blocks, fixed, waves * lines * step)


def _mma(problem: Problem) -> Iterator[_Candidate]:
    dtype = problem.a.dtype
    if (
        not (problem.device.has("async_copy") and _suits_tensor_cores(problem))
        or dtype in dtypes.FP8
    ):
        return
    is_double = dtype == ox.f64
    large = Warps(4, 2, 32, 64) if is_double else Warps(2, 2, 64, 64)
    for shape, share in ((large, 1.0), (Warps(2, 2, 32, 32), 0.6)):
        rate = share * (110 if is_double else 1600 / dtype.itemsize)
        name = f"mma-{shape.tile[0]}x{shape.tile[1]}"
        yield _of_tiles(problem, name, partial(methods.by_mma, shape), shape.tile, rate)


def _of_tiles(
    problem: Problem, name: str, method: Method, tile: tuple[int, int], rate: float
) -> _Candidate:
    """A kernel with a block for each tile, which adds `rate` products in a cycle."""
    count, rows, cols, depth = problem.sizes
    blocks = max(count * divide_up(rows, tile[0]) * divide_up(cols, tile[1]), 1)
    waves = divide_up(blocks, problem.device.sm_count)
    fixed = 4000 + waves * math.prod(tile) / 8
    return _Candidate(name, method, blocks, fixed, waves * depth * math.prod(tile) / rate)


def _thin(problem: Problem) -> _Candidate:
    count, rows, cols, depth = problem.sizes
    width = methods.columns_of_a_block(problem.b)
    blocks = max(count * divide_up(cols, width), 1)
    # One block cannot keep enough loads in flight to have its multiprocessor's share of memory.
    each = depth * width * max(problem.b.dtype.itemsize, 2) / (20 if rows == 1 else 12)
    return _Candidate(
        "thin", methods.by_lines, blocks, 2500, each * max(blocks / problem.device.sm_count, 2)
    )
