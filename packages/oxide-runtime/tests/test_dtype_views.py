"""`ArrayView.view` against NumPy's."""

import numpy as np
import pytest

import oxide.runtime as rt

X = np.zeros((4, 6), np.complex64)


@pytest.mark.parametrize("dtype", ["f4", "i8", "c16"])
@pytest.mark.parametrize("x", [X, X[::-2, 2:], X[:, :1], X[:, ::2], X.T, X[0, 0, ...], X[:, :0]])
def test_the_layout_or_the_error_is_numpys(x, dtype):
    try:
        expected = x.view(dtype)
    except ValueError:
        with pytest.raises(ValueError, match="cannot view"):
            rt.view(x).view(dtype)
        return
    view = rt.view(x).view(dtype)
    assert (view.shape, view.dtype) == (expected.shape, expected.dtype)
    assert (view.strides, view.address) == (expected.strides, expected.ctypes.data)


def test_swapped_bytes_are_refused():
    with pytest.raises(ValueError, match="byte order"):
        rt.view(X.astype(">c8")).view("f4")
