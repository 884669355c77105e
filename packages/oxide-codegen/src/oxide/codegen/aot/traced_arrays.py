"""The arrays that a traced function sees: they have layouts, but no memory and no values."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from oxide.codegen.aot.array_libraries import LIBRARY
from oxide.codegen.aot.exploring import Symbol, refuse
from oxide.codegen.frontend.guards import is_trusted
from oxide.runtime import Device, DeviceArray, asarray, copy, placeholder, view
from oxide.runtime.arrays.device_array import BINARY_OPERATORS, UNARY_OPERATORS
from oxide.runtime.host import ArrayView, try_view
from oxide.runtime.layout import Layout
from oxide.runtime.storage import Storage
from oxide.runtime.symbolic import TRACER
from oxide.runtime.transfer import layout_for_copy

OPERATORS = [side + name for side in ("", "r") for name in BINARY_OPERATORS]
_TENSOR_NAMES = ("contiguous", "cpu", "data_ptr", "detach", "is_cuda", "numel", "numpy", "stride")
"""What tells a tensor from other arrays, for a function that does not import PyTorch."""


class Buffer(Storage):
    """An argument, an allocation or a stored array, at an address that no other has."""

    has_memory = False

    def __init__(self, device: Device, stored: int | None = None) -> None:
        super().__init__(device)
        self.address = placeholder((), np.uint8).address
        self.stored = stored
        """Its position among the stored arrays, if it is one."""

    def array(self, layout: Layout, offset: Any = 0) -> "TracedArray":
        assert self.device is not None
        return TracedArray(ArrayView(self.address + offset, layout, self, None), self.device)


def _refuse_values(*args: Any, **kwargs: Any) -> NoReturn:
    refuse(
        "branch on an array's values, or read them on the host",
        "use them in a kernel or in `ok.map`, or return the array and branch outside;"
        " allocate with `rt.empty_like`, not with NumPy",
    )


def _refuse_arithmetic(*args: Any) -> NoReturn:
    refuse("use an operator on an array", "write it with `ok.map`, `ok.matmul` or a kernel")


class TracedArray(DeviceArray):
    """A `DeviceArray` in all but its contents."""

    __slots__ = ()

    as_numpy = to_numpy = item = __array__ = __dlpack__ = __reduce__ = _refuse_values
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse_values
    __index__ = __bool__ = _refuse_values
    __cuda_array_interface__ = property(_refuse_values)
    __hash__ = DeviceArray.__hash__

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> NoReturn:
        refuse("pass an array to PyTorch", "a bundle holds only Oxide's kernels")

    @property
    def dtype(self) -> np.dtype[Any]:
        library = LIBRARY.get()
        dtype = self._view.dtype
        return library.dtype(dtype, sys._getframe(1)) if library else dtype

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `match` and `torch.is_tensor`."""
        library = LIBRARY.get()
        return library.cls if library and library.answers(sys._getframe(1)) else TracedArray

    @property
    def view(self) -> NoReturn:
        """A tensor's `view` takes a shape, and a bundle's regions keep their array's dtype."""
        self.__getattr__("view")

    def transpose(self, *axes: Any) -> DeviceArray:
        if self.ndim == len(axes) == 2 and axes[0] % 2 < axes[1] % 2:
            refuse("use a `transpose` that NumPy and PyTorch read differently", "write `.T`")
        return super().transpose(*axes)

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(value) is Symbol:
            TRACER.get().copy(view(self[key]), value)
            return
        source = try_view(value)
        if source is None or (source.device is None and source.dtype != self.dtype):
            source = view(np.asarray(value, self.dtype))
        copy(self[key], source)

    def copy(self) -> DeviceArray:
        made: DeviceArray = TRACER.get().allocate(layout_for_copy(self._view))
        copy(made, self)
        return made

    def _derived(self, change: Callable[[ArrayView], ArrayView]) -> DeviceArray:
        if TRACER.get() is None:
            raise TypeError("this array was made while a function was traced, and has no memory")
        return asarray(change(self._view))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not (
            hasattr(np.ndarray, name) or _marks_a_tensor(name, sys._getframe(1))
        ):
            raise AttributeError(f"a traced array is an `rt.DeviceArray`, which has no {name!r}")
        refuse(
            f"use an array's `{name}`",
            "its arrays are `rt.DeviceArray`s, which kernels and the library compute with",
        )


def _marks_a_tensor(name: str, frame: FrameType) -> bool:
    """Whether `hasattr` would lead a bundle astray. No tensor that one takes requires grad."""
    tracer, tensor = TRACER.get(), getattr(sys.modules.get("torch"), "Tensor", None)
    if not (tracer and tracer.stored.keeps_values) or is_trusted(frame.f_globals.get("__name__")):
        return False
    return name in _TENSOR_NAMES or (name != "requires_grad" and hasattr(tensor, name))


for _name in (*OPERATORS, *UNARY_OPERATORS, *(f"i{name}" for name in BINARY_OPERATORS)):
    setattr(TracedArray, f"__{_name}__", _refuse_arithmetic)
