"""What the host finds out about a user's epilogue function."""

from collections.abc import Callable
from typing import Any

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.gemm.epilogues import EpilogueOp


def as_op(epilogue: Callable[..., Any] | None) -> EpilogueOp:
    """The `epilogue` of a call, in the form that kernels take."""
    if epilogue is None:
        return None
    if not callable(epilogue):
        raise TypeError(f"`epilogue` must be a function, not {type(epilogue).__name__}")
    return lambda value, row, col, batch: epilogue(value, row, col)


def residuals_of(op: EpilogueOp, c: rt.ArrayView) -> tuple[object, ...]:
    """The row-major M x N arrays that `op` captures, which it probably reads at `[row, col]`.

    They are only prefetched, so a wrong guess costs only time.
    """
    try:
        _, captured = ox.fingerprint((op,))
    except TypeError:  # The launch says what is wrong.
        return ()
    return tuple(
        array
        for array, view in zip(captured, map(rt.view, captured), strict=True)
        if view.shape == c.shape[-2:] and view.strides[-1] == view.dtype.itemsize
    )
