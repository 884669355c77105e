"""The built-in functions over iterables, written in the kernel language."""

import builtins
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import sequences
from oxide.codegen.frontend.data.attributes import special_method
from oxide.codegen.frontend.natives import handles, primitive, substitute
from oxide.codegen.frontend.numbers.comparison import extreme
from oxide.codegen.frontend.numbers.kinds import kind_of
from oxide.codegen.frontend.structure import python_type
from oxide.codegen.frontend.values import Array, Generator


def _replaces(function: Any) -> Callable[[Any], Any]:
    def register(replacement: Any) -> Any:
        substitute(function, replacement)
        return replacement

    return register


@_replaces(enumerate)
def _enumerate(iterable: Iterable[Any], start: int = 0) -> Iterator[tuple[int, Any]]:
    for item in iterable:
        yield start, item
        start += 1


@primitive
def _indexable(cx: Context, iterable: Any) -> Any:
    """`iterable` as something with `len` and indexing."""
    if isinstance(iterable, Array) or python_type(iterable) in (range, list):
        return iterable
    if special_method(cx, iterable, "__getitem__") and special_method(cx, iterable, "__len__"):
        return iterable
    return sequences.collect(cx, iterable)


@primitive
def _leader(cx: Context, iterables: tuple[Any, ...]) -> int:
    """Which iterable drives a `zip`. The others are indexed, which a generator cannot be."""
    ranks = [
        0
        if isinstance(it, Generator)
        else 2
        if isinstance(it, Array) or python_type(it) is range
        else 1
        for it in iterables
    ]
    return ranks.index(min(ranks))


@_replaces(zip)
def _zip(*iterables: Any, strict: bool = False) -> Iterator[tuple[Any, ...]]:
    if not iterables:
        return
    leader = _leader(iterables)
    before = [_indexable(other) for other in iterables[:leader]]
    after = [_indexable(other) for other in iterables[leader + 1 :]]
    position = 0
    for item in iterables[leader]:
        for other in before + after:
            if position >= len(other):
                if strict:
                    raise ValueError("the arguments of zip() differ in length")
                return
        yield *[other[position] for other in before], item, *[other[position] for other in after]
        position += 1
    for other in before + after:
        if strict and position < len(other):
            raise ValueError("the arguments of zip() differ in length")


@_replaces(reversed)
def _reversed(sequence: Any) -> Iterator[Any]:
    if isinstance(sequence, (tuple, list, str)):
        yield from sequence[::-1]
    elif isinstance(sequence, range):
        last = sequence.start + (len(sequence) - 1) * sequence.step
        yield from range(last, sequence.start - sequence.step, -sequence.step)
    else:
        for position in range(len(sequence) - 1, -1, -1):
            yield sequence[position]


@_replaces(map)
def _map(function: Callable[..., Any], *iterables: Any) -> Iterator[Any]:
    for items in zip(*iterables, strict=False):
        yield function(*items)


@_replaces(filter)
def _filter(test: Callable[[Any], Any] | None, iterable: Iterable[Any]) -> Iterator[Any]:
    for item in iterable:
        if item if test is None else test(item):
            yield item


@_replaces(iter)
def _iter(iterable: Iterable[Any]) -> Iterator[Any]:
    yield from iterable


@_replaces(next)
def _next(iterator: Iterable[Any], *default: Any) -> Any:
    for item in iterator:
        return item
    if not default:
        raise StopIteration
    return default[0]


@_replaces(sum)
def _sum(iterable: Iterable[Any], /, start: Any = 0) -> Any:
    for item in iterable:
        start = start + item
    return start


@_replaces(math.prod)
def _prod(iterable: Iterable[Any], /, *, start: Any = 1) -> Any:
    for item in iterable:
        start = start * item
    return start


@_replaces(any)
def _any(iterable: Iterable[Any]) -> bool:
    for item in iterable:  # noqa: SIM110
        if item:
            return True
    return False


@_replaces(all)
def _all(iterable: Iterable[Any]) -> bool:
    return not any(not item for item in iterable)


@_replaces(functools.reduce)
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
    if rest and not options and builtins.all(map(kind_of, (first, *rest))):
        return functools.reduce(functools.partial(extreme, cx, which), rest, first)
    return cx.call(_best, which, (first, *rest) if rest else first, **options)


handles(min)(functools.partial(_min_or_max, "min"))
handles(max)(functools.partial(_min_or_max, "max"))


@_replaces(sorted)
def _sorted(iterable: Iterable[Any], *, key: Any = None, reverse: bool = False) -> list[Any]:
    """An insertion sort as a network of exchanges, which is stable and needs no indexing."""
    pairs = [(item if key is None else key(item), item) for item in iterable]
    for end in tuple(range(1, len(pairs))):
        for right in tuple(range(end, 0, -1)):
            a, b = pairs[right - 1], pairs[right]
            if a[0] < b[0] if reverse else b[0] < a[0]:
                pairs[right - 1], pairs[right] = b, a
    return [item for _, item in pairs]


@_replaces(itertools.chain)
def _chain(*iterables: Iterable[Any]) -> Iterator[Any]:
    for iterable in iterables:
        yield from iterable


@_replaces(itertools.count)
def _count(start: Any = 0, step: Any = 1) -> Iterator[Any]:
    while True:
        yield start
        start += step


@_replaces(itertools.product)
def _product(*iterables: Any, repeat: int = 1) -> Iterator[tuple[Any, ...]]:
    pools = [_indexable(iterable) for iterable in iterables] * repeat
    if not pools:
        yield ()
        return
    for head in pools[0]:
        for tail in _product(*pools[1:]):
            yield head, *tail
