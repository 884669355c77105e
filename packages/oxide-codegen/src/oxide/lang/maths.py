"""Arithmetic that GPUs have and Python lacks. It all works on the host too."""

import math
from typing import Any

import numpy as np

from oxide.codegen.frontend import primitives
from oxide.codegen.frontend.guards import ml_dtypes_name
from oxide.codegen.frontend.intrinsics import substitute


def rsqrt(x: Any) -> Any:
    """`1 / sqrt(x)`, in the type of `x`, to within two units in the last place."""
    with np.errstate(all="ignore"):
        return _like(_kept_narrow(x * 1.0, x), 1 / np.sqrt(np.float64(x)))


def fma(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once."""
    from fractions import Fraction  # Slow to import, and only the host needs it.

    with np.errstate(all="ignore"):
        plain = _kept_narrow(a * b * 1.0 + c, a, b, c)
        numbers = [float(_like(plain, number)) for number in (a, b, c)]
        if not all(map(math.isfinite, numbers[:2])):
            return plain
        if not math.isfinite(numbers[2]):
            return _like(plain, c)
        exact = Fraction(numbers[0]) * Fraction(numbers[1]) + Fraction(numbers[2])
        return _like(plain, _rounded(exact, _bits(plain))) if exact else plain


def popcount(x: Any) -> int:
    """The number of set bits in the two's complement of an integer. An `int` has 64 bits."""
    return (int(x) % (1 << _bits(x))).bit_count()


def clz(x: Any) -> int:
    """The number of zeros above the highest set bit of an integer."""
    return _bits(x) - (int(x) % (1 << _bits(x))).bit_length()


def mulhi(a: Any, b: Any) -> Any:
    """The upper half of the full product of two integers."""
    model = a & b
    return _like(model, int(a) * int(b) >> _bits(model))


def _kept_narrow(result: Any, *operands: Any) -> Any:
    """Undo ml_dtypes 0.6's promotion of a narrow float and a Python float, which kernels lack."""
    types = {type(number) for number in operands if isinstance(number, np.generic)}
    return types.pop()(result) if len(types) == 1 and ml_dtypes_name(*types) else result


def _bits(x: Any) -> int:
    return 8 * x.itemsize if isinstance(x, np.generic) else 64


def _like(model: Any, value: Any) -> Any:
    return type(model)(value)


def _rounded(exact: Any, bits: int) -> Any:
    """To nearest for a double; else to odd, so that a second rounding is the right one.

    That starts from f32 for a narrow float, since some ml_dtypes versions go through it.
    """
    try:
        nearest: Any = np.float64(float(exact)) if bits >= 32 else np.float32(float(exact))
    except OverflowError:
        return math.inf if exact > 0 else -math.inf
    if bits == 64 or float(nearest) == exact or nearest.view(f"u{nearest.itemsize}") % 2:
        return nearest
    return np.nextafter(nearest, math.inf if exact > float(nearest) else -math.inf)


substitute(rsqrt, lambda x: primitives.maths_function("rsqrt", x))
substitute(fma, lambda a, b, c: primitives.maths_function("fma", a, b, c))
substitute(popcount, lambda x: primitives.count_bits("popcount", x))
substitute(clz, lambda x: primitives.count_bits("clz", x))
substitute(mulhi, primitives.multiply_high)
