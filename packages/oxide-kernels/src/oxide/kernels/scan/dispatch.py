"""`cumsum`: NumPy's rules for axes and dtypes, and the choice of a kernel."""

from typing import Any

from numpy.lib.array_utils import normalize_axis_index

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels import dtypes
from oxide.kernels.calling import Job, call
from oxide.kernels.indexing import divide_up
from oxide.kernels.operands import flattened
from oxide.kernels.scan import lines, whole
from oxide.kernels.work import Work


def cumsum(
    x: Any,
    axis: int | None = None,
    *,
    dtype: Any = None,
    out: Any = None,
    variant: str | None = None,
) -> Any:
    """The running sum along `axis`, as `numpy.cumsum` gives it, with the same bits on every run.

    With no `axis`, `x` is flattened. Floats narrower than f32 accumulate in f32 and round once.
    The result is `out`, or a new array of the same kind as `x`.

    Raises:
        AxisError: The axis is out of range.
        ValueError: `out` has the wrong shape or cannot be written.
        TypeError: A dtype is not real.
    """
    return call(_plan, {"x": x}, out, variant, axis, dtype)


def _plan(device: rt.Device, inputs: Any, out: Any, axis: Any, dtype: Any) -> Job:
    (source,) = inputs
    if axis is None or source.ndim == 0:
        shape, along = (source.size,), normalize_axis_index(axis or 0, 1)
    else:
        shape, along = source.shape, normalize_axis_index(axis, source.ndim)

    def compute(work: Work, source: rt.ArrayView, result: rt.ArrayView) -> None:
        if result.size == shape[along]:
            _scan_whole(work, flattened(source), flattened(result))
        else:
            order = [*(n for n in range(source.ndim) if n != along), along]
            _scan_lines(work, source.transpose(order), result.transpose(order))

    return Job([(shape, dtypes.total_dtype(source.dtype, dtype, out))], {"plain": compute})


def _scan_whole(work: Work, x: rt.ArrayView, result: rt.ArrayView) -> None:
    device, accumulator = work.device, dtypes.accumulator_dtype(result.dtype)
    rows = whole.rows_per_warp(x.dtype.itemsize, device.max_shared_bytes)
    tiles = divide_up(x.size, whole.WORKERS * rows * whole.ROW)
    board = work.scratch((tiles, accumulator.itemsize // 4), ox.i64, zeroed=True)
    by_tma = device.has("tma") and x.ndim == 1 and x.spec.unit_axis == 0 and x.spec.aligned
    launch = whole.scan_tiles.configure(min(tiles, device.sm_count))
    work.launch(
        launch,
        x,
        result,
        board,
        accumulator,
        rows,
        divide_up(device.sm_count, ox.warp.size),
        by_tma,
    )


def _scan_lines(work: Work, x: rt.ArrayView, result: rt.ArrayView) -> None:
    # Neighbouring lanes should read neighbouring elements: of one line, or of adjacent lines.
    length = x.shape[-1]
    lanes = ox.warp.size if x.spec.unit_axis in (None, x.ndim - 1) and length >= ox.warp.size else 1
    accumulator = dtypes.accumulator_dtype(result.dtype)
    work.launch(lines.scan_lines.over(x.size // length * lanes), x, result, accumulator, lanes)
