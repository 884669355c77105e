"""Loads and stores of several adjacent elements at once."""

from collections.abc import Iterable, Sequence
from typing import Any

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend import primitives
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.markers import unroll
from oxide.lang.dtypes import Integer
from oxide.runtime.abi import VECTOR_BYTES


def wide_run(array: Any, start: int, count: int) -> tuple[Any, int, bool]:
    """Where `array[start : start + count]` begins, the alignment that wide accesses to it need,
    and whether it is whole and has that."""
    is_uniform = primitives.is_uniform(array)
    if array.ndim != 1 or not primitives.constant(count) or count < 1:
        raise CompileError("a vector is a constant, positive number of elements of a 1-d array")
    size = count * array.itemsize
    align = min(size & -size, VECTOR_BYTES)
    first = primitives.unchecked(array, start * array.itemsize)
    adjacent = array.strides[0] == array.itemsize
    aligned = primitives.address(first) % align == 0
    whole = (start >= 0) & (start <= len(array) - count)
    return first, align, is_uniform and adjacent & aligned & whole


def load_vector(array: Any, start: Integer, count: int, fill: Any = None) -> tuple[Any, ...]:
    """The `count` elements of a 1-d array from `start`, in as few loads as their alignment allows.

    Those beyond the end are `fill`; with no `fill` they raise `IndexError`, as does a negative
    `start`. Raises `CompileError` unless `count` is a positive constant.
    """
    start, count = primitives.as_position(start), primitives.as_position(count)
    first, align, is_wide = wide_run(array, start, count)
    if is_wide:
        return primitives.load_adjacent(first, count, align)  # type: ignore[no-any-return]
    return load_singly(array, start, count, fill)


def load_singly(array: Any, start: int, count: int, fill: Any) -> tuple[Any, ...]:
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
    first, align, is_wide = wide_run(array, start, len(items))
    if is_wide:
        primitives.store_adjacent(first, items, align)
    else:
        store_singly(array, start, items, clip)


def store_singly(array: Any, start: int, items: Sequence[Any], clip: bool) -> None:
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
