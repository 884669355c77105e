"""Test data, and the error that floating-point arithmetic allows."""

import ml_dtypes
import numpy as np

import oxide.runtime as rt

H100, A100, T4 = (
    rt.DeviceInfo("sm_90a", 132),
    rt.DeviceInfo("sm_80", 108),
    rt.DeviceInfo("sm_75", 40),
)


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def integers(shape, dtype, seed=0):
    """Small enough that sums and products of them are exact in f32, in any order."""
    kind = np.dtype(dtype).kind
    low, high = (0, 2) if kind == "b" else (0, 9) if kind == "u" else (-4, 5)
    return np.random.default_rng(seed).integers(low, high, shape, np.int8).astype(dtype)


def assert_same(result, expected):
    np.testing.assert_array_equal(result, expected, strict=True)


def assert_rounded(result, exact, magnitude, steps):
    """`result` is `exact`, but for the roundings of an accumulator and a last one to its dtype.

    Each term passes through at most `steps` roundings, and their sizes add up to `magnitude`.
    Tensor cores truncate, so a step may cost a whole unit in the last place.
    """
    info = ml_dtypes.finfo(result.dtype)
    drift = steps * min(float(info.eps), float(np.finfo(np.float32).eps)) * magnitude
    allowed = drift + float(info.eps) / 2 * (abs(exact) + drift) + float(info.smallest_subnormal)
    assert result.shape == np.shape(exact)
    np.testing.assert_array_less(abs(result.astype(np.float64) - exact), allowed)


def assert_product(result, a, b):
    a, b = a.astype(np.float64), b.astype(np.float64)
    assert_rounded(result, a @ b, abs(a) @ abs(b), steps=a.shape[-1] + 1)
