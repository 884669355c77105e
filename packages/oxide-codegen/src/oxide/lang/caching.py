"""Hints to the GPU's caches. They change no result, and the CPU device has no use for them."""

import operator
from collections.abc import Iterator
from typing import Any, Literal, TypeVar

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.primitives import address, constant, hints, memory_space, unchecked
from oxide.lang.dtypes import Integer
from oxide.lang.hardware import target
from oxide.runtime.abi.swizzling import CHUNK_BYTES

A = TypeVar("A")
Hint = Literal["streaming", "last_use", "bypass_l1", "no_allocate", "evict_first", "evict_last"]

# The qualifier of a load, that of a store, and the priority in L2.
_HINTS = {
    "streaming": (".cs", ".cs", ""),
    "last_use": (".lu", ".cs", ""),
    "bypass_l1": (".cg", ".cg", ""),
    "no_allocate": (".L1::no_allocate", ".L1::no_allocate", ""),
    "evict_first": (".L1::evict_first", ".L1::evict_first", "evict_first"),
    "evict_last": (".L1::evict_last", ".L1::evict_last", "evict_last"),
}
_HINT_LIST = ", ".join(_HINTS)
_LINE_BYTES = 128
# A warp issues its lanes' bulk prefetches one at a time, so short runs go line by line.
_LEAST_BULK, _MOST_BULK = 1024, 16 * 1024


def cache_hint(array: A, hint: Hint) -> A:
    """The same array, whose loads and stores, and those of its views, carry `hint`.

    A `Disjoint` stays one. Only global memory is affected, and neither atomics nor copies are.
    Raises `CompileError` for an unknown hint.
    """
    if not constant(hint) or hint not in _HINTS:
        raise CompileError(f"a cache hint is a constant, and one of {_HINT_LIST}")
    load, store, priority = _HINTS[hint]
    # L2 has had priorities since Ampere.
    cache = load, store, priority if target.has("async_copy") else ""
    return hints.with_cache(array, cache)  # type: ignore[no-any-return]


def prefetch(
    array: Any,
    index: Integer | tuple[Integer, ...],
    count: Integer = 1,
    level: Literal["L1", "L2"] = "L2",
) -> None:
    """Start to fetch `count` elements into a cache, from `array[index]` along the last axis.

    Those that do not exist are skipped, and a negative index does not count from the end. This is
    no access, so it cannot race. Raises `CompileError` unless `array` is in global memory and
    `index` has an integer for each axis.
    """
    array = hints.read_only(array)
    indices = tuple(map(operator.index, index if isinstance(index, tuple) else (index,)))
    count = operator.index(count)
    if not constant(level) or level not in ("L1", "L2"):
        raise CompileError('the level of a cache is "L1" or "L2"')
    if memory_space(array) != "global" or not 0 < len(indices) == array.ndim:
        raise CompileError("this prefetches from an argument, with an integer for each of its axes")
    if target.is_gpu:
        for offset, nbytes in _requests(array, indices, count, level == "L2" and target.has("tma")):
            hints.start_prefetch(unchecked(array, offset), level, *nbytes)


def _requests(
    array: Any, indices: tuple[int, ...], count: int, has_bulk: bool
) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Each instruction's offset in bytes, and its size if it is a bulk one."""
    row, exists = 0, True
    for at, length, stride in zip(indices[:-1], array.shape, array.strides, strict=False):
        row, exists = row + at * stride, exists & (at >= 0) & (at < length)
    start, length, stride = indices[-1], array.shape[-1], array.strides[-1]
    if constant(count) and count == 1:
        if exists & (start >= 0) & (start < length):
            yield row + start * stride, ()
        return
    # In this order nothing overflows, whatever the numbers are.
    first = min(max(start, 0), length)
    count = min(max(count, 0) + min(start, 0), length - first)
    if not exists & (count > 0):
        return
    if stride != array.itemsize:
        for at in range(first, first + count):
            yield row + at * stride, ()
        return
    # Rounding to a chunk or a line stays in the array's pages.
    base, nbytes = address(array), count * array.itemsize
    begin = base + row + first * stride
    if has_bulk and nbytes >= _LEAST_BULK:
        end = (begin + nbytes + CHUNK_BYTES - 1) & -CHUNK_BYTES
        for at in range(begin & -CHUNK_BYTES, end, _MOST_BULK):
            yield at - base, (min(end - at, _MOST_BULK),)
    else:
        for at in range(begin & -_LINE_BYTES, begin + nbytes, _LINE_BYTES):
            yield at - base, ()
