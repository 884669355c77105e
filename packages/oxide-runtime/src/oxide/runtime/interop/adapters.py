"""`view`: choosing the adapter that describes an array, by its type or else by its protocol."""

import sys
from collections.abc import Callable
from operator import attrgetter
from types import FunctionType, NoneType
from typing import Any

import numpy as np

from oxide.runtime.interop import array_interface, cupy_arrays, dlpack, torch_tensors
from oxide.runtime.interop.layout_guards import LayoutGuard, comparing
from oxide.runtime.views import ArrayView, ViewWrapper, view_of_numpy, view_of_wrapper

_Adapter = Callable[[Any], ArrayView | None]

_PLAIN_TYPES = (bool, int, float, complex, str, tuple, list, dict, type, NoneType, FunctionType)


def _not_an_array(x: object) -> None:
    return None


def _view_of_record(record: np.void) -> ArrayView | None:
    """An element of a structured array is a view of it, so it is taken as a 0-d array."""
    return None if record.dtype.names is None else view_of_numpy(np.asarray(record))


_adapters: dict[type, _Adapter] = {
    ArrayView: ArrayView._validated,
    np.ndarray: view_of_numpy,
    **dict.fromkeys(_PLAIN_TYPES, _not_an_array),
}


def try_view(x: object) -> ArrayView | None:
    """As `rt.view`, but `None` for something that is no array, such as a NumPy number.

    Raises `TypeError` for an array that kernels cannot use, such as a sparse tensor.
    """
    adapter = _adapters.get(type(x))
    if adapter is None:
        adapter = _library_adapter(type(x))
        if adapter is None:
            return _by_protocol(x)
        _adapters[type(x)] = adapter
    return adapter(x)


def view(x: object) -> ArrayView:
    """Describe an array without copying it.

    Takes a `DeviceArray`, an `ArrayView`, an array of NumPy, PyTorch or CuPy, or anything with
    DLPack or the CUDA array interface. Raises `TypeError` unless it is one that kernels can use.
    """
    described = try_view(x)
    if described is None:
        raise TypeError(f"expected an array, got {type(x).__name__}")
    return described


_LAYOUT_GUARDS: dict[_Adapter, LayoutGuard] = {
    view_of_wrapper: LayoutGuard(
        "._view.address",
        comparing(attrgetter("_view._layout", "_device")),
        has_current_stream=False,
    ),
    cupy_arrays.view_of: LayoutGuard(
        ".data.ptr", comparing(attrgetter("dtype", "shape", "strides", "data.device_id")), True
    ),
    torch_tensors.view_of: LayoutGuard(
        ".data_ptr()",
        torch_tensors.matcher,
        True,
        torch_tensors.REFUSALS,
        torch_tensors.HAS_GRADIENT,
    ),
}


def layout_guard_for(kind: type) -> LayoutGuard | None:
    """Return the layout guard for an array type that `view` has already seen, if it has one."""
    return _LAYOUT_GUARDS.get(_adapters.get(kind, _not_an_array))


def _library_adapter(kind: type) -> _Adapter | None:
    if issubclass(kind, ViewWrapper):
        return view_of_wrapper
    if issubclass(kind, np.void):
        return _view_of_record
    if issubclass(kind, np.generic | np.dtype | type):
        return _not_an_array
    if _derives(kind, "numpy.ma", "MaskedArray"):
        raise TypeError("a kernel would ignore the mask of a masked array; pass x.filled(value)")
    if issubclass(kind, np.ndarray):
        _refuse_overrides(kind, np.ndarray, "np.asarray(x)")
        return view_of_numpy
    if _derives(kind, "torch", "Tensor"):
        if torch_tensors.has_own_dispatch(kind):
            return torch_tensors.refuse
        _refuse_overrides(kind, sys.modules["torch"].Tensor, "x.as_subclass(torch.Tensor)")
        if torch_tensors.has_own_functions(kind):
            return torch_tensors.view_of_intercepting
        return torch_tensors.view_of
    if _derives(kind, "cupy", "ndarray"):
        _refuse_overrides(kind, sys.modules["cupy"].ndarray, "x.view(type=cupy.ndarray)")
        return cupy_arrays.view_of
    return None


def _derives(kind: type, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return isinstance(base, type) and issubclass(kind, base)


def _by_protocol(x: Any) -> ArrayView | None:
    if _declared(x, "__dlpack__") and _declared(x, "__dlpack_device__"):
        return dlpack.view_of(x)
    interface = _declared(x, "__cuda_array_interface__")
    return None if interface is None else array_interface.view_of(x, interface)


def _declared(x: object, name: str) -> Any:
    """Return an attribute or `None`, without calling `__getattr__`.

    Any object gets here, and a config class's may raise anything, invent a value or add a key.
    """
    try:
        return object.__getattribute__(x, name)
    except AttributeError:
        return None


_KERNEL_OPERATIONS = (
    *("__getitem__", "__setitem__", "__len__", "__iter__", "__reversed__", "__contains__"),
    *("__getattribute__", "shape", "strides", "ndim", "size", "dtype", "itemsize"),
    *("T", "real", "imag", "transpose", "reshape", "fill"),
)
"""What a kernel implements directly on the memory, and so would ignore an override of."""

_PLAIN_SUBCLASSES = ("memmap", "recarray")
"""Accepted subclasses: their overrides only choose the class of a view, or add attributes."""


def _refuse_overrides(kind: type, base: type, remedy: str) -> None:
    """Raise `TypeError` if a subclass of `base` redefines something that a kernel would ignore."""
    for cls in kind.__mro__[: kind.__mro__.index(base)]:
        redefined = [name for name in _KERNEL_OPERATIONS if name in vars(cls)]
        if redefined and not any(cls is getattr(np, name) for name in _PLAIN_SUBCLASSES):
            raise TypeError(
                f"{kind.__name__} has its own `{redefined[0]}`, which a kernel would ignore; "
                f"for the plain array, pass {remedy}"
            )
