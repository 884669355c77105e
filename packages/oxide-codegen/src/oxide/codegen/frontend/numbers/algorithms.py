"""Arithmetic that is more than one instruction, written in the kernel language."""

import math
from typing import Any

import numpy as np


def integer_power(base: Any, exponent: Any) -> Any:
    result = type(base)(1)
    while exponent:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result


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
    fraction = quotient - floor(quotient)
    return floor(quotient) + (1 if fraction > 0.5 else 0), remainder


def floor(x: Any) -> Any:
    """`x` rounded down, and still of its own type."""
    return type(x)(np.floor(x))
