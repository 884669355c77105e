"""NumPy's advanced indexing, by small arrays of integers or by a mask.

Each position of the index arrays selects an ordinary view. A mask selects a number of elements that
is known only at run time, so they can be assigned or updated, but are no array.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import arrays, small_arrays
from oxide.codegen.frontend.data.small_arrays import Elements, arranged, is_array_like
from oxide.codegen.frontend.flow.join import branch
from oxide.codegen.frontend.flow.unions import split_union
from oxide.codegen.frontend.kinds import kind_of
from oxide.codegen.frontend.permissions import require_writable
from oxide.codegen.frontend.values import Array, Union

_USE_WHERE = "write `np.where(mask, b, a)`, or loop over the elements"


class _Selection(NamedTuple):
    """The views that integer arrays select, and where their axes go in the result."""

    views: list[Array]
    shape: tuple[int, ...]
    """That of the index arrays, broadcast together."""
    position: int


def _read_keys(cx: Context, keys: list[Any]) -> list[Any]:
    found = [small_arrays.read(cx, key) if arrays.is_index_array(key) else key for key in keys]
    for key in found:
        if isinstance(key, Elements) and key.dtype.kind not in "biu" and key.items.size:
            problem = f"an array that is an index must hold integers or bools, not {key.dtype}"
            raise cx.python_error(IndexError, problem)
    return found


def _mask_among(cx: Context, keys: list[Any]) -> int | None:
    given = [at for at, key in enumerate(keys) if isinstance(key, Elements)]
    if not any(keys[at].dtype.kind == "b" for at in given):
        return None
    if given[1:] or any(key is None or key is ... for key in keys):
        raise cx.error("in a kernel, a mask combines only with integers and slices", _USE_WHERE)
    return given[0]


def _select(cx: Context, array: Array, keys: list[Any]) -> _Selection:
    given = [at for at, key in enumerate(keys) if isinstance(key, Elements)]
    indices = small_arrays.broadcast(cx, *(keys[at].items for at in given))
    if not indices[0].size:
        raise cx.error("in a kernel, an array that is an index cannot be empty")
    views = []
    for numbers in zip(*(items.flat for items in indices), strict=True):
        chosen = dict(zip(given, numbers, strict=True))
        key = tuple(chosen.get(at, key) for at, key in enumerate(keys))
        views.append(small_arrays.fixed(cx, arrays.view(cx, array, key)[0]))
    # As in NumPy, the new axes replace adjacent indices, and otherwise come first.
    numeric = [at for at, key in enumerate(keys) if at in given or _is_integer(key)]
    position = numeric[0] if numeric[-1] - numeric[0] < len(numeric) else 0
    if any(key is ... for key in keys[:position]):
        position = len(views[0].shape) - (len(keys) - 1 - numeric[-1])
    return _Selection(views, indices[0].shape, position)


def _is_integer(key: Any) -> bool:
    return isinstance(key, Array) or bool(kind_of(key))


def _places(cx: Context, array: Array, keys: list[Any]) -> small_arrays.Items:
    """A 0-d view of each selected element, arranged as in the result."""
    views, shape, position = _select(cx, array, keys)
    whole = small_arrays.fixed_shape(cx, (*shape, *views[0].shape))
    places = arranged((one for view in views for one in arrays.each_element(cx, view)), whole)
    return np.moveaxis(places, range(len(shape)), range(position, position + len(shape)))


def get_item(cx: Context, array: Array, keys: list[Any]) -> Array:
    keys = _read_keys(cx, keys)
    if _mask_among(cx, keys) is not None:
        problem = "in a kernel, a mask gives no array, since its length would depend on the values"
        raise cx.error(problem, _USE_WHERE)
    loaded = small_arrays.mapped(partial(arrays.load, cx), _places(cx, array, keys))
    return small_arrays.make(cx, loaded, array.dtype)


def set_item(cx: Context, array: Array, keys: list[Any], value: Any) -> None:
    if isinstance(value, Union):
        split_union(cx, value, partial(set_item, cx, array, keys))
        return
    keys = _read_keys(cx, keys)
    if (at := _mask_among(cx, keys)) is not None:
        _update_masked(cx, array, keys, at, value, lambda old, new: new)
        return
    places = _places(cx, array, keys)
    items = arranged([value], ())
    if is_array_like(value):
        items = small_arrays.read(cx, value, array.dtype).items
        items = small_arrays.mapped(partial(arrays.detached, cx, array), items)
    if small_arrays.broadcast(cx, places, items)[0].shape != places.shape:
        problem = f"cannot assign values of shape {items.shape} to {places.shape} elements"
        raise cx.python_error(ValueError, problem)
    for place, item in zip(places.flat, np.broadcast_to(items, places.shape).flat, strict=True):
        arrays.set_item(cx, place, (), item)


def augment(
    cx: Context, array: Array, keys: list[Any], value: Any, update: Callable[[Any, Any], Any]
) -> None:
    """`array[keys] += value`, or another operator, which `update` applies in place."""
    if isinstance(value, Union):
        split_union(cx, value, lambda option: augment(cx, array, keys, option, update))
        return
    read = _read_keys(cx, keys)
    if (at := _mask_among(cx, read)) is not None:
        _update_masked(cx, array, read, at, value, update)
    else:
        set_item(cx, array, keys, update(get_item(cx, array, keys), value))


def _update_masked(
    cx: Context, array: Array, keys: list[Any], at: int, value: Any, update: Callable[..., Any]
) -> None:
    mask, (before, after) = keys[at], (keys[:at], keys[at + 1 :])
    if any(not _is_integer(key) for key in before) and is_array_like(value):
        raise cx.error("in a kernel, a mask after a slice takes only a number", _USE_WHERE)
    whole = arrays.view(cx, array, (*before, *[slice(None)] * len(mask.shape), *after))[0]
    first = sum(not _is_integer(key) for key in before)
    lengths = small_arrays.fixed_shape(cx, whole.shape[first : first + len(mask.shape)])
    if lengths != mask.shape:
        problem = f"a mask of shape {mask.shape} does not match axes of lengths {lengths}"
        raise cx.python_error(IndexError, problem)
    if is_array_like(value):
        value = small_arrays.make(cx, *small_arrays.read(cx, value))
        if len(value.shape) > len(whole.shape) - len(mask.shape):
            raise cx.error("a mask takes one value for all that it selects", _USE_WHERE)

    def change(index: tuple[int, ...]) -> None:
        part = arrays.view(cx, whole, (*[slice(None)] * first, *index, ...))[0]
        arrays.set_item(cx, part, ..., update(part, value))

    require_writable(cx, whole)
    for index in np.ndindex(mask.shape):
        branch(cx, cx.truth(mask.items[index]), partial(change, index), lambda: None)
