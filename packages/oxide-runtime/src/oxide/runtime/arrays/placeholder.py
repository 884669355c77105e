"""Views with no memory behind them, with which work is planned before its arrays exist."""

import itertools

from numpy.typing import DTypeLike

from oxide.runtime.abi import VECTOR_BYTES
from oxide.runtime.abi.dtypes import as_dtype
from oxide.runtime.backend import Device
from oxide.runtime.errors import LaunchError
from oxide.runtime.layout import Layout, ShapeLike, as_shape, c_layout
from oxide.runtime.storage import Storage
from oxide.runtime.views import ArrayView

# Each gets its own range, beyond all real addresses, so that `overlaps` stays exact. The
# ranges are so far apart that a trace can tell from the bounds of symbolic lengths alone.
_ADDRESSES = itertools.count(2**1024, 2**1024)


class Placeholder(Storage):
    """The storage and the owner of a placeholder, and of every view of it."""

    readonly = False
    has_memory = False

    def __init__(self, layout: Layout, misalignment: int) -> None:
        self.layout, self.address = layout, next(_ADDRESSES) + misalignment

    @property
    def device(self) -> Device | None:  # type: ignore[override]
        """Whatever would touch an array's memory asks for its device first."""
        raise LaunchError("a placeholder has no memory: pass `rt.substitute(placeholder, array)`")

    def __str__(self) -> str:
        return "with no memory"


def placeholder(shape: ShapeLike, dtype: DTypeLike) -> ArrayView:
    """Return a view like that of `rt.empty(shape, dtype)`, but with no memory and on no device.

    It can be sliced and reshaped, and given to `Kernel.compile`. A launch or a copy refuses it.
    """
    return _view(Placeholder(c_layout(as_dtype(dtype), as_shape(shape)), 0))


def placeholder_like(view: ArrayView) -> ArrayView:
    """Return a placeholder with the dtype, shape, strides and 16-byte alignment of `view`."""
    return _view(Placeholder(view._layout, view.address % VECTOR_BYTES))


def substitute(part: ArrayView, array: ArrayView) -> ArrayView:
    """Return the view of `array` that `part` is of its placeholder.

    Raises `ValueError` unless `part` views a placeholder with `array`'s layout and alignment.
    """
    whole, layout = part.owner, array._layout
    if (
        type(whole) is not Placeholder
        or (whole.address - array.address) % VECTOR_BYTES
        or (whole.layout is not layout and not whole.layout.is_equivalent(layout))
    ):
        raise ValueError(f"{part} is not part of a placeholder for {array}")
    address = array.address + part.address - whole.address
    return ArrayView(address, part._layout, array._storage, array.owner)


def _view(whole: Placeholder) -> ArrayView:
    return ArrayView(whole.address, whole.layout, whole, whole)
