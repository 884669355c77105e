"""`ArrayView`: the one description of any library's array that the rest of Oxide works with."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, Final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from oxide.runtime.abi import VECTOR_BYTES, ArraySpec
from oxide.runtime.backend import Device
from oxide.runtime.errors import LaunchError
from oxide.runtime.layout import (
    Layout,
    Shape,
    ShapeLike,
    address_of,
    as_integers,
    as_shape,
    broadcast,
    indexed,
    layout_of,
    overlaps,
    overlaps_itself,
    reinterpreted,
    reshaped,
    transposed,
)
from oxide.runtime.storage import Storage


class ArrayView:
    """An immutable, zero-copy description of any library's array. `rt.view` makes one.

    It keeps that array, its `owner`, alive, and a launch treats it exactly as it would the array.
    `address` is that of the first element.
    """

    __slots__ = ("_layout", "_storage", "address", "owner")

    def __init__(self, address: int, layout: Layout, storage: Storage, owner: Any) -> None:
        self.address: Final = address
        self.owner: Final = owner
        self._layout: Final = layout
        self._storage: Final = storage

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._layout.shape

    @property
    def strides(self) -> Shape:
        """The step along each axis, in bytes."""
        return self._layout.strides

    @property
    def dtype(self) -> np.dtype[Any]:
        """The element type, always in native byte order."""
        return self._layout.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._layout.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._layout.size

    @property
    def spec(self) -> ArraySpec:
        """What compiled code may assume about the array."""
        return self._layout.specs[not self.address % VECTOR_BYTES]

    @property
    def form(self) -> Hashable:
        """A cheap key: equal for views of one dtype, shape, strides, device and address modulo 16.

        Equal slices of such views therefore have the same `spec`.
        """
        storage = self._storage
        return self._layout, self.address % VECTOR_BYTES, storage.has_memory and storage.device

    @property
    def device(self) -> Device | None:
        """Where the array lives; `None` for a host array, which a launch copies to its device."""
        return self._storage.device

    @property
    def readonly(self) -> bool:
        """Whether a launch that writes the array is refused."""
        return self._storage.readonly

    @property
    def requires_grad(self) -> bool:
        """Whether this is a tensor that needs a gradient in grad mode, or that has a tangent."""
        return self._storage.requires_grad(self.owner)

    @property
    def overlaps_itself(self) -> bool:
        """Whether two elements share a byte, as in a broadcast array."""
        return overlaps_itself(self._layout)

    def overlaps(self, other: "ArrayView") -> bool:
        """Say whether the views share a byte. Strides too contrived to decide give `True`."""
        return overlaps(self._layout, other._layout, other.address - self.address)

    @property
    def T(self) -> "ArrayView":
        """The view with its axes reversed."""
        return self.transpose()

    def transpose(self, *axes: ShapeLike | None) -> "ArrayView":
        """Return the view with its axes in the given order, or reversed.

        Raises `ValueError` unless `axes` names each axis once.
        """
        order = None if not axes or axes[0] is None else _unpack_shape(axes)
        return self._with(transposed(self._layout, order))

    def reshape(self, *shape: ShapeLike) -> "ArrayView":
        """Return a view of the same elements, in C order, with another shape.

        Raises `ValueError` if the sizes differ, or the result would need a copy.
        """
        return self._with(reshaped(self._layout, _unpack_shape(shape)))

    def broadcast_to(self, shape: ShapeLike) -> "ArrayView":
        """Return a view that repeats the elements to fill `shape`, or raise `ValueError`."""
        return self._with(broadcast(self._layout, as_shape(shape)))

    def view(self, dtype: DTypeLike) -> "ArrayView":
        """Return a view of the same bytes as another dtype, with the last axis resized to suit.

        Raises `ValueError` where NumPy does, and for an array that is not in native byte order.
        """
        return self._with(reinterpreted(self._layout, np.dtype(dtype)))

    def __getitem__(self, key: Any) -> "ArrayView":
        """Return the view chosen by integers, slices, `None` and `...`, or by fields' names.

        Raises `IndexError` for too many or one out of range, and `TypeError` for any other index.
        """
        offset, layout = indexed(self._layout, key)
        if type(key) is list:
            self._storage.has_views_of_fields = True
        return ArrayView(self.address + offset, layout, self._storage, self.owner)

    def __len__(self) -> int:
        if not self._layout.shape:
            raise TypeError("a 0-d array has no length")
        return self._layout.shape[0]

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<ArrayView of {type(self.owner).__name__}: {self._layout}, {self._storage}>"

    def _validated(self) -> "ArrayView":
        """Return the view, or raise `LaunchError` if its memory may have been freed."""
        storage = self._storage
        if storage.may_move and not storage.is_still_allocated(
            self.owner, self.address, self._layout
        ):
            raise LaunchError(
                "a tensor has been given other memory, as by `resize_` or `set_`, since this view "
                "of it was made; call `rt.view` or `rt.asarray` again"
            )
        return self

    def _mark_written(self) -> None:
        """Tell the array's library that it is being written."""
        self._storage.mark_written(self.owner)

    def _with(self, layout: Layout) -> "ArrayView":
        """Return a view of the same address with another layout."""
        return ArrayView(self.address, layout, self._storage, self.owner)


class ViewWrapper:
    """The data of a `DeviceArray`, which is all that the layers below `arrays` know of it."""

    __slots__ = ("_device", "_view")

    def __init__(self, view: ArrayView, device: Device) -> None:
        self._view = view
        self._device = device


def view_of_wrapper(array: ViewWrapper) -> ArrayView:
    """Return a view whose owner is the `DeviceArray`. Storing it there would make a cycle."""
    view = array._view._validated()
    return ArrayView(view.address, view._layout, view._storage, array)


Locations = list[tuple[Callable[[], int], int]]
"""For each array that its library may reallocate: an `address_reader`, and the address it gave."""


def locations_of(views: Iterable[ArrayView]) -> Locations:
    """Record the arrays' addresses, so that a bound launch or a graph can detect reallocation."""
    locators = (view._storage.address_reader(view.owner) for view in views if view.size)
    return [(locate, locate()) for locate in locators if locate is not None]


def reallocated() -> LaunchError:
    """Return the error for an array whose address no longer matches its entry in `Locations`."""
    return LaunchError(
        "a tensor's memory has been reallocated, as by `resize_`, since this work was bound or "
        "captured; bind or capture it again"
    )


def _unpack_shape(arguments: tuple[Any, ...]) -> Shape:
    """Accept both `f(2, 3)` and `f((2, 3))`."""
    return as_integers(arguments[0] if len(arguments) == 1 else arguments)


class _NumpyStorage(Storage):
    def factory(self, shape: Shape, dtype: np.dtype[Any], zeroed: bool) -> Any:
        return partial(np.zeros if zeroed else np.empty, shape, dtype)


_WRITABLE = _NumpyStorage(None)
_READ_ONLY = _NumpyStorage(None, readonly=True)


def view_of_numpy(array: NDArray[Any]) -> ArrayView:
    layout = layout_of(array.dtype, array.shape, array.strides)
    storage = _WRITABLE if array.flags.writeable else _READ_ONLY
    return ArrayView(address_of(array), layout, storage, array)
