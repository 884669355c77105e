"""`softmax`, `rms_norm` and `layer_norm`: their arguments' checks, and the monoid of each."""

import numbers
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective.layout import rows_of
from oxide.kernels.dispatch.dtypes import COMPUTED, DType, require_out
from oxide.kernels.dispatch.frame import call
from oxide.kernels.dispatch.operands import as_scalars, integer_axis
from oxide.kernels.dispatch.plan import Candidates, Plan
from oxide.kernels.norms.heuristics import VARIANTS, Method, Problem, variants_for
from oxide.kernels.norms.monoids import (
    HalfLayerNorm,
    LayerNorm,
    Norm,
    OnlineSoftmax,
    RmsNorm,
    RowStatistics,
)


def softmax(x: Any, axis: int = -1, *, out: Any = None, variant: str | None = None) -> Any:
    """`exp(x) / sum(exp(x))` along `axis`, in the dtype of `x`. `out` may be `x`.

    -inf gives 0. A row that has a NaN or +inf, or nothing but -inf, is all NaN.

    Raises:
        TypeError: `x` is not f16, bf16, f32 or f64, `out` differs, or `axis` is not an integer.
        ValueError: There is no such axis, or `out` has another shape.
    """
    return call(_plan_softmax, {"x": x}, out, variant, integer_axis(axis))


def rms_norm(
    x: Any, weight: Any, eps: float = 1e-6, *, out: Any = None, variant: str | None = None
) -> Any:
    """`x / sqrt(mean(x**2) + eps) * weight` along the last axis, in the dtype of `x`.

    `weight` may be `None`, and `out` may be `x`. Raises as `layer_norm` does.
    """
    return _norm(RmsNorm, x, weight, None, eps, out, variant)


def layer_norm(
    x: Any,
    weight: Any,
    bias: Any,
    eps: float = 1e-5,
    *,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` along the last axis, in `x`'s dtype.

    `weight` and `bias` may be `None`, and `out` may be `x`.

    Raises:
        TypeError: An array is not f16, bf16, f32 or f64, `out` is not as `x` is, or `eps` is not
            a number.
        ValueError: `x` has no axis, `weight` or `bias` is not a vector as long as its last one,
            `out` has another shape, or `eps` is negative or beyond the computing type.
    """
    return _norm(LayerNorm, x, weight, bias, eps, out, variant)


def _norm(
    kind: type[Norm], x: Any, weight: Any, bias: Any, eps: Any, out: Any, variant: str | None
) -> Any:
    if type(eps) is not float and not isinstance(eps := as_scalars(eps), numbers.Real):
        raise TypeError(f"`eps` must be a real number, not {type(eps).__name__}")
    if not (value := rt.symbolic.cast(float, eps)) >= 0:
        raise ValueError(f"`eps` must be 0 or more, not {eps}")
    arrays = {"x": x}
    if weight is not None:
        arrays["weight"] = weight
    if bias is not None:
        arrays["bias"] = bias
    return call(_plan_norm, arrays, out, variant, kind, tuple(arrays), value)


def _plan_softmax(
    device: rt.DeviceInfo, inputs: Sequence[rt.ArrayView], out: DType | None, axis: int
) -> Candidates:
    real = _computing_type(("x",), inputs, out)
    axis = normalize_axis_index(axis, max(inputs[0].ndim, 1))
    return _candidates(device, OnlineSoftmax(real), ("x",), inputs, axis)


def _plan_norm(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: DType | None,
    kind: type[Norm],
    names: tuple[str, ...],
    eps: float,
) -> Candidates:
    real, shape = _computing_type(names, inputs, out), inputs[0].shape
    if not shape:
        raise ValueError("`x` must have at least one axis, but is a single number")
    for name, view in zip(names[1:], inputs[1:], strict=True):
        if view.shape != shape[-1:]:
            raise ValueError(
                f"`{name}` must have shape {shape[-1:]}, as the rows of `x` do, not {view.shape}"
            )
    # A GPU's `rsqrt` may take a subnormal for 0.
    if eps and not float(np.finfo(real).tiny) <= eps <= float(np.finfo(real).max):
        raise ValueError(f"`eps` must be 0 or a normal {real.__name__}, not {eps}")
    if kind is LayerNorm and inputs[0].dtype.itemsize < np.dtype(real).itemsize:
        kind = HalfLayerNorm
    return _candidates(
        device,
        kind(real, rt.symbolic.cast(real, shape[-1]), rt.symbolic.cast(real, eps)),
        names,
        inputs,
        len(shape) - 1,
    )


def _computing_type(
    names: Sequence[str], inputs: Sequence[rt.ArrayView], out: DType | None
) -> type:
    for name, view in zip(names, inputs, strict=True):
        if view.dtype not in COMPUTED:
            raise TypeError(f"`{name}` must be f16, bf16, f32 or f64, not {view.dtype}")
    require_out(out, inputs[0].dtype, "`x`")
    return ox.f64 if inputs[0].dtype == ox.f64 else ox.f32


def _candidates(
    device: rt.DeviceInfo,
    monoid: RowStatistics,
    names: Sequence[str],
    inputs: Sequence[rt.ArrayView],
    axis: int,
) -> Candidates:
    def problem(*views: rt.ArrayView) -> Problem:
        given = dict(zip([*names, "out"], views, strict=True))
        both = [view if view.ndim else view[None] for view in (given["x"], given["out"])]
        x, out = rows_of(both, (axis,)).inputs
        return Problem(monoid, x, given.get("weight"), given.get("bias"), out)

    def variant(method: Method, plan: Plan, *views: rt.ArrayView) -> None:
        method(plan, problem(*views))

    x = inputs[0]
    # A planner does not see the result, which is usually laid out as `x` is.
    methods = variants_for(problem(*inputs, x), device) if x.size else VARIANTS
    variants = {name: partial(variant, method) for name, method in methods.items()}
    return Candidates([(x.shape, x.dtype)], variants, in_place=True)
