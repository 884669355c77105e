"""Arrays in constant memory."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import arrays, tables
from oxide.codegen.frontend.flow.unions import each_of
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.values import Array, Provenance, Scalar
from oxide.codegen.target import MAX_CONSTANT_BYTES
from oxide.ir.dialects.core import TABLE_ALIGN

_placed = WeakKeyDictionary[Context, frozenset[bytes]]()


@primitive
def constant_array(cx: Context, data: Any, layout: Any) -> Any:
    """An array of the bytes in `data`. Its dtype and shape are the base and shape of `layout`."""
    return each_of(cx, (data, layout), lambda *options: _place(cx, *options))


def _place(cx: Context, data: bytes, layout: np.dtype[Any]) -> Array:
    placed = _placed.get(cx, frozenset()) | {data}
    total = sum(len(table) + -len(table) % TABLE_ALIGN for table in placed)
    if total > MAX_CONSTANT_BYTES:
        raise cx.error(
            f"the kernel's tables need {total} bytes of constant memory,"
            f" and a GPU has {MAX_CONSTANT_BYTES}",
            "use a plain array for the largest",
        )
    pointer = Scalar(tables.place(cx, data.hex()))
    _placed[cx] = placed
    dtype, provenance = layout.base, Provenance("a constant table", "read", -1)
    strides = arrays.contiguous_strides(cx, layout.shape, dtype.itemsize)
    return Array(pointer, dtype, layout.shape, strides, provenance, dtype.alignment)
