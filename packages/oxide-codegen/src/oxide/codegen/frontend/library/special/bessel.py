"""Bessel functions of order 0 and 1: a polynomial in `x * x` near 0, and in `1 / x` beyond."""

import math

import numpy as np

from oxide.codegen.frontend.library.special import fits
from oxide.codegen.frontend.library.special.polynomials import Fit, Real

_J, _Y = (fits.J0_NEAR, fits.J1_NEAR), (fits.Y0_NEAR, fits.Y1_NEAR)
_P, _Q = (fits.P0, fits.P1), (fits.Q0, fits.Q1)
_I_NEAR, _I_FAR = (fits.I0_NEAR, fits.I1_NEAR), (fits.I0_FAR, fits.I1_FAR)


def _near(order: int, fit: Fit, x: Real) -> Real:
    even = fit.at(x * x)
    return even * x if order else even


def _hankel(order: int, x: Real) -> tuple[Real, Real]:
    """J and Y by Hankel's expansion. The phase is shifted after `sin` and `cos` have reduced `x`
    exactly, since `x - pi / 4` would round."""
    sine, cosine = np.sin(x), np.cos(x)
    real, imag = (sine - cosine, -sine - cosine) if order else (sine + cosine, sine - cosine)
    p, q, root = _P[order].at(1 / x), _Q[order].at(1 / x), np.sqrt(x)
    return (p * real - q * imag) / root, (p * imag + q * real) / root


def first_kind(order: int, x: Real) -> Real:
    if abs(x) < fits.NEAR_J:
        return _near(order, _J[order], x)
    wave = _hankel(order, abs(x))[0]
    return -wave if order and x < 0 else wave


def second_kind(order: int, x: Real) -> Real:
    if not x < fits.NEAR_J:
        return _hankel(order, x)[1]
    total = _near(order, _Y[order], x) + np.log(x) * _near(order, _J[order], x) * (2 / math.pi)
    return type(x)(-math.inf if x == 0 else total - 2 / math.pi / x if order else total)


def modified(order: int, is_scaled: bool, x: Real) -> Real:
    """I, or with `is_scaled` its product with `exp(-abs(x))`."""
    size = abs(x)
    if size < fits.NEAR_I:
        value = _near(order, _I_NEAR[order], size)
        if is_scaled:
            value *= np.exp(-size)
    else:
        value = _I_FAR[order].at(1 / size) / np.sqrt(size)
        if not is_scaled:
            half = np.exp(size / 2)  # `exp(x)` overflows before the result does.
            value = value * half * half
    return -value if order and x < 0 else value
