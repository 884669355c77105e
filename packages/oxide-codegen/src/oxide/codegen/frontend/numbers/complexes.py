"""The operators on complex numbers, written in the kernel language over their two parts."""

import math
from collections.abc import Callable
from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.natives import primitive
from oxide.codegen.frontend.numbers.arithmetic import SYMBOLS
from oxide.codegen.frontend.numbers.conversion import convert
from oxide.codegen.frontend.numbers.implicit_f64 import note_promotion
from oxide.codegen.frontend.numbers.kinds import FLOAT, Kind, kind_of, number_kind
from oxide.codegen.frontend.numbers.promotion import promote
from oxide.codegen.frontend.structure import as_record
from oxide.codegen.frontend.values import Record

_MAX_MULTIPLIED_POWER = 100


def parts(number: Any) -> tuple[Any, Any]:
    """The real and the imaginary part of any number."""
    record = None if kind_of(number) else as_record(number)
    return (number, False) if record is None else (record.fields["real"], record.fields["imag"])


def part_kind(*reals: Any) -> Kind:
    """The kind of the parts of a complex number that is computed from these."""
    kind = number_kind(reals[0])
    for real in reals[1:]:
        kind = promote(kind, number_kind(real)) or Kind(ir.F64)
    kind = promote(kind, FLOAT) or FLOAT
    return Kind(ir.F32) if kind.type.is_narrow_float else kind


def assemble(cx: Context, real: Any, imag: Any, kind: Kind) -> Record:
    return Record(complex, {"real": convert(cx, real, kind), "imag": convert(cx, imag, kind)})


@primitive
def make(cx: Context, real: Any, imag: Any) -> Any:
    """A complex number of the class that suits its parts."""
    return assemble(cx, real, imag, part_kind(real, imag))


def binary(cx: Context, name: str, a: Any, b: Any) -> Any:
    """An operator on two numbers, of which one or both are complex."""
    if name not in _BINARY:
        raise cx.python_error(TypeError, f"`{SYMBOLS[name]}` is not defined for complex numbers")
    kind = part_kind(*parts(a), *parts(b))
    note_promotion(cx, kind, [part for z in (a, b) for part in parts(z) if part is not False])
    return cx.call(_BINARY[name], assemble(cx, *parts(a), kind), assemble(cx, *parts(b), kind))


def _multiply(a: Any, b: Any) -> Any:
    return make(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _divide(a: Any, b: Any) -> Any:
    """Scaled by the divisor's larger part, so that nothing overflows on the way."""
    if abs(b.real) >= abs(b.imag):
        if b.real == 0:
            return make(a.real / abs(b.real), a.imag / abs(b.real))
        ratio = b.imag / b.real
        size = b.real + b.imag * ratio
        return make((a.real + a.imag * ratio) / size, (a.imag - a.real * ratio) / size)
    ratio = b.real / b.imag
    size = b.real * ratio + b.imag
    return make((a.real * ratio + a.imag) / size, (a.imag * ratio - a.real) / size)


def _power(base: Any, exponent: Any) -> Any:
    """Small whole powers are multiplied out, which keeps them exact where they can be."""
    one = type(base)(1)
    if exponent == 2:
        return base * base
    if (
        exponent.imag == 0
        and exponent.real % 1 == 0
        and abs(exponent.real) <= _MAX_MULTIPLIED_POWER
    ):
        result, count = one, int(abs(exponent.real))
        while count:
            if count & 1:
                result *= base
            base *= base
            count >>= 1
        return one / result if exponent.real < 0 else result
    if base == 0:
        return one * (0.0 if exponent.real > 0 else math.nan)
    radius, angle = abs(base), math.atan2(base.imag, base.real)
    size, phase = radius**exponent.real, angle * exponent.real
    if exponent.imag != 0:
        size /= math.exp(angle * exponent.imag)
        phase += exponent.imag * math.log(radius)
    return make(size * math.cos(phase), size * math.sin(phase))


_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "add": lambda a, b: make(a.real + b.real, a.imag + b.imag),
    "sub": lambda a, b: make(a.real - b.real, a.imag - b.imag),
    "eq": lambda a, b: (a.real == b.real) & (a.imag == b.imag),
    "ne": lambda a, b: (a.real != b.real) | (a.imag != b.imag),
    "mul": _multiply,
    "truediv": _divide,
    "pow": _power,
}
UNARY: dict[str, Callable[[Any], Any]] = {
    "neg": lambda z: make(-z.real, -z.imag),
    "pos": lambda z: z,
    "abs": lambda z: math.hypot(z.real, z.imag),
}
