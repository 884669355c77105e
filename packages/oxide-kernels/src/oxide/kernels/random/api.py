"""`uniform`, `normal` and `bernoulli`: their arguments, and the rules for shapes and dtypes."""

import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import DType, is_float, named_dtype, require_out
from oxide.kernels.dispatch.frame import call, new_output
from oxide.kernels.dispatch.indexing import Shape
from oxide.kernels.dispatch.operands import as_scalars, output
from oxide.kernels.dispatch.plan import Candidates
from oxide.kernels.random import heuristics
from oxide.kernels.random.kernels import Bernoulli, Distribution, Normal, Uniform

_F32, _BOOL = np.dtype(ox.f32), np.dtype(bool)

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
    return _sample(Uniform, _F32, shape, seed, offset, dtype, device, out)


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
    return _sample(Normal(), _F32, shape, seed, offset, dtype, device, out)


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
    p = as_scalars(p)
    if not isinstance(p, numbers.Real) and not (isinstance(p, np.generic) and is_float(p.dtype)):
        raise TypeError(f"`p` must be a real number, not {type(p).__name__}")
    if not 0 <= float(p) <= 1:
        raise ValueError(f"`p` must be from 0 to 1, not {p}")
    return _sample(Bernoulli.of(float(p)), _BOOL, shape, seed, offset, dtype, device, out)


def _sample(
    distribution: Distribution | Callable[[DType], Distribution],
    default: DType,
    shape: Any,
    seed: int,
    offset: int,
    dtype: Any,
    device: _Device,
    out: Any,
) -> Any:
    """The result must hold floats if the `default` dtype is one."""
    seed, offset = _unsigned(seed, "seed"), _unsigned(offset, "offset")
    if shape is not None:
        shape = tuple(map(rt.symbolic.index, shape if np.iterable(shape) else [shape]))
    dtype = None if dtype is None else named_dtype(dtype, "dtype")
    if out is None:
        if shape is None:
            raise TypeError("give a `shape`, or an `out` to fill")
        out = new_output(shape, _result_dtype(default, dtype, None), device)
    elif device is not None and (place := output(out).device) != rt.device(device):
        raise ValueError(f"`out` is on {place or 'the host'}, but `device` is {device}")
    numbers = heuristics.numbers_for(seed, offset)
    return call(_plan, {}, out, None, distribution, default, shape, dtype, numbers=numbers)


def _plan(
    device: rt.DeviceInfo,
    inputs: Sequence[rt.ArrayView],
    out: DType,
    distribution: Distribution | Callable[[DType], Distribution],
    default: DType,
    shape: Shape | None,
    asked: DType | None,
) -> Candidates:
    dtype = _result_dtype(default, asked, out)
    fill = partial(heuristics.fill, distribution(dtype) if callable(distribution) else distribution)
    return Candidates([(shape or (), dtype)], {"philox": fill}, is_elementwise=shape is None)


def _result_dtype(default: DType, asked: DType | None, out: DType | None) -> DType:
    dtype = asked if asked is not None else default if out is None else out
    if is_float(default) and not is_float(dtype):
        raise TypeError(f"the dtype must be a float, such as float32, not {dtype}")
    require_out(out, dtype, "`dtype`")
    return dtype


def _unsigned(number: Any, name: str) -> int:
    number = as_scalars(number)
    if not isinstance(number, int | np.integer):
        raise TypeError(f"`{name}` must be an integer, not {type(number).__name__}")
    if not 0 <= (value := rt.symbolic.index(number)) < 2**64:
        raise ValueError(f"`{name}` must be from 0 to 2**64 - 1, not {number}")
    return value
