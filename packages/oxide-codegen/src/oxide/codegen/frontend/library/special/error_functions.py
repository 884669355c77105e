"""The relatives of erf: its inverses, its scaled complement, and the normal distribution."""

import math

import numpy as np

from oxide.codegen.frontend.library.maths import library_function
from oxide.codegen.frontend.library.special import fits
from oxide.codegen.frontend.library.special.polynomials import MultiplyAdd, Real, multiply_add

_ROOT_HALF = math.sqrt(0.5)
_ROOT_HALF_ERRORS = {np.float32: 1.210161710447897e-08, np.float64: -4.833646656726457e-17}
"""What rounding takes from the square root of a half."""
_BEYOND = 40
"""Beyond this, `exp(x * x)` is infinite and `ndtr(-x)` is 0. Clamping keeps out `inf - inf`."""


def erfinv_ratio(w: Real, step: MultiplyAdd[Real] = multiply_add) -> Real:
    """`erfinv(v) / v`, which is a smooth function of `w = -log(1 - v * v)` (Giles, 2011).

    Every sum is made by `step`, so that the result has the same bits everywhere if that is `fma`.
    """
    if w < fits.CENTRAL:
        return fits.ERFINV_CENTRAL.at(w, step)
    root = np.sqrt(w)
    u = 1 / np.sqrt(root)
    ratio = fits.ERFINV_TAIL.at(u, step) if w < fits.TAIL else fits.ERFINV_FAR_TAIL.at(u, step)
    return type(w)(ratio * root)


def _inverse(v: Real, tail: Real) -> Real:
    """`erfinv(v)`, for `v >= 0`. `tail` is `1 - v`: the smaller of the two must be exact."""
    size = v * erfinv_ratio(-np.log(tail * (1 + v)))
    return type(v)(math.inf if tail == 0 else size)


def erfinv(x: Real) -> Real:
    size = _inverse(abs(x), 1 - abs(x))
    return -size if x < 0 else size


def erfcinv(y: Real) -> Real:
    size = _inverse(abs(1 - y), min(y, 2 - y))
    return size if y < 1 else -size


def ndtri(p: Real) -> Real:
    return erfcinv(2 * p) * -math.sqrt(2)


def erfcx(x: Real) -> Real:
    reciprocal = 1 / (abs(x) + 3)
    scaled = fits.ERFCX.at(1 - 6 * reciprocal) * reciprocal
    if not x < 0:
        return scaled
    # `exp` would magnify the square's rounding error by the square.
    x = max(x, type(x)(-_BEYOND))
    square = x * x
    return type(x)(np.exp(square) * (2 + 2 * library_function("fma", x, x, -square)) - scaled)


def ndtr(x: Real) -> Real:
    x = max(x, type(x)(-_BEYOND))
    t = x * -_ROOT_HALF
    # In the tail, erfc magnifies the rounding error of `t` by `2 * t * t`.
    error = library_function("fma", x, -_ROOT_HALF, -t) - x * _ROOT_HALF_ERRORS[type(x)]
    return type(x)(math.erfc(t) * (0.5 - t * error if t > 1 else type(x)(0.5)))


def log_ndtr(x: Real) -> Real:
    if x < 0:
        return type(x)(np.log(erfcx(x * -_ROOT_HALF) / 2) - x / 2 * x)
    return type(x)(np.log1p(-ndtr(-x)))
