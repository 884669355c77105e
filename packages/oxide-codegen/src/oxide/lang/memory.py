"""Shared memory, fences, vector loads and stores, cache hints and prefetches."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar

from oxide.codegen.checker import hooks
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend import primitives
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.markers import unroll
from oxide.codegen.frontend.primitives import address, constant, hints, memory_space, unchecked
from oxide.lang.atomic import Order, Scope
from oxide.lang.dtypes import Integer, u16, u32
from oxide.lang.hardware import target
from oxide.runtime.abi import VECTOR_BYTES
from oxide.runtime.abi.architectures import CHUNK_BYTES

_WORD_DTYPES = ("uint16", "int16", "float16", "bfloat16", "uint32", "int32", "float32")
_PREDICATED_STORES = {
    2: "@$0 st.global.b16 [$1], $2;",
    4: "@$0 st.global.b32 [$1], $2;",
    8: "@$0 st.global.v2.b32 [$1], {$2, $3};",
    16: "@$0 st.global.v4.b32 [$1], {$2, $3, $4, $5};",
}


def shared(shape: int | Sequence[int], dtype: Any) -> Any:
    """An uninitialised array that the threads of a block share. `shape` must be a constant.

    `dtype` may be a frozen dataclass, whose instances the array then gives and takes. Each place
    that calls this gets one array, however often it runs.
    Raises `CompileError` if the kernel's arrays together are more than the chip has.
    """
    return primitives.allocate_shared(shape, dtype)


def dynamic_shared(
    dtype: Any, shape: Integer | Sequence[Integer] | None = None, offset: Integer = 0
) -> Any:
    """An array in the shared memory that the launch's `shared_bytes` asked for.

    It starts `offset` bytes in, and without a `shape` it is 1-d and takes all the rest. Raises
    `ValueError` if it does not fit, or if `offset` is not a multiple of the dtype's alignment.
    """
    if shape is None and primitives.constant(offset) and offset == 0:
        return primitives.dynamic_shared(dtype)
    rest = primitives.dynamic_shared(dtype, offset)
    if shape is None:
        return rest
    lengths = tuple(map(int, shape if isinstance(shape, tuple | list) else (shape,)))
    primitives.expect(min((0, *lengths)) == 0, ValueError, "a length cannot be negative")
    count = math.prod(lengths)
    primitives.expect(
        count <= len(rest),
        ValueError,
        f"the launch's dynamic shared memory has room here for {len(rest)} elements, not {count}",
    )
    return rest[:count].reshape(shape)


def fence(order: Order = "seq_cst", scope: Scope = "device") -> None:
    """Keep this thread's earlier accesses before its later ones, for the threads of `scope`.

    Raises `CompileError` for the order "relaxed", and for a scope that the chip lacks.
    """
    primitives.fence(order, scope)


def fence_async() -> None:
    """The async-proxy fence: make this thread's writes to shared memory visible to TMA and wgmma.

    Each thread that wrote calls it, before the barrier that precedes their use of the data. Raises
    `CompileError` on a chip without the feature "tma".
    """
    target.require("tma")
    if target.is_gpu:
        primitives.asm("fence.proxy.async.shared::cta;")
    else:
        hooks.fenced_proxy()


def locate_vector(array: Any, start: int, count: int) -> tuple[Any, int, bool]:
    """The start of `array[start : start + count]`, the alignment that a vector access to it needs,
    and whether it is in bounds, contiguous and so aligned."""
    is_homogeneous = primitives.is_homogeneous(array)
    if array.ndim != 1 or not primitives.constant(count) or count < 1:
        raise CompileError("a vector is a constant, positive number of elements of a 1-d array")
    size = count * array.itemsize
    align = min(size & -size, VECTOR_BYTES)
    first = primitives.unchecked(array, start * array.itemsize)
    adjacent = array.strides[0] == array.itemsize
    aligned = primitives.address(first) % align == 0
    whole = (start >= 0) & (start <= len(array) - count)
    return first, align, is_homogeneous and adjacent & aligned & whole


def load_vector(array: Any, start: Integer, count: int, fill: Any = None) -> tuple[Any, ...]:
    """The `count` elements of a 1-d array from `start`, in as few loads as their alignment allows.

    Those beyond the end are `fill`; with no `fill` they raise `IndexError`, as does a negative
    `start`. Raises `CompileError` unless `count` is a positive constant.
    """
    start, count = primitives.as_position(start), primitives.as_position(count)
    first, align, can_vectorize = locate_vector(array, start, count)
    if can_vectorize:
        return primitives.load_adjacent(first, count, align)  # type: ignore[no-any-return]
    return load_elements(array, start, count, fill)


def load_elements(array: Any, start: int, count: int, fill: Any) -> tuple[Any, ...]:
    primitives.expect(start >= 0, IndexError, f"a vector cannot start at {start}")
    if fill is None:
        return tuple(array[start + k] for k in range(count))
    beyond = primitives.as_element(array, fill)
    return tuple(array[start + k] if k < len(array) - start else beyond for k in range(count))


def store_vector(array: Any, start: Integer, values: Iterable[Any], clip: bool = False) -> None:
    """Write `values` to a 1-d array from `start`, in as few stores as their alignment allows.

    With `clip`, those beyond the end are dropped; without, they raise `IndexError`, as does a
    negative `start`. Raises `CompileError` if there are more than a whole chunk holds.
    """
    # All are read before any is written, since they may be a view of the same array.
    start, items = primitives.as_position(start), tuple(values)
    first, align, can_vectorize = locate_vector(array, start, len(items))
    if can_vectorize:
        primitives.store_adjacent(first, items, align)
    else:
        store_elements(array, start, items, clip)


def try_store(array: Any, start: Integer, bits: Iterable[Any], when: Any = True) -> bool:
    """Write `bits` to a 1-d array from `start` by one predicated store, and say whether it did.

    It does if `when` is true and the place is in bounds, contiguous and aligned to its size. `bits`
    is one u16, or 1, 2 or 4 u32s, and makes whole elements. Raises `CompileError` for other
    `bits`, and unless `array` is in global memory and has real numbers of 2 or 4 bytes.
    """
    start, words = primitives.as_position(start), tuple(bits)
    is_half = len(words) == 1 and type(words[0]) is u16
    size = 2 if is_half else 4 * len(words)
    if memory_space(array) != "global" or array.dtype.name not in _WORD_DTYPES:
        raise CompileError("this stores to an argument of real numbers of 2 or 4 bytes")
    is_words = len(words) in (1, 2, 4) and all(type(word) is u32 for word in words)
    if not (is_half or is_words) or size < array.itemsize:
        raise CompileError("`bits` is one u16, or 1, 2 or 4 u32s, and makes whole elements")
    first, align, can_vectorize = locate_vector(array, start, size // array.itemsize)
    is_due = bool(when) & can_vectorize
    if target.is_gpu:
        primitives.asm(_PREDICATED_STORES[size], is_due, first, *words, writes=(1,))
    elif is_due:
        if size > array.itemsize == 2:
            words = tuple(u16(word >> shift & 0xFFFF) for word in words for shift in (0, 16))
        primitives.store_adjacent(first, [word.view(array.dtype) for word in words], align)
    return is_due


def store_elements(array: Any, start: int, items: Sequence[Any], clip: bool) -> None:
    _require_room(array, len(items))
    primitives.expect(start >= 0, IndexError, f"a vector cannot start at {start}")
    for k in unroll(range(len(items))):
        if not clip or k < len(array) - start:
            array[start + k] = items[k]


@primitive
def _require_room(cx: Context, array: Any, count: int) -> None:
    for shape, size in cx.chunks:
        if shape is array.shape and count > size:
            raise cx.error(
                f"{count} values can never fit a chunk of {size}",
                "a vector is a tuple, which `+` joins and `*` repeats;"
                " for sums, write `[a + b for a, b in zip(u, v)]`",
            )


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
# A warp issues its lanes' bulk prefetches one at a time, so a short range goes by cache lines.
_MIN_BULK_BYTES, _MAX_BULK_BYTES = 1024, 16 * 1024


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
    """Prefetch `count` elements into a cache, from `array[index]` along the last axis.

    Elements that do not exist are skipped, and a negative index does not count from the end. A
    prefetch is not an access, so it cannot race. Raises `CompileError` unless `array` is in global
    memory and `index` has an integer for each axis.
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


def arrays_read(function: Callable[..., Any], /, *args: Any) -> tuple[Any, ...]:
    """The whole arrays in global memory that `function(*args)` may read, for `prefetch`.

    That includes those that it reaches by name. The call is compiled, but does not run.
    """
    return hints.arrays_read(function, *args)  # type: ignore[no-any-return]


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
    if has_bulk and nbytes >= _MIN_BULK_BYTES:
        end = (begin + nbytes + CHUNK_BYTES - 1) & -CHUNK_BYTES
        for at in range(begin & -CHUNK_BYTES, end, _MAX_BULK_BYTES):
            yield at - base, (min(end - at, _MAX_BULK_BYTES),)
    else:
        for at in range(begin & -_LINE_BYTES, begin + nbytes, _LINE_BYTES):
            yield at - base, ()
