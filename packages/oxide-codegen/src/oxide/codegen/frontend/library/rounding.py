"""`round`: Python's exact decimal rounding for a `float`, and NumPy's own for its types."""

import math
import operator
from typing import Any

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data.attributes import special_method
from oxide.codegen.frontend.flow.unions import each_type
from oxide.codegen.frontend.library.maths import library_function, substitute_numeric, to_int
from oxide.codegen.frontend.natives import handles
from oxide.codegen.frontend.numbers.kinds import kind_of
from oxide.codegen.frontend.values import is_constant

_MOST_DIGITS = 323
"""No double has a digit further from the point than this."""


@handles(round)
def _round(cx: Context, number: Any, ndigits: Any = None) -> Any:
    if ndigits is None:
        return to_int("rint", "__round__", cx, number)
    if method := special_method(cx, number, "__round__"):
        return cx.call(method, number, ndigits)
    return each_type(cx, lambda plain: _round_number(cx, plain, ndigits), number)


def _round_number(cx: Context, number: Any, ndigits: Any) -> Any:
    kind = kind_of(number)
    if kind is not None and kind.weak and is_constant((number, ndigits)):
        return cx.call_on_host(round, number, ndigits)
    return cx.call(_to_digits, number, ndigits)


def _to_digits(number: Any, digits: int) -> Any:
    digits = operator.index(digits)
    if isinstance(number, (int, np.integer)):
        return type(+number)(_round_integer(int(number), -digits)) if digits < 0 else +number
    return _round_float(number, digits) if type(number) is float else _as_numpy_does(number, digits)


def _round_integer(number: int, zeros: int) -> int:
    if zeros > 18:
        if zeros == 19 and not -5 * 10**18 <= number <= 5 * 10**18:
            raise OverflowError("the rounded number does not fit the 64 bits of an int")
        return 0
    unit: int = 10**zeros
    whole, rest = divmod(number, unit)
    return (whole + (2 * rest > unit or (2 * rest == unit and whole % 2 == 1))) * unit


def _as_numpy_does(number: Any, digits: int) -> Any:
    scale = 1.0
    for _ in range(min(abs(digits), _MOST_DIGITS)):
        scale *= 10
    return np.rint(number * scale) / scale if digits >= 0 else np.rint(number / scale) * scale


def _fma(a: float, b: float, c: float) -> Any:
    return library_function("fma", a, b, c)


def _round_float(x: float, digits: int) -> float:
    """Works with twice a double's precision, where rounding errors decide ties."""
    if digits > _MOST_DIGITS or not math.isfinite(x):
        return x
    # 10 ** n is (high + low) * 2 ** n.
    count, high, low = min(abs(digits), _MOST_DIGITS), 1.0, 0.0
    for _ in range(count):
        product = _fma(high, 5.0, 0.0)
        high, low = product, _fma(low, 5.0, _fma(high, 5.0, -product))
    shifted = math.ldexp(x, count if digits >= 0 else -count)
    scaled, error = _product(shifted, high, low) if digits >= 0 else _quotient(shifted, high, low)
    if not abs(scaled) < 2.0**53:
        return x
    whole = library_function("rint", scaled)
    if abs(scaled - whole) == 0.5 and error != 0:
        whole = math.copysign(scaled + math.copysign(0.5, error), x)
    if whole == 0:
        return math.copysign(0.0, x)
    back = _quotient(whole, high, low) if digits >= 0 else _product(whole, high, low)
    return math.ldexp(back[0], -count if digits >= 0 else count)


def _product(x: float, high: float, low: float) -> tuple[float, float]:
    """`x * (high + low)` rounded, and what the rounding lost."""
    rounded = _fma(x, high, _fma(x, low, 0.0))
    return rounded, _fma(x, low, _fma(x, high, -rounded))


def _quotient(x: float, high: float, low: float) -> tuple[float, float]:
    """`x / (high + low)` rounded, and a number with the sign of what the rounding lost."""
    rounded = x / high
    if low != 0:
        rounded += _fma(-rounded, low, _fma(-rounded, high, x)) / high
    return rounded, _fma(-rounded, low, _fma(-rounded, high, x))


def _numpy_round(a: Any, decimals: int = 0) -> Any:
    return _to_digits(np.positive(a), decimals)


substitute_numeric(np.round, _numpy_round)
substitute_numeric(np.around, _numpy_round)
