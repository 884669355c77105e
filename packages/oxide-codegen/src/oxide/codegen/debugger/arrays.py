"""Arrays as an interpreted thread sees them: NumPy's, with a kernel's stores and elements."""

import math
import operator
from functools import cache
from typing import Any

import numpy as np

from oxide.codegen.frontend.data import records
from oxide.codegen.frontend.kinds import COMPLEX_TYPES, kind_of, number_kind
from oxide.codegen.frontend.values import MAX_ELEMENTS
from oxide.runtime.abi.signature import TIME_CLASSES
from oxide.runtime.layout import address_of, array_at, c_layout
from oxide.runtime.transfer import host_array
from oxide.runtime.views import ArrayView

NDArray = np.ndarray[Any, Any]

UNWRITTEN = 0xFF
"""Every byte of memory that is not initialised. That is a NaN or -1, and so hard to miss."""

_get, _set = np.ndarray.__getitem__, np.ndarray.__setitem__
_BYTE = np.dtype(np.uint8)


class KernelArray(NDArray):
    """An argument, a shared array or a per-thread array. Loads are NumPy's own, for speed."""

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.dtype.kind != "f" or value is None:
            value = storable(self.dtype[key] if type(key) is str else self.dtype, value)
        _set(self, key, value)

    def fill(self, value: Any) -> None:
        self[...] = value

    def chunk(self, index: Any, size: int) -> Any:
        if (start := operator.index(index) * size) < 0:
            raise IndexError("a chunk's index cannot be negative")
        return self[start : start + size]

    def reshape(self, *shape: Any, **options: Any) -> Any:
        reshaped = super().reshape(*shape, **options)
        return self._as_view(reshaped, "cannot reshape an array that is not contiguous")

    def ravel(self, *order: Any, **options: Any) -> Any:
        flat = super().ravel(*order, **options)
        return self._as_view(flat, "use `flatten()`: `ravel` cannot take an array with gaps")

    def _as_view(self, result: Any, problem: str) -> Any:
        # A kernel copies only a small array that it has made, since it knows that one's strides.
        if self.size <= MAX_ELEMENTS and allocation_of(self)[0].flags.owndata:
            return result
        if self.size and not np.may_share_memory(self, result):
            raise ValueError(f"{problem} without a copy")
        return result

    def __round__(self: Any, *digits: int) -> Any:
        """A 0-d array stands for its element."""
        return round(self[()], *digits)

    def astype(self, dtype: Any, *args: Any, **options: Any) -> Any:
        if np.dtype(dtype).kind not in "iu" or self.dtype.kind in "biu":
            return super().astype(dtype, *args, **options)
        converted = np.empty_like(self, dtype)
        converted[...] = self
        return converted

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """As for a plain array, a reduction gives a scalar."""
        return _get(array, ()) if return_scalar else array.view(type(self))

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))

    def __str__(self) -> str:
        return str(self.view(np.ndarray))


class Fields:
    """Makes the fields of a structured array, or of one of its elements, attributes too."""

    __slots__ = ()

    def __getattr__(self: Any, name: str) -> Any:
        if name not in (self.dtype.names or ()):
            raise AttributeError(f"{self.dtype} has no field {name!r}")
        return self[name]

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name in (self.dtype.names or ()):
            self[name] = value
        else:
            super().__setattr__(name, value)


class Record(np.void, Fields):  # type: ignore[misc]
    """An element of a structured array. As in NumPy, it is a view."""

    __setattr__ = Fields.__setattr__

    def __getitem__(self, key: Any) -> Any:
        field = super().__getitem__(key)
        if isinstance(field, np.void):
            return field.view((Record, field.dtype))
        return field.view(array_class(field.dtype, True)) if type(field) is np.ndarray else field

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, storable(self.dtype[key], value))

    def __repr__(self) -> str:
        return repr(self.view((np.void, self.dtype)))


class StructuredArray(Fields, KernelArray):
    """Its elements are records, or instances of a frozen dataclass or a named tuple."""

    def __getitem__(self, key: Any) -> Any:
        item = _get(self, key)
        if not isinstance(item, np.void):
            return item
        if records.class_of(item.dtype):
            return _instance(item)
        return _get(self.view((Record, self.dtype), np.ndarray), key)


class UnwrappedArray(StructuredArray):
    """An array of a kernel with `negative_indices=False`."""

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(_not_negative(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(_not_negative(key), value)


def array_class(dtype: np.dtype[Any], negative_indices: bool) -> type[KernelArray]:
    if not negative_indices:
        return UnwrappedArray
    return StructuredArray if dtype.names else KernelArray


def _not_negative(key: Any) -> Any:
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, int | np.integer) and part < 0:
            raise IndexError(f"index {part} is out of bounds")
    return key


def _instance(element: Any, weak: bool = False) -> Any:
    """The object that a structured element holds. As in a copy, no `__init__` runs."""
    cls = records.class_of(element.dtype)
    if cls is None:
        return element.item() if weak else element
    fields = element.dtype.fields
    names = element.dtype.names
    return new_object(cls, {name: _instance(element[name], fields[name][2].weak) for name in names})


def new_object(cls: type, fields: dict[Any, Any]) -> Any:
    """An instance with these fields, made without running any of the class's code."""
    if issubclass(cls, tuple):
        return tuple.__new__(cls, fields.values())
    values = [*fields.values()]
    if issubclass(cls, complex | np.complexfloating):
        return COMPLEX_TYPES[number_kind(values[0])](complex(*values))
    if cls in TIME_CLASSES:
        return values[0].view(*fields)
    if cls in (range, slice):
        return cls(*values)
    instance: Any = cls.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance


def storable(dtype: np.dtype[Any], value: Any) -> Any:
    """`value` in a form from which NumPy stores what a kernel does."""
    if type(value) is dtype.type or type(value) is int:
        return value
    if value is None:  # NumPy would store a NaN.
        raise TypeError("cannot store None in an element")
    dtype = dtype.base
    if (names := dtype.names) is not None:
        if type(value) is not tuple and type(value) is records.class_of(dtype):
            value = tuple(getattr(value, name) for name in names)
        if isinstance(value, tuple) and len(value) == len(names):
            return tuple(
                storable(dtype[name], item) for name, item in zip(names, value, strict=True)
            )
    elif dtype.kind not in "iu":
        return value
    elif (kind := kind_of(value)) is not None:
        return _saturated(dtype, float(value)) if kind.type.is_float else value
    elif isinstance(value, np.ndarray) and value.dtype.kind not in "biu":
        return storable(dtype, value.astype(np.float64).tolist())
    return [storable(dtype, item) for item in value] if isinstance(value, tuple | list) else value


def _saturated(dtype: np.dtype[Any], number: float) -> int:
    """Raises `ValueError` for a NaN, as `int` does."""
    low, high = _limits(dtype)
    return low if number < low else high if number > high else int(number)


@cache
def _limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def over_view(view: ArrayView, cls: type[KernelArray], is_writable: bool) -> KernelArray:
    """An array on the memory of a launch's array, which the host can reach."""
    plain, low, high = host_array(view), view._layout.low, view._layout.high
    if plain.size:
        memory = array_at(view.address + low, c_layout(_BYTE, (high - low,)), keep=view)
        plain = np.ndarray(plain.shape, plain.dtype, memory, -low, plain.strides)
    array = plain.view(cls)
    array.flags.writeable = is_writable
    return array


def allocation_of(array: NDArray) -> tuple[NDArray, int]:
    """The array that holds the memory of `array`, and how many bytes into that it starts."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    return whole, address_of(array) - address_of(whole)


def view_at(
    memory: NDArray, offset: int, shape: tuple[int, ...], dtype: Any, cls: type[KernelArray]
) -> KernelArray:
    """A dense array at `offset` bytes into `memory`.

    The language takes the address of an element before it tests whether that exists. So one that is
    outside `memory` is allowed, and is an array by itself.
    """
    if 0 <= offset <= memory.nbytes - math.prod(shape) * dtype.itemsize:
        return cls(shape, dtype, memory, offset)
    return np.zeros(shape, dtype).view(cls)
