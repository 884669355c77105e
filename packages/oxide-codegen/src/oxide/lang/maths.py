"""Arithmetic that GPUs have and Python lacks. It all works on the host too."""

import math
from typing import Any

import numpy as np

from oxide.codegen.frontend import primitives
from oxide.codegen.frontend.guards import ml_dtypes_name
from oxide.codegen.frontend.intrinsics import substitute
from oxide.lang.dtypes import Integer, u32
from oxide.lang.hardware import target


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


def byte_perm(low: Integer, high: Integer, selector: Integer) -> u32:
    """Four of the eight bytes of two u32s, as `prmt` picks them.

    Nibble `i` of `selector` gives byte `i`: 0 to 3 are those of `low`, and 4 to 7 those of `high`.
    With 8 added, the byte is filled with the top bit of the one that is picked.
    """
    return _permuted(u32(low), u32(high), u32(selector))


def _permuted(low: u32, high: u32, selector: u32) -> u32:
    result = u32(0)
    for at in range(4):
        nibble = selector >> u32(4 * at)
        byte = (high if nibble & 4 else low) >> (nibble & 3) * u32(8) & u32(0xFF)
        result |= ((byte >> u32(7)) * u32(0xFF) if nibble & 8 else byte) << u32(8 * at)
    return result


def _compiled_byte_perm(low: Integer, high: Integer, selector: Integer) -> Any:
    words = u32(low), u32(high), u32(selector)
    if target.is_gpu:
        return primitives.asm("prmt.b32 $0, $1, $2, $3;", *words, returns=u32, effects=False)
    return _permuted(*words)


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
substitute(byte_perm, _compiled_byte_perm)
