"""Values as the 32-bit words in which lanes exchange them."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from oxide.codegen.frontend.primitives import map_numbers
from oxide.lang.dtypes import u8, u16, u32, u64

T = TypeVar("T")

_UNSIGNED = {1: u8, 2: u16, 4: u32}


def in_one_type(value: T) -> T:
    """`value` as threads exchange it: each number in a type that holds what any path gives it."""
    return map_numbers(lambda number: number, value)  # type: ignore[no-any-return]


def by_words(move: Callable[[Any], Any], value: T) -> T:
    """Move a number, a tuple or a frozen dataclass with a function that moves a `u32`."""
    return map_numbers(lambda number: _moved(move, number), value)  # type: ignore[no-any-return]


def words_of(value: Any) -> list[u32]:
    """The bits of all the numbers in `value`."""
    words = []

    def note(word: u32) -> u32:
        words.append(word)
        return word

    by_words(note, value)
    return words


def _moved(move: Callable[[Any], Any], number: Any) -> Any:
    cls = type(number)
    if cls is bool or cls is np.bool_:
        return cls(move(u32(number)))
    typed = np.dtype(cls).type(number)
    if typed.itemsize == 8:
        bits = typed.view(u64)
        moved: Any = u64(move(u32(bits >> 32))) << 32 | u64(move(u32(bits)))
    else:
        unsigned = _UNSIGNED[typed.itemsize]
        moved = unsigned(move(u32(typed.view(unsigned))))
    return cls(moved.view(typed.dtype))
