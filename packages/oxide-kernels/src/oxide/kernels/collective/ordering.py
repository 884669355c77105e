"""NumPy's order of real numbers, by comparison and as radix keys.

Every NaN is greater than any number and ties with other NaNs, and -0.0 ties with 0.0.
"""

import numpy as np

import oxide.lang as ox
from oxide.kernels.collective.tiles import Number

_UNSIGNED = {1: ox.u8, 2: ox.u16, 4: ox.u32, 8: ox.u64}


def is_float(number: Number) -> bool:
    return np.dtype(type(number)).name.startswith(("float", "bfloat"))


def precedes(a: Number, b: Number) -> bool:
    """Whether `a` comes strictly before `b`, which has the same type."""
    return bool((not a >= b) & (a == a)) if is_float(a) else bool(a < b)


def raw_bits(number: Number) -> Number:
    """The number's bits in a u32, or in a u64 if it has 8 bytes."""
    word = ox.u64 if number.itemsize == 8 else ox.u32
    return word(number if type(number) is np.bool_ else number.view(_UNSIGNED[number.itemsize]))


def radix_key(number: Number, descending: bool = False) -> Number:
    """`raw_bits`, changed to order as the numbers do. Only its low `number.itemsize` bytes vary."""
    bits, top = raw_bits(number), 8 * number.itemsize - 1
    sign, ones = type(bits)(1 << top), type(bits)((2 << top) - 1)
    if is_float(number):
        # Negating the magnitude, where the usual key inverts it, makes the zeros meet.
        if descending:
            return (bits if bits & sign else sign - bits) if number == number else type(bits)(0)
        return (ones - bits + 1 if bits & sign else bits | sign) if number == number else ones
    if np.dtype(type(number)).kind == "i":
        bits ^= sign
    return bits ^ ones if descending else bits
