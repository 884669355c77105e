"""Arrays that the threads of a block share."""

import math
from collections.abc import Sequence
from typing import Any

from oxide.codegen.frontend import primitives
from oxide.lang.dtypes import Integer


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
