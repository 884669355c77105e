"""Copies that each thread starts for itself."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

from .matrices import cells

pytestmark = [pytest.mark.usefixtures("assembled"), pytest.mark.needs("async_copy")]


@ox.kernel(block=4)
def vectors(x: ox.Array, at: int, start: int, count: ox.Const[int], out: ox.Mut):
    buffer, first = ox.shared(128, x.dtype), ox.block.rank * count
    ox.cp_async.load_vector(buffer, at + first, x, start + first, count)
    ox.cp_async.commit()
    ox.cp_async.wait()
    ox.block.sync()
    for i in ox.block.stride(4 * count):
        out[i] = buffer[at + i]


@pytest.mark.parametrize(
    ("dtype", "count"),
    [(ox.f32, 4), (ox.f32, 3), (ox.f16, 4), (ox.f16, 1), (ox.f64, 6), (ox.u8, 16)],
)
def test_a_vector_has_zeros_beyond_the_end_however_it_is_aligned(dtype, count):
    values = np.arange(1, 101).astype(dtype)
    memory = rt.asarray(values)
    for view in (np.s_[:35], np.s_[1:36], np.s_[:70:2]):
        for at, start in [(0, 0), (16, 32), (1, 16), (0, 3), (0, 2**40)]:
            out = np.ones(4 * count, dtype)
            vectors[1, 4](memory[view], at, start, count, out)
            assert_array_equal(out, np.pad(values[view][start:], (0, 64))[: 4 * count])


@pytest.mark.parametrize(("at", "start"), [(-4, 0), (116, 0), (0, -4)])
def test_a_vector_outside_the_destination_or_before_the_source_raises(at, start):
    with pytest.raises(IndexError):
        vectors[1, 4](np.ones(64, np.float32), at, start, 4, np.ones(16, np.float32))


@ox.kernel
def window(x: ox.Array, row: int, col: int, out: ox.Mut, order: ox.Const[str], by: ox.Const[str]):
    tile, group = ox.Tiles(1, (24, 48), x.dtype, order)[0], getattr(ox, by)
    if by == "block" or ox.warp.index_in_block() == 1:
        ox.cp_async.load(tile, x, (row, col), group)
    ox.cp_async.commit()
    ox.cp_async.wait()
    ox.block.sync()
    for at in cells(tile):
        out[at] = tile[at]


@pytest.mark.parametrize(
    ("dtype", "order", "by"), [(ox.f16, "C", "block"), (ox.f32, "F", "block"), (ox.u8, "C", "warp")]
)
def test_a_tile_has_zeros_beyond_the_edges_however_the_matrix_lies(dtype, order, by):
    values = np.random.default_rng(0).integers(1, 200, (80, 80)).astype(dtype)
    memory = rt.asarray(values) if order == "C" else rt.asarray(values.T.copy()).T
    for view in (np.s_[:37, :53], np.s_[1:, 1:], np.s_[::2, ::-1]):
        surrounded = np.pad(values[view], 200)
        for row, col in [(0, 0), (32, 16), (-16, -32), (3, -5), (100, 0)]:
            out = np.ones((24, 48), dtype)
            window[1, 45](memory[view], row, col, out, order, by)
            assert_array_equal(out, surrounded[200 + row :, 200 + col :][:24, :48])


@ox.kernel(block=32)
def gathered(x: ox.Array, numbers: ox.Array, count: ox.Const[int], shift: int, out: ox.Mut):
    tile = ox.Tiles(1, (8, 64), x.dtype)[0]
    for n in ox.block.stride(len(numbers)):
        row, run = divmod(n, 64 // count)
        ox.cp_async.gather(tile, (row, run * count + shift), x, numbers[n], count)
    ox.cp_async.commit()
    ox.cp_async.wait()
    ox.block.sync()
    for at in cells(tile):
        out[at] = tile[at]


@pytest.mark.parametrize("count", [2, 8])
def test_a_gathered_vector_is_zeros_unless_it_is_wholly_there(count):
    values = np.arange(1, 201).astype(ox.f16)
    memory, numbers = rt.asarray(values), np.random.default_rng(0).integers(-2, 60, 512 // count)
    numbers[:3] = 2**61, -(2**61), 2**32
    for view in (np.s_[:99], np.s_[1:100], np.s_[::2]):
        runs = values[view][: 96 if count == 8 else len(values[view]) // 2 * 2].reshape(-1, count)
        exists, out = (numbers >= 0) & (numbers < len(runs)), np.ones((8, 64), ox.f16)
        gathered[1, 32](memory[view], numbers, count, 0, out)
        assert_array_equal(out.reshape(-1, count), runs[numbers * exists] * exists[:, None])


@pytest.mark.parametrize(("shift", "error"), [(8, IndexError), (-8, IndexError), (2, ValueError)])
def test_a_gathered_vector_outside_its_tile_or_off_its_place_raises(shift, error):
    with pytest.raises(error):
        gathered[1, 32](np.ones(8, ox.f16), np.zeros(8, int), 8, shift, np.ones((8, 64), ox.f16))


@pytest.mark.parametrize("stages", [1, 3])
def test_a_warp_of_producers_feeds_a_pipeline(stages):
    @ox.kernel(block=96)
    def add_bands(x: ox.Array, out: ox.Mut):
        tiles = ox.Tiles(stages, (8, 64), x.dtype)
        pipeline, total = ox.Pipeline(stages, 64, producers=32), 0
        for row in range(0, len(x), 8):
            if ox.warp.index_in_block() == 2:
                with pipeline.produce() as (stage, _):
                    ox.cp_async.load(tiles[stage], x, (row, 0), ox.warp)
            else:
                with pipeline.consume() as stage:
                    total += sum((row + k) * int(tiles[stage][k, ox.block.rank]) for k in range(8))
        if ox.block.rank < 64:
            out[ox.block.rank] = total

    x, out = np.random.default_rng(0).integers(-99, 99, (75, 64), np.int32), np.zeros(64, np.int64)
    add_bands[1, 96](x, out)
    assert_array_equal(out, np.arange(75) @ x)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: ox.cp_async.load_vector(x[0], 0, x[1], 0, 4), "to a 1-d shared array"),
        (lambda x: ox.cp_async.load_vector(ox.shared(4, ox.i32), 0, x[0], 0, 4), "of int32"),
        (lambda x: ox.cp_async.load_vector(ox.shared(4, ox.f32), 0, x[0], 0, len(x)), "constant"),
        (lambda x: ox.cp_async.load(ox.shared((8, 8), ox.f32), x, (0, 0)), "fills an `ox.Tile`"),
        (lambda x: ox.cp_async.load(ox.Tiles(1, (8, 8), ox.f32)[0], x[0], (0, 0)), "2-d view"),
        (lambda x: ox.cp_async.load(ox.Tiles(1, (8, 8), ox.f32)[0], x, (0, 0), ox.grid), "own"),
        (lambda x: ox.cp_async.gather(x, (0, 0), x[0], 0, 4), "fills an `ox.Tile`"),
        (lambda x: ox.cp_async.gather(ox.Tiles(1, (8, 8), ox.f32)[0], (0, 0), x[0], 0, 3), "16"),
        (lambda x: ox.cp_async.wait(len(x)), "constant"),
        (lambda x: ox.cp_async.wait(1.0), "integer"),
    ],
)
def test_misuse_is_refused(misuse, message):
    @ox.kernel
    def run(x: ox.Mut):
        misuse(x)

    with pytest.raises(ox.CompileError, match=message):
        run.compile(ox.spec(ox.f32, 2), target="sm_80")
