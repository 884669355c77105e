"""Enforces what a parameter's annotation allows: `Array` reads, `Disjoint` owns a part."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.structure import describe
from oxide.codegen.frontend.values import Array, Scalar
from oxide.runtime.abi import Access


def require_writable(cx: Context, array: Array) -> None:
    if subject := array.provenance.restricted_by:
        raise cx.error(
            f"`{array.provenance.name}` is read-only here: {subject} is declared as an `ox.Array`",
            "annotate that as `ox.Mut`",
        )
    if array.provenance.access == "read":
        raise cx.error(
            f"`{array.provenance.name}` is read-only: an `ox.Array`, or an array reached by name",
            "pass it as an argument annotated `ox.Disjoint` or `ox.Mut`",
        )


def require_whole(cx: Context, array: Array) -> None:
    """Refuse to let a `Disjoint` be used other than through an owned index."""
    if array.provenance.access == "disjoint":
        raise _not_opened(cx, array)


def any_array(cx: Context, array: Any) -> Array:
    """`array`, which must be an array."""
    if not isinstance(array, Array):
        raise cx.python_error(TypeError, f"expected an array, not {describe(array)}")
    return array


def whole_array(cx: Context, value: Any) -> Array:
    """`value`, which must be an array and no `Disjoint`."""
    array = any_array(cx, value)
    require_whole(cx, array)
    return array


def _not_opened(cx: Context, array: Array) -> CompileError:
    name = array.provenance.name
    return cx.error(
        f"`{name}` is an `ox.Disjoint`, which only an owned index opens",
        f"index it with `ox.index()`, `ox.index_2d()` or `ox.grid_stride(n)` exactly as they"
        f" come, or annotate `{name}: ox.Mut`",
    )


def open_disjoint(
    cx: Context, array: Array, keys: Sequence[Any], chunk: int | None = None
) -> Array:
    """`array`, free to be indexed by `keys`, which must begin with a whole owned index."""
    owners = [key.owned if isinstance(key, Scalar) else None for key in keys]
    first = owners[0] if owners else None
    leading = owners[: first.axes] if first else []
    if first is None or set(leading) != {first._replace(axis=axis) for axis in range(first.axes)}:
        raise _not_opened(cx, array)
    name = array.provenance.name
    if cx.opened.setdefault(name, (leading, chunk)) != (leading, chunk):
        raise cx.error(
            f"`{name}` is an `ox.Disjoint` and was opened another way before, so two threads"
            " could reach one element",
            f"index it the same way everywhere, or annotate `{name}: ox.Mut`",
        )
    cx.emit("gpu.require", what="index_dims", value=first.launch_dims)
    access: Access = "read" if array.provenance.restricted_by else "mut"
    return replace(array, provenance=array.provenance._replace(access=access))
