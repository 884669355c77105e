"""What every library call does with its arrays before and after its kernels run."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import oxide.runtime as rt
from oxide.kernels.copying import copy
from oxide.kernels.dtypes import REAL, require_real

Shape = tuple[int, ...]


def operand(x: Any, name: str) -> rt.ArrayView:
    """Describe an input, which may also be a number or nested lists of them."""
    view = rt.view(np.asarray(x) if isinstance(x, _PLAIN) else x)
    if view.dtype not in REAL:
        require_real(view.dtype, name)
    if view.requires_grad:
        raise RuntimeError(
            f"`{name}` requires grad, and Oxide records none: detach it, or use `torch.no_grad()`"
        )
    return view


_PLAIN = (list, tuple, int, float, np.generic)


def output(out: Any) -> rt.ArrayView:
    """Describe an `out` argument."""
    view = operand(out, "out")
    if view.owner is not out and isinstance(out, _PLAIN):
        raise TypeError(f"`out` must be an array, not {type(out).__name__}")
    if view.readonly:
        raise ValueError("`out` is read-only")
    if view.overlaps_itself:
        raise ValueError("`out` has elements that share memory")
    return view


def device_of(*arrays: rt.ArrayView | None) -> rt.Device:
    """The device that a launch on these arrays will use."""
    for array in arrays:
        if array is not None and array.device is not None:
            return array.device
    return rt.current_device()


def produce(
    compute: Callable[..., None],
    inputs: Sequence[rt.ArrayView],
    shape: Shape,
    dtype: np.dtype[Any],
    out: rt.ArrayView | None,
) -> Any:
    """Have `compute(*inputs, result)` fill `out`, or a new array like the first input."""
    if out is None:
        result = rt.empty_like(inputs[0], shape, dtype)
        compute(*inputs, rt.view(result))
        return result[()] if not shape and isinstance(result, np.ndarray) else result
    if out.shape != shape:
        raise ValueError(f"`out` has shape {out.shape}, but the result has shape {shape}")
    if out.dtype == dtype and not any(map(out.overlaps, inputs)):
        compute(*inputs, out)
    else:
        staged = scratch(out, shape, dtype)
        compute(*inputs, staged)
        copy(staged, out)
    return out.owner


def scratch(like: rt.ArrayView, shape: Shape, dtype: Any) -> rt.ArrayView:
    """Uninitialised memory that is ordered with the launches on `like`."""
    return rt.view(rt.empty_like(like, shape, dtype))


def flattened(x: rt.ArrayView) -> rt.ArrayView:
    """`x` with one axis, if that takes no copy; else as it is."""
    if x.ndim == 1:
        return x
    try:
        return x.reshape(x.size)
    except ValueError:
        return x
