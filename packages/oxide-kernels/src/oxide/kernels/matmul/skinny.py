"""The variants of the kernel for products that are bound by memory, and their launch."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import (
    VECTOR_BYTES,
    FastUnravel32,
    cast,
    ceil_div,
    coalesced_shape,
    maximum,
    minimum,
    round_up,
)
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm import skinny
from oxide.kernels.gemm.direct import reduce_splits
from oxide.kernels.gemm.layouts import nearest_order, oriented, transposed
from oxide.kernels.gemm.micro_tiles import MicroTile
from oxide.kernels.gemm.skinny import THREADS, Staging, Tiling
from oxide.kernels.matmul.problem import Estimate, Gemm, Problem
from oxide.kernels.matmul.skinny_model import (
    BARRIER_BYTES,
    MAX_DENSE_LINE,
    MIN_STEPS,
    NEAR_HALF,
    RESERVED_BYTES,
    SPARE_ELEMENTS,
    Shape,
    SkinnyConfig,
    best_configs,
    partial_bytes,
)
from oxide.kernels.matmul.variants import run_transposed

_MAX_SIDE = 256
"""A product whose sides are all longer is bound by arithmetic."""
_FAST_F64 = ("sm_80", "sm_90a")
"""Their f64 tensor cores are as fast as their f32 FMAs, and take far fewer instructions."""


def estimates(problem: Problem) -> Iterator[Estimate]:
    for time, name, shape, config in options(problem):
        run = partial(run_skinny, config)
        yield Estimate(time, name, partial(run_transposed, run) if shape.orders[2] == "F" else run)


def options(problem: Problem) -> Iterator[tuple[float, str, Shape, SkinnyConfig]]:
    """Each micro-tile that suits, with its best tiling. The longer side of C becomes M."""
    m, n, k = problem.mnk
    if not problem.suits_skinny or problem.is_layer or min(m, n, k) > _MAX_SIDE:
        return
    problem, suffix = (problem.transposed, "-transposed") if m < n else (problem, "")
    shape = Shape.of(problem, "F" if suffix else "C")
    for time, config in best_configs(shape, micro_tiles(problem), problem.device):
        kind = "warps" if config.micro.uses_mma else "threads"
        yield time, f"skinny-{kind}-{config.micro.m}x{config.micro.n}{suffix}", shape, config


def micro_tiles(problem: Problem) -> tuple[MicroTile, ...]:
    """Those whose accumulators take at most 32 registers, or 64 of f32 on the tensor cores."""
    accumulator, dtype = problem.accumulator, _mma_dtype(problem)
    stages = 2 if problem.device.has("async_copy") else 1

    def micro(m: int, n: int, mma_dtype: DType | None, is_large: bool) -> MicroTile:
        return MicroTile(m, n, accumulator, mma_dtype, *((2, 64) if is_large else (3, 32)), stages)

    size = accumulator.itemsize
    found = [micro(4 if size <= 8 else 2, 4 if size == 4 else 2, None, False)]
    if dtype is None:
        return *found, *[micro(8, 8, None, True)] * (size == 4)
    shapes: tuple[tuple[int, int], ...]
    if dtype != ox.f64:
        shapes = (16, 8), (32, 8 if problem.mnk[1] <= 8 else 16), (32, 32), (32, 64)
    elif accumulator.kind == "c":
        shapes = (16, 8), (16, 16)
    else:
        shapes = (16, 8), (16, 16), (32, 16)
    return *found, *(micro(*shape, dtype, shape == shapes[-1]) for shape in shapes)


def _mma_dtype(problem: Problem) -> DType | None:
    """What the tensor cores can take both operands as, with no loss and faster than FMAs."""
    a, b, device = problem.a.dtype, problem.b.dtype, problem.device
    if problem.accumulator.itemsize == 4:
        if a in dtypes.FP8 and b in dtypes.FP8:
            return np.dtype(ox.f16)
        if a == b and (a in (ox.f16, ox.i8, ox.u8) or (a in dtypes.BF16 and device.has("bf16"))):
            return a
    has_fast_f64 = device.arch in _FAST_F64
    return np.dtype(ox.f64) if has_fast_f64 and problem.accumulator.kind in "fc" else None


def run_skinny(config: SkinnyConfig, plan: Plan, gemm: Gemm) -> None:
    micro, device, (a, b, c) = config.micro, plan.device, _with_one_batch_axis(*gemm[:3])
    (batch, m, n), k, workers = c.shape[-3:], a.shape[-1], THREADS // micro.threads
    units = 1, micro.m, micro.n, micro.k
    tile = tuple(map(_balanced, (batch, m, n, k), config.limits, units))
    places = tile[0], ceil_div(tile[1], micro.m), ceil_div(tile[2], micro.n)
    k_slices = maximum(
        minimum(workers // math.prod(places), ceil_div(tile[3], MIN_STEPS * micro.k)), 1
    )
    k_tiles, splits, out = ceil_div(k, tile[3]), 1, c[None]
    if config.tiles_per_sm:
        count = math.prod(c.shape[:-3]) * math.prod(map(ceil_div, c.shape[-3:], tile))
        k_tiles = ceil_div(k_tiles, maximum(config.tiles_per_sm * device.sm_count // count, 1))
        splits = ceil_div(k, k_tiles * tile[3])
        out = rt.placeholder((splits, *c.shape), gemm.accumulator)

    a, of_a, end = _staged(a, tile[0], (tile[1], tile[3]), 0, micro.stages)
    b, of_b, start = _staged(b, tile[0], (tile[3], tile[2]), end, micro.stages)
    _, of_c, end = _staged(out, tile[0], tile[1:3], start, 1)
    shared_bytes = maximum(end, start + partial_bytes(micro) * minimum(k_slices - 1, 1))
    shared_bytes += SPARE_ELEMENTS * max(x.dtype.itemsize for x in (a, b, out))
    # The limits were chosen for dense arrays of about this size.
    needs_one_pass = (
        math.prod(config.limits[:3]) > workers * micro.m * micro.n and k > config.limits[3]
    )
    if shared_bytes > device.max_shared_bytes - BARRIER_BYTES or (
        needs_one_pass and math.prod(places) > workers
    ):
        run_skinny(_halved(config, units[:3] if needs_one_pass else units), plan, gemm)
        return

    out = plan.workspace(out.shape, out.dtype) if config.tiles_per_sm else out
    lines, box = transposed(out) if of_c.order == "F" else out, oriented(of_c.order, *tile[1:3])
    raster = splits, *c.shape[:-3], *map(ceil_div, lines.shape[-3:], (tile[0], *box))
    tiles, tasks = FastUnravel32.of(raster), FastUnravel32.of((k_slices, *places))
    tiling = Tiling(_words(*tile), cast(ox.u32, k_tiles), tiles, tasks, cast(ox.u32, k_slices))
    resident = (device.max_shared_bytes + RESERVED_BYTES) // (
        shared_bytes + BARRIER_BYTES + RESERVED_BYTES
    )
    grid = minimum(math.prod(raster), device.sm_count * minimum(micro.ctas_per_sm, resident))
    launch = skinny.kernel_for(micro.ctas_per_sm, micro.producers).configure(
        grid, shared_bytes=shared_bytes
    )
    op = None if config.tiles_per_sm else gemm.op
    plan.launch(launch, a, b, lines, op, micro, tiling, (of_a, of_b, of_c))
    if config.tiles_per_sm:
        reduce_splits(plan, out, c, gemm.op)


def _halved(config: SkinnyConfig, units: tuple[int, ...]) -> SkinnyConfig:
    """With half of the limit that is the most `units`."""
    limits = [*config.limits]
    limits[max(range(len(units)), key=lambda axis: limits[axis] // units[axis])] //= 2
    return config._replace(limits=tuple(limits))


def _with_one_batch_axis(*arrays: rt.ArrayView) -> tuple[rt.ArrayView, ...]:
    """If they can be viewed so. A tile spans several matrices only along the last."""
    batch = arrays[0].shape[:-2]
    is_one = (
        all(x.shape[:-2] == batch for x in arrays)
        and len(coalesced_shape(arrays, range(len(batch)))) <= 1
    )
    return tuple(x.reshape(-1, *x.shape[-2:]) if is_one and len(batch) != 1 else x for x in arrays)


def _balanced(length: int, limit: int, unit: int) -> int:
    """The shortest multiple of `unit` that needs no more tiles than `limit` would, or `length`."""
    return minimum(round_up(ceil_div(length, ceil_div(length, limit)), unit), length)


def _words(*numbers: int) -> tuple[ox.u32, ...]:
    return tuple(cast(ox.u32, number) for number in numbers)


def _staged(
    x: rt.ArrayView, matrices: int, shape: tuple[int, ...], offset: int, count: int
) -> tuple[rt.ArrayView, Staging, int]:
    """`x` as lines, and a layout of its tiles that lets them move in whole chunks."""
    if (order := nearest_order(x)) == "F":
        x, shape = transposed(x), shape[::-1]
    # Flags are 0 or 1, and there are no branches, so that `ox.build` needs no more cases.
    (lines, length), (matrix_stride, line_stride) = shape, x.strides[-3:-1]
    line = length * x.dtype.itemsize
    spreads = _is_zero(line // MAX_DENSE_LINE) * minimum(line % 32, abs(line - 64) // NEAR_HALF, 1)
    is_dense = maximum(_is_zero(line_stride - line) * spreads, _is_zero(lines - 1))
    pitch = line + (_padded(line, line_stride) - line) * (1 - is_dense)
    span, matrices = line + (lines - 1) * pitch, minimum(matrices, x.shape[-3])
    is_stacked = _is_zero(matrix_stride - lines * line_stride) * _is_zero(lines - x.shape[-2])
    is_stacked *= maximum(_is_zero(line_stride - line), minimum(lines - 1, 1))
    padded = _padded(span, matrix_stride)
    pitches = pitch, padded + (lines * pitch - padded) * is_stacked
    span += (matrices - 1) * pitches[1]
    strides = round_up(span + VECTOR_BYTES, VECTOR_BYTES), pitches[1], pitches[0]
    box = matrices, *shape
    staging = Staging(order, cast(ox.u32, offset), _words(*box), _words(*strides))
    return x, staging, offset + count * strides[0]


def _padded(nbytes: int, stride: int) -> int:
    """A padded pitch that equals `stride` modulo 16, and is about an odd number of chunks."""
    pitch = nbytes + VECTOR_BYTES + (stride - nbytes) % VECTOR_BYTES
    return pitch + (1 - (pitch + VECTOR_BYTES // 2) // VECTOR_BYTES % 2) * VECTOR_BYTES


def _is_zero(number: int) -> int:
    return 1 - minimum(abs(number), 1)
