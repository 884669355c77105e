import itertools

import numpy as np
import pytest

import oxide.runtime as rt
from oxide.runtime.host import try_view


def host(shape, dtype="f4"):
    """Return a NumPy array whose address is vector-aligned."""
    return np.from_dlpack(rt.zeros(shape, dtype, "cpu"))


def random_view(rng, base):
    steps = rng.choice([1, 1, 2, 3, -1], base.ndim)
    key = tuple(slice(rng.integers(n), None, s) for n, s in zip(base.shape, steps, strict=True))
    return base[key].transpose(rng.permutation(base.ndim))


def assert_describes(view, array):
    assert view.shape == array.shape
    if array.size:
        assert view.address == array.ctypes.data
        for length, ours, theirs in zip(array.shape, view.strides, array.strides, strict=True):
            assert length == 1 or ours == theirs


@pytest.mark.parametrize("x", [1, 2.0, None, [1], (1,), np.float32(1), np.ndarray, len, object()])
def test_other_values_are_not_arrays(x):
    assert try_view(x) is None
    with pytest.raises(TypeError, match="expected an array"):
        rt.view(x)


@pytest.mark.parametrize("x", [np.array([None]), np.ma.zeros(2)])
def test_unusable_arrays_are_refused(x):
    with pytest.raises(TypeError):
        rt.view(x)


def test_view_names_its_owner_and_device(device):
    on_host, on_device = np.zeros((2, 3)), rt.zeros((2, 3))
    assert rt.view(on_host).T[0].owner is on_host
    assert rt.view(on_device).owner is on_device
    assert (rt.view(on_host).device, rt.view(on_device).device) == (None, device)
    view = rt.view(on_host)
    assert rt.view(view) is view


@pytest.mark.parametrize(
    ("array", "unit_axis", "aligned"),
    [
        (host((4, 8)), 1, True),
        (host((4, 8)).T, 0, True),
        (host((4, 7)), 1, False),
        (host((4, 8))[:, 1:], 1, False),
        (host((4, 8))[:, ::2], None, False),
        (host((4, 8))[:, ::4], None, True),
        (host((4, 7))[:1], 1, True),
        (host((4, 8))[:, :1], 1, True),
        (host((4, 1)), 0, True),
        (host(8)[::-1], None, False),
        (host(()), None, True),
    ],
)
def test_spec(array, unit_axis, aligned):
    assert rt.view(array).spec[:4] == (np.dtype("f4"), array.ndim, unit_axis, aligned)


@pytest.mark.parametrize(
    ("shape", "strides", "narrow"),
    [
        ((2**30,), (4,), True),
        ((2**31,), (0,), False),
        ((2, 4), (2**31, 4), False),
        ((2**16, 2**14), (2**16, 4), True),
        ((2**16, 2**15), (2**17, 4), False),
        ((2,), (-4,), False),
    ],
)
def test_an_array_is_narrow_if_32_bits_can_index_it(shape, strides, narrow):
    array = np.lib.stride_tricks.as_strided(host(8)[1:], shape, strides)
    assert rt.view(array).spec.narrow is narrow


@pytest.mark.parametrize("align", [False, True])
def test_equal_records_are_narrow_alike(align):
    """They share their compiled code, which may be that for the packed one."""
    record = host(1, "u8").view(np.dtype([(f"only_{align}", "u8")], align=align))
    spans = (np.lib.stride_tricks.as_strided(record, (2**n,), (8,)) for n in (27, 28))
    assert [rt.view(array).spec.narrow for array in spans] == [True, False]


def test_big_endian_array_reports_the_native_dtype():
    assert rt.view(np.zeros(2, ">i4")).dtype == np.int32


@pytest.mark.parametrize(
    "key",
    [
        1,
        np.int64(-1),
        (),
        (..., 2),
        (None, 1, ..., None),
        np.s_[::-1, 1:3, ::2],
        np.s_[5:, :, -9:2],
        np.s_[1, 2, 3, ...],
    ],
)
def test_indexing_follows_numpy(key):
    array = np.zeros((2, 3, 4))
    assert_describes(rt.view(array)[key], array[key])


@pytest.mark.parametrize(
    ("key", "error"),
    [(2, IndexError), ((0, 0), IndexError), ((..., ...), IndexError), ([0], TypeError)],
)
def test_bad_index(key, error):
    with pytest.raises(error):
        rt.view(np.zeros(2))[key]


def test_reshape_is_a_view_exactly_when_numpys_is():
    rng, base = np.random.default_rng(0), np.zeros((4, 6, 4))
    for array in [base, base[::2], base[..., :2], *(random_view(rng, base) for _ in range(100))]:
        divisors = [n for n in range(1, 13) if array.size % n == 0]
        for first, last in itertools.product(divisors, repeat=2):
            if array.size % (first * last):
                continue
            expected = array.reshape(first, -1, last)
            if np.shares_memory(expected, array):
                assert_describes(rt.view(array).reshape(first, -1, last), expected)
            else:
                with pytest.raises(ValueError, match="without a copy"):
                    rt.view(array).reshape(first, -1, last)


def test_transpose_and_broadcast():
    array = np.zeros((2, 1, 4))
    view = rt.view(array)
    assert_describes(view.transpose((-1, 0, 1)), array.transpose(2, 0, 1))
    assert_describes(view.broadcast_to((5, 2, 3, 4)), np.broadcast_to(array, (5, 2, 3, 4)))
    with pytest.raises(ValueError, match="ordering"):
        view.transpose(0, 0, 1)
    with pytest.raises(ValueError, match="broadcast"):
        view.broadcast_to((3, 1, 4))
    with pytest.raises(ValueError, match="reshape"):
        view.reshape(3, -1)


def test_overlap_is_exact():
    rng, base = np.random.default_rng(1), np.zeros((5, 6, 7), "i2")
    for _ in range(500):
        first, second = random_view(rng, base), random_view(rng, base)
        assert rt.view(first).overlaps(rt.view(second)) == np.shares_memory(first, second)
    assert not rt.view(base).overlaps(rt.view(base)[2, 1:1])


def test_self_overlap_is_exact():
    for strides in itertools.product(range(-4, 8), repeat=2):
        array = np.lib.stride_tricks.as_strided(np.zeros(99, "u1")[50:], (3, 4), strides)
        offsets = {row * strides[0] + col * strides[1] for row, col in np.ndindex(3, 4)}
        assert rt.view(array).overlaps_itself == (len(offsets) < 12)


@pytest.mark.parametrize(("length", "unit_axis"), [(512, 1), (513, None)])
def test_the_unit_axis_of_an_empty_array_stays_within_the_spare_memory(length, unit_axis):
    """A thread that goes on after a failed check reads `a[0, length - 1]`."""
    assert rt.view(rt.zeros((0, length), np.float64)).spec.unit_axis == unit_axis
