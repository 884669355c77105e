"""`matmul`: NumPy's rules for shapes and dtypes, reduced to one batched GEMM."""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import oxide.runtime as rt
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.frame import call
from oxide.kernels.dispatch.operands import Encoded, unconjugated
from oxide.kernels.dispatch.plan import Candidates, Plan
from oxide.kernels.matmul import rules
from oxide.kernels.matmul.heuristics import rank_variants
from oxide.kernels.matmul.problem import Gemm, GemmVariant, Problem


def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    precision: str = "highest",
    epilogue: Callable[..., Any] | None = None,
    variant: str | None = None,
) -> Any:
    """The matrix product, with NumPy's rules for vectors and batches.

    Floats narrower than f32 accumulate in f32 and round once; fp8 gives bf16, and i8 gives i32.
    A sum of integers wraps only if it does not fit the result's dtype.
    The result is `out`, or a new array of `out_dtype` that is of the same kind as `a`.

    `b` may be `q.T`, for a `Quantized` of shape (n, k), and `a` may then be a `Quantized`. Codes
    are converted as they are multiplied, so no dense copy is made.

    Args:
        precision: With "tf32", the tensor cores may cut f32 operands to 10 bits of mantissa.
        epilogue: Runs in the kernel, as `epilogue(value, row, col)` on each sum before it is
            rounded, and gives the element. It may read arrays that it captures. A fourth parameter
            with no default gets the flat index of the batch.
        variant: One of `variants(matmul, ...)`, in place of the default.

    Raises:
        ValueError: The shapes do not match, `out` cannot be written, or an option is unknown.
        TypeError: A dtype is not a number's, or a cast would drop a fraction or an imaginary part.
    """
    custom = () if epilogue is None else (epilogue,)
    if isinstance(b, Encoded) or isinstance(a, Encoded):
        from oxide.kernels.matmul.quantized import matmul_quantized

        return matmul_quantized(a, b, out, variant, out_dtype, precision, custom)
    (a, conjugates_a), (b, conjugates_b) = unconjugated(a), unconjugated(b)
    arrays, options = {"a": a, "b": b}, (out_dtype, precision, (conjugates_a, conjugates_b))
    return call(
        plan_matmul, arrays, out, variant, *options, custom=custom, require=dtypes.require_number
    )


def plan_matmul(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: DType | None = None,
    out_dtype: Any = None,
    precision: str = "highest",
    conjugates: tuple[bool, bool] = (False, False),
    epilogue: Callable[..., Any] | None = None,
) -> Candidates:
    """The planner of `matmul`, which other families also call for a plain product."""
    (a, b), may_fold = inputs, epilogue is None
    shape = rules.result_shape(a.shape, b.shape)
    dtype, op, accumulator, tf32, fp8_as_f16 = rules.arithmetic(
        device, a, b, out, out_dtype, precision, epilogue
    )

    # The result's strides are not yet known, so this assumes C order.
    left, right, like_c = _as_matrices(a, b, rt.placeholder(shape, dtype), may_fold)
    ndim = like_c.ndim

    def compute(
        variant: GemmVariant, plan: Plan, a: rt.ArrayView, b: rt.ArrayView, c: rt.ArrayView
    ) -> None:
        a, b = (_conjugate(plan, x) if on else x for x, on in zip((a, b), conjugates, strict=True))
        matrices = _as_matrices(a, b, c, may_fold)
        if matrices[2].ndim == ndim:
            variant(plan, Gemm(*matrices, op, accumulator, fp8_as_f16))
            return
        # The variant was chosen for one tall matrix, which `c` cannot be viewed as.
        dense = plan.workspace(c.shape, c.dtype)
        variant(plan, Gemm(*_as_matrices(a, b, dense, may_fold), op, accumulator, fp8_as_f16))
        plan.copy(dense, c)

    batch = math.prod(like_c.shape[:-2])
    problem = Problem.of(device, left, right, batch, accumulator, tf32, fp8_as_f16)
    ranked = rank_variants(problem._replace(is_fused=epilogue is not None))
    variants = {name: partial(compute, variant) for name, variant in ranked.items()}
    return Candidates([(shape, dtype)], variants)


def _conjugate(plan: Plan, x: rt.ArrayView) -> rt.ArrayView:
    copy = plan.workspace_like(x)
    plan.map(lambda z: (z.conjugate(),), [x], [copy])
    return copy


def _as_matrices(
    a: rt.ArrayView, b: rt.ArrayView, c: rt.ArrayView, may_fold: bool
) -> tuple[rt.ArrayView, rt.ArrayView, rt.ArrayView]:
    """Views with the same, fewest, batch axes. A broadcast operand has a length of 1 there."""
    if a.ndim == b.ndim == 2:
        return a, b, c
    if b.ndim == 1:
        b, c = b[:, None], c[..., None]
    if a.ndim == 1:
        a, c = a[None], c[..., None, :]
    a, b = (x[(None,) * (c.ndim - x.ndim)] for x in (a, b))
    needed = tuple(0 if length == 1 else slice(None) for length in c.shape[:-2])
    a, b, c = a[needed], b[needed], c[needed]
    a, b = (x[tuple(slice(None if stride else 1) for stride in x.strides[:-2])] for x in (a, b))
    # With one `b`, the batch folds into M. An epilogue would then get the wrong `row`.
    shares_b = b.ndim > 2 and math.prod(b.shape[:-2]) == 1
    if may_fold and c.size and a.size and a.shape[:-2] == c.shape[:-2] and shares_b:
        with contextlib.suppress(ValueError):
            return a.reshape(-1, a.shape[-1]), b.reshape(b.shape[-2:]), c.reshape(-1, c.shape[-1])
    return a, b, c
