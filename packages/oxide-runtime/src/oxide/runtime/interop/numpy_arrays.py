"""NumPy arrays."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxide.runtime.arrays.array_view import ArrayView
from oxide.runtime.arrays.layout import Shape, layout_of
from oxide.runtime.arrays.origin import Origin
from oxide.runtime.arrays.raw import address_of


class _NumpyOrigin(Origin):
    def maker(self, shape: Shape, dtype: np.dtype[Any], zeroed: bool) -> Any:
        return partial(np.zeros if zeroed else np.empty, shape, dtype)


_WRITABLE = _NumpyOrigin(None)
_READ_ONLY = _NumpyOrigin(None, readonly=True)


def view_of(array: NDArray[Any]) -> ArrayView:
    """Describe a NumPy array."""
    layout = layout_of(array.dtype, array.shape, array.strides)
    origin = _WRITABLE if array.flags.writeable else _READ_ONLY
    return ArrayView(address_of(array), layout, origin, array)
