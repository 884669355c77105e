"""`RegisterCopy`, and `cp_async.load` where a tile's chunks divide evenly among the threads."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

pytestmark = pytest.mark.usefixtures("assembled")

SHAPE = 32, 64


def window(x: ox.Array, row: int, col: int, out: ox.Mut, order: ox.Const[str], by: ox.Const[str]):
    tile = ox.Tiles(1, SHAPE, x.dtype, order)[0]
    if by == "registers":
        ox.RegisterCopy.start(tile, x, (row, col)).finish()
    else:
        ox.cp_async.load(tile, x, (row, col))
        ox.cp_async.commit()
        ox.cp_async.wait()
    ox.block.sync()
    for number in ox.block.stride(out.size):
        at = divmod(number, SHAPE[1])
        out[at] = tile[at]


WINDOWS = {threads: ox.kernel(block=threads)(window) for threads in (32, 45)}


@pytest.mark.parametrize(
    ("dtype", "order", "by", "threads"),
    [
        (ox.f16, "C", "registers", 32),
        (ox.u8, "F", "registers", 32),
        pytest.param(ox.f32, "C", "registers", 45, marks=pytest.mark.gpu),
        pytest.param(
            ox.f16, "F", "cp_async", 32, marks=[pytest.mark.gpu, pytest.mark.needs("async_copy")]
        ),
    ],
)
def test_a_tile_has_zeros_beyond_the_edges_however_the_matrix_lies(dtype, order, by, threads):
    values = np.random.default_rng(0).integers(1, 200, (80, 80)).astype(dtype)
    memory = rt.asarray(values) if order == "C" else rt.asarray(values.T.copy()).T
    for view in (np.s_[:37, :53], np.s_[:48, :64], np.s_[1:, 1:], np.s_[::2, ::-1]):
        surrounded = np.pad(values[view], 200)
        for row, col in [(0, 0), (32, 16), (-16, -32), (3, -5), (100, 0)]:
            out = np.ones(SHAPE, dtype)
            WINDOWS[threads][1, threads](memory[view], row, col, out, order, by)
            assert_array_equal(out, surrounded[200 + row :, 200 + col :][: SHAPE[0], : SHAPE[1]])


def test_the_tile_is_not_written_before_the_copy_is_finished():
    @ox.kernel(block=32)
    def before_and_after(x: ox.Array, out: ox.Mut):
        tile, at = ox.Tiles(1, (8, 16), x.dtype)[0], divmod(4 * ox.block.rank, 16)
        tile[at] = -1
        ox.block.sync()
        copy = ox.RegisterCopy.start(tile, x, (0, 0))
        ox.block.sync()
        out[0, ox.block.rank] = tile[at]
        ox.block.sync()
        copy.finish()
        ox.block.sync()
        out[1, ox.block.rank] = tile[at]

    out = np.zeros((2, 32), ox.i32)
    before_and_after[1, 32](np.arange(128, dtype=ox.i32).reshape(8, 16), out)
    assert_array_equal(out, [[-1] * 32, range(0, 128, 4)])
