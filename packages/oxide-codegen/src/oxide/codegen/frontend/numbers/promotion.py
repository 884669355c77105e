"""Type promotion: the common type of two numbers, in arithmetic (`promote`) and at a join (`meet`).

The table is NumPy 2's with ml_dtypes 0.7. It is spelled out here because ml_dtypes 0.6 differs, and
a kernel's results must not depend on which is installed. Promotions to f64 that the author did not
ask for are marked in the IR, for `oxide inspect` to list.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.guards import ml_dtypes_name
from oxide.codegen.frontend.kinds import (
    BOOL,
    FLOAT,
    INT,
    UINT,
    Kind,
    integer_type,
    number_kind,
    numpy_type,
)
from oxide.codegen.frontend.values import Scalar

_WEAK_ORDER = (BOOL, UINT, INT, FLOAT)


def promote(a: Kind, b: Kind) -> Kind | None:
    """The kind of `a + b`; `None` for `u64` with a signed dtype, which NumPy makes a float."""
    if a == b:
        return a
    if a.weak and b.weak:
        return max(a, b, key=_WEAK_ORDER.index)
    if a.weak or b.weak:
        weak, strong = (a, b) if a.weak else (b, a)
        if weak == BOOL or strong.type.is_float or (weak != FLOAT and strong.type.is_integer):
            return strong
        return Kind(ir.F64 if weak == FLOAT else ir.I64)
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


def meet(kinds: Sequence[Kind], constants: Sequence[Any]) -> Kind | None:
    """A kind that holds any number of `kinds`, and the Python `constants`, if there is one."""
    kind = BOOL
    # NumPy's types go first, so that the result does not depend on the order of the paths.
    for other in sorted(kinds, key=lambda kind: kind.weak):
        kind = _meet_kinds(kind, other)
    for constant in sorted(constants, key=lambda constant: isinstance(constant, int)):
        if _fits(constant, kind.type):
            continue
        if kind.type.is_float or isinstance(constant, float):
            kind = Kind(ir.F32) if kind.type.is_float and _fits(constant, ir.F32) else FLOAT
        else:
            kind = INT
    is_huge = any(isinstance(number, int) and number.bit_length() > 1023 for number in constants)
    return None if is_huge and kind.type.is_float else kind


def _meet_kinds(a: Kind, b: Kind) -> Kind:
    if not b.weak or BOOL in (a, b):
        return promote(a, b) or INT
    if a.type is b.type or a.type is ir.F64 or (a == Kind(ir.U64) and b == INT):
        return a
    if a.type.is_float or b == FLOAT:
        return FLOAT
    return b if a.type.kind != "signed" else INT


def _fits(constant: Any, type: ir.Type) -> bool:
    """Whether `type` can carry `constant`. An f32 may round a float, but not flush it to zero; a
    narrower float must hold it exactly."""
    if isinstance(constant, bool):
        return True
    if not type.is_float:
        return isinstance(constant, int) and type.is_integer and type.holds(constant)
    if type is ir.F64:
        return True
    cls = numpy_type(type)
    limits = (sys.modules["ml_dtypes"] if ml_dtypes_name(cls) else np).finfo(cls)
    if isinstance(constant, float) and not math.isfinite(constant):
        return type is not ir.F8E4M3 or math.isnan(constant)
    if constant and not float(limits.smallest_normal) <= abs(constant) <= float(limits.max):
        return False
    digits = len(f"{abs(constant.as_integer_ratio()[0]):b}".rstrip("0"))
    return digits <= limits.nmant + 1 or (type is ir.F32 and isinstance(constant, float))


def require_one_dtype(cx: Context, kinds: Sequence[Kind]) -> None:
    """Refuse to take a dtype from a mixed number, unless the choice changes only the rounding."""
    rounds = all(kind.weak or kind.type in (ir.F32, ir.F64) for kind in kinds)
    types = {kind.type for kind in kinds}
    if len(types) > 1 and not (rounds and any(type.is_float for type in types)):
        listed = " or ".join(dict.fromkeys(map(str, kinds)))
        raise cx.error(
            f"this dtype would depend on the path taken, since a number is {listed}",
            "name the dtype, as in `dtype=x.dtype`",
        )


_F64 = Kind(ir.F64)


def note_promotion(cx: Context, kind: Kind, numbers: Sequence[Any]) -> None:
    """Record this expression if it promotes `numbers`, none of which is an f64, to f64.

    The record is by source location. A loop that widens a variable is evaluated again, and then
    finds it an f64 already; and the location also covers library code that the expression calls.
    """
    if kind != _F64 or cx.location is None:
        return
    kinds = dict.fromkeys(map(number_kind, numbers))
    if _F64 not in kinds and any(isinstance(number, Scalar) for number in numbers):
        cx.promoted_to_f64.setdefault(cx.location.for_user(), " and ".join(map(str, kinds)))


def mark(cx: Context, kind: Kind) -> dict[str, str]:
    """The `implicit_f64` attribute, if any, for an operation here that computes in `kind`."""
    if kind.type is not ir.F64 or cx.location is None:
        return {}
    cause = "Python numbers" if kind.weak else cx.promoted_to_f64.get(cx.location.for_user())
    return {"implicit_f64": cause} if cause else {}
