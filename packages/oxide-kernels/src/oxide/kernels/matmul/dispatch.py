"""`matmul`: the choice of a kernel."""

from typing import Any

import oxide.runtime as rt
from oxide.kernels import dtypes
from oxide.kernels.calling import Job, call
from oxide.kernels.copying import copy
from oxide.kernels.indexing import divide_up
from oxide.kernels.matmul import hopper, rules, tiled
from oxide.kernels.work import Work

_TMA_ALIGN = 16
_TMA_MAX_LENGTH = 2**31 - 2**10
"""Coordinates have 32 bits, and the last tile reaches past the edge."""


def matmul(
    a: Any, b: Any, *, out: Any = None, out_dtype: Any = None, variant: str | None = None
) -> Any:
    """The matrix product, with NumPy's rules for vectors and batches.

    Floats narrower than f32 accumulate in f32 and round once; fp8 gives bf16, and i8 gives i32.
    The result is `out`, or a new array of `out_dtype` that is of the same kind as `a`.

    Raises:
        ValueError: The shapes do not match, or `out` cannot be written.
        TypeError: A dtype is not real, or a float would be cast to an integer.
    """
    return call(_plan, {"a": a, "b": b}, out, variant, out_dtype)


def _plan(device: rt.Device, inputs: Any, out: Any, out_dtype: Any) -> Job:
    a, b = inputs
    shape = rules.result_shape(a.shape, b.shape)
    return Job(
        [(shape, rules.result_dtype(a.dtype, b.dtype, out_dtype, out))], {"plain": _multiply}
    )


def _multiply(work: Work, a: rt.ArrayView, b: rt.ArrayView, c: rt.ArrayView) -> None:
    if b.ndim == 1:
        b, c = b[:, None], c[..., None]
    if a.ndim == 1:
        a, c = a[None], c[..., None, :]
    if not c.size:
        return
    device = work.device
    if (
        c.ndim == 2
        and a.dtype == b.dtype
        and a.dtype in dtypes.HALVES
        and device.has("wgmma")
        and a.size
        and max(*a.shape, b.shape[1]) < _TMA_MAX_LENGTH
    ):
        (a, order_a), (b, order_b) = _for_tma(work, a), _for_tma(work, b)
        launcher = hopper.launch_for(c.shape[0], c.shape[1], device.sm_count)
        settings: tuple[Any, ...] = order_a + order_b, _tma_can_write(c)
    else:
        a, b = (x.broadcast_to(c.shape[:-2] + x.shape[-2:]) for x in (a, b))
        launcher = tiled.tiled_matmul.configure(tiled.tile_count(c.shape))
        natural = rules.natural_dtype(a.dtype, b.dtype)
        accumulator = dtypes.accumulator_dtype(natural)
        settings = accumulator, accumulator if dtypes.is_float(natural) else natural
    work.launch(launcher, a, b, c, *settings)


def _tma_can_write(c: rt.ArrayView) -> bool:
    has_whole_chunks = c.shape[1] * c.dtype.itemsize % _TMA_ALIGN == 0
    return c.dtype in dtypes.HALVES and has_whole_chunks and _tma_order(c) == "C"


def _tma_order(matrix: rt.ArrayView) -> str | None:
    """The order, "C" or "F", in which TMA can reach the matrix, if there is one."""
    axis = matrix.spec.unit_axis
    if axis is None or not matrix.spec.aligned:
        return None
    shape, strides = matrix.shape, matrix.strides
    if shape[1 - axis] > 1 and strides[1 - axis] < shape[axis] * matrix.dtype.itemsize:
        return None
    return "FC"[axis]


def _for_tma(work: Work, matrix: rt.ArrayView) -> tuple[rt.ArrayView, str]:
    """The matrix and its order. If need be it is copied, which costs little beside the product."""
    order = _tma_order(matrix)
    if order is not None:
        return matrix, order
    is_transposed = matrix.spec.unit_axis == 0
    lines = matrix.T if is_transposed else matrix
    count, width = lines.shape
    unit = _TMA_ALIGN // matrix.dtype.itemsize
    packed = work.scratch((count, divide_up(width, unit) * unit), matrix.dtype)[:, :width]
    copy(work, lines, packed)
    packed = packed.T if is_transposed else packed
    return packed, "FC"[packed.spec.unit_axis == 1]
