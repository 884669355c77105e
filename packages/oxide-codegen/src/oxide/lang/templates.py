"""Pieces of the PTX templates that features are written in."""

import operator

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.primitives import constant


@primitive
def operand_list(cx: Context, first: int, count: int) -> str:
    """`count` operands from number `first`, as a vector: `{$2, $3}`."""
    return "{" + ", ".join(f"${first + number}" for number in range(count)) + "}"


def pending_count(pending: int) -> int:
    """The groups that a wait may leave unfinished, which its instruction takes as a literal."""
    if not constant(pending) or pending < 0:
        raise CompileError("`pending` must be a constant count")
    return int(operator.index(pending))
