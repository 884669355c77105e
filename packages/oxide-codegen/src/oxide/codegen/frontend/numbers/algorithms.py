"""Arithmetic that is more than one instruction, written in the kernel language."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.kinds import FLOAT
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.values import Scalar


def integer_power(base: Any, exponent: Any) -> Any:
    result = type(base)(1)
    while exponent:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result


def has_real_power(base: float, exponent: float) -> bool:
    is_fraction = (np.floor(exponent) < exponent).item()
    return not ((base < 0) & (base > -math.inf) & is_fraction)


def true_divide(a: int, b: int) -> float:
    """Python rounds the exact quotient, where doubles would round each operand first."""
    if (a >= -(2**53)) & (a <= 2**53) & (b >= -(2**53)) & (b <= 2**53):
        return float(a) / float(b)
    # Each is the sum of two doubles, with which the remainder of a first quotient is exact.
    (a_high, a_low), (b_high, b_low) = _two_doubles(a), _two_doubles(b)
    quotient = a_high / b_high
    remainder = _fma(-quotient, b_low, _fma(-quotient, b_high, a_high) + a_low)
    return quotient + remainder / b_high if a else quotient


def _two_doubles(n: int) -> tuple[float, float]:
    high, low = float(n >> 11) * 2**11, float(n & 2**11 - 1)
    rounded = high + low
    return rounded, high - rounded + low


@primitive
def _fma(cx: Context, *factors_and_term: Any) -> Any:
    operands = [to_ir(cx, number, FLOAT) for number in factors_and_term]
    return Scalar(cx.value("math", operands, ir.F64, function="fma"), weak=True)


def unsigned_divmod(a: int, b: int) -> tuple[int, int]:
    """`divmod` for an `a` that may be 2**63 or more."""
    if b < 0:
        quotient, remainder = divmod(np.uint64(a), np.uint64(-np.int64(b)))
        return -int(quotient) - int(remainder != 0), int(np.int64(remainder)) % b
    quotient, remainder = divmod(np.uint64(a), np.uint64(b))
    return int(quotient), int(np.int64(remainder))


def modular_power(base: int, exponent: int, modulus: int) -> int:
    base, exponent = operator.index(base), operator.index(exponent)
    modulus = operator.index(modulus)
    if modulus == 0:
        raise ValueError("pow() 3rd argument cannot be 0")
    size = abs(modulus)
    result, base = 1 % size, base % size if exponent >= 0 else _inverse(base % size, size)
    exponent = abs(exponent)
    while exponent:
        if exponent & 1:
            result = _modular_product(result, base, size)
        base = _modular_product(base, base, size)
        exponent >>= 1
    return result % modulus


def _modular_product(a: int, b: int, size: int) -> int:
    if size <= 1 << 31:
        return a * b % size
    # Double and add, keeping each sum below `size` so that none overflows.
    total = 0
    while b:
        if b & 1:
            total = total - (size - a) if total >= size - a else total + a
        a = a - (size - a) if a >= size - a else a + a
        b >>= 1
    return total


def _inverse(number: int, size: int) -> int:
    remainders, factors = (size, number), (0, 1)
    while remainders[1]:
        quotient = remainders[0] // remainders[1]
        remainders = remainders[1], remainders[0] - quotient * remainders[1]
        factors = factors[1], factors[0] - quotient * factors[1]
    if remainders[0] != 1:
        raise ValueError("base is not invertible for the given modulus")
    return factors[0] % size


def gcd(a: Any, b: Any) -> Any:
    while b:
        a, b = b, a % b
    return abs(a)


def lcm(a: Any, b: Any) -> Any:
    return abs(a // gcd(a, b) * b) if a else a


def float_divmod(a: Any, b: Any) -> tuple[Any, Any]:
    """The floored quotient and the remainder, exact wherever they can be."""
    remainder = math.fmod(a, b)
    if b == 0:
        return a / b, remainder
    quotient = (a - remainder) / b
    if remainder == 0:
        remainder = math.copysign(0.0, b)
    elif (remainder < 0) != (b < 0):
        remainder += b
        quotient -= 1
    if quotient == 0:
        return math.copysign(0.0, a / b), remainder
    # The quotient is a whole number but for the rounding of the division.
    whole = type(quotient)(np.floor(quotient))
    return whole + 1 if quotient - whole > 0.5 else whole, remainder


def horner(coefficients: Sequence[float], x: Any, multiply_add: Callable[..., Any]) -> Any:
    """The polynomial with these coefficients, from the highest power, in the type of `x`."""
    total = type(x)(coefficients[0])
    for coefficient in unroll(coefficients[1:]):
        total = multiply_add(total, x, coefficient)
    return total
