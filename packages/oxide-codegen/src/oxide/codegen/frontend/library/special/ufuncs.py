"""Calls of SciPy's ufuncs, and those of their functions that take only a few lines."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.flow.unions import split_types, split_unions
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.kinds import BOOL, STANDARD_KINDS, Kind, number_kind
from oxide.codegen.frontend.library import maths
from oxide.codegen.frontend.library.special import bessel, error_functions, fits
from oxide.codegen.frontend.library.special.polynomials import Real
from oxide.codegen.frontend.library.ufuncs import call_ufunc
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.numbers.conversion import convert
from oxide.codegen.frontend.numbers.promotion import note_promotion

_DIGAMMA_ROOT = 1.4616321325302124, 1.2438149938918909e-08
"""As a sum, whose first term is an f32."""


def _gammaln(x: Real) -> Real:
    return x if x == -math.inf else type(x)(math.lgamma(x))


def _gammasgn(x: Real) -> Real:
    if x != x or (x < 0 and x == np.floor(x)):
        return type(x)(math.nan)
    return type(x)(-1 if np.signbit(x) and (x == 0 or np.floor(x) % 2) else 1)


def _digamma(x: Real) -> Real:
    total = type(x)(0)
    if x < 0:
        turns = x - np.rint(x)
        total, x = type(x)(-math.pi / np.tan(turns * math.pi) if turns else math.nan), 1 - x
    if not x < fits.NEAR_DIGAMMA:
        return type(x)(total + (np.log(x) - fits.DIGAMMA_FAR.at(1 / x) / x))
    if x < 1:
        total, x = total - 1 / x, x + 1
    for _ in unroll(range(fits.NEAR_DIGAMMA - 2)):
        if x > 2:
            total, x = total + 1 / (x - 1), x - 1
    return total + fits.DIGAMMA_NEAR.at(x) * (x - _DIGAMMA_ROOT[0] - _DIGAMMA_ROOT[1]) / x


def _expit(x: Real) -> Real:
    small = np.exp(-abs(x))
    return type(x)((small if x < 0 else type(x)(1)) / (1 + small))


def _log_expit(x: Real) -> Real:
    return type(x)((x if x < 0 else type(x)(-0.0)) - np.log1p(np.exp(-abs(x))))


def _logit(p: Real) -> Real:
    # From a quarter on, `2 * p - 1` is exact, and the quotient would lose the bits near a half.
    return type(p)(2 * np.arctanh(2 * p - 1) if p > 0.25 else np.log(p / (1 - p)))


def _exprel(x: Real) -> Real:
    if x > 64:
        half = np.exp(x / 2)  # `exp(x)` overflows before the result does.
        return x if x == math.inf else type(x)(half / x * half)
    return type(x)(np.expm1(x) / x if x else 1)


def _times(logarithm: Callable[[Real], Real], x: Real, y: Real) -> Real:
    return type(x)(0) if x == 0 and y == y else x * logarithm(y)


def _entr(x: Real) -> Real:
    return type(x)(-math.inf if x < 0 else 0 if x == 0 else -x * np.log(x))


def _rel_entr(x: Real, y: Real) -> Real:
    if x != x or y != y:
        return x + y
    if x <= 0 or y <= 0:
        return type(x)(0 if x == 0 and y >= 0 else math.inf)
    ratio = x / y
    if 0.5 < ratio < 2:
        return type(x)(x * np.log1p((x - y) / y))
    is_normal = np.finfo(type(x)).smallest_normal < ratio < math.inf
    return type(x)(x * (np.log(ratio) if is_normal else np.log(x) - np.log(y)))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(math, name)
        for name in ("erf", "erfc", "gamma", "log1p", "expm1", "exp2", "cbrt")
    },
    **{
        name: getattr(error_functions, name)
        for name in ("erfinv", "erfcinv", "erfcx", "ndtr", "log_ndtr", "ndtri")
    },
    **{f"j{order}": partial(bessel.first_kind, order) for order in (0, 1)},
    **{f"y{order}": partial(bessel.second_kind, order) for order in (0, 1)},
    **{f"i{order}": partial(bessel.modified, order, False) for order in (0, 1)},
    **{f"i{order}e": partial(bessel.modified, order, True) for order in (0, 1)},
    **{"gammaln": _gammaln, "gammasgn": _gammasgn, "psi": _digamma},
    **{"expit": _expit, "log_expit": _log_expit, "logit": _logit, "exprel": _exprel},
    **{"xlogy": partial(_times, np.log), "xlog1py": partial(_times, np.log1p)},
    **{"entr": _entr, "rel_entr": _rel_entr},
}
"""By the ufunc's `__name__`. That of `digamma` is `psi`."""


def call_scipy(cx: Context, ufunc: np.ufunc, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Inline the function that stands for a ufunc of `scipy.special`."""
    if ufunc.__name__ not in FUNCTIONS:
        raise cx.error(
            f"in a kernel, `scipy.special.{ufunc.__name__}` works only on constants",
            f"write it as a plain function; a kernel has {', '.join(sorted(FUNCTIONS))}",
        )
    return call_ufunc(ufunc, partial(_on_numbers, ufunc), None, cx, *args, **kwargs)


@primitive
def _on_numbers(cx: Context, ufunc: np.ufunc, *numbers: Any) -> Any:
    return split_unions(cx, numbers, partial(split_types, cx, partial(_inline, cx, ufunc)))


def _inline(cx: Context, ufunc: np.ufunc, *numbers: Any) -> Any:
    if len(numbers) != ufunc.nin:
        raise cx.python_error(TypeError, f"`{ufunc.__name__}` takes {ufunc.nin} inputs")
    maths.common_kind(cx, ufunc.__name__, numbers)
    # No rule gives SciPy's dtypes: they follow from the order of each ufunc's loops.
    dtypes = [_as_operand(number_kind(number)) for number in numbers]
    kind = STANDARD_KINDS[ufunc.resolve_dtypes((*dtypes, None))[-1].type]
    note_promotion(cx, kind, numbers)
    return cx.call(FUNCTIONS[ufunc.__name__], *[convert(cx, number, kind) for number in numbers])


def _as_operand(kind: Kind) -> Any:
    return kind.python_type if kind.weak and kind != BOOL else np.dtype(kind.python_type)
