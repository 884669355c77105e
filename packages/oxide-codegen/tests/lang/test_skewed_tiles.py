"""Tiles that are filled from lines of any alignment."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

pytestmark = [pytest.mark.usefixtures("assembled"), pytest.mark.needs("async_copy")]


@ox.kernel(block=128)
def window(
    x: ox.Array, row: int, col: int, shape: ox.Const[tuple], order: ox.Const[str], out: ox.Mut
):
    tiles = ox.Tiles(2, shape, x.dtype, order)
    skewed = ox.SkewedTiles(tiles)
    skewed.load(1, x, (row, col))
    ox.cp_async.commit()
    ox.cp_async.wait()
    ox.block.sync()
    for line in ox.block.stride(skewed.lines):
        skewed.realign(1, line)
    ox.block.sync()
    for at in ox.block.stride(out.size):
        i, j = divmod(at, shape[1])
        out[i, j] = tiles[1][i, j]


@pytest.mark.parametrize(
    ("dtype", "shape", "order"),
    [
        (ox.u16, (40, 128), "C"),
        pytest.param(ox.u8, (96, 24), "F", marks=pytest.mark.slow),
        pytest.param(ox.f32, (32, 144), "F", marks=pytest.mark.slow),
        pytest.param(ox.f64, (16, 16), "C", marks=pytest.mark.slow),
    ],
)
def test_any_corner_of_any_view_arrives_with_zeros_beyond_it(dtype, shape, order):
    whole = np.random.default_rng(0).integers(1, 256, (203, 211)).astype(dtype, order=order)
    x, on_device = whole[3:-5, 1:-2], rt.asarray(whole)[3:-5, 1:-2]
    padded = np.pad(x, 300)[300:, 300:]
    for row, col in (0, 0), (5, 3), (190, 1), (2, 207), (195, 208), (199, 300):
        out = np.empty(shape, dtype)
        window[1, 128](on_device, row, col, shape, order, out)
        assert_array_equal(out, padded[row : row + shape[0], col : col + shape[1]])


def test_bad_arguments_are_refused():
    x, out = np.ones((50, 131), ox.u16), np.empty((40, 128), ox.u16)
    with pytest.raises(IndexError, match="cannot start at"):
        window[1, 128](x, -1, 0, out.shape, "C", out)
    with pytest.raises(ox.CompileError, match="contiguous columns"):
        window[1, 128](x, 0, 0, out.shape, "F", out)


def test_skew_is_the_distance_from_a_multiple_of_16_bytes():
    @ox.kernel
    def skews(x: ox.Array, out: ox.Disjoint):
        out[ox.index()] = ox.skew(x[ox.index()])

    out = np.empty(5, int)
    skews[1, 5](rt.zeros((5, 3), ox.f16), out)
    assert_array_equal(out, [0, 6, 12, 2, 8])
