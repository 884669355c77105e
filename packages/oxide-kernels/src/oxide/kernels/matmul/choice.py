"""Lists the methods that can compute a product, by an estimate of their time."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels import dtypes
from oxide.kernels.dtypes import DType
from oxide.kernels.matmul import methods, thin
from oxide.kernels.matmul.arranging import straddles_lines, swapped
from oxide.kernels.matmul.methods import Method
from oxide.kernels.matmul.tilings import LINE_BYTES, Tiling
from oxide.kernels.matmul.warps import Warps
from oxide.kernels.sizes import TMA_MAX_LENGTH, divide_up

_TMA_MAX_AXES = 5

WIDE = [
    *(Tiling(128, cols, stacked) for cols in (256, 192, 128) for stacked in (1, 2)),
    *(Tiling(*shape) for shape in [(128, 64), (64, 128), (64, 64)]),
    *(Tiling(64, cols, split=2) for cols in (128, 64)),
]
NARROW = [
    *(Tiling(64, 16, split=split) for split in (1, 2, 4)),
    *(Tiling(64, 32, split=split) for split in (1, 2, 4)),
    Tiling(64, 128, stacked=2),
]
"""For a result with up to 128 columns, or as few rows, which is then transposed."""

# Times are in nanoseconds, fitted on an H200. Only their order matters.
_START = 1700
_SECOND_LAUNCH = 9000
"""With scratch memory. Most of it is spent on the host."""
_TENSOR_CORES = 1 / 48
"""For each element of a tile, and each 128 bytes of depth."""
_COPY = 1.35
"""For each line of 128 bytes that TMA brings to a block."""
_STRADDLING = 1.7
"""How much longer that takes if the lines do not start where the cache's do."""
_MEMORY = 1 / 4100
"""For each byte of the operands."""
_LEAST_SHARE = 512
"""Of the depth, for a part that is worth splitting off."""

_REMEMBERED = 1024

_ranked: dict[object, dict[str, Method]] = {}


class Problem(NamedTuple):
    """A product, of operands with the same number of axes."""

    device: rt.Device
    a: rt.ArrayView
    b: rt.ArrayView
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
        count = math.prod(map(max, self.a.shape[:-2], self.b.shape[:-2]))
        return count, self.a.shape[-2], self.b.shape[-1], self.a.shape[-1]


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
    count, rows, cols, depth = problem.sizes
    candidates = [*_candidates(problem)]
    turned = problem._replace(a=swapped(problem.b), b=swapped(problem.a))
    if rows < cols and rows <= 128:
        candidates += map(_transposed, _wgmma(turned, NARROW))
    elif cols <= thin.MOST_ROWS < rows and depth:
        candidates.append(_transposed(_thin(turned)))

    reading = _MEMORY * sum(x.size * x.dtype.itemsize for x in (problem.a, problem.b))

    def overlapped(time: float) -> float:
        return float((time**3 + reading**3) ** (1 / 3))

    timed = [(each.fixed + overlapped(each.time), each.name, each.method) for each in candidates]
    for each in candidates if count * rows * cols and problem.a.ndim < _TMA_MAX_AXES else ():
        room = problem.device.sm_count * (4 if each.name.startswith("thin") else 1)
        parts = min(room // each.blocks, depth // _LEAST_SHARE)
        if parts > 1 and "split" not in each.name:
            partials = 4 * _MEMORY * parts * count * rows * cols * problem.accumulator.itemsize
            time = each.fixed + overlapped(each.time / parts) + _SECOND_LAUNCH + partials
            method = partial(methods.in_parts, parts, each.method)
            timed.append((time, f"{each.name}-parts", method))
    return {name: method for _, name, method in sorted(timed, key=lambda entry: entry[0])}


def _transposed(each: _Candidate) -> _Candidate:
    method = partial(methods.transposed, each.method)
    return each._replace(name=f"{each.name}-transposed", method=method)


def _candidates(problem: Problem) -> Iterator[_Candidate]:
    _, rows, cols, depth = problem.sizes
    yield from _wgmma(problem, WIDE + (NARROW if cols <= 128 else []))
    yield from _f64_by_tma(problem)
    yield from _mma(problem)
    if rows <= thin.MOST_ROWS and depth:
        yield _thin(problem)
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


def _wgmma(problem: Problem, tilings: list[Tiling]) -> Iterator[_Candidate]:
    device, a, b = problem[:3]
    if a.dtype == ox.f64 or not _suits_hopper(problem):
        return
    count, rows, cols, depth = problem.sizes
    left, right = (_COPY * (_STRADDLING if straddles_lines(x) else 1) for x in (a, b))
    for tiling in tilings:
        if problem.dtype in dtypes.FP8 and tiling.cols > 128:  # It needs registers for three sums.
            continue
        stacks = divide_up(rows, tiling.rows * tiling.stacked) * divide_up(cols, tiling.cols)
        blocks, area = count * stacks * tiling.cluster, tiling.rows * tiling.cols
        waves = divide_up(blocks, device.sm_count - device.sm_count % tiling.cluster or 1)
        lines = divide_up(depth * problem.dtype.itemsize, LINE_BYTES * tiling.split)
        copies = tiling.rows * left + tiling.cols * right / tiling.stacked
        # Copies cost power even while they are hidden, and each consumer reads all of `b`.
        step = max(area * _TENSOR_CORES, copies) + 0.2 * tiling.rows + 0.1 * tiling.cols
        step += 15 + copies / 100
        fixed: float = _START + 600 * (tiling.cluster > 1) + 100 * waves
        if tiling.split > 1:
            fixed += waves * (600 + tiling.split * area / 20)
        method = partial(methods.by_wgmma, tiling)
        yield _Candidate(f"wgmma-{tiling.name}", method, blocks, fixed, waves * lines * step)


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
