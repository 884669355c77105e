"""Emits the comparisons, and the logic on them, from which passes build their tests."""

from collections.abc import Sequence

from oxide.ir.builder import Builder
from oxide.ir.nodes import Constant, Value
from oxide.ir.types import BOOL

TRUE = Constant(BOOL, 1)


def conjunction(builder: Builder, conditions: Sequence[Value]) -> Value:
    """A bool that is true if they all are."""
    total: Value = TRUE
    for condition in dict.fromkeys(conditions):
        if condition is not TRUE:
            total = condition if total is TRUE else builder.value("and", [total, condition], BOOL)
    return total


def compare(builder: Builder, predicate: str, left: Value, right: Value | int) -> Value:
    """The bool of a comparison. An `int` takes the type of `left`."""
    operand = Constant(left.type, right) if isinstance(right, int) else right
    return builder.value("compare", [left, operand], BOOL, predicate=predicate)


def wrapped(builder: Builder, index: Value, length: Value) -> Value:
    """`index`, counted from the end if it is negative."""
    from_end = builder.value("add", [index, length], index.type)
    return builder.value("select", [compare(builder, "lt", index, 0), from_end, index], index.type)
