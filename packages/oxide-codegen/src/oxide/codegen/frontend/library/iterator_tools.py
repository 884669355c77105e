"""`itertools`, written in the kernel language."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from oxide.codegen.frontend.natives import replaces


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
