"""`sum`: NumPy's rules for axes and dtypes, and the choice of a kernel."""

from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels import dtypes
from oxide.kernels.calling import Job, call
from oxide.kernels.indexing import divide_up
from oxide.kernels.operands import flattened
from oxide.kernels.reduction import lines, whole
from oxide.kernels.work import Work


def sum(
    x: Any,
    axis: int | tuple[int, ...] | None = None,
    *,
    dtype: Any = None,
    keepdims: bool = False,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The sum over `axis`, as `numpy.sum` gives it, with the same bits on every run.

    Floats narrower than f32 accumulate in f32 and round once. The result is `out`, or a new array
    of the same kind as `x`.

    Raises:
        AxisError: An axis is out of range.
        ValueError: An axis is repeated, or `out` has the wrong shape or cannot be written.
        TypeError: A dtype is not real.
    """
    return call(_plan, {"x": x}, out, variant, axis, dtype, keepdims)


def _plan(device: rt.Device, inputs: Any, out: Any, axis: Any, dtype: Any, keepdims: bool) -> Job:
    (source,) = inputs
    if source.ndim == 0 and axis in (0, -1):
        axis = None
    summed = range(source.ndim) if axis is None else normalize_axis_tuple(axis, source.ndim)
    kept = [n for n in range(source.ndim) if n not in summed]
    shape = tuple(
        1 if n in summed else length
        for n, length in enumerate(source.shape)
        if keepdims or n in kept
    )

    def compute(work: Work, source: rt.ArrayView, result: rt.ArrayView) -> None:
        if result.size == 1:
            _sum_whole(work, source, result.reshape(1, 1))
        elif result.size:
            squeezed = result.reshape([source.shape[n] for n in kept])
            _sum_lines(work, source.transpose([*kept, *sorted(summed)]), squeezed)

    return Job([(shape, dtypes.total_dtype(source.dtype, dtype, out))], {"plain": compute})


def _sum_whole(work: Work, x: rt.ArrayView, result: rt.ArrayView) -> None:
    if x.ndim > 1:
        x = x.transpose(sorted(range(x.ndim), key=lambda n: -abs(x.strides[n])))
    x, term, accumulator = flattened(x), result.dtype, dtypes.accumulator_dtype(result.dtype)
    most = work.device.sm_count * whole.BLOCKS_PER_SM
    blocks = min(divide_up(x.size, whole.tile_length(x.dtype.itemsize)), most)
    if blocks > 1:
        totals = work.scratch((blocks, 1), accumulator)
        work.launch(whole.sum_tiles.configure(blocks), x, totals, term, accumulator)
        x, term = flattened(totals), accumulator
    work.launch(whole.sum_tiles.configure(1), x, result, term, accumulator)


def _sum_lines(work: Work, x: rt.ArrayView, result: rt.ArrayView) -> None:
    # Neighbouring lanes should read neighbouring elements: of one line, or of adjacent lines.
    unit_axis, length = x.spec.unit_axis, x.size // result.size
    across = unit_axis is not None and unit_axis < result.ndim
    lanes = 1 if across or length < ox.warp.size else ox.warp.size
    work.launch(
        lines.sum_lines.over(result.size * lanes),
        x,
        result,
        dtypes.accumulator_dtype(result.dtype),
        lanes,
    )
