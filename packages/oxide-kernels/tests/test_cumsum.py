import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.scan import whole

from .reference import assert_rounded, assert_same, integers, normal

TILE = whole.MAX_TILE_BYTES // 4


@pytest.mark.parametrize("size", [0, 1, 3, 129, TILE - 1, TILE, TILE + 1, 3 * TILE + 2])
def test_sizes_around_a_tile(size):
    x = integers(size, ox.f32)
    assert_same(ok.cumsum(x), x.cumsum())


@pytest.mark.parametrize(("waves", "extra"), [(1, 0), (1, 1), (2 * whole.STAGES + 1, TILE + 5)])
def test_sizes_around_a_wave(sm_count, waves, extra):
    x = integers(waves * sm_count * TILE + extra, ox.f32)
    assert_same(ok.cumsum(x), x.cumsum())


def test_several_waves_are_accurate_and_repeatable(sm_count):
    x = abs(normal(3 * sm_count * TILE + 77, ox.f32))
    result, exact = ok.cumsum(x), x.cumsum(dtype=np.float64)
    # Within a warp 16 + 5, over the warps 4, over a wave 5 + 5, over the waves 4, and then 7 more.
    assert_rounded(result, exact, exact, steps=46)
    assert ok.cumsum(x).tobytes() == result.tobytes()


@pytest.mark.parametrize("dtype", [np.bool_, ox.u64])
def test_integers_widen_and_wrap_as_numpys_do(dtype, sm_count):
    raw = np.random.default_rng(0).integers(0, 2**64, (sm_count + 1) * TILE + 1, np.uint64)
    x = raw % 3 == 0 if dtype is np.bool_ else raw.astype(dtype)
    assert_same(ok.cumsum(x), x.cumsum())


@pytest.mark.parametrize("dtype", [ox.bf16, ox.f64])
def test_floats_keep_their_dtype_and_round_once(dtype):
    x = integers(20_001, dtype) + dtype(1)
    assert_same(ok.cumsum(x), x.astype(np.float64).cumsum().astype(dtype))


@pytest.mark.parametrize(("source", "dtype"), [(ox.f32, ox.i32), (ox.i32, ox.i8), (ox.i32, bool)])
def test_each_element_is_cast_to_the_dtype_asked_for(source, dtype):
    x = (30 * normal((3, 500), ox.f32)).astype(source)
    x[0] = [1, -1] * 250
    assert_same(ok.cumsum(x, 1, dtype=dtype), x.cumsum(1, dtype=dtype))


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_axes(axis):
    x = integers((5, 37, 70), ox.f32)
    assert_same(ok.cumsum(x, axis), x.cumsum(axis))


@pytest.mark.parametrize(
    ("view", "axis"),
    [
        (lambda x: x.T, 0),
        (lambda x: x.T, 1),
        (lambda x: x[::-1, ::2], 1),
        (lambda x: x.T, None),
        (lambda x: x.reshape(-1)[1:], None),
    ],
)
def test_layouts(view, axis):
    x = integers((90, 100), ox.f32)
    result = ok.cumsum(view(rt.asarray(x)), axis)
    assert isinstance(result, rt.DeviceArray)
    assert_same(result.to_numpy(), view(x).cumsum(axis))


@pytest.mark.parametrize(
    ("shape", "axis"), [((0, 3), 0), ((0, 3), 1), ((3, 0), None), ((), None), ((), -1), ((4, 1), 1)]
)
def test_empty_and_zero_dimensional_arrays(shape, axis):
    x = np.full(shape, 2, ox.f32)
    assert_same(ok.cumsum(x, axis), x.cumsum(axis))


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_special_value_reaches_only_what_follows_it(special):
    x = np.ones(3 * TILE, ox.f32)
    x[TILE + 1001] = special
    assert_same(ok.cumsum(x), x.cumsum())


def test_negative_zeros_keep_their_sign():
    assert np.signbit(ok.cumsum(np.full(TILE + 5, -0.0, ox.f32))).all()


def test_a_strided_out_leaves_its_gaps_untouched():
    x, memory = integers(TILE + 5, ox.f32), rt.full(2 * TILE + 10, 0.5, ox.f32)
    out = memory[::2]
    assert ok.cumsum(x, out=out) is out
    assert_same(out.to_numpy(), x.cumsum())
    assert (memory.to_numpy()[1::2] == 0.5).all()


@pytest.mark.parametrize("shift", [0, 4])
def test_out_may_overlap_the_input(shift):
    memory = integers(2 * TILE + shift, ox.f32)
    expected = memory[: 2 * TILE].cumsum()
    ok.cumsum(memory[: 2 * TILE], out=memory[shift:])
    assert_same(memory[shift:], expected)


def test_a_chip_without_tma(on_ampere):
    x = integers((whole.STAGES + 1) * rt.device("cpu:sm_80").sm_count * TILE + 9, ox.f32)
    assert_same(ok.cumsum(on_ampere(x)).to_numpy(), x.cumsum())


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"axis": -3}, np.exceptions.AxisError),
        ({"axis": (0, 1)}, TypeError),
        ({"out": np.zeros((2, 3))}, ValueError),
        ({"out": np.broadcast_to(0.0, 6)}, ValueError),
    ],
)
def test_numpys_errors(options, error):
    for function in (np.cumsum, ok.cumsum):
        with pytest.raises(error):
            function(np.ones((2, 3)), **options)
