"""`matmul`: NumPy's rules for vectors and batches, brought down to what the kernels take."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch import dtypes
from oxide.kernels.dispatch.dtypes import DType
from oxide.kernels.dispatch.frame import call
from oxide.kernels.dispatch.plan import Candidates, Plan
from oxide.kernels.matmul import rules
from oxide.kernels.matmul.batches import Epilogue, count_matrices
from oxide.kernels.matmul.choice import Problem, methods_for
from oxide.kernels.matmul.methods import Method, Product

_PRECISIONS = ("highest", "tf32")
_ANY_ELEMENT = rt.view(np.zeros((), np.uint8))


def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    precision: str = "highest",
    epilogue: Callable[[Any, int, int], Any] | None = None,
    variant: str | None = None,
) -> Any:
    """The matrix product, with NumPy's rules for vectors and batches.

    Floats narrower than f32 accumulate in f32 and round once; fp8 gives bf16, and i8 gives i32.
    A sum of integers wraps only if it does not fit the result's dtype.
    The result is `out`, or a new array of `out_dtype` that is of the same kind as `a`.

    Args:
        precision: With "tf32", the tensor cores may cut f32 operands to 10 bits of mantissa.
        epilogue: Runs in the kernel, as `epilogue(value, row, col)` on each sum before it is
            rounded, and gives the element. It may read arrays that it captures.
        variant: One of `variants(matmul, ...)`, in place of the default.

    Raises:
        ValueError: The shapes do not match, `out` cannot be written, or an option is unknown.
        TypeError: A dtype is not real, or a float would be cast to an integer.
    """
    custom = () if epilogue is None else (epilogue,)
    return call(_plan, {"a": a, "b": b}, out, variant, out_dtype, precision, custom=custom)


def _plan(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: DType | None,
    out_dtype: Any,
    precision: str,
    epilogue: Epilogue = None,
) -> Candidates:
    if precision not in _PRECISIONS:
        raise ValueError(f"`precision` is one of {_PRECISIONS}, not {precision!r}")
    if epilogue is not None and not callable(epilogue):
        raise TypeError(f"`epilogue` must be a function, not {type(epilogue).__name__}")
    a, b = inputs
    shape = rules.result_shape(a.shape, b.shape)
    dtype = rules.result_dtype(a.dtype, b.dtype, out_dtype, out, epilogue is not None)
    tf32, may_fold = precision == "tf32" and a.dtype == b.dtype == ox.f32, epilogue is None
    accumulator = rules.accumulator_dtype(
        a.dtype, b.dtype, a.shape[-1], dtype, epilogue is not None, tf32
    )
    # Hopper's sums of fp8 have only about bf16's precision.
    keeps_fp8 = dtype in (ox.bf16, *dtypes.FP8) and device.has("wgmma")
    widens = a.dtype in dtypes.FP8 and b.dtype in dtypes.FP8 and not keeps_fp8
    if epilogue is not None and a.dtype == b.dtype == dtype == np.bool_:
        epilogue = _on_truth(epilogue)

    # Of the result, this has only the shape.
    left, right, like_c = _as_matrices(a, b, _ANY_ELEMENT.broadcast_to(shape), may_fold)
    ndim = like_c.ndim

    def compute(method: Method, plan: Plan, a: Any, b: Any, c: Any) -> None:
        matrices = _as_matrices(a, b, c, may_fold)
        if matrices[2].ndim == ndim:
            method(plan, Product(*matrices, epilogue, accumulator, widens))
            return
        # The method was chosen for one tall matrix, which `c` cannot be viewed as.
        dense = plan.workspace(c.shape, c.dtype)
        method(plan, Product(*_as_matrices(a, b, dense, may_fold), epilogue, accumulator, widens))
        plan.copy(dense, c)

    problem = Problem(device, left, right, count_matrices(like_c), accumulator, tf32, widens)
    found = methods_for(problem)
    return Candidates(
        [(shape, dtype)], {name: partial(compute, method) for name, method in found.items()}
    )


def _on_truth(epilogue: Callable[[Any, int, int], Any]) -> Epilogue:
    """The kernels count the true products, but a logical product is a bool."""
    return lambda value, row, col: epilogue(np.bool_(value), row, col)


def _as_matrices(
    a: rt.ArrayView, b: rt.ArrayView, c: rt.ArrayView, may_fold: bool
) -> tuple[rt.ArrayView, rt.ArrayView, rt.ArrayView]:
    """Views with the same few axes, in which an operand that is repeated has a length of 1."""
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
    # With one `b`, a batch is a taller matrix. An epilogue would then get the wrong rows.
    if may_fold and c.size and a.size and a.shape[:-2] == c.shape[:-2] and set(b.shape[:-2]) == {1}:
        with contextlib.suppress(ValueError):
            return a.reshape(-1, a.shape[-1]), b.reshape(b.shape[-2:]), c.reshape(-1, c.shape[-1])
    return a, b, c
