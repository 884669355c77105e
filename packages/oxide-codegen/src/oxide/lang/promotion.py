"""One type for numbers that must share memory, whichever path or expression each came from."""

from typing import TypeVar

from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import map_numbers
from oxide.lang.position import block_idx

T = TypeVar("T")


def promote(*values: T) -> tuple[T, ...]:
    """In a kernel: the values in the one type that a collective would use for a choice of them.

    They are numbers, or tuples or frozen dataclasses of one form, promoted field by field.
    """
    if not values:
        return ()
    # Only the choice's type is used, so any condition will do that is not a constant.
    choice = values[0]
    for place, value in unroll(enumerate(values[1:])):
        choice = value if block_idx.x == place else choice
    model = map_numbers(lambda number: number, choice)
    return tuple(map_numbers(lambda like, x: type(like)(x), model, value) for value in values)
