"""Packed `f16x2` and `bf16x2`: two numbers in one 32-bit register, the first in its low half.

Each operation is one instruction where the chip has it. Elsewhere, and on the host, it is done
element by element, to the same bits.
"""

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend import primitives
from oxide.codegen.frontend.intrinsics import substitute
from oxide.codegen.frontend.primitives import asm, constant
from oxide.lang import dtypes, maths, memory
from oxide.lang.dtypes import Integer, f16, f32, u16, u32
from oxide.lang.hardware import target

_SIGNS = u32(0x8000_8000)
# The canonical NaN, which every packed instruction gives for any NaN result.
_NAN = u16(0x7FFF)
_HIGH_HALF = u32(0xFFFF_0000)
_BF16_ONES = u32(0x3F80_3F80)


def _is_native(feature: str | None, *operands: Any) -> bool:
    """Whether to use an instruction. On the host there is none."""
    return False


def _has_only_bf16_fma() -> bool:
    """Whether `fma` is the only arithmetic that the chip has for bf16, as before Hopper."""
    return False


substitute(
    _is_native,
    lambda feature, *operands: (
        target.is_gpu and (feature is None or target.has(feature)) and not constant(operands)
    ),
)
substitute(_has_only_bf16_fma, lambda: target.has("bf16") and not target.has("cluster"))


def _instruction(head: str, cls: Any, *operands: Any, tail: str = "") -> Any:
    names = ", ".join([f"${at}" for at in range(len(operands) + 1)])
    text = f"{head}.{'f16x2' if cls is f16 else 'bf16x2'}{tail} {names};"
    return asm(text, *operands, returns=u32, effects=False)


def _half(cls: Any, word: u32, which: int) -> Any:
    return u16(word >> 16 * which).view(cls)


def _widened(cls: Any, word: u32) -> tuple[f32, f32]:
    if cls is f16:
        return f32(_half(cls, word, 0)), f32(_half(cls, word, 1))
    # A bf16 is the top of an f32, so the high one is in place already.
    return f32(_half(cls, word, 0)), (word & _HIGH_HALF).view(f32)


def _packed(cls: Any, low: Any, high: Any) -> Any:
    """Pack two numbers, rounding each unless it is already a `cls`."""
    if type(low) is f32 and type(high) is f32 and _is_native("bf16", low, high):
        return _instruction("cvt.rn", cls, high, low, tail=".f32")
    codes = [n.view(u16) if type(n) is cls else _result(cls(n)) for n in (low, high)]
    return u32(codes[0]) | u32(codes[1]) << 16


def _result(number: Any) -> Any:
    return number.view(u16) if number == number else _NAN


def _by_halves(function: Any, cls: Any, *words: u32) -> Any:
    low, high = [_result(function(*[_half(cls, word, at) for word in words])) for at in (0, 1)]
    return u32(low) | u32(high) << 16


def _fma(cls: Any, a: u32, b: u32, c: u32) -> Any:
    if _is_native(None if cls is f16 else "bf16", a, b, c):
        return _instruction("fma.rn", cls, a, b, c)
    return _by_halves(maths.fma, cls, a, b, c)


def _arithmetic(name: str, cls: Any, a: u32, b: u32) -> Any:
    """`name` is "add", "sub" or "mul"."""
    if cls is not f16 and _has_only_bf16_fma():
        if name == "mul":
            # Adding -0 keeps the sign of a zero.
            return _fma(cls, a, b, _SIGNS)
        return _fma(cls, b, _BF16_ONES if name == "add" else _BF16_ONES | _SIGNS, a)
    if _is_native(None if cls is f16 else "cluster", a, b):
        # An explicit rounding mode keeps ptxas from fusing a multiply and an add.
        return _instruction(f"{name}.rn", cls, a, b)
    return _by_halves(getattr(operator, name), cls, a, b)


def _min_or_max(name: str, cls: Any, a: u32, b: u32) -> Any:
    """`name` is "min" or "max"."""
    if _is_native("bf16", a, b):
        return _instruction(name, cls, a, b)

    def choose(x: Any, y: Any) -> Any:
        lesser, greater = (x, y) if name == "min" else (y, x)
        # Of two zeros, the one with the sign bit is the lesser.
        wins = (lesser < greater) | (x == y) & (lesser.view(u16) > greater.view(u16))
        return x if wins | (y != y) else y

    return _by_halves(choose, cls, a, b)


def _max_magnitude(cls: Any, a: u32, b: u32) -> Any:
    if _is_native("cluster", a, b):
        return _instruction("max.xorsign.abs", cls, a, b)
    magnitudes = _min_or_max("max", cls, a & ~_SIGNS, b & ~_SIGNS)
    return _by_halves(lambda number: number, cls, magnitudes | (a ^ b) & _SIGNS)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class _Pair:
    bits: u32
    """The register, with `low` in its low half."""

    # So that a NumPy scalar on the left of an operator leaves it to this class.
    __array_ufunc__ = None

    def __init__(self, low: Any = None, high: Any = None, *, bits: Any = None) -> None:
        if (low is None) == (bits is None) or (low is None and high is not None):
            raise TypeError("a pair is made of one number, of two, or of `bits`")
        if bits is None:
            bits = _packed(self._number(), low, low if high is None else high)
        elif not isinstance(bits, int | np.integer):
            raise TypeError("the `bits` of a pair are an integer")
        object.__setattr__(self, "bits", u32(bits))

    @staticmethod
    def _number() -> Any:
        """The class of each half."""
        raise NotImplementedError

    @classmethod
    def load_vector(
        cls, array: Any, start: Integer, count: int, fill: Any = None
    ) -> tuple[Self, ...]:
        """As `ox.load_vector`, with the `count` elements as `count // 2` pairs.

        Raises `CompileError` if `count` is odd, or the array's dtype is another.
        """
        start = primitives.as_position(start)
        words, align, can_vectorize = cls._locate(array, start, count)
        if can_vectorize:
            return tuple(cls(bits=w) for w in primitives.load_adjacent(words, count // 2, align))
        numbers = memory.load_elements(array, start, count, fill)
        return tuple(cls(*numbers[at : at + 2]) for at in range(0, count, 2))

    @classmethod
    def store_vector(
        cls, array: Any, start: Integer, pairs: Iterable[Self], clip: bool = False
    ) -> None:
        """As `ox.store_vector`, from pairs. An array of another dtype is a `CompileError`."""
        start, items = primitives.as_position(start), tuple(pairs)
        if not all(type(item) is cls for item in items):
            raise CompileError(f"this stores only {cls.__name__} pairs")
        words, align, can_vectorize = cls._locate(array, start, 2 * len(items))
        if can_vectorize:
            primitives.store_adjacent(words, [item.bits for item in items], align)
        else:
            memory.store_elements(array, start, [n for item in items for n in item], clip)

    @classmethod
    def _locate(cls, array: Any, start: int, count: int) -> tuple[Any, int, bool]:
        first, align, can_vectorize = memory.locate_vector(array, start, count)
        if array.dtype != np.dtype(cls._number()) or count % 2:
            raise CompileError(f"this moves an even number of {np.dtype(cls._number())} elements")
        return primitives.unchecked(first, 0, u32), align, can_vectorize

    @property
    def low(self) -> Any:
        """The first number, which has the lower address in memory."""
        return _half(self._number(), self.bits, 0)

    @property
    def high(self) -> Any:
        """The second number."""
        return _half(self._number(), self.bits, 1)

    def to_f32(self) -> tuple[f32, f32]:
        """Both numbers, exactly."""
        return _widened(self._number(), self.bits)

    def fma(self, factor: Any, term: Any) -> Self:
        """`self * factor + term`, rounded once."""
        words = self.bits, self._word(factor), self._word(term)
        return type(self)(bits=_fma(self._number(), *words))

    def min(self, other: Any) -> Self:
        """The lesser in each half. A NaN loses to a number, and -0 is less than 0."""
        return self._apply(_min_or_max, "min", self, other)

    def max(self, other: Any) -> Self:
        """The greater in each half. A NaN loses to a number, and 0 is greater than -0."""
        return self._apply(_min_or_max, "max", self, other)

    def max_magnitude(self, other: Any) -> Self:
        """The greater magnitude in each half, with the sign of the product. A NaN loses."""
        return type(self)(bits=_max_magnitude(self._number(), self.bits, self._word(other)))

    def _apply(self, function: Any, name: str, a: Any, b: Any) -> Self:
        return type(self)(bits=function(name, self._number(), self._word(a), self._word(b)))

    def _word(self, operand: Any) -> u32:
        cls = type(self)
        if type(operand) is cls:
            return operand.bits
        if type(operand) not in (int, float, self._number()):
            raise TypeError(f"convert a {type(operand).__name__} first: `ox.{cls.__name__}(...)`")
        return cls(operand).bits

    def __add__(self, other: Any) -> Self:
        return self._apply(_arithmetic, "add", self, other)

    def __sub__(self, other: Any) -> Self:
        return self._apply(_arithmetic, "sub", self, other)

    def __rsub__(self, other: Any) -> Self:
        return self._apply(_arithmetic, "sub", other, self)

    def __mul__(self, other: Any) -> Self:
        return self._apply(_arithmetic, "mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Self:
        return type(self)(bits=self.bits ^ _SIGNS)

    def __abs__(self) -> Self:
        return type(self)(bits=self.bits & ~_SIGNS)

    def __iter__(self) -> Iterator[Any]:
        yield from (self.low, self.high)

    def __eq__(self, other: Any) -> Any:
        if type(other) is not type(self):
            return NotImplemented
        return bool((self.low == other.low) & (self.high == other.high))

    def __hash__(self) -> int:
        return hash(tuple(float(number) if number == number else None for number in self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({float(self.low)}, {float(self.high)})"


@dataclass(frozen=True, init=False, repr=False, eq=False)
class f16x2(_Pair):
    """Two f16: `f16x2(low, high)`, `f16x2(both)` or `f16x2(bits=word)`. Numbers round to nearest.

    `+`, `-`, `*` and `abs` work on each half, round once and never fuse. The other operand is a
    pair, an f16 or a Python number; anything else raises `TypeError`.
    """

    @staticmethod
    def _number() -> Any:
        return f16


@dataclass(frozen=True, init=False, repr=False, eq=False)
class bf16x2(_Pair):
    """Two bf16, which are made and used as those of `f16x2` are."""

    @staticmethod
    def _number() -> Any:
        return dtypes.bf16
