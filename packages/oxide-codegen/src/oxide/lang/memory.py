"""Shared memory, and loads and stores of several elements at once."""

from collections.abc import Sequence
from typing import Any

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend import primitives
from oxide.codegen.frontend.markers import unroll
from oxide.runtime.abi import VECTOR_BYTES


def shared(shape: int | Sequence[int], dtype: Any) -> Any:
    """An uninitialised array that the threads of a block share. `shape` must be a constant.

    Each place that calls this gets one array, however often it runs.
    Raises `CompileError` if the kernel's arrays together are more than the chip has.
    """
    return primitives.allocate_shared(shape, dtype)


def dynamic_shared(dtype: Any) -> Any:
    """The shared memory that the launch's `shared_bytes` asked for, as a 1-d array."""
    return primitives.dynamic_shared(dtype)


def _run(array: Any, start: int, count: int) -> tuple[Any, int, bool]:
    """Where `array[start : start + count]` begins, the alignment that wide accesses to it need,
    and whether it is whole and has that."""
    if array.ndim != 1 or not primitives.constant(count) or count < 1:
        raise CompileError("a vector is a constant, positive number of elements of a 1-d array")
    size = count * array.itemsize
    align = min(size & -size, VECTOR_BYTES)
    first = primitives.unchecked(array, start * array.itemsize)
    adjacent = array.strides[0] == array.itemsize
    aligned = primitives.address(first) % align == 0
    return first, align, adjacent & aligned & (start >= 0) & (start <= len(array) - count)


def load_vector(array: Any, start: int, count: int, fill: Any = None) -> tuple[Any, ...]:
    """The `count` elements of a 1-d array from `start`, in as few loads as their alignment allows.

    Those beyond the end are `fill`; with no `fill` they raise `IndexError`, as does a negative
    `start`.
    """
    start = primitives.as_position(start)
    first, align, is_wide = _run(array, start, count)
    if is_wide:
        return primitives.load_adjacent(first, count, align)  # type: ignore[no-any-return]
    primitives.expect(start >= 0, IndexError, f"a vector cannot start at {start}")
    if fill is None:
        return tuple(array[start + k] for k in range(count))
    beyond = array.dtype.type(fill)
    return tuple(array[start + k] if k < len(array) - start else beyond for k in range(count))


def store_vector(array: Any, start: int, values: Sequence[Any], clip: bool = False) -> None:
    """Write `values` to a 1-d array from `start`, in as few stores as their alignment allows.

    With `clip`, those beyond the end are dropped; without, they raise `IndexError`, as does a
    negative `start`.
    """
    start = primitives.as_position(start)
    first, align, is_wide = _run(array, start, len(values))
    if is_wide:
        primitives.store_adjacent(first, values, align)
        return
    primitives.expect(start >= 0, IndexError, f"a vector cannot start at {start}")
    for k in unroll(range(len(values))):
        if not clip or k < len(array) - start:
            array[start + k] = values[k]
