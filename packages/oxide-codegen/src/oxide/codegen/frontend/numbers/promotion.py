"""The type that two numbers have together: in arithmetic, and where paths meet.

The table is NumPy 2's with ml_dtypes 0.7. It is spelled out here because ml_dtypes 0.6 differs,
and a kernel's results must not depend on which is installed.
"""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes

from oxide import ir
from oxide.codegen.frontend.numbers.kinds import (
    BOOL,
    FLOAT,
    INT,
    NUMPY_TYPES,
    Kind,
    integer_type,
    is_python_constant,
    number_kind,
)

_WEAK_ORDER = (BOOL, INT, FLOAT)


def promote(a: Kind, b: Kind) -> Kind | None:
    """The kind of `a + b`; `None` for `u64` with a signed dtype, which NumPy makes a float."""
    if a == b:
        return a
    if a.weak and b.weak:
        return max(a, b, key=_WEAK_ORDER.index)
    if a.weak or b.weak:
        weak, strong = (a, b) if a.weak else (b, a)
        adapts = weak == BOOL or strong.type.is_float or (weak == INT and strong.type.is_integer)
        return strong if adapts else Kind(weak.type)
    type = _promote_types(a.type, b.type)
    return Kind(type) if type else None


def _promote_types(a: ir.Type, b: ir.Type) -> ir.Type | None:
    narrow, wide = sorted((a, b), key=lambda type: type.bits)
    if narrow is ir.BOOL:
        return wide
    if a.is_float and b.is_float:
        return wide if wide.bits >= 32 or (wide is ir.BF16 and narrow.bits == 8) else ir.F32
    if a.is_float or b.is_float:
        real, integer = (a, b) if a.is_float else (b, a)
        needed = real if integer.bits == 8 else float_for(integer)
        return max(real, needed, key=lambda type: type.bits)
    if a.kind == b.kind:
        return wide
    signed, unsigned = (a, b) if a.kind == "signed" else (b, a)
    return None if unsigned is ir.U64 else integer_type(True, max(signed.bits, 2 * unsigned.bits))


def float_for(type: ir.Type) -> ir.Type:
    """The float that NumPy's functions compute in for an argument of `type`."""
    return type if type.is_float else {1: ir.F16, 8: ir.F16, 16: ir.F32}.get(type.bits, ir.F64)


def meet(numbers: Sequence[Any]) -> Kind | None:
    """The kind of a variable that holds one of `numbers`, or `None` if there is no good one."""
    constants = [number for number in numbers if is_python_constant(number)]
    kinds = [number_kind(number) for number in numbers if not is_python_constant(number)]
    # NumPy's types go first, so that the result does not depend on the order of the paths.
    kinds.sort(key=lambda kind: kind.weak)
    kind: Kind | None = BOOL
    for other in kinds:
        kind = _meet_kinds(kind, other)
    for constant in constants:
        if kind is not None and not _fits(constant, kind.type):
            wider = Kind(ir.F64, kind.weak) if kind.type.is_float else number_kind(constant)
            kind = wider if kind.type.is_float else _meet_kinds(kind, wider)
    if kind is not None and kind.type.is_integer and not all(map(kind.type.holds, constants)):
        return None
    return kind


def _meet_kinds(a: Kind | None, b: Kind) -> Kind | None:
    if a is None:
        return None
    if b.weak and b != BOOL and not a.type.is_float and (b == FLOAT or a.type.bits < 64):
        return b
    return promote(a, b)


def _fits(constant: Any, type: ir.Type) -> bool:
    if isinstance(constant, bool):
        return True
    if not type.is_float:
        return isinstance(constant, int) and type.is_integer and type.holds(constant)
    limits = ml_dtypes.finfo(NUMPY_TYPES[type])  # type: ignore[no-untyped-call]
    if isinstance(constant, int):
        digits = len(bin(abs(constant)).rstrip("0")) - len("0b")
        return abs(constant) <= float(limits.max) and digits <= limits.nmant + 1
    if math.isinf(constant):
        return type is not ir.F8E4M3
    return not abs(constant) > float(limits.max)
