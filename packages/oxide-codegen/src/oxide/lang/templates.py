"""Pieces of the PTX templates that features are written in."""

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.natives import primitive


@primitive
def operand_list(cx: Context, first: int, count: int) -> str:
    """`count` operands from number `first`, as a vector: `{$2, $3}`."""
    return "{" + ", ".join(f"${first + number}" for number in range(count)) + "}"
