"""Operations on two f16 or two bf16 in one `u32`, of which the first is in the low half.

Each is one instruction where the chip has it. Elsewhere, and on the host, it is done number by
number, to the same bits.
"""

import operator
from typing import Any

from oxide.codegen.frontend.intrinsics import substitute
from oxide.codegen.frontend.primitives import asm, constant
from oxide.lang import maths
from oxide.lang.dtypes import f16, f32, u16, u32
from oxide.lang.hardware import target

SIGNS = u32(0x8000_8000)
# A GPU has one NaN for all results.
_NAN = u16(0x7FFF)
_HIGH_HALF = u32(0xFFFF_0000)
_BF16_ONES = u32(0x3F80_3F80)


def _is_native(feature: str | None, *operands: Any) -> bool:
    """Whether to use an instruction. On the host there is none."""
    return False


def _lacks_bf16_sums() -> bool:
    """Whether `fma` is the only arithmetic that the chip has for bf16, as before Hopper."""
    return False


substitute(
    _is_native,
    lambda feature, *operands: (
        target.is_gpu and (feature is None or target.has(feature)) and not constant(operands)
    ),
)
substitute(_lacks_bf16_sums, lambda: target.has("bf16") and not target.has("cluster"))


def _instruction(head: str, cls: Any, *operands: Any, tail: str = "") -> Any:
    names = ", ".join([f"${at}" for at in range(len(operands) + 1)])
    text = f"{head}.{'f16x2' if cls is f16 else 'bf16x2'}{tail} {names};"
    return asm(text, *operands, returns=u32, effects=False)


def half(cls: Any, word: u32, which: int) -> Any:
    return u16(word >> 16 * which).view(cls)


def widened(cls: Any, word: u32) -> tuple[f32, f32]:
    if cls is f16:
        return f32(half(cls, word, 0)), f32(half(cls, word, 1))
    # A bf16 is the top of an f32, so the high one is in place already.
    return f32(half(cls, word, 0)), (word & _HIGH_HALF).view(f32)


def joined(cls: Any, low: Any, high: Any) -> Any:
    """Two real numbers, each rounded unless it is a `cls` already."""
    if type(low) is f32 and type(high) is f32 and _is_native("bf16", low, high):
        return _instruction("cvt.rn", cls, high, low, tail=".f32")
    codes = [n.view(u16) if type(n) is cls else _result(cls(n)) for n in (low, high)]
    return u32(codes[0]) | u32(codes[1]) << 16


def _result(number: Any) -> Any:
    return number.view(u16) if number == number else _NAN


def _by_halves(function: Any, cls: Any, *words: u32) -> Any:
    low, high = [_result(function(*[half(cls, word, at) for word in words])) for at in (0, 1)]
    return u32(low) | u32(high) << 16


def fma(cls: Any, a: u32, b: u32, c: u32) -> Any:
    if _is_native(None if cls is f16 else "bf16", a, b, c):
        return _instruction("fma.rn", cls, a, b, c)
    return _by_halves(maths.fma, cls, a, b, c)


def arithmetic(name: str, cls: Any, a: u32, b: u32) -> Any:
    """`name` is "add", "sub" or "mul"."""
    if cls is not f16 and _lacks_bf16_sums():
        if name == "mul":
            # Adding -0 keeps the sign of a zero.
            return fma(cls, a, b, SIGNS)
        return fma(cls, b, _BF16_ONES if name == "add" else _BF16_ONES | SIGNS, a)
    if _is_native(None if cls is f16 else "cluster", a, b):
        # Naming the rounding keeps the assembler from fusing a product with a sum.
        return _instruction(f"{name}.rn", cls, a, b)
    return _by_halves(getattr(operator, name), cls, a, b)


def extreme(name: str, cls: Any, a: u32, b: u32) -> Any:
    """`name` is "min" or "max"."""
    if _is_native("bf16", a, b):
        return _instruction(name, cls, a, b)

    def choose(x: Any, y: Any) -> Any:
        lesser, greater = (x, y) if name == "min" else (y, x)
        # Of two zeros, the one with the sign bit is the lesser.
        wins = (lesser < greater) | (x == y) & (lesser.view(u16) > greater.view(u16))
        return x if wins | (y != y) else y

    return _by_halves(choose, cls, a, b)
