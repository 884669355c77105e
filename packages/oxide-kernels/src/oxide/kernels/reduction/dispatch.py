"""`sum`: NumPy's rules for axes and dtypes, and the choice of a kernel."""

from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels import dtypes
from oxide.kernels.indexing import divide_up
from oxide.kernels.operands import device_of, flattened, operand, output, produce, scratch
from oxide.kernels.reduction import lines, whole


def sum(
    x: Any,
    axis: int | tuple[int, ...] | None = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    out: Any = None,
) -> Any:
    """The sum over `axis`, as `numpy.sum` gives it, with the same bits on every run.

    Floats narrower than f32 accumulate in f32 and round once. The result is `out`, or a new array
    of the same kind as `x`.

    Raises:
        AxisError: An axis is out of range.
        ValueError: An axis is repeated, or `out` has the wrong shape or cannot be written.
        TypeError: A dtype is not real.
    """
    source, target = operand(x, "x"), None if out is None else output(out)
    if source.ndim == 0 and axis in (0, -1):
        axis = None
    summed = range(source.ndim) if axis is None else normalize_axis_tuple(axis, source.ndim)
    kept = [n for n in range(source.ndim) if n not in summed]
    shape = tuple(
        1 if n in summed else length
        for n, length in enumerate(source.shape)
        if keepdims or n in kept
    )

    def compute(source: rt.ArrayView, result: rt.ArrayView) -> None:
        if result.size == 1:
            _sum_whole(source, result.reshape(1, 1))
        elif result.size:
            squeezed = result.reshape([source.shape[n] for n in kept])
            _sum_lines(source.transpose([*kept, *sorted(summed)]), squeezed)

    dtype = dtypes.total_dtype(source.dtype, dtype, None if target is None else target.dtype)
    result = produce(compute, (source,), shape, dtype, target)
    return result if out is None else out


def _sum_whole(x: rt.ArrayView, result: rt.ArrayView) -> None:
    if x.ndim > 1:
        x = x.transpose(sorted(range(x.ndim), key=lambda n: -abs(x.strides[n])))
    x, term, accumulator = flattened(x), result.dtype, dtypes.accumulator_dtype(result.dtype)
    most = device_of(x, result).sm_count * whole.BLOCKS_PER_SM
    blocks = min(divide_up(x.size, whole.tile_length(x.dtype.itemsize)), most)
    if blocks > 1:
        totals = scratch(x, (blocks, 1), accumulator)
        whole.sum_tiles.configure(blocks)(x, totals, term, accumulator)
        x, term = flattened(totals), accumulator
    whole.sum_tiles.configure(1)(x, result, term, accumulator)


def _sum_lines(x: rt.ArrayView, result: rt.ArrayView) -> None:
    # Neighbouring lanes should read neighbouring elements: of one line, or of adjacent lines.
    unit_axis, length = x.spec.unit_axis, x.size // result.size
    across = unit_axis is not None and unit_axis < result.ndim
    lanes = 1 if across or length < ox.warp.size else ox.warp.size
    lines.sum_lines.over(result.size * lanes)(
        x, result, dtypes.accumulator_dtype(result.dtype), lanes
    )
