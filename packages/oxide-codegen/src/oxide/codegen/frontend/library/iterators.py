"""The builtins over iterables, and `itertools`, written in the kernel language.

`zip` needs most of the machinery. A generator's body is inlined around the loop that consumes it,
so only one iterable, the *leader*, can drive a `zip`. The others are indexed by position.
"""

import ast
import builtins
import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import arrays, sequences
from oxide.codegen.frontend.data.objects import special_method
from oxide.codegen.frontend.inlining import closure_of
from oxide.codegen.frontend.intrinsics import handles, primitive, replaces
from oxide.codegen.frontend.kinds import kind_of
from oxide.codegen.frontend.numbers.comparison import extreme
from oxide.codegen.frontend.source.definition import FIRST_ITERABLE
from oxide.codegen.frontend.structure import python_type
from oxide.codegen.frontend.values import Array, Generator, Mutable, Partial, Record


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
    """`sum` as of Python 3.12, which uses Neumaier's compensated summation for its own floats."""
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
    """Insertion sort as a sorting network, which is stable and needs no run-time indexing."""
    pairs = [(item if key is None else key(item), item) for item in iterable]
    for end in tuple(range(1, len(pairs))):
        for right in tuple(range(end, 0, -1)):
            a, b = pairs[right - 1], pairs[right]
            if a[0] < b[0] if reverse else b[0] < a[0]:
                pairs[right - 1], pairs[right] = b, a
    return [item for _, item in pairs]


_UNEVEN = "the arguments of zip() differ in length"


@replaces(enumerate)
def _enumerate(iterable: Iterable[Any], start: int = 0) -> Iterator[tuple[int, Any]]:
    start = operator.index(start)
    for item in iterable:
        yield start, item
        start += 1


@replaces(map)
def _map(function: Callable[..., Any], *iterables: Any) -> Iterator[Any]:
    if len(iterables) == 1:
        for item in iterables[0]:
            yield function(item)
    else:
        for items in zip(*iterables, strict=False):
            yield function(*items)


@replaces(reversed)
def _reversed(sequence: Any) -> Iterator[Any]:
    if _has_method(sequence, "__reversed__"):
        return sequence.__reversed__()  # type: ignore[no-any-return]
    if isinstance(sequence, range):
        last = sequence.start + (len(sequence) - 1) * sequence.step
        return (n for n in range(last, sequence.start - sequence.step, -sequence.step))
    if isinstance(sequence, GeneratorType):
        raise TypeError("a generator is not reversible")
    items = indexable(sequence)
    return (items[position] for position in _backwards(items))


def _backwards(items: Any) -> Any:
    positions = range(len(items) - 1, -1, -1)
    # The items of a tuple or a list may differ in type, so their positions stay constants.
    return tuple(positions) if isinstance(items, (tuple, list)) else positions


@primitive
def _has_method(cx: Context, owner: Any, name: str) -> bool:
    return special_method(cx, owner, name) is not None


@dataclass(frozen=True)
class _Computed:
    """A lazy sequence: item `i` is `compute(i, *items)`, with the items of `sources` at `i`."""

    compute: Callable[..., Any]
    sources: tuple[Any, ...]

    def __len__(self) -> int:
        return min([len(source) for source in self.sources])

    def __getitem__(self, position: int) -> Any:
        return self.compute(position, *[source[position] for source in self.sources])


def _counted(start: int, position: int, item: Any) -> tuple[int, Any]:
    return operator.index(start) + position, item


def _mapped(function: Callable[..., Any], position: int, *items: Any) -> Any:
    return function(*items)


def _comprehended(comprehension: Callable[..., Any], position: int, item: Any) -> Any:
    return next(comprehension((item,)))


def _recipe(cx: Context, generator: Generator) -> tuple[Any, tuple[Any, ...]] | None:
    """The `_Computed` fields of an unstarted `enumerate`, `map` or plain generator expression."""
    function, given = generator.function, generator.arguments
    node = function.definition.node
    if not isinstance(generator.state.value, str) or generator.state.value != "new":
        return None
    if isinstance(node, ast.GeneratorExp):
        is_plain = len(node.generators) == 1 and not node.generators[0].ifs
        recipe = Partial(_comprehended, (function,), {}), (given[FIRST_ITERABLE],)
        return recipe if is_plain else None
    if function.definition is closure_of(cx, _enumerate).definition:  # type: ignore[arg-type]
        return Partial(_counted, (given["start"],), {}), (given["iterable"],)
    if function.definition is closure_of(cx, _map).definition:  # type: ignore[arg-type]
        return Partial(_mapped, (given["function"],), {}), given["iterables"]
    return None


def _is_steppable(cx: Context, iterable: Any) -> bool:
    if not isinstance(iterable, Generator):
        return True
    recipe = _recipe(cx, iterable)
    return recipe is not None and all(_is_steppable(cx, source) for source in recipe[1])


@primitive
def indexable(cx: Context, iterable: Any) -> Any:
    """`iterable` as something with `len` and indexing."""
    if isinstance(iterable, Generator):
        recipe = _recipe(cx, iterable)
        if recipe is None:
            return _run_ahead(cx, iterable)
        cx.write(iterable.state, "used")
        sources = tuple(cx.call(indexable, source) for source in recipe[1])
        return Record(_Computed, {"compute": recipe[0], "sources": sources})
    if isinstance(iterable, Array) or python_type(iterable) in (range, list):
        return iterable
    if special_method(cx, iterable, "__getitem__") and special_method(cx, iterable, "__len__"):
        return iterable
    return sequences.collect(cx, iterable)


def _run_ahead(cx: Context, generator: Generator) -> tuple[Any, ...]:
    """Run a generator to its end now. It is refused if that could be observed."""
    start, since = cx.checkpoint(), cx.now()
    items = sequences.collect(cx, generator)
    assigns = any(
        slot.created < since and slot.key and slot.key[1] != "state"
        for slot in cx.written_since(start.writes)
    )
    emitted = ir.Region(ops=start.region.ops[start.ops :]).walk()
    if assigns or any(op.name in ("load", "store", "gpu.atomic") for op in emitted):
        raise cx.error(
            "only one generator in a `zip` may use arrays or change anything outside itself",
            "write `tuple(...)` around the others",
        )
    # Python would have left some of its items to whatever consumes it next.
    cx.write(generator.state, "used")
    return items


@primitive
def _leader(cx: Context, iterables: tuple[Any, ...]) -> int:
    """Which iterable drives a `zip`: one that cannot be indexed, else one of constant length."""

    def rank(iterable: Any) -> int:
        if isinstance(iterable, Generator):
            recipe = _recipe(cx, iterable) if _is_steppable(cx, iterable) else None
            return 0 if recipe is None else min(map(rank, recipe[1]), default=0)
        return 2 if isinstance(iterable, Array) or python_type(iterable) is range else 1

    return min(range(len(iterables)), key=lambda at: rank(iterables[at]))


@primitive
def _any_ended(cx: Context, others: list[Any], position: int) -> Any:
    """With a fast path for tuples and the kernel's own lists."""
    known = sequences.collect(cx, others)
    are_plain = all(type(it) is tuple or (type(it) is Mutable and it.cls is list) for it in known)
    if not known or (are_plain and type(position) is int):
        return any(position >= len(sequences.collect(cx, items)) for items in known)
    return cx.call(_any_ended_at_run_time, others, position)


def _any_ended_at_run_time(others: list[Any], position: int) -> bool:
    return any(position >= len(other) for other in others)


@primitive
def _zipped_at_once(cx: Context, iterables: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A fast path for tuples of one length, which compiles many times faster; else `None`."""
    is_simple = all(type(items) is tuple and len(items) == len(iterables[0]) for items in iterables)
    return tuple(zip(*iterables, strict=True)) if is_simple else None


@primitive
def with_short_lengths(cx: Context, iterables: tuple[Any, ...]) -> tuple[Any, ...]:
    """Give small arrays constant lengths, if the consumer needs a constant number of items."""
    if not cx.frame.unrolled or cx.is_hand_tuned:
        return iterables
    return tuple(arrays.short_view(cx, one) if type(one) is Array else one for one in iterables)


@replaces(zip)
def _zip(*iterables: Any, strict: bool = False) -> Iterator[tuple[Any, ...]]:
    iterables = with_short_lengths(iterables)
    if (zipped := _zipped_at_once(iterables)) is not None:
        yield from zipped
        return
    leader = _leader(iterables)
    before = [indexable(other) for other in iterables[:leader]]
    after = [indexable(other) for other in iterables[leader + 1 :]]
    position = 0
    # As in Python, the leader is not advanced after an earlier iterable ends: that could raise.
    if not strict and _any_ended(before, position):
        return
    for item in iterables[leader]:
        if _any_ended(before + after, position):
            if strict:
                raise ValueError(_UNEVEN)
            return
        yield *[other[position] for other in before], item, *[other[position] for other in after]
        position += 1
        if not strict and _any_ended(before, position):
            return
    for other in before + after:
        if strict and position < len(other):
            raise ValueError(_UNEVEN)


@replaces(itertools.chain)
def _chain(*iterables: Iterable[Any]) -> Iterator[Any]:
    for iterable in iterables:
        yield from iterable


@replaces(itertools.count)
def _count(start: Any = 0, step: Any = 1) -> Iterator[Any]:
    while True:
        yield start
        start += step


@replaces(itertools.repeat)
def _repeat(object: Any, times: int | None = None) -> Iterator[Any]:
    for _ in itertools.count() if times is None else range(times):
        yield object


@replaces(itertools.product)
def _product(*iterables: Any, repeat: int = 1) -> Iterator[tuple[Any, ...]]:
    pools = [it if isinstance(it, (range, np.ndarray)) else tuple(it) for it in iterables]
    return _tuples_from(pools * repeat)


def _tuples_from(pools: list[Any]) -> Iterator[tuple[Any, ...]]:
    if not pools:
        yield ()
        return
    for head in pools[0]:
        for tail in _tuples_from(pools[1:]):
            yield head, *tail


@replaces(itertools.combinations)
def _combinations(iterable: Iterable[Any], r: int) -> Iterator[tuple[Any, ...]]:
    if r < 0:
        raise ValueError("r must be non-negative")
    return _choices(iterable if isinstance(iterable, range) else tuple(iterable), r, 0)


def _choices(pool: Any, count: int, first: int) -> Iterator[tuple[Any, ...]]:
    if count == 0:
        yield ()
        return
    positions = range(first, len(pool))
    for position in positions if isinstance(pool, range) else tuple(positions):
        for tail in _choices(pool, count - 1, position + 1):
            yield pool[position], *tail


@replaces(itertools.pairwise)
def _pairwise(iterable: Iterable[Any], /) -> Iterator[tuple[Any, Any]]:
    last = None
    for item in iterable:
        if last is not None:
            yield last[0], item
        last = (item,)


@replaces(itertools.accumulate)
def _accumulate(iterable: Iterable[Any], func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    total = None
    if initial is not None:
        total = (initial,)
        yield initial
    for item in iterable:
        total = (item if total is None else (func or operator.add)(total[0], item),)
        yield total[0]


@replaces(itertools.islice)
def _islice(iterable: Iterable[Any], *bounds: Any) -> Iterator[Any]:
    taken = slice(*bounds)
    start, stop = taken.start or 0, taken.stop
    step = 1 if taken.step is None else taken.step
    if start < 0 or step < 1 or (stop is not None and stop < 0):
        raise ValueError("the bounds of islice() cannot be negative, nor its step zero")
    if stop is not None and max(start, stop) == 0:
        return
    for position, item in enumerate(iterable):
        if position >= start and (position - start) % step == 0:
            yield item
        if stop is not None and position + 1 >= max(start, stop):
            return


@replaces(itertools.starmap)
def _starmap(function: Callable[..., Any], iterable: Iterable[Any], /) -> Iterator[Any]:
    for arguments in iterable:
        yield function(*arguments)


@replaces(itertools.takewhile)
def _takewhile(test: Callable[[Any], Any], iterable: Iterable[Any], /) -> Iterator[Any]:
    for item in iterable:
        if not test(item):
            return
        yield item
