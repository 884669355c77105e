"""Inline PTX for instructions that have no name under `ox`, and helpers for the language's own."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import DTypeLike

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.primitives import constant
from oxide.codegen.frontend.primitives.assembly import inline_ptx
from oxide.lang.hardware import target


def ptx(
    template: str,
    /,
    *operands: Any,
    returns: DTypeLike | Sequence[DTypeLike] | None = None,
    updates: Any = None,
    writes: Any = None,
    pure: bool = False,
    requires: str | None = None,
    version: str | None = None,
    model: Callable[..., Any] | None = None,
) -> Any:
    """Run PTX in which `$0`, `$1`... are the results, and then the operands.

    A number is a register of its type, a constant `int` or `float` is an immediate, and an array
    is the address of its first element. Nothing checks what the PTX does with memory.

    Args:
        returns: The result's dtype, or a tuple of them for a tuple of results.
        updates: In place of `returns`, a number or a tuple of them that the results start as.
        writes: The array, or a tuple of the arrays, that it stores to.
        pure: It computes its results from its operands alone, so it may be moved or dropped.
        requires: The feature that it needs, as `ox.target.has` names them.
        version: The PTX version that it needs, such as "8.4", if newer than the chip's first.
        model: What runs in its place on the CPU device and under the checker: a function of
            `updates` and then the operands, which returns the results.

    Raises:
        CompileError: The template is wrong, disagrees with the other arguments, or has no model
            where it needs one.
        ValueError: In the thread, if an array is not C-contiguous.
    """
    if requires is not None:
        target.require(requires)
    return inline_ptx(template, operands, returns, updates, writes, pure, version, model)


@primitive
def operand_list(cx: Context, first: int, count: int) -> str:
    """`count` operands from number `first`, as a vector: `{$2, $3}`."""
    return "{" + ", ".join(f"${first + number}" for number in range(count)) + "}"


def pending_count(pending: int) -> int:
    """The commit groups that a wait may leave unfinished, as the instruction's immediate."""
    if not constant(pending) or pending < 0:
        raise CompileError("`pending` must be a constant count")
    return int(operator.index(pending))
