"""Pieces of the PTX templates that features are written in."""


def operand_list(first: int, count: int) -> str:
    """`count` operands from number `first`, as a vector: `{$2, $3}`."""
    return "{" + ", ".join(tuple(f"${first + number}" for number in range(count))) + "}"
