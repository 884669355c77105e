"""`attention`: its rules for shapes and dtypes, and the choice of a kernel."""

import math
import numbers
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.attention import hopper, portable, warps
from oxide.kernels.attention.online import LOG2_E
from oxide.kernels.attention.places import count_blocks
from oxide.kernels.attention.recomputing import WIDTH
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.frame import call
from oxide.kernels.dispatch.indexing import TMA_MAX_LENGTH, VECTOR_BYTES, divide_up
from oxide.kernels.dispatch.operands import as_scalars
from oxide.kernels.dispatch.plan import Candidates, Plan, Variant
from oxide.kernels.matmul.arranging import aligned_order, arranged

_DIMS = (64, 128)
"""The tensor cores' kernels pad a head to one of these."""
_SCALES = (2.0**-60, 2.0**60)
"""Those kernels scale a row's highest score, and not all before they are compared."""
_WIDE_KEYS = 160
_WIDE_GAIN = 1.03
"""How much faster a key goes in a tile of `_WIDE_KEYS`."""


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """`softmax(scale * q @ k.T) @ v` for each head, in memory that is linear in the length.

    The three are `(batch, heads, length, dim)`, of one float dtype. `k` and `v` may have another
    length than `q`, and fewer heads, each of which then serves a group of adjacent heads of `q`.

    Args:
        causal: Query `i` sees only the keys up to `i`, counted from the start of both.
        scale: By default `1 / sqrt(dim)`.

    Raises:
        ValueError: The shapes do not match, `scale` is not finite, or `out` cannot be written.
        TypeError: The dtypes are not all f16, bf16, f32 or f64, or `scale` is not a number.
    """
    if scale is not None:
        if not isinstance(scale := as_scalars(scale), numbers.Real):
            raise TypeError(f"`scale` must be a real number, not {type(scale).__name__}")
        scale = float(scale)
    return call(_plan, {"q": q, "k": k, "v": v}, out, variant, bool(causal), scale)


def _plan(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: DType | None,
    causal: bool,
    scale: float | None,
) -> Candidates:
    q, k, v = inputs
    _require_shapes(q.shape, k.shape, v.shape)
    if q.dtype not in dtypes.COMPUTED or not q.dtype == k.dtype == v.dtype:
        found = ", ".join(str(x.dtype) for x in inputs)
        raise TypeError(f"`q`, `k` and `v` must all be f16, bf16, f32 or f64, not {found}")
    dtypes.require_out(out, q.dtype, "`q`")
    scale = 1 / math.sqrt(max(q.shape[3], 1)) if scale is None else scale
    real = dtypes.accumulator_dtype(q.dtype)
    if not abs(scale) <= float(np.finfo(real).max):
        raise ValueError(f"`scale` must be finite in {real}, not {scale}")

    variants: dict[str, Variant] = {}
    dim = next((dim for dim in _DIMS if dim >= max(q.shape[3], v.shape[3])), None)
    if dim and q.dtype in dtypes.HALVES and k.size and _SCALES[0] <= scale <= _SCALES[1]:
        rate = ox.f32(scale * LOG2_E)
        fits_tma = max(*q.shape, *k.shape) < TMA_MAX_LENGTH and min(q.shape[3], v.shape[3]) > 1
        for keys in _key_tiles(k.shape[2], causal) if device.has("wgmma") and fits_tma else ():
            variants[f"wgmma-{keys}"] = partial(_by_wgmma, hopper.Shape(keys, dim, causal), rate)
        if device.has("async_copy"):
            variants["mma"] = partial(_by_mma, dim, causal, rate)
    variants["portable"] = partial(_portably, causal, real.type(scale))
    return Candidates([((*q.shape[:3], v.shape[3]), q.dtype)], variants)


def _require_shapes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> None:
    for name, shape in zip("qkv", (q, k, v), strict=True):
        if len(shape) != 4:
            raise ValueError(f"`{name}` must be (batch, heads, length, dim), not of shape {shape}")
    if (k[0], k[3]) != (q[0], q[3]):
        raise ValueError(f"`k` must be ({q[0]}, heads, length, {q[3]}) to match `q`, not {k}")
    if v[:3] != k[:3]:
        raise ValueError(f"`v` must be ({k[0]}, {k[1]}, {k[2]}, dim) to match `k`, not {v}")
    if q[1] % k[1] if k[1] else q[1]:
        raise ValueError(f"the {q[1]} heads of `q` must be a multiple of the {k[1]} of `k` and `v`")


def _key_tiles(length: int, causal: bool) -> list[int]:
    """The keys that a tile may have, with the fastest first."""
    if causal:
        return [hopper.QUERIES]
    gains = {hopper.QUERIES: 1.0, _WIDE_KEYS: _WIDE_GAIN}
    return sorted(gains, key=lambda keys: divide_up(length, keys) * keys / gains[keys])


def _by_wgmma(shape: hopper.Shape, rate: Any, plan: Plan, *views: rt.ArrayView) -> None:
    *inputs, out = views
    q, k, v = (arranged(plan, x, x.dtype, "C")[0] for x in inputs)
    by_tma = aligned_order(out) == "C" and out.shape[3] * out.dtype.itemsize % VECTOR_BYTES == 0
    blocks = min(hopper.count_shares(q, shape.causal), plan.device.sm_count)
    plan.launch(hopper.hopper_attention.configure(blocks), q, k, v, out, rate, shape, by_tma)


def _by_mma(dim: int, causal: bool, rate: Any, plan: Plan, *views: rt.ArrayView) -> None:
    launch = warps.warp_attention.configure(count_blocks(views[0], warps.QUERIES))
    plan.launch(launch, *views, rate, dim, causal)


def _portably(causal: bool, scale: Any, plan: Plan, *views: rt.ArrayView) -> None:
    grid = count_blocks(views[0], portable.SIDE), divide_up(views[-1].shape[3], WIDTH)
    plan.launch(portable.portable_attention.configure(grid), *views, scale, causal)
