"""Lists the variants that can compute an attention, with the fastest first, and launches them."""

from functools import partial

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.attention import simt, sm80, sm90
from oxide.kernels.attention.softmax import LOG2_E, WARP_COLS
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.indexing import TMA_MAX_LENGTH, cast, ceil_div, minimum
from oxide.kernels.dispatch.plan import Plan, Variant
from oxide.kernels.gemm.epilogues import DirectEpilogue, TmaStoreEpilogue
from oxide.kernels.gemm.layouts import aligned_operand

_DIMS = (64, 128)
"""The tensor-core kernels pad a head to one of these."""
_MIN_SCALE, _MAX_SCALE = 2.0**-60, 2.0**60
"""Those kernels take a row's maximum before they scale, so they need a positive, moderate scale."""
_KEY_RATES = {sm90.TILE_M: 1.0, 160: 1.03}
"""How fast the sm90 kernel gets through keys, by the number in a tile."""


def rank_variants(
    device: rt.DeviceInfo,
    q: rt.ArrayView,
    k: rt.ArrayView,
    v: rt.ArrayView,
    causal: bool,
    scale: float,
) -> dict[str, Variant]:
    variants: dict[str, Variant] = {}
    dim = next((dim for dim in _DIMS if dim >= max(q.shape[3], v.shape[3])), None)
    if dim and q.dtype in dtypes.HALVES and k.size and _MIN_SCALE <= scale <= _MAX_SCALE:
        scale_log2 = cast(ox.f32, scale * LOG2_E)
        fits_tma = (
            all(n < TMA_MAX_LENGTH for n in q.shape + k.shape) and min(q.shape[3], v.shape[3]) > 1
        )
        if device.has("wgmma") and fits_tma:
            for n in [sm90.TILE_M] if causal else rt.symbolic.tabulate(_key_tiles, k.shape[2]):
                variants[f"wgmma-{n}"] = partial(_run_sm90, sm90.Config(n, dim, causal), scale_log2)
        if device.has("async_copy"):
            variants["mma"] = partial(_run_sm80, dim, causal, scale_log2)
    variants["portable"] = partial(
        _run_simt, causal, cast(dtypes.accumulator_dtype(q.dtype).type, scale)
    )
    return variants


def _key_tiles(keys: int) -> tuple[int, ...]:
    return tuple(sorted(_KEY_RATES, key=lambda n: ceil_div(keys, n) * n / _KEY_RATES[n]))


def _count_tiles(q: rt.ArrayView, tile_m: int) -> int:
    return q.shape[0] * q.shape[1] * ceil_div(q.shape[2], tile_m)


def _run_sm90(config: sm90.Config, scale_log2: ox.f32, plan: Plan, *views: rt.ArrayView) -> None:
    *inputs, out = views
    q, k, v = (aligned_operand(plan, x, x.dtype, "C")[0] for x in inputs)
    epilogue = TmaStoreEpilogue if TmaStoreEpilogue.can_store(out) else DirectEpilogue
    grid = minimum(_count_tiles(q, sm90.TILE_M * (1 + config.causal)), plan.device.sm_count)
    plan.launch(sm90.attention_sm90.configure(grid), q, k, v, out, scale_log2, config, epilogue)


def _run_sm80(dim: int, causal: bool, scale_log2: ox.f32, plan: Plan, *views: rt.ArrayView) -> None:
    launch = sm80.attention_sm80.configure(_count_tiles(views[0], sm80.TILE_M))
    plan.launch(launch, *views, scale_log2, dim, causal)


def _run_simt(causal: bool, scale: ox.f32 | ox.f64, plan: Plan, *views: rt.ArrayView) -> None:
    grid = _count_tiles(views[0], simt.TILE), ceil_div(views[-1].shape[3], WARP_COLS)
    plan.launch(simt.attention_simt.configure(grid), *views, scale, causal)
