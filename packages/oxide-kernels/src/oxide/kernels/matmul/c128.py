"""The variants that multiply c128 on Hopper's tensor cores as it lies, with no pass before them."""

from collections.abc import Iterator
from functools import partial

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import VECTOR_BYTES, ceil_div
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm.epilogues import DirectEpilogue
from oxide.kernels.gemm.layouts import aligned_operand, transposed
from oxide.kernels.gemm.schedulers import tiles_per_matrix
from oxide.kernels.gemm.sm90_c128 import C128Config, C128Loader, C128Mainloop
from oxide.kernels.matmul.complex_products import pass_time
from oxide.kernels.matmul.problem import Estimate, Gemm, Problem
from oxide.kernels.matmul.rate_model import with_traffic
from oxide.kernels.matmul.sm90 import launch_sm90
from oxide.kernels.matmul.variants import run_transposed

_RATES = {
    (128, 64): 60,
    (64, 64): 59,
    (128, 32): 56,
    (64, 32): 55,
    (32, 32): 50,
    (128, 16): 46,
    (32, 16): 40,
}
"""By tile: the complex multiply-adds that one SM does in a nanosecond."""
_EPILOGUE_K = 24
"""A tile's stores take as long as so much of K."""
_SPLIT_SECTORS = 0.8
"""More, for each unit of a tile's side, if rows of C start in the middle of a sector."""
_MIN_K_TILES = 2
"""In one split."""
_MAX_TRANSPOSED_N = 16
_MIN_SPLIT_M = 64
"""A warp's partial sums must be whole subtiles of the workspace."""
_LAUNCH = 2500
"""In nanoseconds."""


def estimates(problem: Problem) -> Iterator[Estimate]:
    if problem.accumulator != ox.c128 or not problem.suits_tma:
        return
    operands = zip(problem[1:3], problem.elements, strict=True)
    copies = sum(
        pass_time(elements * (x.dtype.itemsize + VECTOR_BYTES))
        for x, elements in operands
        if x.dtype != ox.c128 or not x.is_aligned
    )
    for tile, rate in _RATES.items():
        config = C128Config(*tile)
        for suffix in ("", "-transposed")[: 1 + (problem.mnk[0] <= config.n <= _MAX_TRANSPOSED_N)]:
            for splits, time in _times(problem.transposed if suffix else problem, config, rate):
                run = partial(run_c128, config, splits)
                name = f"tma-{config.name}{suffix}" + "-parts" * (splits > 1)
                yield Estimate(copies + time, name, partial(run_transposed, run) if suffix else run)


def _times(problem: Problem, config: C128Config, rate: float) -> Iterator[tuple[int, float]]:
    """With no split, and with the last wave's K split among the SMs that it would leave idle."""
    (m, n, k), area, wave = problem.mnk, config.m * config.n, problem.device.sm_count
    tile_k = config.k_bytes // VECTOR_BYTES
    k_tiles = ceil_div(k, tile_k)
    full_waves, before = divmod(
        problem.batch * tiles_per_matrix((m, n), config.cluster_tile) - 1, wave
    )

    stores = _EPILOGUE_K + n % 2 * _SPLIT_SECTORS * area**0.5

    def time(last_waves: int, length: int) -> float:
        work = full_waves * (k_tiles * tile_k + stores) + last_waves * (length * tile_k + stores)
        return _LAUNCH + with_traffic(problem, work * area / rate)

    def split_time(splits: int) -> float:
        partials = splits * (before + 1)
        reduction = pass_time((2 * partials + before + 1) * area * VECTOR_BYTES)
        return time(ceil_div(partials, wave), ceil_div(k_tiles, splits)) + reduction

    yield 1, time(1, k_tiles)
    # The splits may also make several waves, which fit the SMs better than one would.
    counts = {min(waves * wave // (before + 1), k_tiles // _MIN_K_TILES) for waves in (1, 2, 3)}
    if counts := {count for count in counts if count > 1 and config.m >= _MIN_SPLIT_M}:
        splits = min(counts, key=split_time)
        yield splits, split_time(splits)


def run_c128(config: C128Config, splits: int, plan: Plan, gemm: Gemm) -> None:
    (a, a_order), (b, b_order) = (
        aligned_operand(plan, x, gemm.accumulator, None) for x in (gemm.a, gemm.b)
    )
    a, b = (
        x.view(ox.f64) if order == "C" else transposed(transposed(x).view(ox.f64))
        for x, order in ((a, a_order), (b, b_order))
    )
    loader, epilogue = partial(C128Loader, (a_order, b_order)), (DirectEpilogue, (gemm.op,))
    launch_sm90(config, splits, plan, gemm._replace(a=a, b=b), loader, C128Mainloop, epilogue)
