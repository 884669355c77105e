"""Symbolic lengths: what host code uses so that `ox.build` and `ox.precompile` can trace it.

While a function is traced, a length may be a `Symbolic` number. It acts as an `int`, and each
comparison splits the trace into cases. Whatever needs its exact value, such as `int`, `range`,
`hash` or NumPy, makes a case for every value. The functions here keep it symbolic instead, and on
plain numbers they do just what they say.
"""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import lru_cache, partial, reduce, wraps
from typing import Any, ParamSpec, TypeVar

__all__ = [
    "broadcast_shapes",
    "cast",
    "gcd",
    "index",
    "is_symbolic",
    "is_tracing",
    "maximum",
    "minimum",
    "subroutine",
    "tabulate",
]

P = ParamSpec("P")
T = TypeVar("T")

SIGNIFICANT_BITS = 8
"""`tabulate` rounds sizes up to so many bits. Up to 16,384, that changes no count of 64s."""

TRACER: ContextVar[Any] = ContextVar("oxide_tracer", default=None)
"""The compiler's tracer, if one is running. It records allocations, copies and launches in place
of the runtime's doing them, and its `device` stands for the one that they will run on."""


class Symbolic:
    """A number whose value is not known until the traced function is called."""

    __slots__ = ()

    apply: Callable[..., Any]
    """`apply(operation, *operands)` gives the result of one of a bundle's operations."""
    as_length: Callable[[], Any]
    """Gives the number to use in a shape. Raises `TypeError` unless it is an integer."""
    specialized: Callable[[], Any]
    """Gives the plain number, for which the trace gets a case of its own."""


def is_tracing() -> bool:
    """Say whether `ox.build` or `ox.precompile` is tracing the caller, so that nothing will run."""
    return TRACER.get() is not None


def is_symbolic(number: Any) -> bool:
    """Say whether a number is one that varies in a trace."""
    return isinstance(number, Symbolic)


def index(number: Any) -> int:
    """`operator.index(number)`."""
    length: int = number.as_length() if isinstance(number, Symbolic) else operator.index(number)
    return length


def cast(cls: Callable[[Any], T], number: Any) -> T:
    """`cls(number)`, for a class of number such as `ox.u32`."""
    result: T = number.apply("cast", cls, number) if isinstance(number, Symbolic) else cls(number)
    return result


def gcd(*numbers: int) -> int:
    """`math.gcd(*numbers)`."""
    return _reduced("gcd", math.gcd, numbers)


def minimum(*numbers: int) -> int:
    """`min(numbers)` of integers, with no case for each one that can be the least."""
    return _reduced("min", min, numbers)


def maximum(*numbers: int) -> int:
    """`max(numbers)` of integers, likewise."""
    return _reduced("max", max, numbers)


def _reduced(name: str, function: Callable[..., int], numbers: Sequence[Any]) -> int:
    for number in numbers:
        if type(number) is not int and isinstance(number, Symbolic):
            return reduce(partial(number.apply, name), numbers)  # type: ignore[no-any-return]
    return function(*numbers)


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """The shape that these broadcast to, by NumPy's rule. Raises `ValueError` if there is none."""
    lengths = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, length in enumerate(shape, len(lengths) - len(shape)):
            if lengths[axis] == 1:
                lengths[axis] = length
            elif length not in (lengths[axis], 1):
                raise ValueError(
                    f"shapes {', '.join(map(str, shapes))} cannot be broadcast together"
                )
    return tuple(lengths)


def rounded(size: Any, bits: int = SIGNIFICANT_BITS) -> Any:
    """The least number, not below `size`, that has at most so many significant bits."""
    shift = max(int(size).bit_length() - bits, 0)
    return -(-size >> shift) << shift


def tabulate(
    choose: Callable[..., T], *sizes: int, key: Callable[[T], Hashable] | None = None
) -> T:
    """`choose(*sizes)`, with each size rounded up to 8 significant bits: a costly heuristic.

    A bundle holds its choices for a grid of sizes, and looks the nearest one up. So every choice
    must be right for all sizes, and differ only in speed. `key` says which choices are the same.
    """
    if (tracer := TRACER.get()) is None:
        return choose(*map(rounded, sizes))
    choice: T = tracer.tabulate(choose, sizes, key)
    return choice


def subroutine(
    work: Callable[[], tuple[Sequence[Any], T]],
    key: Hashable,
    arrays: Sequence[Any],
    *,
    any_shape: bool = False,
) -> tuple[Sequence[Any], T]:
    """`work()`, which launches kernels, and gives its new arrays and one other value.

    When traced, it runs once for each of its own cases, and those do not multiply the caller's. It
    must use no array but `arrays` and its own, and the other value must be the same in all cases.

    Args:
        key: Calls with equal keys and layouts do the same work. `None` is equal to no key.
        any_shape: Its launches take the builds that `Launch.prepare` would.
    """
    if (tracer := TRACER.get()) is None:
        return work()
    result: tuple[Sequence[Any], T] = tracer.subroutine(work, key, arrays, any_shape)
    return result


def cached_unless_tracing(size: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`lru_cache`, except in a trace, which must see each comparison that the function makes."""

    def decorate(function: Any) -> Any:
        cached, tracer = lru_cache(size)(function), TRACER.get

        @wraps(function, updated=())
        def lookup(*args: Any) -> Any:
            return (cached if tracer() is None else function)(*args)

        return lookup

    return decorate
