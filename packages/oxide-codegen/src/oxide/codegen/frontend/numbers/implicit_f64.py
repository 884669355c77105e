"""Marks the f64 arithmetic that a kernel's author did not ask for, which `oxide inspect` lists."""

from collections.abc import Sequence
from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.numbers.kinds import Kind, number_kind
from oxide.codegen.frontend.values import Scalar

_F64 = Kind(ir.F64)


def note_promotion(cx: Context, kind: Kind, numbers: Sequence[Any]) -> None:
    """Remember this expression if it makes an f64 of `numbers`, none of which is one.

    It is remembered by its place, since a loop that widens a variable is evaluated again, and
    finds it an f64 already. That also covers the library code that the expression calls.
    """
    if kind != _F64 or cx.location is None:
        return
    kinds = dict.fromkeys(map(number_kind, numbers))
    if _F64 not in kinds and any(isinstance(number, Scalar) for number in numbers):
        cx.promoted_to_f64.setdefault(cx.location.for_user(), " and ".join(map(str, kinds)))


def mark(cx: Context, kind: Kind) -> dict[str, str]:
    """The attributes of an operation that computes in `kind` here."""
    if kind.type is not ir.F64 or cx.location is None:
        return {}
    cause = "Python numbers" if kind.weak else cx.promoted_to_f64.get(cx.location.for_user())
    return {"implicit_f64": cause} if cause else {}
