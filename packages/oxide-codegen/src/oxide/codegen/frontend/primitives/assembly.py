"""The GPU's side of a hardware feature: inline PTX."""

import re
from collections.abc import Sequence
from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import sequences
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.library import scalars
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.numbers.kinds import kind_of
from oxide.codegen.frontend.permissions import require_writable, whole_array
from oxide.codegen.frontend.primitives.foreign import without_model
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
    version: str | None = None,
) -> Any:
    """PTX, in which `$0`, `$1`... are the results and then the operands; arrays are addresses.

    The results have the dtypes in `returns`, and then are new values of the numbers in `updates`.
    `writes` are the positions of the arrays that it writes to. `version`, such as "8.4", is the
    PTX version that it needs, if that is newer than the chip's first.
    """
    if not cx.target.is_gpu:
        raise without_model(cx, "raw PTX", "give it a model, under `if not ox.target.is_gpu`")
    types = [
        scalars.scalar_type(cx, dtype)
        for dtype in (returns if type(returns) is tuple else [returns])
    ]
    tied = sequences.collect(cx, updates)
    op = emit_asm(cx, template, operands, types, tied, writes, effects=effects, version=version)
    return tuple(map(Scalar, op.results)) if type(returns) is tuple else Scalar(op.result)


def emit_asm(
    cx: Context,
    template: str,
    operands: Sequence[Any],
    returns: Sequence[ir.Type],
    updates: Sequence[Any],
    writes: tuple[int, ...],
    *,
    effects: bool,
    version: str | None,
) -> ir.Op:
    for at in writes:
        if isinstance(operands[at], Array):
            require_writable(cx, operands[at])
    values = [_asm_operand(cx, operand) for operand in (*operands, *updates)]
    types = [*returns, *(value.type for value in values[len(operands) :])]
    # LLVM would end the process.
    for number in re.findall(r"\$([0-9]*)", template):
        if not number or int(number) >= len(types) + len(operands):
            raise cx.error(f"in this PTX, `${number}` is no result or operand")
    more = {} if version is None else {"version": ptx_version(cx, version)}
    facts = {"template": template, "effects": effects, "writes": writes, "tied": len(updates)}
    return cx.emit("target.asm", values, types, **facts, **more)


def ptx_version(cx: Context, version: Any) -> tuple[int, ...]:
    if version is None:
        return ()
    if not isinstance(version, str) or not re.fullmatch(r"[0-9]{1,2}\.[0-9]", version):
        raise cx.python_error(TypeError, 'a PTX version is a constant string such as "8.4"')
    return tuple(map(int, version.split(".")))


def _asm_operand(cx: Context, operand: Any) -> ir.Value:
    if isinstance(operand, Array):
        return whole_array(cx, operand).pointer.value
    if isinstance(operand, Scalar) and not operand.cases:
        return operand.value
    kind = kind_of(operand)
    if kind is None:
        raise cx.python_error(TypeError, f"PTX takes numbers and arrays, not {describe(operand)}")
    return to_ir(cx, operand, kind)
