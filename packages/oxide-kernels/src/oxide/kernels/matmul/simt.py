"""The variants of the SIMT kernel, which can compute any product."""

import operator
from collections.abc import Iterator
from functools import partial

import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.indexing import ceil_div, maximum, minimum
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.gemm import simt
from oxide.kernels.gemm.config import GemmConfig
from oxide.kernels.gemm.epilogues import Epilogue, PredicatedEpilogue
from oxide.kernels.gemm.layouts import nearest_order
from oxide.kernels.gemm.loaders.strided import SIMT_K, StridedLoader
from oxide.kernels.gemm.schedulers import Schedule, count_tiles, swizzled, tiles_per_matrix
from oxide.kernels.gemm.sector_epilogue import SECTOR_BYTES
from oxide.kernels.matmul.problem import Estimate, Gemm, Problem
from oxide.kernels.matmul.variants import run_split_k

# In nanoseconds, as measured on Hopper with 4-byte accumulators.
_RATES = {
    (128, 128): 178,
    (128, 64): 150,
    (64, 128): 150,
    (64, 64): 120,
    (256, 32): 135,
    (32, 256): 135,
    (128, 32): 100,
    (32, 128): 100,
}
"""An SM's multiply-adds in each, by the tile's M and N."""
_COMPLEX_RATE = 160
_LAUNCH, _REDUCTION = 2000, 2000
_TILE, _K_TILE = 1000, 550
"""The latencies of a CTA's start and end, and of each of its K tiles."""
_RESULT = 0.065
"""For each of an SM's."""
_SLOW_STORES = 1.5
"""That many times more, if C has 16-bit elements or its rows start in the middle of a sector."""
_DRAM, _PARTIAL = 1 / 3000, 1 / 1500
"""For each byte of A, B and C, and of the partial sums."""
_OVERLAP = 3
_CTAS_PER_SM = 2
_MIN_K_TILES = 2
"""In a slice of K."""


def estimates(problem: Problem) -> Iterator[Estimate]:
    (m, n, k), device = problem.mnk, problem.device
    itemsize = problem.accumulator.itemsize
    if itemsize > 8 and not device.has("async_copy"):
        return  # The stages of c128 do not fit an sm_75's shared memory.
    sizes = problem.a.dtype.itemsize, problem.b.dtype.itemsize
    results = problem.batch * m * n
    nbytes = sum(map(operator.mul, problem.elements, sizes)) + results * max(sizes)
    fmas = itemsize // 4 * (1 + (problem.accumulator.kind == "c"))
    stores = itemsize / 4 if _stages_results(problem.accumulator, device) else itemsize
    stores *= _SLOW_STORES if max(sizes) == 2 or n * max(sizes) % SECTOR_BYTES else 1
    for tile in (tile for tile in _RATES if _fits(tile, itemsize, device)):
        config, area = GemmConfig(*tile), tile[0] * tile[1]
        # A complex number takes twice the FMAs for each byte that is read from shared memory.
        rate = max(_RATES[tile], _COMPLEX_RATE * (problem.accumulator.kind == "c"))
        tiles = max(problem.batch * tiles_per_matrix((m, n), tile), 1)
        most = _splits(tiles, k, device.sm_count) if problem.suits_split_k else 1
        for splits in {1, most}:
            k_tiles = ceil_div(ceil_div(k, SIMT_K), splits)
            per_sm = ceil_div(tiles * splits, device.sm_count)
            concurrent = (
                per_sm
                * area
                * ((ceil_div(k, splits) + SIMT_K // 4) * fmas / rate + _RESULT * stores),
                ceil_div(per_sm, _CTAS_PER_SM) * (_TILE + k_tiles * _K_TILE),
                _DRAM * nbytes,
            )
            time = _LAUNCH + sum(each**_OVERLAP for each in concurrent) ** (1 / _OVERLAP)
            if splits == 1:
                yield Estimate(time, f"tiled-{config.name}", partial(run_simt, config))
            else:
                time += _REDUCTION + _PARTIAL * splits * results * itemsize
                yield Estimate(time, f"tiled-{config.name}-parts", partial(_run_split_k, config))


def _fits(tile: tuple[int, int], itemsize: int, device: rt.DeviceInfo) -> bool:
    """Wider accumulators have the registers only for the smallest tiles, and the shared memory for
    the oblong ones only if they have 8 bytes."""
    is_small = tile[0] * tile[1] == 64 * 64 and itemsize == 8 and device.has("async_copy")
    return itemsize == 4 or tile == (64, 64) or is_small


def _stages_results(accumulator: DType, device: rt.DeviceInfo) -> bool:
    """Whether the chip has the shared memory for `SimtEpilogue`."""
    return accumulator.itemsize <= (8 if device.has("async_copy") else 4)


def _splits(tiles: int, k: int, sm_count: int) -> int:
    """As many as fit one wave, or two if one would leave many SMs idle. None of them is empty."""
    k_tiles, wave = maximum(ceil_div(k, SIMT_K), 1), _CTAS_PER_SM * sm_count
    waves = 1 + minimum(3 * tiles // wave, 1)
    splits = maximum(minimum(waves * wave // tiles, k_tiles // _MIN_K_TILES), 1)
    return ceil_div(k_tiles, ceil_div(k_tiles, splits))


def _run_split_k(config: GemmConfig, plan: Plan, gemm: Gemm) -> None:
    tiles = count_tiles(gemm.c, config.cluster_tile)
    splits = _splits(tiles, gemm.a.shape[-1], plan.device.sm_count)
    run_split_k(splits, partial(run_simt, config), plan, gemm)


def run_simt(config: GemmConfig, plan: Plan, gemm: Gemm, schedule: Schedule = swizzled) -> None:
    a, b, c, op, accumulator, _ = gemm
    aligned = "a" * a.spec.aligned + "b" * b.spec.aligned
    loader = partial(StridedLoader, (nearest_order(a), nearest_order(b)), aligned, accumulator)
    epilogue: type[Epilogue] = PredicatedEpilogue
    if _stages_results(accumulator, plan.device):
        epilogue = simt.SimtEpilogue if nearest_order(c) == "C" else simt.ColumnMajorSimtEpilogue
    scheduler, ctas = schedule(plan, c, config)
    plan.launch(simt.gemm_simt.configure(ctas), a, b, c, config, loader, scheduler, epilogue, (op,))
