"""Operators and ufuncs on arrays: each is its scalar form, applied with NumPy's broadcasting."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import arrays, lengths, small_arrays
from oxide.codegen.frontend.data.small_arrays import Elements, Items, arranged, mapped
from oxide.codegen.frontend.flow.join import branch
from oxide.codegen.frontend.flow.unions import split_unions
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.kinds import BOOL, kind_of, type_of_dtype
from oxide.codegen.frontend.numbers.arithmetic import binary
from oxide.codegen.frontend.permissions import any_array, require_writable
from oxide.codegen.frontend.structure import describe
from oxide.codegen.frontend.values import MAX_ELEMENTS, Array, Partial, Record, Union

_KINDS = "buifc"
"""NumPy's `same_kind` rule casts a dtype only to one of the same or a later kind."""


def apply(
    cx: Context, function: Callable[..., Any], operands: Sequence[Any], out: Sequence[Any] = ()
) -> Any:
    """`function` of the numbers at each position of `operands`, as a ufunc applies it.

    A function that gives a tuple has several results. Each goes to a new array, or to the one at
    its position in `out` if that is not `None`.
    """
    count = len(operands)
    return split_unions(
        cx, [*operands, *out], lambda *given: _apply(cx, function, given[:count], given[count:])
    )


def merged(cx: Context, value: Any) -> Any:
    """A copy of a union of small arrays of one form, so that no operation is compiled for each."""
    if not isinstance(value, Union) or not all(isinstance(one, Array) for one in value.options):
        return value
    (_, shape), *others = {(a.dtype, lengths.expected_shape(cx, a.shape)) for a in value.options}
    if others or None in shape or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        return value
    return small_arrays.make(cx, *small_arrays.read(cx, value))


def _apply(
    cx: Context, function: Callable[..., Any], operands: Sequence[Any], out: Sequence[Any]
) -> Any:
    if len(out) == 1 and isinstance(out[0], Array):
        given = [one for one in (*operands, *out) if small_arrays.is_array_like(one)]
        is_open = all(isinstance(one, Array) and arrays.may_be_cut(cx, one) for one in given)
        if is_open or small_arrays.short(cx, out[0]) is None:
            return _update(cx, function, operands, out[0])
    read = [small_arrays.read(cx, x) if small_arrays.is_array_like(x) else x for x in operands]
    # A Python number stays one, since it adapts to the other operand's dtype.
    items = [x.items if isinstance(x, Elements) else arranged([x], ()) for x in read]
    results = mapped(function, *small_arrays.broadcast(cx, *items))
    if results.size:
        sample = results.flat[0]
    else:
        sample = function(*[x.dtype.type(1) if isinstance(x, Elements) else x for x in read])
    if type(sample) is not tuple:
        return _deliver(cx, results, sample, out[0] if out else None)
    return tuple(
        _deliver(cx, mapped(operator.itemgetter(at), results), one, out[at] if out else None)
        for at, one in enumerate(sample)
    )


def _update(
    cx: Context, function: Callable[..., Any], operands: Sequence[Any], out: Array
) -> Array:
    """Compute an output of any length in a loop."""
    from oxide.codegen.frontend.data import long_views

    views = {}
    for at, operand in enumerate(operands):
        if small_arrays.is_array_like(operand):
            # A copy of a short one can overlap nothing.
            if not isinstance(operand, Array) or not (
                arrays.may_be_cut(cx, operand) or small_arrays.short(cx, operand) is None
            ):
                operand = small_arrays.make(cx, *small_arrays.read(cx, operand))
            if len(operand.shape) > len(out.shape):
                problem = f"cannot broadcast {describe(operand)} to {describe(out)}"
                raise cx.python_error(ValueError, problem)
            fields = arrays.as_operand(cx, out, operand)
            views[at] = Record(
                long_views.Operand, fields | ({"gap": None} if operand is out else {})
            )

    def compute(*elements: Any) -> Any:
        loaded = dict(zip(views, elements, strict=True))
        result = function(*[loaded.get(at, operand) for at, operand in enumerate(operands)])
        _output(cx, out, small_arrays.dtype_of(cx, result))
        return arrays.convert_element(cx, out.dtype, result)

    cx.call(long_views.update, out, Partial(_run, (compute,), {}), tuple(views.values()))
    return out


@primitive
def _run(cx: Context, handler: Callable[..., Any], *args: Any) -> Any:
    return handler(*args)


def _deliver(cx: Context, items: Items, sample: Any, out: Any) -> Any:
    """Put a result in a new array, or in `out`. `sample` has the type of its items."""
    dtype = small_arrays.dtype_of(cx, sample)
    if out is None:
        return small_arrays.result(cx, items, dtype)
    target = small_arrays.fixed(cx, _output(cx, out, dtype))
    converted = small_arrays.cast(cx, Elements(items, dtype), out.dtype).items
    try:
        spread = np.broadcast_to(converted, target.shape)
    except ValueError:
        problem = f"an output of shape {target.shape} cannot hold a result of shape {items.shape}"
        raise cx.python_error(ValueError, problem) from None
    small_arrays.write(cx, target, spread)
    return out


def _output(cx: Context, out: Any, dtype: np.dtype[Any]) -> Array:
    """`out`, which must be able to take a result of this dtype."""
    if not isinstance(out, Array):
        raise cx.python_error(TypeError, f"`out` must be an array, not {describe(out)}")
    require_writable(cx, out)
    is_alike = dtype == out.dtype or (dtype.kind == out.dtype.kind and dtype.kind in "mM")
    if not is_alike and not 0 <= _rank(dtype) <= _rank(out.dtype):
        problem = f"cannot cast a result of {dtype} to an output of {out.dtype}"
        raise cx.python_error(TypeError, problem, "write `a = a + b` for a new array")
    return out


def _rank(dtype: np.dtype[Any]) -> int:
    type = type_of_dtype(dtype)
    return _KINDS.find("f" if type is not None and type.is_float else dtype.kind)


def binary_operator(
    cx: Context, name: str, scalar: Callable[..., Any], a: Any, b: Any, in_place: bool
) -> Any:
    """An operator with an array on either side. `scalar(name, x, y)` applies it to numbers."""
    out = [a] if in_place and isinstance(a, Array) else []
    if name == "matmul":
        return matmul(cx, a, b, *out)
    is_float = isinstance(a, Array) and _rank(a.dtype) >= _KINDS.index("f")
    if name == "pow" and is_float and type(b) is float and b == 0.5:
        return apply(cx, functools.partial(cx.call, np.sqrt), [a], out)  # As NumPy does.
    return apply(cx, lambda x, y: scalar(_on_flags(name, x, y), x, y), [a, b], out)


def _on_flags(name: str, *numbers: Any) -> str:
    """The sum of two arrays of bools is their `or`."""
    are_flags = all((kind := kind_of(x)) and kind.type is BOOL.type for x in numbers)
    return "or" if name == "add" and are_flags else name


def ufunc(cx: Context, function: np.ufunc, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call of a ufunc that has arrays or keywords."""
    name, operands, out = function.__name__, args[: function.nin], tuple(args[function.nin :])
    if unknown := kwargs.keys() - {"out", "where"}:
        hint = "convert the operands with `astype`"
        raise cx.error(f"in a kernel, `{name}` takes no `{min(unknown)}`", hint)
    if (given := kwargs.get("out")) is not None:
        out += given if type(given) is tuple else (given,)
    if len(operands) < function.nin or len(out) not in (0, function.nout):
        problem = f"`{name}` takes {function.nin} inputs and {function.nout} outputs"
        raise cx.python_error(TypeError, problem)
    if "where" in kwargs and (len(out) != 1 or out[0] is None or function is np.matmul):
        raise cx.error("`where` needs one `out`, for the other elements", "or use `np.where`")
    if function is np.matmul:
        return split_unions(cx, [*operands, *out], functools.partial(matmul, cx))

    def scalar(*numbers: Any) -> Any:
        return cx.call(np.logical_or if _on_flags(name, *numbers) != name else function, *numbers)

    if "where" in kwargs:
        masked = functools.partial(_apply_where, cx, scalar)
        return split_unions(cx, [kwargs["where"], out[0], *operands], masked)
    return apply(cx, scalar, operands, out)


def _apply_where(
    cx: Context, function: Callable[..., Any], mask: Any, out: Any, *operands: Any
) -> Any:
    """A ufunc with `where=`, which neither reads nor writes the other elements of `out`."""
    target = small_arrays.fixed(cx, any_array(cx, out))
    given = [_items(cx, one) for one in (mask, *operands)]
    places = arranged(arrays.each_element(cx, target), target.shape)
    spread = small_arrays.broadcast(cx, places, *given)
    if spread[0].shape != target.shape:
        problem = (
            f"an output of shape {target.shape} cannot hold a result of shape {spread[0].shape}"
        )
        raise cx.python_error(ValueError, problem)

    def store(place: Array, numbers: Sequence[Any]) -> None:
        result = function(*numbers)
        _output(cx, out, small_arrays.dtype_of(cx, result))
        arrays.set_item(cx, place, (), arrays.convert_element(cx, out.dtype, result))

    for place, flag, *numbers in zip(*(items.flat for items in spread), strict=True):
        branch(cx, cx.truth(flag), functools.partial(store, place, numbers), lambda: None)
    return out


def _items(cx: Context, operand: Any) -> Items:
    """A Python number stays one, since it adapts to the other operand's dtype."""
    if small_arrays.is_array_like(operand):
        return small_arrays.read(cx, operand).items
    return arranged([operand], ())


def inner_product(cx: Context, left: Sequence[Any], right: Sequence[Any], dtype: Any) -> Any:
    """The sum of the products of elements of `dtype`. Narrow floats are summed in f32."""
    type = type_of_dtype(dtype)
    if not len(left):
        return dtype.type(0)
    if type is not None and type.is_narrow_float:
        wide = [[cx.call(np.float32, x) for x in side] for side in (left, right)]
        return cx.call(dtype.type, inner_product(cx, wide[0], wide[1], np.dtype(np.float32)))
    times, plus = (
        functools.partial(binary, cx, name) if type else functools.partial(cx.call, function)
        for name, function in (
            ("mul", operator.mul),
            ("or" if dtype.kind == "b" else "add", operator.add),
        )
    )
    return functools.reduce(plus, map(times, left, right))


def matmul(cx: Context, a: Any, b: Any, out: Any = None) -> Any:
    """`a @ b`, on stacks of matrices too."""
    sides = [side for side in (a, b) if isinstance(side, Array)]
    is_long = any(small_arrays.short(cx, side) is None for side in sides)
    if is_long and out is None and all(0 < len(side.shape) <= 2 for side in sides):
        return cx.call(np.dot, a, b)
    left, right = small_arrays.read(cx, a), small_arrays.read(cx, b)
    if not left.shape or not right.shape:
        raise cx.python_error(ValueError, "`@` needs arrays with an axis", "scale with `*`")
    dtype = small_arrays.common_dtype(cx, [left.dtype, right.dtype])
    rows, columns = (small_arrays.cast(cx, side, dtype).items for side in (left, right))
    if columns.ndim > 1:
        columns = columns.swapaxes(-1, -2)
        if rows.ndim > 1:
            rows, columns = rows[..., None, :], columns[..., None, :, :]
    if rows.shape[-1] != columns.shape[-1]:
        problem = f"`@` cannot multiply arrays of shapes {left.shape} and {right.shape}"
        raise cx.python_error(ValueError, problem)
    vectors = (
        arranged((tuple(side[at]) for at in np.ndindex(side.shape[:-1])), side.shape[:-1])
        for side in (rows, columns)
    )
    sums = mapped(
        lambda x, y: inner_product(cx, x, y, dtype), *small_arrays.broadcast(cx, *vectors)
    )
    return _deliver(cx, sums, dtype.type(0), out)


def truth(cx: Context, array: Array) -> Any:
    """`bool(array)`, which only an array of one element has."""
    if (one := small_arrays.short(cx, array, 1)) is not None and 0 not in one.shape:
        return cx.truth(small_arrays.read(cx, one).items.flat[0])
    raise cx.python_error(
        ValueError,
        f"the truth of {describe(array)} is ambiguous",
        "test `a.any()`, `a.all()`, `len(a)` or `a is None`",
    )
