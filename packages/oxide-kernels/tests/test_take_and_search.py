"""`take` and `searchsorted` against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.selection import heuristics

from .reference import assert_same, integers, normal
from .test_selection import REALS, assert_same_bits, drawn


@pytest.mark.slow
@settings(max_examples=40)
@given(array_shapes(min_dims=0, max_dims=3), array_shapes(min_dims=0, max_dims=2), st.data())
def test_take_on_any_shape_axis_and_layout(shape, index_shape, data):
    layouts = st.sampled_from([lambda x: x, np.transpose, lambda x: np.asarray(np.flip(x))])
    x = data.draw(layouts)(np.asarray(normal(shape, ox.f32)))
    axis = data.draw(st.sampled_from([None, 0, *range(-x.ndim, x.ndim)]))
    length = x.size if axis is None or not x.ndim else x.shape[axis]
    indices = data.draw(layouts)(np.random.default_rng(0).integers(-length, length, index_shape))
    assert_same(ok.take(x, indices, axis), np.take(x, indices, axis))


@pytest.mark.parametrize("threads", [0, 2048])
def test_take_of_rows_in_vectors(threads, monkeypatch):
    monkeypatch.setattr(heuristics, "GATHER_THREADS_PER_SM", threads)
    x, indices = normal((3, 9, 24), ox.f16), integers((7, 19), ox.i8)
    assert_same(ok.take(x, indices, 1), np.take(x, indices, 1))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [*REALS, ox.c64, ox.c128, [("id", "i2"), ("mass", "f8")]])
def test_take_keeps_the_bits_of_any_element(dtype):
    dtype = np.dtype(dtype)
    x = (
        np.random.default_rng(0)
        .integers(0, 2 if dtype.kind == "b" else 256, (5, 16 * dtype.itemsize), ox.u8)
        .view(dtype)
    )
    for axis in None, 0:
        assert_same_bits(ok.take(x, [4, -1, 0, 2], axis), np.take(x, [4, -1, 0, 2], axis))


@pytest.mark.parametrize("index", [ox.i64(5), ox.i64(-6), ox.i64(-(2**63)), ox.u64(2**64 - 1)])
def test_a_bad_index_raises(index):
    indices = np.array([0, index], type(index))
    with pytest.raises(IndexError, match=f"index {index} is out of bounds .* length 5"):
        ok.take(rt.asarray(np.arange(5)), indices).to_numpy()


def test_take_at_the_edges():
    x = np.arange(6).reshape(2, 3)
    assert_same(ok.take(x, [], 1), np.take(x, [], 1))
    assert_same(ok.take(x, [True, False]), np.take(x, [True, False]))
    assert_same(ok.take(x, -1), ox.i64(5))
    assert_same(ok.take(x, [1, 0], 0, out=x), np.array([[3, 4, 5], [0, 1, 2]]))
    with pytest.raises(IndexError, match="length 0"):
        ok.take(x[:0], [0], 0)
    with pytest.raises(TypeError, match="must hold integers"):
        ok.take(x, [0.0])
    with pytest.raises(np.exceptions.AxisError):
        ok.take(x, [0], 2)
    with pytest.raises(TypeError, match="`out` must be of int64"):
        ok.take(x, [0], out=np.zeros(1))


@settings(max_examples=50)
@given(st.integers(0, 70), st.sampled_from(["left", "right"]))
def test_searchsorted_with_ties_zeros_and_nans(length, side):
    x, values = np.sort(drawn(length, ox.f32, length)), drawn((8, 5), ox.f32)
    assert_same(ok.searchsorted(x, values, side), np.searchsorted(x, values, side))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", REALS)
def test_searchsorted_on_every_dtype(dtype):
    x, values = drawn(37, dtype), drawn(30, dtype, 1)
    exact = dtype if x.dtype.kind in "biu" else float
    x = x[np.argsort(x.astype(exact))]
    for side in "left", "right":
        expected = np.searchsorted(x.astype(exact), values.astype(exact), side)
        assert_same(ok.searchsorted(x, values, side), expected)


@pytest.mark.parametrize(
    ("x", "values"),
    [
        (np.array([0.1, 0.2], ox.f32), 0.1),
        (np.array([0, 200], ox.u8), np.array([-1, 127], ox.i8)),
        (np.array([2**24, 2**24 + 1], ox.i32), np.array([2**24], ox.f32)),
        (np.array([2**62, 2**62 + 1]), np.array([2**62], ox.u64)),
    ],
)
def test_searchsorted_promotes_as_numpy_does(x, values):
    assert_same(ok.searchsorted(x, values, "right"), np.searchsorted(x, values, "right"))


def test_searchsorted_with_many_values_strides_and_an_out_that_is_the_array():
    x, values = np.arange(3000)[::-1] // 3, integers((600, 500), ox.i64) * 200 + 1
    assert_same(ok.searchsorted(x[::-2], values.T), np.searchsorted(x[::-2], values.T))
    x = np.arange(50) // 3
    expected = np.searchsorted(x, x[::-1])
    assert_same(ok.searchsorted(x, x[::-1], out=x), expected)
    with pytest.raises(ValueError, match="one axis"):
        ok.searchsorted(values, 1)
    with pytest.raises(ValueError, match="`side`"):
        ok.searchsorted(x, 1, "middle")


def looked_up(table, edges, values):
    return ok.take(table, ok.searchsorted(edges, values), 0)


@pytest.mark.slow
def test_both_in_a_graph_and_under_the_checker():
    host = normal((10, 8), ox.f32), np.linspace(-2, 2, 9, dtype=ox.f32), normal(77, ox.f32)
    arrays, expected = [*map(rt.asarray, host)], host[0][np.searchsorted(*host[1:])]
    with rt.check():
        assert_same(looked_up(*arrays).to_numpy(), expected)
    with rt.capture() as graph:
        captured = looked_up(*arrays)
    graph.replay()
    assert_same(captured.to_numpy(), expected)


@pytest.mark.gpu
def test_large_inputs():
    x, values = np.sort(normal(2**22 + 1, ox.f32)), normal(2**23, ox.f32, 1)
    places = np.searchsorted(x, values)
    assert_same(ok.searchsorted(x, values), places)
    assert_same(ok.take(x, places - 1), x[places - 1])
    long = rt.zeros(2**31 + 9, ox.u8)
    long[-4:] = 1
    assert ok.searchsorted(long, np.array([0, 1, 2], ox.u8)).to_numpy().tolist() == [
        0,
        2**31 + 5,
        2**31 + 9,
    ]
