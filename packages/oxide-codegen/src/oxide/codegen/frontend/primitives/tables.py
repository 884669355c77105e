"""Arrays in constant memory."""

from typing import Any

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import views
from oxide.codegen.frontend.flow.unions import each_of
from oxide.codegen.frontend.natives import primitive
from oxide.codegen.frontend.values import Array, Provenance, Scalar
from oxide.ir.dialects.core import TABLE_ALIGN

MAX_CONSTANT_BYTES = 64 * 1024


@primitive
def constant_array(cx: Context, data: Any, layout: Any) -> Any:
    """An array of the bytes in `data`. Its dtype and shape are the base and shape of `layout`."""
    return each_of(cx, (data, layout), lambda *options: _place(cx, *options))


def _place(cx: Context, data: bytes, layout: np.dtype[Any]) -> Array:
    text, tables = data.hex(), cx.kernel.attributes.get("tables", ())
    if text not in tables:
        tables = (*tables, text)
        total = sum(size + -size % TABLE_ALIGN for size in (len(table) // 2 for table in tables))
        if total > MAX_CONSTANT_BYTES:
            raise cx.error(
                f"the kernel's tables need {total} bytes of constant memory,"
                f" and a GPU has {MAX_CONSTANT_BYTES}",
                "use a plain array for the largest",
            )
    pointer = Scalar(cx.value("constant_table", [], ir.CONSTANT, number=tables.index(text)))
    cx.kernel.attributes["tables"] = tables
    dtype, provenance = layout.base, Provenance("a constant table", "read", -1)
    strides = views.contiguous_strides(cx, layout.shape, dtype.itemsize)
    return Array(pointer, dtype, layout.shape, strides, provenance, dtype.alignment)
