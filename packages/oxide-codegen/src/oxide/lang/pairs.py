"""Two f16 or two bf16 in one register, on which one instruction works at once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend import primitives
from oxide.lang import pair_instructions as instructions
from oxide.lang import vectors
from oxide.lang.dtypes import Integer, bf16, f16, f32, u32


@dataclass(frozen=True, init=False, repr=False, eq=False)
class _Pair:
    bits: u32
    """The register, with `low` in its low half."""

    _number: ClassVar[Any]
    # So that a NumPy scalar on the left of an operator leaves it to this class.
    __array_ufunc__ = None

    def __init__(self, low: Any = None, high: Any = None, *, bits: Any = None) -> None:
        if (low is None) == (bits is None) or (low is None and high is not None):
            raise TypeError("a pair is made of one number, of two, or of `bits`")
        if bits is None:
            bits = instructions.joined(self._number, low, low if high is None else high)
        elif not isinstance(bits, int | np.integer):
            raise TypeError("the `bits` of a pair are an integer")
        object.__setattr__(self, "bits", u32(bits))

    @classmethod
    def load_vector(
        cls, array: Any, start: Integer, count: int, fill: Any = None
    ) -> tuple[Self, ...]:
        """As `ox.load_vector`, with the `count` elements as `count // 2` pairs.

        Raises `CompileError` if `count` is odd, or the array's dtype is another.
        """
        start = primitives.as_position(start)
        words, align, is_wide = cls._run(array, start, count)
        if is_wide:
            return tuple(cls(bits=w) for w in primitives.load_adjacent(words, count // 2, align))
        numbers = vectors.load_singly(array, start, count, fill)
        return tuple(cls(*numbers[at : at + 2]) for at in range(0, count, 2))

    @classmethod
    def store_vector(
        cls, array: Any, start: Integer, pairs: Iterable[Self], clip: bool = False
    ) -> None:
        """As `ox.store_vector`, with two elements for each pair.

        Raises `CompileError` if the array's dtype is another.
        """
        start, items = primitives.as_position(start), tuple(pairs)
        if not all(type(item) is cls for item in items):
            raise CompileError(f"this stores only {cls.__name__} pairs")
        words, align, is_wide = cls._run(array, start, 2 * len(items))
        if is_wide:
            primitives.store_adjacent(words, [item.bits for item in items], align)
        else:
            vectors.store_singly(array, start, [n for item in items for n in item], clip)

    @classmethod
    def _run(cls, array: Any, start: int, count: int) -> tuple[Any, int, bool]:
        first, align, is_wide = vectors.wide_run(array, start, count)
        if array.dtype != np.dtype(cls._number) or count % 2:
            raise CompileError(f"this moves an even number of {np.dtype(cls._number)} elements")
        return primitives.unchecked(first, 0, u32), align, is_wide

    @property
    def low(self) -> Any:
        """The first number, which has the lower address in memory."""
        return instructions.half(self._number, self.bits, 0)

    @property
    def high(self) -> Any:
        """The second number."""
        return instructions.half(self._number, self.bits, 1)

    def to_f32(self) -> tuple[f32, f32]:
        """Both numbers, exactly."""
        return instructions.widened(self._number, self.bits)

    def fma(self, factor: Any, term: Any) -> Self:
        """`self * factor + term`, rounded once."""
        words = self.bits, self._word(factor), self._word(term)
        return type(self)(bits=instructions.fma(self._number, *words))

    def min(self, other: Any) -> Self:
        """The lesser in each half. A NaN loses to a number, and -0 is less than 0."""
        return self._apply(instructions.extreme, "min", self, other)

    def max(self, other: Any) -> Self:
        """The greater in each half. A NaN loses to a number, and 0 is greater than -0."""
        return self._apply(instructions.extreme, "max", self, other)

    def _apply(self, function: Any, name: str, a: Any, b: Any) -> Self:
        return type(self)(bits=function(name, self._number, self._word(a), self._word(b)))

    def _word(self, operand: Any) -> u32:
        cls = type(self)
        if type(operand) is cls:
            return operand.bits
        if type(operand) not in (int, float, self._number):
            raise TypeError(f"convert a {type(operand).__name__} first: `ox.{cls.__name__}(...)`")
        return cls(operand).bits

    def __add__(self, other: Any) -> Self:
        return self._apply(instructions.arithmetic, "add", self, other)

    def __sub__(self, other: Any) -> Self:
        return self._apply(instructions.arithmetic, "sub", self, other)

    def __rsub__(self, other: Any) -> Self:
        return self._apply(instructions.arithmetic, "sub", other, self)

    def __mul__(self, other: Any) -> Self:
        return self._apply(instructions.arithmetic, "mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Self:
        return type(self)(bits=self.bits ^ instructions.SIGNS)

    def __abs__(self) -> Self:
        return type(self)(bits=self.bits & ~instructions.SIGNS)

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

    _number = f16


@dataclass(frozen=True, init=False, repr=False, eq=False)
class bf16x2(_Pair):
    """Two bf16, which are made and used as those of `f16x2` are."""

    _number = bf16
