"""The GPU's side of a hardware feature: inline PTX."""

import re
from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import sequences
from oxide.codegen.frontend.data.ownership import require_writable, whole_array
from oxide.codegen.frontend.library import scalars
from oxide.codegen.frontend.natives import primitive
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.numbers.kinds import kind_of
from oxide.codegen.frontend.structure import describe
from oxide.codegen.frontend.values import Array, Scalar


@primitive
def asm(
    cx: Context,
    template: str,
    *operands: Any,
    returns: Any = (),
    updates: Any = (),
    writes: tuple[int, ...] = (),
    effects: bool = True,
) -> Any:
    """PTX, in which `$0`, `$1`... are the results and then the operands; arrays are addresses.

    The results have the dtypes in `returns`, or are new values of the numbers in `updates`.
    `writes` are the positions of the arrays that it writes to.
    """
    if not cx.target.is_gpu:
        what = "the checker cannot see into" if cx.target.is_checked else "the CPU cannot run"
        raise cx.error(f"{what} raw PTX", "give it a model, under `if not ox.target.is_gpu`")
    given = (*operands, *sequences.collect(cx, updates))
    for at in writes:
        if isinstance(operands[at], Array):
            require_writable(cx, operands[at])
    values = [_asm_operand(cx, operand) for operand in given]
    types = [
        scalars.scalar_type(cx, dtype)
        for dtype in (returns if type(returns) is tuple else [returns])
    ]
    types += [value.type for value in values[len(operands) :]]
    assert all(int(n) < len(types) + len(operands) for n in re.findall(r"\$(\d+)", template))
    tied = len(values) - len(operands)
    op = cx.emit(
        "target.asm", values, types, template=template, effects=effects, writes=writes, tied=tied
    )
    return tuple(map(Scalar, op.results)) if type(returns) is tuple else Scalar(op.result)


def _asm_operand(cx: Context, operand: Any) -> ir.Value:
    if isinstance(operand, Array):
        return whole_array(cx, operand).pointer.value
    if isinstance(operand, Scalar):
        return operand.value
    kind = kind_of(operand)
    if kind is None:
        raise cx.python_error(TypeError, f"PTX takes numbers and arrays, not {describe(operand)}")
    return to_ir(cx, operand, kind)
