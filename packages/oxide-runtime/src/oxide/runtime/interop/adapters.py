"""Choosing how to read an array, by its type."""

import sys
from collections.abc import Callable
from operator import attrgetter
from types import FunctionType, NoneType
from typing import Any

import numpy as np

from oxide.runtime.arrays.array_view import ArrayView
from oxide.runtime.arrays.device_array import DeviceArray, view_of_device_array
from oxide.runtime.interop import array_interface, cupy_arrays, dlpack, numpy_arrays, torch_tensors
from oxide.runtime.interop.glance import Glance, comparing
from oxide.runtime.interop.subclasses import require_plain

_Adapter = Callable[[Any], ArrayView | None]

_PLAIN_TYPES = (bool, int, float, complex, str, tuple, list, dict, type, NoneType, FunctionType)


def _not_an_array(x: object) -> None:
    return None


_adapters: dict[type, _Adapter] = {
    ArrayView: ArrayView._live,
    DeviceArray: view_of_device_array,
    np.ndarray: numpy_arrays.view_of,
    **dict.fromkeys(_PLAIN_TYPES, _not_an_array),
}


def try_view(x: object) -> ArrayView | None:
    """Describe an array as `rt.view` does, but return `None` for something that is no array.

    NumPy scalars are not arrays.

    Raises:
        TypeError: `x` is an array that kernels cannot use, such as a sparse tensor.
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
    DLPack or the CUDA array interface.

    Raises:
        TypeError: `x` is not an array, or is one that kernels cannot use.
    """
    described = try_view(x)
    if described is None:
        raise TypeError(f"expected an array, got {type(x).__name__}")
    return described


_GLANCES: dict[_Adapter, Glance] = {
    view_of_device_array: Glance(
        "._view.address", comparing(attrgetter("_view._layout", "_device")), picks_stream=False
    ),
    cupy_arrays.view_of: Glance(
        ".data.ptr", comparing(attrgetter("dtype", "shape", "strides", "data.device_id")), True
    ),
    torch_tensors.view_of: Glance(
        ".data_ptr()", torch_tensors.recogniser, True, torch_tensors.UNUSUAL
    ),
}


def glance_at(kind: type) -> Glance | None:
    """Return the quick way to read a type of array that has been viewed, if it has one."""
    return _GLANCES.get(_adapters.get(kind, _not_an_array))


def _library_adapter(kind: type) -> _Adapter | None:
    if issubclass(kind, np.generic | np.dtype | type):
        return _not_an_array
    if _derives(kind, "numpy.ma", "MaskedArray"):
        raise TypeError("a kernel would ignore the mask of a masked array; pass x.filled(value)")
    if issubclass(kind, np.ndarray):
        require_plain(kind, np.ndarray, "np.asarray(x)")
        return numpy_arrays.view_of
    if _derives(kind, "torch", "Tensor"):
        if torch_tensors.has_own_dispatch(kind):
            return torch_tensors.refuse
        require_plain(kind, sys.modules["torch"].Tensor, "x.as_subclass(torch.Tensor)")
        return torch_tensors.view_of
    if _derives(kind, "cupy", "ndarray"):
        require_plain(kind, sys.modules["cupy"].ndarray, "x.view(type=cupy.ndarray)")
        return cupy_arrays.view_of
    return None


def _derives(kind: type, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return isinstance(base, type) and issubclass(kind, base)


def _by_protocol(x: Any) -> ArrayView | None:
    if hasattr(x, "__dlpack__") and hasattr(x, "__dlpack_device__"):
        return dlpack.view_of(x)
    interface = getattr(x, "__cuda_array_interface__", None)
    return None if interface is None else array_interface.view_of(x, interface)
