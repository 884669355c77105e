import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.reduction import whole

from .reference import assert_rounded, assert_same, integers, normal

TILE = whole.tile_length(4)


@pytest.mark.parametrize("size", [0, 1, 3, 33, TILE - 1, TILE, TILE + 1, 3 * TILE + 2])
def test_sizes_around_a_tile(size):
    x = integers(size, ox.f32) + 5
    result = ok.sum(x)
    assert type(result) is ox.f32
    assert result == x.sum()


def test_several_waves_are_accurate_and_repeatable(sm_count):
    x = abs(normal(2 * sm_count * whole.BLOCKS_PER_SM * TILE + 77, ox.f32))
    result, exact = ok.sum(x), x.sum(dtype=np.float64)
    # Each launch has a tree over 16 values, up to 3 turns of a loop, and a tree over 512 threads.
    assert_rounded(result, exact, exact, steps=2 * (4 + 3 + 9))
    assert ok.sum(x).tobytes() == result.tobytes()


@pytest.mark.parametrize("dtype", [np.bool_, ox.i8, ox.u16, ox.i32, ox.u64])
def test_integers_widen_and_wrap_as_numpys_do(dtype):
    raw = np.random.default_rng(0).integers(0, 2**64, 40_001, np.uint64)
    x = raw % 3 == 0 if dtype is np.bool_ else raw.astype(dtype)
    assert_same(ok.sum(x), x.sum())


@pytest.mark.parametrize("dtype", [ox.f16, ox.bf16, ox.f64])
def test_floats_keep_their_dtype_and_round_once(dtype):
    x = integers(20_001, dtype) + dtype(1)
    assert_same(ok.sum(x), x.astype(np.float64).sum().astype(dtype))


@pytest.mark.parametrize(("source", "dtype"), [(ox.f32, ox.i32), (ox.i32, ox.i8), (ox.i32, bool)])
def test_each_element_is_cast_to_the_dtype_asked_for(source, dtype):
    x = (30 * normal((3, 500), ox.f32)).astype(source)
    x[0] = [1, -1] * 250
    assert_same(ok.sum(x, 1, dtype=dtype), x.sum(1, dtype=dtype))


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", [None, 0, 1, -1, (0, 2), (2, 1), (0, 1, 2), ()], ids=str)
def test_axes(axis, keepdims):
    x = integers((5, 37, 70), ox.f32)
    assert_same(ok.sum(x, axis, keepdims=keepdims), x.sum(axis, keepdims=keepdims))


def test_long_lines_are_accurate():
    x = abs(normal((3, 20_000), ox.f32))
    exact = x.sum(1, dtype=np.float64)
    # A lane adds runs of 256, then up to 3 of those; then comes a tree over 32 lanes.
    assert_rounded(ok.sum(x, 1), exact, exact, steps=256 + 3 + 5)


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x[::-1, ::2], lambda x: x[1:, 1:], lambda x: x[3:4, 1:]],
    ids=["transposed", "stepped", "offset", "one-row"],
)
def test_layouts(view, axis):
    x = integers((90, 100), ox.f32)
    result = ok.sum(view(rt.asarray(x)), axis)
    assert isinstance(result, rt.DeviceArray)
    assert_same(result.to_numpy(), view(x).sum(axis))


@pytest.mark.parametrize(
    ("shape", "axis"), [((0, 3), 0), ((0, 3), 1), ((1, 0), 1), ((3, 0), None), ((), None), ((), 0)]
)
def test_empty_and_zero_dimensional_arrays(shape, axis):
    x = np.full(shape, 2, ox.f32)
    assert_same(ok.sum(x, axis), x.sum(axis))


def test_lists_and_numbers():
    assert (ok.sum([[1, 2], [3, 4]]), ok.sum(2.5)) == (10, 2.5)


@pytest.mark.parametrize("special", [[np.nan, 0], [np.inf, 0], [np.inf, -np.inf]], ids=str)
def test_special_values(special):
    x = np.ones(TILE + 5, ox.f32)
    x[[0, -1]] = special
    assert_same(ok.sum(x), ox.f32(sum(special)))


def test_a_strided_out_of_another_dtype():
    x, memory = integers((6, 50), ox.f32), np.full(12, 0.5)
    out = memory[::2]
    assert ok.sum(x, 1, out=out) is out
    assert_same(memory[::2], x.sum(1, dtype=np.float64))
    assert (memory[1::2] == 0.5).all()


def test_out_may_be_part_of_the_input():
    x = integers((300, 300), ox.f32)
    expected = x.sum(1)
    ok.sum(x, 1, out=x[-1])
    assert_same(x[-1], expected)


def test_a_chip_without_tma(on_ampere):
    x = integers(TILE + 9, ox.f32)
    assert ok.sum(on_ampere(x)).to_numpy() == x.sum()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"axis": 2}, np.exceptions.AxisError),
        ({"axis": (0, -2)}, ValueError),
        ({"axis": 0.0}, TypeError),
        ({"axis": 0, "out": np.zeros(2)}, ValueError),
        ({"axis": 0, "out": np.broadcast_to(0.0, 3)}, ValueError),
        ({"axis": 0, "out": [0, 0, 0]}, TypeError),
        ({"dtype": "U3"}, TypeError),
    ],
)
def test_numpys_errors(options, error):
    for function in (np.sum, ok.sum):
        with pytest.raises(error):
            function(np.ones((2, 3)), **options)
