"""`zip`, and the built-in iterators that it can step through by position.

A generator's body is inlined around the loop that consumes it, so only one can drive a `zip`.
The other iterables are indexed.
"""

import ast
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import sequences
from oxide.codegen.frontend.data.attributes import special_method
from oxide.codegen.frontend.inlining import closure_of
from oxide.codegen.frontend.natives import primitive, replaces
from oxide.codegen.frontend.source.definition import FIRST_ITERABLE
from oxide.codegen.frontend.structure import python_type
from oxide.codegen.frontend.values import Array, Generator, Partial, Record

_UNEVEN = "the arguments of zip() differ in length"


@replaces(enumerate)
def _enumerate(iterable: Iterable[Any], start: int = 0) -> Iterator[tuple[int, Any]]:
    start = operator.index(start)
    for item in iterable:
        yield start, item
        start += 1


@replaces(map)
def _map(function: Callable[..., Any], *iterables: Any) -> Iterator[Any]:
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
    """Items that are computed when asked for, from a position and what `sources` have there."""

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
    """The fields of a `_Computed`, if `generator` gives one item for each of its sources'."""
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
    """All its items, if it makes no difference that they are computed early."""
    start, since = cx.checkpoint(), cx.now()
    items = sequences.collect(cx, generator)
    assigns = any(
        slot.born < since and slot.key and slot.key[1] != "state"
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


def _any_ended(others: list[Any], position: int) -> bool:
    return any(position >= len(other) for other in others)


@primitive
def _zipped_at_once(cx: Context, iterables: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The items, if they come from equally long tuples. That compiles many times faster."""
    is_simple = all(type(items) is tuple and len(items) == len(iterables[0]) for items in iterables)
    return tuple(zip(*iterables, strict=True)) if is_simple else None


@replaces(zip)
def _zip(*iterables: Any, strict: bool = False) -> Iterator[tuple[Any, ...]]:
    if (zipped := _zipped_at_once(iterables)) is not None:
        yield from zipped
        return
    leader = _leader(iterables)
    before = [indexable(other) for other in iterables[:leader]]
    after = [indexable(other) for other in iterables[leader + 1 :]]
    position = 0
    # The leader is not advanced once an iterable ahead of it has ended, since that could raise.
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
