"""`attention`: its rules for shapes and dtypes."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

import oxide.runtime as rt
from oxide.kernels.attention.heuristics import rank_variants
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.frame import call
from oxide.kernels.dispatch.operands import as_scalars
from oxide.kernels.dispatch.plan import Candidates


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
    length than `q`, and fewer heads (GQA): each then serves a group of adjacent heads of `q`.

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
        scale = rt.symbolic.cast(float, scale)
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
    variants = rank_variants(device, q, k, v, causal, scale)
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
