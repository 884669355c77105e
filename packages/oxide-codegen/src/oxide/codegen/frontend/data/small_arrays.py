"""Small arrays as values: reads all the elements of one, and makes a new one from elements.

A result is a per-thread array, so its views and aliases need no rules of their own. The pass
`promote_locals` then turns its loads and stores into SSA values.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from oxide.codegen.frontend.context import Context, UnrollError
from oxide.codegen.frontend.data import arrays, lengths, sequences
from oxide.codegen.frontend.flow.unions import split_union
from oxide.codegen.frontend.kinds import COMPLEX_TYPES, Kind, kind_of, number_kind, type_of_dtype
from oxide.codegen.frontend.numbers import complexes
from oxide.codegen.frontend.numbers.conversion import convert
from oxide.codegen.frontend.numbers.mixed import cases_of, is_mixed
from oxide.codegen.frontend.numbers.promotion import require_one_dtype
from oxide.codegen.frontend.permissions import require_whole
from oxide.codegen.frontend.structure import describe, is_complex, is_time, python_type
from oxide.codegen.frontend.values import MAX_ELEMENTS, Array, Union

Items = NDArray[Any]
"""An array of the evaluator's values. NumPy only arranges them: never compute with one."""


class Elements(NamedTuple):
    """The contents of an array. Each item is a NumPy scalar of `dtype`, constant or not."""

    items: Items
    dtype: np.dtype[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.items.shape


def arranged(values: Iterable[Any], shape: Sequence[int]) -> Items:
    """`values`, which are in C order, in an array of this shape."""
    return np.fromiter(values, object, math.prod(shape)).reshape(shape)


def is_array_like(value: Any) -> bool:
    """Whether NumPy would take `value` as an array, and not as a number."""
    return issubclass(python_type(value), np.ndarray | tuple | list | range)


def short(cx: Context, array: Array, most: int = MAX_ELEMENTS) -> Array | None:
    """`array` with a constant shape, if it has at most `most` elements; otherwise `None`.

    The kernel is then specialised on those lengths.
    """
    require_whole(cx, array)
    return lengths.short_view(cx, array, most)


def fixed(cx: Context, array: Array) -> Array:
    """As `short`, but an array that is too long to hold is refused."""
    found = short(cx, array)
    return _refuse_shape(cx, array.shape) if found is None else found


def fixed_shape(cx: Context, shape: tuple[Any, ...]) -> tuple[int, ...]:
    """The shape of a result, as constants. One that is too long to hold is refused."""
    found = lengths.short_shape(cx, shape, MAX_ELEMENTS)
    return _refuse_shape(cx, shape) if found is None else found


def _refuse_shape(cx: Context, shape: tuple[Any, ...]) -> NoReturn:
    known = lengths.expected_shape(cx, shape)
    loop = "loop over the elements, as in `for k in range(len(a)): out[k] = a[k] + b[k]`"
    limit = f"a thread holds arrays of up to {MAX_ELEMENTS} elements as values"
    if None not in known:
        raise cx.error(f"{limit}, and this one has shape {known}", loop)
    raise UnrollError(
        f"{limit}, and this one's length is known only at run time",
        f"{loop}; or give the length, as in `a.reshape(3)` or `ox.spec(ox.f32, shape=(None, 3))`",
        cx.location,
    )


def read(cx: Context, value: Any, dtype: np.dtype[Any] | None = None) -> Elements:
    """The elements of `np.asarray(value, dtype)`: of an array, a number or nested sequences."""
    if isinstance(value, Union):
        return _read_union(cx, value, dtype)
    if isinstance(value, Array):
        array = fixed(cx, value)
        loaded = (arrays.load(cx, element) for element in arrays.each_element(cx, array))
        found = Elements(arranged(loaded, array.shape), array.dtype)
        return found if dtype is None else cast(cx, found, dtype)
    if not is_array_like(value):
        dtype = dtype_of(cx, value) if dtype is None else dtype
        return Elements(arranged([_as_element(cx, value, dtype)], ()), dtype)
    parts = [read(cx, item, dtype) for item in sequences.collect(cx, value)]
    if len({part.shape for part in parts}) > 1:
        raise cx.python_error(ValueError, "an array needs sequences of equal lengths")
    if dtype is None:
        dtype = common_dtype(cx, [part.dtype for part in parts])
    flat = (item for part in parts for item in cast(cx, part, dtype).items.flat)
    return Elements(arranged(flat, (len(parts), *(parts[0].shape if parts else ()))), dtype)


def _read_union(cx: Context, value: Union, dtype: np.dtype[Any] | None) -> Elements:
    forms = set()

    def option(one: Any) -> tuple[Any, ...]:
        found = read(cx, one, dtype)
        forms.add((found.shape, found.dtype))
        if len(forms) > 1:
            raise cx.error(
                f"this is {describe(value)}, depending on the path taken",
                "give it one shape and dtype on every path",
            )
        return tuple(found.items.flat)

    flat = split_union(cx, value, option)
    ((shape, found),) = forms
    return Elements(arranged(flat, shape), found)


def make(cx: Context, items: Items, dtype: np.dtype[Any] | None = None) -> Array:
    """A new per-thread array of `items`. Its dtype is by default their common one."""
    if dtype is None:
        dtype = common_dtype(cx, [dtype_of(cx, item) for item in items.flat])
    array = arrays.allocate(cx, "local", fixed_shape(cx, items.shape), dtype)
    write(cx, array, items)
    return array


def result(cx: Context, items: Items, dtype: np.dtype[Any] | None = None) -> Any:
    """As `make`, but a 0-d result is a number, as a ufunc's is."""
    return make(cx, items, dtype) if items.ndim else items[()]


def write(cx: Context, array: Array, items: Items) -> None:
    """Store `items` in an array of the same constant shape. The caller checks the permission."""
    for element, item in zip(arrays.each_element(cx, array), items.flat, strict=True):
        arrays.assign(cx, element, item)


def mapped(function: Callable[..., Any], *operands: Items) -> Items:
    """`function` of the items at each position of arrays of one shape."""
    return arranged(map(function, *(items.flat for items in operands)), operands[0].shape)


def broadcast(cx: Context, *operands: Items) -> list[Items]:
    """The operands with one shape, by NumPy's rules."""
    try:
        shape = np.broadcast_shapes(*(items.shape for items in operands))
    except ValueError:
        shapes = " ".join(str(items.shape) for items in operands)
        problem = f"operands could not be broadcast together with shapes {shapes}"
        raise cx.python_error(ValueError, problem) from None
    return [np.broadcast_to(items, fixed_shape(cx, shape)) for items in operands]


def cast(cx: Context, elements: Elements, dtype: np.dtype[Any]) -> Elements:
    """The elements converted as `astype` converts them."""
    if elements.dtype == dtype:
        return elements
    return Elements(mapped(lambda item: _as_element(cx, item, dtype), elements.items), dtype)


def common_dtype(cx: Context, dtypes: Sequence[np.dtype[Any]]) -> np.dtype[Any]:
    """The dtype that NumPy promotes these to; f64 if there are none."""
    first, *others = dict.fromkeys(dtypes) or [np.dtype(float)]
    if others and any(dtype.kind in "mM" for dtype in (first, *others)):
        return cx.call_on_host(np.result_type, first, *others)  # type: ignore[no-any-return]
    product = first.type(0) if others else None
    for other in others:
        product = cx.call(np.multiply, product, other.type(0))
    return np.dtype(python_type(product)) if others else first


def dtype_of(cx: Context, number: Any) -> np.dtype[Any]:
    """The dtype of `np.array(number)`."""
    if is_time(number):
        return cx.attribute(number, "dtype")  # type: ignore[no-any-return]
    if not (kind_of(number) or is_complex(number)):
        raise cx.python_error(TypeError, f"an array needs numbers, not {describe(number)}")
    if is_mixed(number):
        require_one_dtype(cx, [number_kind(case.number) for case in cases_of(number)])
    return np.dtype(number_kind(number).python_type if kind_of(number) else python_type(number))


def _as_element(cx: Context, number: Any, dtype: np.dtype[Any]) -> Any:
    if is_time(number):
        return cx.call(cx.attribute(number, "astype"), dtype)
    if dtype.kind in "mM":
        return cx.call(dtype.type, number, np.datetime_data(dtype))
    if (kind_of(number) or is_complex(number)) and dtype.kind == "c":
        kind = next(kind for kind, cls in COMPLEX_TYPES.items() if cls is dtype.type)
        return complexes.assemble(cx, *complexes.parts(number), kind)
    if (type := type_of_dtype(dtype)) is None or kind_of(number) is None:
        raise cx.python_error(TypeError, f"cannot convert {describe(number)} to {dtype}")
    return convert(cx, number, Kind(type))
