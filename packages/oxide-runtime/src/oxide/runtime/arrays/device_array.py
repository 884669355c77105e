"""Oxide's own array type."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from oxide.runtime import transfer
from oxide.runtime.backend import Device
from oxide.runtime.errors import OxideError
from oxide.runtime.interop import array_interface, dlpack
from oxide.runtime.interop.adapters import try_view, view
from oxide.runtime.layout import Shape, ShapeLike
from oxide.runtime.scope import current_queue, refuse_in_capture
from oxide.runtime.symbolic import TRACER
from oxide.runtime.views import ArrayView, ViewWrapper, view_of_numpy

_BINARY = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
BINARY_OPERATORS = _BINARY.split()
UNARY_OPERATORS = "neg", "pos", "abs", "invert"


class DeviceArray(ViewWrapper):
    """A strided array in a device's memory.

    Make one with `rt.asarray`, `rt.empty`, `rt.zeros` or `rt.full`. It has no arithmetic:
    kernels and `ok.map` compute with it, and other libraries take it without a copy by DLPack.
    """

    __slots__ = ("__weakref__",)

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._view.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The element type."""
        return self._view.dtype

    @property
    def strides(self) -> Shape:
        """The step along each axis, in bytes."""
        return self._view.strides

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._view.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._view.size

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take."""
        return self._view._layout.nbytes

    @property
    def device(self) -> Device:
        """Where the array lives."""
        return self._device

    @property
    def T(self) -> "DeviceArray":
        """A view with the axes reversed."""
        return self._derived(lambda view: view.T)

    def transpose(self, *axes: ShapeLike | None) -> "DeviceArray":
        """Return a view with the axes in the given order, or reversed.

        Raises `ValueError` unless `axes` names each axis once.
        """
        return self._derived(lambda view: view.transpose(*axes))

    def reshape(self, *shape: ShapeLike) -> "DeviceArray":
        """Return a view of the same elements, in C order, with another shape.

        Raises `ValueError` if the sizes differ, or the result would need a copy.
        """
        return self._derived(lambda view: view.reshape(*shape))

    def view(self, dtype: DTypeLike) -> "DeviceArray":
        """Return a view of the same bytes as another dtype, with the last axis resized to suit.

        Raises `ValueError` where NumPy does.
        """
        return self._derived(lambda view: view.view(dtype))

    def __getitem__(self, key: Any) -> "DeviceArray":
        """Return the view chosen by integers, slices, `None` and `...`, or by fields' names.

        Raises `IndexError` for too many or one out of range, and `TypeError` for any other index.
        """
        return self._derived(lambda view: view[key])

    def _derived(self, change: Callable[[ArrayView], ArrayView]) -> "DeviceArray":
        if tracer := TRACER.get():
            traced: DeviceArray = tracer.asarray(change(view(self)))
            return traced
        return DeviceArray(change(self._view), self._device)

    def __setitem__(self, key: Any, value: Any) -> None:
        """Copy into a view, as `rt.copy` does. A value on the host is converted to the dtype."""
        assign(self._view._validated()[key], value)

    def copy(self) -> "DeviceArray":
        """Return a copy on the same device, in F order if this is in F order, else in C order."""
        return DeviceArray(transfer.duplicate(self._view._validated(), self._device), self._device)

    def as_numpy(self) -> NDArray[Any]:
        """Wait for all work on the array, and return a NumPy array that shares its memory.

        Raises `ValueError` if it is on a GPU, and not from `rt.empty_managed`.
        """
        return transfer.shared_with_host(self._view._validated(), self._device)

    def to_numpy(self) -> NDArray[Any]:
        """Wait for the work that writes the array, and return a copy on the host.

        Raises the fault of a kernel on the current stream, or on the one that last wrote it.
        """
        return transfer.download(self._view._validated(), self._device)

    def item(self) -> Any:
        """Return the only element as a Python value, waiting as `to_numpy` does.

        Raises `ValueError` unless the array has exactly one element.
        """
        if self.size != 1:
            raise ValueError(f"an array of shape {self.shape} is not a single value")
        return self.to_numpy().item()

    def __len__(self) -> int:
        return len(self._view)

    def __iter__(self) -> Any:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(
                f"only a 0-d array of integers is an index, not one of {self._view._layout}"
            )
        # NumPy ignores an error here and converts the array, which must then raise the kernel's.
        display, place = _display(), (self._view, self._device)
        if display.is_readable(*place) and display.has_pending_fault(*place):
            raise OxideError(display.FAULT_PENDING)
        return int(self)

    def __eq__(self, other: object) -> Any:
        return _compared_by(other, "__eq__", self)

    def __ne__(self, other: object) -> Any:
        return _compared_by(other, "__ne__", self)

    def __hash__(self) -> int:
        """Hash by identity. A 0-d array is unhashable, or `x[0] in {5}` would silently be false."""
        if not self.ndim:
            raise TypeError("an element of a DeviceArray cannot be hashed; use its item()")
        return object.__hash__(self)

    def __repr__(self) -> str:
        return str(_display().as_repr(self._view, self._device))

    def __str__(self) -> str:
        return str(_display().as_str(self._view, self._device))

    def __format__(self, spec: str) -> str:
        if self.ndim and spec:
            raise TypeError(f"only a 0-d array takes a format spec, not one of shape {self.shape}")
        is_number = spec or (not self.ndim and _display().is_readable(self._view, self._device))
        return format(self.to_numpy(), spec) if is_number else str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.to_numpy(), self._device)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("NumPy takes a copy of a DeviceArray; to share it, use as_numpy()")
        return np.asarray(self.to_numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_code(self._device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        return dlpack.export(
            self._view._validated(), self._device, stream, max_version, dl_device, copy
        )

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return array_interface.export(self._view._validated(), self._device)


def _display() -> Any:
    from oxide.runtime.arrays import display

    return display


def _compared_by(other: object, method: str, array: DeviceArray) -> Any:
    """Defer `==` or `!=` to an operand that compares elements, such as a NumPy array, or raise.

    Returning `NotImplemented` would compare identities, and `x[0] == x[0]` would be false.
    """
    if other is None:
        return NotImplemented
    return _deferred(array, other, method, _NO_COMPARISON)


_ON_DEVICE = "compute on the device with `ok.map`, as in `ok.map(lambda a, b: a {} b, x, y)`"
_NO_COMPARISON = (
    "a DeviceArray cannot be compared; compare its item() or to_numpy(),"
    f" or {_ON_DEVICE.format('<')}"
)
_NO_ARITHMETIC = (
    f"a DeviceArray has no arithmetic; {_ON_DEVICE.format('+')}, or with `ok.matmul`,"
    " or on the host with its item() or to_numpy()"
)


def _deferred(array: DeviceArray, other: object, reflected: str | None, refusal: str) -> Any:
    """Return what the other operand's `reflected` method gives, or raise `TypeError`."""
    if reflected and not isinstance(other, DeviceArray) and hasattr(type(other), reflected):
        answer = getattr(type(other), reflected)(other, array)
        if answer is not NotImplemented:
            return answer
    raise TypeError(refusal)


def _operator(reflected: str | None, refusal: str = _NO_ARITHMETIC) -> Callable[..., Any]:
    return lambda array, other=None, modulus=None: _deferred(array, other, reflected, refusal)


def _repeat(array: DeviceArray, other: object) -> Any:
    """`[0] * count` reaches the array before the list, which takes a 0-d one as an index."""
    if array.ndim or not isinstance(other, Sequence):
        raise TypeError(_NO_ARITHMETIC)
    return NotImplemented


_OPERATORS = {
    **{name: _operator(f"__r{name}__") for name in (*BINARY_OPERATORS, "divmod")},
    **{side + name: _operator(None) for side in "ri" for name in BINARY_OPERATORS},
    **{name: _operator(None) for name in (*UNARY_OPERATORS, "rdivmod")},
    **{
        name: _operator(f"__{mirrored}__", _NO_COMPARISON)
        for name, mirrored in {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}.items()
    },
    "rmul": _repeat,
}
for _name, _method in _OPERATORS.items():
    setattr(DeviceArray, f"__{_name}__", _method)


def _restore(host: NDArray[Any], device: Device) -> DeviceArray:
    return DeviceArray(transfer.upload(view_of_numpy(host), device), device)


def _differ_in_names(target: ArrayView, source: ArrayView) -> bool:
    """Whether both have records, whose fields differ only in their names and offsets."""
    types = [[v.dtype[name] for name in v.dtype.names or ()] for v in (target, source)]
    return target.dtype != source.dtype and bool(types[0]) and types[0] == types[1]


def assign(target: ArrayView, value: Any) -> None:
    """Copy an array, or anything that NumPy can convert to the target's dtype."""
    source = try_view(value)
    if source is not None and source.device is not None and _differ_in_names(target, source):
        transfer.copy_fields(target, source, None, wait=True)
        return
    if source is None or (source.device is None and source.dtype != target.dtype):
        if source is not None:
            refuse_in_capture("convert a host array to another dtype")
        host = np.asarray(value if source is None else transfer.host_array(source), target.dtype)
        source = view(host)
        if host.ndim == 0 and target.device is not None:  # A fill waits for nothing.
            queue = current_queue(target.device)
            source = transfer.allocate(source._layout, target.device, queue)
            queue.fill(source.address, host.tobytes(), 1)
    transfer.copy_view(target, source, None, wait=True)
