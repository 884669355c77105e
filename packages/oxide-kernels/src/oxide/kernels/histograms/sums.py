"""What a bin accumulates. It is always integers, so no order of the atomics can change a bit.

A bin has some 64-bit *cells*. A weight becomes `terms`, which are added to adjacent ones.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import oxide.lang as ox
from oxide.kernels.collective.monoid import Element, Monoid, Partial
from oxide.kernels.collective.ordering import is_float
from oxide.kernels.collective.tiles import Number

DIGIT_BITS = 27
"""The narrowest digit of which an f64 at any shift takes only three, and an f32 two."""
MAX_WEIGHTS = 2 ** (63 - DIGIT_BITS)
"""So many digits cannot overflow a cell."""
_DIGIT_MASK = 2**DIGIT_BITS - 1
_CARRY_DIGITS = 2
"""What a full cell carries into."""


class IntegerSums(NamedTuple):
    """Sums of integers, which wrap."""

    def adder(self) -> "IntegerSums":
        return self

    @property
    def cells(self) -> int:
        return 1

    def terms(self, weight: Number) -> tuple[ox.u32, list[Number]]:
        return ox.u32(0), [ox.i64(weight)]

    def total(self, cells: ox.Array) -> Number:
        return cells[0]


class Format(NamedTuple):
    """The layout of f32 or f64, whichever holds a weight as f64 does."""

    real: type
    word: type
    fraction_bits: int
    special: int
    """The biased exponent of infinities and NaNs."""

    @staticmethod
    def of(weight: Number) -> "Format":
        if weight.itemsize <= (4 if is_float(weight) else 2):
            return Format(ox.f32, ox.u32, 23, 255)
        return Format(ox.f64, ox.u64, 52, 2047)

    @property
    def digits(self) -> int:
        """The most that one weight touches."""
        return 2 if self.real is ox.f32 else 3

    def split(self, weight: Number) -> tuple[bool, ox.u32, Number]:
        """The sign, the biased exponent and the significand. A subnormal's exponent is 1."""
        bits = self.real(weight).view(self.word)
        exponent = ox.u32(bits >> self.fraction_bits) & self.special
        fraction = bits & ((1 << self.fraction_bits) - 1)
        significand = fraction | 1 << self.fraction_bits if exponent else fraction
        return bool(bits >> (8 * bits.itemsize - 1)), max(exponent, ox.u32(1)), significand


@dataclass(frozen=True)
class Exponents(Monoid):
    """The span of the finite nonzero weights' exponents, and whether any weight is not finite."""

    is_commutative = True

    @property
    def identity(self) -> Partial:
        return ox.u32(2**31), ox.u32(1), ox.u32(0)

    def lift(self, element: Element) -> Partial:
        form = Format.of(element[0])
        _, exponent, significand = form.split(element[0])
        is_special = exponent == form.special
        least, greatest, _ = self.identity
        return (
            exponent if significand else least,
            greatest if is_special else exponent,
            ox.u32(is_special),
        )

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        return min(earlier[0], later[0]), max(earlier[1], later[1]), earlier[2] | later[2]


class ExactSums(NamedTuple):
    """Exact sums of floats, rounded once to f64: a Kulisch accumulator, in carry-save form.

    A bin has a cell for each digit that the weights' exponents span. Two more count the positive
    and the negative infinities, if there can be any, and a NaN counts as one of each.
    """

    zero: Number
    """Of the weights' type."""
    exponents: ox.Array | None
    """What `Exponents` has found. Without it, the cells span the whole type."""

    def adder(self) -> "_ExactAdder":
        form = Format.of(self.zero)
        if self.exponents is None:
            return _ExactAdder(form, 1, form.special - 1, True)
        least, greatest, has_specials = (int(self.exponents[k] & 0xFFF) for k in range(3))
        return _ExactAdder(
            form, max(min(least or greatest, greatest), 1), greatest, has_specials > 0
        )


class _ExactAdder:
    def __init__(self, form: Format, least: int, greatest: int, has_specials: bool) -> None:
        self.form, self.least = form, least
        self.digits = max(greatest - least, 0) // DIGIT_BITS + form.digits
        self.cells = self.digits + 2 * int(has_specials)

    def terms(self, weight: Number) -> tuple[ox.u32, list[Number]]:
        """The first cell, and a term for it and for each of the next. One beyond the bin is 0."""
        form, least = self.form, ox.u32(self.least)
        is_negative, exponent, significand = form.split(weight)
        cell, shift = divmod(max(exponent, least) - least, ox.u32(DIGIT_BITS))
        rest = significand >> form.word((DIGIT_BITS - shift) & 31)
        parts = [ox.u32(significand) << (shift & 31), ox.u32(rest)]
        if form.digits == 3:
            parts.append(ox.u32(rest >> DIGIT_BITS))
        sign = ox.i32(-1 if is_negative else 1)
        terms = [ox.i32(part & _DIGIT_MASK) * sign for part in parts]
        if exponent == form.special:
            is_nan = significand != 1 << form.fraction_bits
            counts = ox.i32(is_nan or not is_negative), ox.i32(is_nan or is_negative), ox.i32(0)
            cell = ox.u32(self.digits)
            for k in ox.unroll(range(form.digits)):
                terms[k] = counts[k]
        return cell, terms

    def total(self, cells: ox.Array) -> ox.f64:
        if self.cells > self.digits and (cells[self.digits] or cells[self.digits + 1]):
            rises, falls = cells[self.digits] != 0, cells[self.digits + 1] != 0
            return ox.f64(math.nan if rises and falls else math.inf if rises else -math.inf)
        carry = ox.i64(0)
        for k in range(self.digits):
            carry = (carry + cells[k]) >> DIGIT_BITS
        sign = ox.i64(-1 if carry < 0 else 1)

        # Of the magnitude: the leading digit, the two under it, and whether any lower is not 0.
        carry, leading, place = ox.i64(0), ox.u64(0), 0
        under, recent, is_inexact, has_lower = ox.u64(0), ox.u64(0), False, False
        for k in range(self.digits + _CARRY_DIGITS):
            carry += cells[k] * sign if k < self.digits else ox.i64(0)
            digit, carry = ox.u64(carry & _DIGIT_MASK), carry >> DIGIT_BITS
            if digit:
                leading, place, under, is_inexact = digit, k, recent, has_lower
            has_lower = has_lower or bool(recent & _DIGIT_MASK)
            recent = recent >> DIGIT_BITS | digit << DIGIT_BITS

        # At least 55 bits and a sticky one, so that the conversion rounds as the whole would.
        length = int(leading).bit_length()
        dropped = ox.u64(length)
        is_inexact = is_inexact or bool(under & ((ox.u64(1) << dropped) - 1) >> 8)
        bits = (
            leading << (2 * DIGIT_BITS + 8 - dropped) | under << 8 >> dropped | ox.u64(is_inexact)
        )
        unit = self.least - self.form.special // 2 - self.form.fraction_bits
        exponent = unit + (place - 2) * DIGIT_BITS + length - 8
        return ox.f64(sign) * ox.f64(np.ldexp(ox.f64(bits), exponent))


Sums = IntegerSums | ExactSums
Adder = IntegerSums | _ExactAdder
