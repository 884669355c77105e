import numpy as np
import pytest

import oxide.runtime as rt
from oxide.runtime.layout import aligned_bytes


def grid(dtype="i4", offset=0):
    """Return a 12 x 64 array that starts `offset` bytes past an aligned address."""
    storage = aligned_bytes(12 * 64 * 4 + offset)
    array = storage[offset:].view(dtype).reshape(12, 64)
    array[...] = np.arange(array.size).reshape(array.shape)
    return array


KEYS = [..., np.s_[::-1, ::-1], np.s_[1::3, 5:9], np.s_[:, 3], np.s_[:, ::32], np.s_[2, 3, ...]]
STORAGES = [("i4", 0), ("i4", 4), ("i4", 1), (">i4", 0)]


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("transposed", [False, True])
def test_any_host_layout_gives_the_clean_result(kernels, key, storage, transposed):
    x, out, expected = grid(*storage), grid(*storage), grid()
    expected[key] += 1
    views = [array[key].T if transposed else array[key] for array in (x, out)]
    kernels.increment().over(views[0].size)(*views)
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(x, grid())


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("storage", STORAGES)
def test_stand_in_keeps_the_spec(kernels, key, storage):
    view, out = rt.view(grid(*storage)[key]).T, np.zeros(5, "i8")
    kernels.echo()[1, 1](out, view)
    address, strides = out[0], out[1 + view.ndim :][: view.ndim].tolist()
    if view.spec.unit_axis is not None:
        assert strides.pop(view.spec.unit_axis) == 4
    assert all(value % (16 if view.spec.aligned else 4) == 0 for value in [address, *strides])


def test_overlapping_arrays_still_overlap(kernels):
    x, out = np.zeros(100, "i4"), np.zeros(9, "i8")
    kernels.echo()[1, 1](out, x[30:60], x[:40], x[50:])
    assert (out[[0, 6]] - out[3]).tolist() == [120, 200]


def test_views_of_a_swapped_array(kernels):
    x = np.arange(6, dtype=">i4")
    kernels.increment("mut").over(6)(x, x)
    kernels.increment().over(3)(rt.view(x)[::2], rt.view(x)[1::2])
    assert x.tolist() == [1, 2, 3, 4, 5, 6]
    with pytest.raises(rt.LaunchError, match="byte-swapped"):
        kernels.increment("mut").over(5)(x[1:], x[:-1])


def test_broadcast_input_with_a_device_output(kernels):
    out = rt.empty((2, 3), "i8")
    kernels.increment().over(6)(np.broadcast_to(np.arange(3), (2, 3)), out)
    assert out.to_numpy().tolist() == [[1, 2, 3]] * 2


def test_cpu_device_uses_host_memory_in_place(kernels):
    x, out = np.zeros(8)[1::2], np.zeros(3, "i8")
    kernels.echo().over(1, device="cpu")(out, x)
    assert out[0] == x.ctypes.data


@pytest.mark.parametrize(
    ("fields", "alignment"),
    [
        ([("a", "f8"), ("b", "i4", 2)], 8),
        ([("inner", [("a", "f4"), ("b", "f4")]), ("c", "i2", 2)], 4),
        ([("a", "u2"), ("b", "f4")], None),
    ],
)
def test_a_packed_record_is_aligned_as_an_equal_dtype_would_be(kernels, fields, alignment):
    """Equal dtypes share their compiled code, and NumPy's equality overlooks `align=True`."""
    packed, out = np.dtype(fields), np.zeros(3, "i8")
    assert (packed == np.dtype(fields, align=True)) == (alignment is not None)
    x = grid(offset=1).view("u1").ravel()[: 3 * packed.itemsize].view(packed)
    kernels.echo().over(1, device="cpu")(out, x)
    assert out[0] % alignment == 0 if alignment else out[0] == x.ctypes.data
