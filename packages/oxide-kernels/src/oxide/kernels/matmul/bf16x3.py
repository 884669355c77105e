"""The variants that multiply f32 on Hopper's tensor cores, as three bf16s each."""

import heapq
from collections.abc import Iterator
from functools import cache, partial

from oxide.kernels.dispatch.indexing import ceil_div, round_up
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm.config import LINE_BYTES
from oxide.kernels.gemm.epilogues import DirectEpilogue
from oxide.kernels.gemm.layouts import aligned_operand, nearest_order
from oxide.kernels.gemm.loaders.tma import TmaLoader
from oxide.kernels.gemm.loaders.words import WordLoader
from oxide.kernels.gemm.sector_epilogue import SectorEpilogue
from oxide.kernels.gemm.sm90_bf16x3 import (
    K_TILE_NS,
    TILE_K,
    TILE_M,
    Bf16x3Config,
    Bf16x3Mainloop,
    SplittingLoader,
)
from oxide.kernels.gemm.store_paths import StorePath, store_path
from oxide.kernels.matmul.problem import Estimate, Gemm, Operand, Problem
from oxide.kernels.matmul.rate_model import copy_time, with_traffic
from oxide.kernels.matmul.sm90 import launch_sm90
from oxide.kernels.matmul.variants import run_transposed

_ALWAYS, _MAX_LISTED = "bf16x3-128x128", 4
"""Beside this variant, only so many of the fastest are listed."""
_FOR_LAYERS = frozenset(
    f"bf16x3-128x{name}"
    for name in ("128", "128-parts", "128-transposed", "64-transposed-parts", "32-transposed-parts")
)
"""A model's layer meets a new M at almost every call, so it chooses among few kernels."""
_MIN_K_TILES = 2
"""In one split."""
_MAX_SCRATCH = 2
"""Times the size of the operands."""
_ITEMSIZE = 4
_SHORT_K = 512
"""Up to here, the stores of unaligned rows can take longer than the products."""

# In nanoseconds, on an H200.
_LAUNCH = 2300
"""Until the first stage has been split."""
_TILE, _STORE = 100, 0.155
"""For each tile, and for each element that its CTA stores."""
_UNALIGNED_LINE = 10
"""For each row of A or column of B in a K tile, that `cp.async` copies beside the MMAs."""
_CLUSTER = 2000
_WORKSPACE, _PARTIAL = 3500, 0.002
"""For the launch that adds the partial sums of the last wave, and for each of those."""
_M_MAJOR = 1.04
"""How much longer a tile takes if `ldmatrix` cannot load A."""
_TRANSPOSED = 1.01
"""Breaks a tie."""
_ON_THE_CPU = 1000
"""Its model of the tensor cores is so much slower than its FMAs that it never takes these."""


def estimates(problem: Problem) -> Iterator[Estimate]:
    if not problem.suits_bf16x3:
        return
    found = [*_options(problem)]
    (m, n, _), is_m_major = problem.mnk, problem.a.order == problem.b.order == "F"
    # Otherwise it would gain little, and be more kernels to compile.
    may_transpose = m < min(n, 4 * TILE_M) or is_m_major
    for time, name, variant in _options(problem.transposed) if may_transpose else ():
        swapped = partial(run_transposed, variant)
        found.append(Estimate(time * _TRANSPOSED, _transposed_name(name), swapped))
    if problem.has_weights:
        found = [each for each in found if each.name in _FOR_LAYERS]
    best = heapq.nsmallest(_MAX_LISTED, found, key=lambda each: each.time)
    for each in found:
        if each in best or each.name == _ALWAYS:
            yield each if problem.is_gpu else each._replace(time=each.time * _ON_THE_CPU)


def _transposed_name(name: str) -> str:
    return name.removesuffix("-parts") + "-transposed" + "-parts" * name.endswith("-parts")


def _options(problem: Problem) -> Iterator[Estimate]:
    """With copies of the operands that are not aligned, and without."""
    a, b = problem.a, problem.b
    yield from _estimates(problem, "")
    if realigns := "a" * _is_unaligned(a) + "b" * _is_unaligned(b):
        a, b = (x._replace(is_aligned=x.is_contiguous) for x in (a, b))
        yield from _estimates(problem._replace(a=a, b=b), realigns)


def _is_unaligned(operand: Operand) -> bool:
    return operand.is_contiguous and not operand.is_aligned


def _estimates(problem: Problem, realigns: str) -> Iterator[Estimate]:
    """Each config, and each of those without a cluster also with its last wave split."""
    m, n, k = problem.mnk
    k_tiles, spare = ceil_div(k, TILE_K), _spare_scratch(problem)
    fixed, pace = _LAUNCH + _copy_time(problem), _M_MAJOR if problem.a.order == "F" else 1
    for config in _configs(realigns):
        if k_tiles < _MIN_K_TILES * config.split_k and config.split_k > 1:
            continue
        tiles = problem.batch * ceil_div(m, config.m) * ceil_div(n, config.n)
        wave, name = config.resident_clusters(problem.device.sm_count), f"bf16x3-{config.name}"
        full_waves, last_wave = divmod(tiles - 1, wave)
        tile = pace * _tile_time(config, ceil_div(k_tiles, config.split_k))
        time = fixed + with_traffic(problem, (full_waves + 1) * tile)
        yield Estimate(time, name, partial(run_bf16x3, config, 1))
        area = (last_wave + 1) * config.m * config.n
        splits = min(wave // (last_wave + 1), k_tiles // _MIN_K_TILES, spare // area)
        if config.split_k == 1 and splits > 1:
            length = ceil_div(k_tiles, splits)
            splits = ceil_div(k_tiles, length)  # None may be empty.
            time = with_traffic(problem, full_waves * tile + pace * _tile_time(config, length))
            time += fixed + _WORKSPACE + _PARTIAL * splits * area
            yield Estimate(time, f"{name}-parts", partial(run_bf16x3, config, splits))


@cache
def _configs(realigns: str) -> tuple[Bf16x3Config, ...]:
    return tuple(
        Bf16x3Config(TILE_M, n, split_k=ctas, realigns=realigns)
        for n in K_TILE_NS
        for ctas in (1, 2, 4, 8)
    )


def _tile_time(config: Bf16x3Config, k_tiles: int) -> float:
    stores = _TILE + _STORE * config.m * config.stored_n + _CLUSTER * (config.split_k > 1)
    lines = config.m * ("a" in config.realigns) + config.n * ("b" in config.realigns)
    return k_tiles * max(K_TILE_NS[config.n], _UNALIGNED_LINE * lines) + stores


def _copy_time(problem: Problem) -> float:
    """This kernel takes either order, as the others take K-major operands."""
    a, b = problem.a._replace(order="C"), problem.b._replace(order="F")
    return copy_time(problem._replace(a=a, b=b))


def _spare_scratch(problem: Problem) -> int:
    """The elements that are left for partial sums, beside the padded copies of the operands."""
    (m, n, k), spare = problem.mnk, _MAX_SCRATCH * sum(problem.elements)
    for x, shape in (problem.a, (m, k)), (problem.b, (k, n)):
        lines, length = shape if x.order == "C" else shape[::-1]
        copy = x.matrices * lines * round_up(length, LINE_BYTES // _ITEMSIZE)
        spare -= 0 if x.is_aligned else copy
    return spare


class _ColumnMajorEpilogue(DirectEpilogue):
    """Partial sums then have the order of C."""

    order = "F"


def run_bf16x3(config: Bf16x3Config, splits: int, plan: Plan, gemm: Gemm) -> None:
    """With `splits` over 1, the tiles of the last wave are split so many ways along K."""
    (a, a_order), (b, b_order) = (
        (x, nearest_order(x))
        if name in config.realigns
        else aligned_operand(plan, x, x.dtype, None)
        for name, x in zip("ab", gemm[:2], strict=True)
    )
    orders = a_order, b_order
    loader = partial(SplittingLoader, partial(WordLoader if config.realigns else TmaLoader, orders))
    aligned = gemm._replace(a=a, b=b)
    launch_sm90(config, splits, plan, aligned, loader, Bf16x3Mainloop, _store_path(config, gemm))


def _store_path(config: Bf16x3Config, gemm: Gemm) -> StorePath:
    """A thread's own pairs fill whole sectors of aligned rows, and a buffer would cost a stage."""
    usual = store_path(config, gemm.b, gemm.c, gemm.op, gemm.accumulator)
    if usual[0] is SectorEpilogue and config.split_k == 1 and gemm.a.shape[-1] <= _SHORT_K:
        return usual
    return _ColumnMajorEpilogue if nearest_order(gemm.c) == "F" else DirectEpilogue, (gemm.op,)
