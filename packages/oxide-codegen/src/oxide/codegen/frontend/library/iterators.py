"""The built-in functions over iterables, written in the kernel language."""

import builtins
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.natives import handles, replaces
from oxide.codegen.frontend.numbers.comparison import extreme
from oxide.codegen.frontend.numbers.kinds import kind_of


@replaces(filter)
def _filter(test: Callable[[Any], Any] | None, iterable: Iterable[Any]) -> Iterator[Any]:
    for item in iterable:
        if item if test is None else test(item):
            yield item


@replaces(iter)
def _iter(iterable: Iterable[Any]) -> Iterator[Any]:
    yield from iterable


@replaces(next)
def _next(iterator: Iterable[Any], *default: Any) -> Any:
    if not hasattr(type(iterator), "__next__"):
        raise TypeError("next() needs an iterator")
    for item in iterator:
        return item
    if not default:
        raise StopIteration
    return default[0]


def _sum(iterable: Iterable[Any], /, start: Any = 0) -> Any:
    for item in iterable:
        start = start + item
    return start


def _compensated_sum(iterable: Iterable[Any], /, start: Any = 0) -> Any:
    """Since 3.12, Python keeps what rounding loses in a sum of its own floats (Neumaier)."""
    lost = 0.0
    for item in iterable:
        if type(start) is float and type(item) is float:
            total = start + item
            lost += (start - total) + item if abs(start) >= abs(item) else (item - total) + start
            start = total
        elif type(item) in (int, bool):
            start = start + item
        else:
            start, lost = _corrected(start, lost) + item, 0.0
    return _corrected(start, lost)


def _corrected(total: Any, lost: float) -> Any:
    return total + lost if type(total) is float and lost and math.isfinite(lost) else total


replaces(sum)(_compensated_sum if sys.version_info >= (3, 12) else _sum)


@replaces(math.prod)
def _prod(iterable: Iterable[Any], /, *, start: Any = 1) -> Any:
    for item in iterable:
        start = start * item
    return start


@replaces(any)
def _any(iterable: Iterable[Any]) -> bool:
    for item in iterable:  # noqa: SIM110
        if item:
            return True
    return False


@replaces(all)
def _all(iterable: Iterable[Any]) -> bool:
    return not any(not item for item in iterable)


@replaces(functools.reduce)
def _reduce(function: Callable[[Any, Any], Any], iterable: Iterable[Any], *initial: Any) -> Any:
    total = initial or None
    for item in iterable:
        total = (item if total is None else function(total[0], item),)
    if total is None:
        raise TypeError("reduce() of empty iterable with no initial value")
    return total[0]


def _best(which: str, iterable: Iterable[Any], key: Any = None, **fallback: Any) -> Any:
    best = None
    for item in iterable:
        rank = item if key is None else key(item)
        if best is None or (rank < best[0] if which == "min" else rank > best[0]):
            best = rank, item
    if best is not None:
        return best[1]
    if "default" not in fallback:
        raise ValueError(f"{which}() of an empty sequence")
    return fallback["default"]


def _min_or_max(which: str, cx: Context, /, first: Any, *rest: Any, **options: Any) -> Any:
    if set(options) - ({"key"} if rest else {"key", "default"}):
        raise cx.python_error(TypeError, f"{which}() takes `key`, and `default` with one iterable")
    if rest and not options and builtins.all(map(kind_of, (first, *rest))):
        return functools.reduce(functools.partial(extreme, cx, which), rest, first)
    return cx.call(_best, which, (first, *rest) if rest else first, **options)


handles(min)(functools.partial(_min_or_max, "min"))
handles(max)(functools.partial(_min_or_max, "max"))


@replaces(sorted)
def _sorted(iterable: Iterable[Any], *, key: Any = None, reverse: bool = False) -> list[Any]:
    """An insertion sort as a network of exchanges, which is stable and needs no indexing."""
    pairs = [(item if key is None else key(item), item) for item in iterable]
    for end in tuple(range(1, len(pairs))):
        for right in tuple(range(end, 0, -1)):
            a, b = pairs[right - 1], pairs[right]
            if a[0] < b[0] if reverse else b[0] < a[0]:
                pairs[right - 1], pairs[right] = b, a
    return [item for _, item in pairs]
