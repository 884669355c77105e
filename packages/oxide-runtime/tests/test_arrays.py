import operator
import pickle
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import oxide.runtime as rt

DTYPES = [
    *(bool, "i1", "u2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
]
GRID = np.arange(24, dtype="i4").reshape(4, 6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_full_and_round_trip(dtype):
    expected = np.full((3, 37), 3, dtype)
    for array in (rt.full((3, 37), 3, dtype), rt.asarray(expected)):
        assert array.to_numpy().dtype == expected.dtype
        assert array.to_numpy().tobytes() == expected.tobytes()
    assert not rt.zeros(5, dtype).to_numpy().view("u1").any()


def test_structured_dtype():
    dtype = np.dtype([("id", "u1"), ("mass", "f4")])
    assert rt.full(3, (7, 0.5), dtype).to_numpy().tolist() == [(7, 0.5)] * 3


@pytest.mark.parametrize(
    "host",
    [
        GRID.T,
        GRID[::-1, ::2],
        GRID[:0],
        GRID[1, 2, ...],
        GRID.astype(">i4"),
        np.broadcast_to(GRID[0], (3, 6)),
        np.frombuffer(b"\0" + GRID.tobytes(), "i4", offset=1),
    ],
)
def test_upload_of_any_layout(host):
    np.testing.assert_array_equal(rt.asarray(host).to_numpy(), host.astype("i4"), strict=True)


def test_upload_keeps_c_or_f_order():
    assert rt.asarray(GRID).strides == (24, 4)
    assert rt.asarray(GRID.T).strides == (4, 24)


@pytest.mark.parametrize("key", [1, np.s_[1:, ::2], np.s_[::-1, ::-1], np.s_[:, 0], np.s_[4:]])
def test_views_download_their_own_elements(key):
    np.testing.assert_array_equal(rt.asarray(GRID)[key].T.to_numpy(), GRID[key].T)


def test_asarray_copies_only_what_is_elsewhere():
    array = rt.asarray([1.5, 2.5])
    assert rt.asarray(array) is array
    assert rt.view(rt.asarray(rt.view(array)[1:])).address == rt.view(array).address + 8

    on_cpu = rt.asarray(array, "cpu")
    on_ampere = rt.asarray(on_cpu, "cpu:sm_80")
    assert on_ampere.device.arch == "sm_80"
    assert rt.view(on_ampere).address == rt.view(on_cpu).address
    assert rt.asarray(on_ampere, array.device).to_numpy().tolist() == [1.5, 2.5]


def test_host_copies_are_independent():
    host = np.zeros(2)
    array = rt.asarray(host)
    host[0] = np.asarray(array)[1] = 1
    assert not array.to_numpy().any()
    with pytest.raises(ValueError, match="copy"):
        np.asarray(array, copy=False)


def test_single_values():
    scalar = rt.full((), 2.5)
    assert (float(scalar), int(scalar), scalar.item(), bool(scalar)) == (2.5, 2, 2.5, True)
    with pytest.raises(TypeError):
        len(scalar)
    with pytest.raises(ValueError, match="single value"):
        bool(rt.zeros(2))


def test_an_element_is_not_quietly_unequal_to_its_value():
    array = rt.zeros(2)
    for compare in (lambda: array[0] == 0, lambda: array[0] != 0.0, lambda: 0 in array):
        with pytest.raises(TypeError, match="compare its item"):
            compare()
    assert array in {array}


@pytest.mark.parametrize("compare", [operator.eq, operator.ne, operator.lt, operator.ge])
def test_a_comparison_is_numpys_or_is_refused(compare):
    values = np.array([5, 6])
    array = rt.asarray(values)
    for other in array, array[0], [5, 6], (5, 6), Fraction(5), "5":
        for pair in (array[0], other), (other, array):
            with pytest.raises(TypeError):
                compare(*pair)
    for other in values[0], values[::-1]:
        assert compare(array, other).tolist() == compare(values, other).tolist()
        assert compare(other, array).tolist() == compare(other, values).tolist()


def test_an_element_is_not_quietly_missing_from_a_collection():
    array = rt.asarray([5, 5])
    for collection in array, [array[1]], {5}, {5: "five"}:
        with pytest.raises(TypeError, match="its item"):
            _ = array[0] in collection


def test_allocations_are_aligned():
    assert all(rt.view(rt.empty(n, "u1")).address % 256 == 0 for n in (0, 1, 100, 5000))


@pytest.mark.parametrize("nbytes", [1 << 50, 1 << 70])
def test_out_of_memory_leaves_the_device_usable(nbytes):
    with pytest.raises(MemoryError):
        rt.empty(nbytes, "u1")
    assert rt.full(1, 3).item() == 3


def test_negative_length():
    with pytest.raises(ValueError, match="negative"):
        rt.empty((2, -1))


def test_like_keeps_the_kind_and_device():
    host = rt.zeros_like(rt.view(GRID).T)
    assert (type(host), host.shape, host.flags.c_contiguous) == (np.ndarray, (6, 4), True)
    array = rt.zeros_like(rt.empty(3, "f4", "cpu:sm_80"), (2, 2), "i2")
    assert (array.shape, array.dtype, str(array.device)) == ((2, 2), np.int16, "cpu:sm_80")
    assert rt.empty_like(rt.asarray(GRID), ()).shape == ()


def test_pickle():
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(rt.asarray(GRID))), GRID)


def test_a_big_endian_subarray_field():
    host = np.array([([1, 2, 3],)], [("pos", ">f4", (3,))])
    array = rt.asarray(host)
    assert array.dtype == np.dtype([("pos", "=f4", (3,))])
    assert array.to_numpy()["pos"].tolist() == [[1, 2, 3]]


def test_a_numpy_fill_value_that_does_not_fit():
    with pytest.raises(OverflowError):
        rt.full(2, np.int64(300), np.uint8)
