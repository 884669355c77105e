"""Arrays of random numbers, which depend on the seed and the offset alone.

Element `i` in C order is draw `offset + i` of `ox.random.Philox(seed, stream=0)`, on every device.
So `uniform(n, seed=s, offset=k)` is `uniform(n + k, seed=s)[k:]`. Both numbers fit a `u64`.

Each function gives a new `DeviceArray` on `device`, or fills `out` and gives that. `shape` may then
be left out, and `dtype` defaults to that of `out`.
"""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import DType, is_float, named_dtype, require_out
from oxide.kernels.dispatch.operands import as_scalars, output
from oxide.kernels.sampling.distributions import Bernoulli, Normal, Uniform
from oxide.kernels.sampling.runs import fill

__all__ = ["bernoulli", "normal", "uniform"]

_Shape = int | Sequence[int] | None
_Device = rt.Device | str | None


def uniform(
    shape: _Shape = None,
    *,
    seed: int,
    offset: int = 0,
    dtype: Any = None,
    device: _Device = None,
    out: Any = None,
) -> Any:
    """Floats in [0, 1), f32 by default: the multiples of `2**-p`, for a dtype of `p` bits.

    Raises:
        TypeError: The dtype is not a float or not that of `out`, `seed` or `offset` is not an
            integer, or there is neither `shape` nor `out`.
        ValueError: `seed` or `offset` does not fit a `u64`, or `out` has another shape or device.
    """
    start = _unsigned(seed, "seed"), _unsigned(offset, "offset")
    out, view = _result(shape, dtype, device, out, np.dtype(ox.f32))
    fill(view, Uniform(view.dtype), *start)
    return out


def normal(
    shape: _Shape = None,
    *,
    seed: int,
    offset: int = 0,
    dtype: Any = None,
    device: _Device = None,
    out: Any = None,
) -> Any:
    """Floats of mean 0 and variance 1, all within 6.5 of 0.

    They are f32, converted to any other `dtype`. Raises as `uniform` does.
    """
    start = _unsigned(seed, "seed"), _unsigned(offset, "offset")
    out, view = _result(shape, dtype, device, out, np.dtype(ox.f32))
    fill(view, Normal(), *start)
    return out


def bernoulli(
    shape: _Shape = None,
    p: float = 0.5,
    *,
    seed: int,
    offset: int = 0,
    dtype: Any = None,
    device: _Device = None,
    out: Any = None,
) -> Any:
    """Bools that are true with probability `p`, or ones and zeros of any real `dtype`.

    `p` is rounded to a multiple of `2**-32`. Raises as `uniform` does, and also `TypeError` unless
    `p` is one number and `ValueError` unless that is from 0 to 1.
    """
    start = _unsigned(seed, "seed"), _unsigned(offset, "offset")
    p = as_scalars(p)
    if not isinstance(p, numbers.Real) and not (isinstance(p, np.generic) and is_float(p.dtype)):
        raise TypeError(f"`p` must be a real number, not {type(p).__name__}")
    if not 0 <= float(p) <= 1:
        raise ValueError(f"`p` must be from 0 to 1, not {p}")
    out, view = _result(shape, dtype, device, out, np.dtype(bool))
    fill(view, Bernoulli.of(float(p)), *start)
    return out


def _unsigned(number: Any, name: str) -> int:
    number = as_scalars(number)
    if not isinstance(number, int | np.integer):
        raise TypeError(f"`{name}` must be an integer, not {type(number).__name__}")
    if not 0 <= int(number) < 2**64:
        raise ValueError(f"`{name}` must be from 0 to 2**64 - 1, not {number}")
    return int(number)


def _result(
    shape: Any, dtype: Any, device: _Device, out: Any, default: DType
) -> tuple[Any, rt.ArrayView]:
    """The array to fill, and its view. It must hold floats if the `default` dtype is one."""
    view = None if out is None else output(out)
    if dtype is not None:
        dtype = named_dtype(dtype, "dtype")
    else:
        dtype = default if view is None else view.dtype
    if is_float(default) and not is_float(dtype):
        raise TypeError(f"the dtype must be a float, such as float32, not {dtype}")
    if view is None:
        if shape is None:
            raise TypeError("give a `shape`, or an `out` to fill")
        out = rt.empty(shape, dtype, device)
        return out, rt.view(out)

    if shape is not None:
        shape = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
        if view.shape != shape:
            raise ValueError(f"`out` has shape {view.shape}, but `shape` is {shape}")
    require_out(view.dtype, dtype, "`dtype`")
    if device is not None and view.device != rt.device(device):
        raise ValueError(f"`out` is on {view.device or 'the host'}, but `device` is {device}")
    return out, view
