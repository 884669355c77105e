"""Swizzled tiles, and TMA's copies between them and matrices."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

from .matrices import cells

pytestmark = pytest.mark.usefixtures("assembled")


@pytest.mark.parametrize("order", "CF")
def test_a_tile_its_transpose_and_its_bands_share_elements(order):
    @ox.kernel(block=64)
    def views(x: ox.Array, whole: ox.Mut, band: ox.Mut):
        tiles = ox.Tiles(2, (64, 32), x.dtype, order)
        for row, col in cells(tiles[0]):
            tiles[0][row, col], tiles[1][row, col] = -1, x[row, col]
        ox.block.sync()
        for row, col in cells(tiles[-1].T):
            whole[row, col] = tiles[len(tiles) - 1].T[row, col]
        for row, col in cells(tiles[1].band(1, 32)):
            band[row, col] = tiles[1].band(1, 32)[row, col - 32]

    x = np.arange(64 * 32, dtype=np.int32).reshape(64, 32)
    whole, band = np.zeros((32, 64), np.int32), np.zeros((32, 32), np.int32)
    views[1, 64](x, whole, band)
    assert_array_equal(whole, x.T)
    assert_array_equal(band, x[32:])


@pytest.mark.parametrize("line_bytes", [16, 32, 64, 128])
def test_a_swizzle_puts_a_chunk_of_eight_lines_in_eight_sets_of_banks(line_bytes):
    swizzle = ox.Swizzle(line_bytes)
    offsets = np.arange(0, 2 * 8 * swizzle.line_bytes, 16).reshape(2, 8, -1)
    places = swizzle(offsets)
    assert_array_equal(np.sort(places, axis=None), offsets.ravel())
    assert (np.sort(places % 128, axis=1) == np.arange(0, 128, 16)[:, None]).all()


@ox.kernel
def poke(tile: int, band: int, row: int, col: int, out: ox.Mut):
    part = ox.Tiles(2, (16, 32), ox.f32)[tile].band(band, 8)
    part[row, col] = 1
    out[0] = part[row, col]


@pytest.mark.parametrize("place", [(2, 0, 0, 0), (0, 2, 0, 0), (0, 0, 8, 0), (0, 0, 0, -33)])
def test_every_index_of_a_tile_is_checked(place):
    with pytest.raises(IndexError):
        poke[1, 1](*place, np.zeros(1))


@ox.kernel(block=64)
def read_window(
    x: ox.Array, row: int, col: int, out: ox.Mut, shape: ox.Const[tuple], order: ox.Const[str]
):
    tile, arrival = ox.Tiles(2, shape, x.dtype, order)[1], ox.MBarriers(1)[0]
    if ox.block.rank == 0:
        ox.tma.prefetch_descriptor(x, tile)
        arrival.arrive(expect_bytes=tile.nbytes)
        ox.tma.load(tile, x, (row, col), arrival)
    arrival.wait(0)
    for down, across in cells(tile):
        out[down, across] = tile[down, across]


@ox.kernel(block=64)
def write_window(
    x: ox.Array, row: int, col: int, out: ox.Mut, shape: ox.Const[tuple], order: ox.Const[str]
):
    tile = ox.Tiles(1, shape, x.dtype, order)[0]
    for down, across in cells(tile):
        tile[down, across] = x[down, across]
    ox.fence_async()
    ox.block.sync()
    if ox.block.rank == 0:
        ox.tma.store(out, (row, col), tile)
        ox.tma.commit()
        ox.tma.wait()


# The matrices have 37 lines of 149 elements, 160 apart, and the tiles 16 lines of 128.
layouts = pytest.mark.parametrize(
    ("dtype", "order"), [(ox.u8, "C"), (ox.bf16, "C"), (ox.f16, "F"), (ox.f32, "F"), (ox.f64, "C")]
)


def numbers(shape, dtype):
    return np.random.default_rng(0).integers(1, 200, shape).astype(dtype)


def copy_window(kernel, x, corner, out, order):
    if order == "C":
        kernel[1, 64](x, *corner, out, (16, 128), order)
    else:
        kernel[1, 64](x.T, *corner[::-1], out.T, (128, 16), order)


@pytest.mark.needs("tma")
@layouts
def test_a_load_reads_zeros_beyond_the_edges(dtype, order):
    memory = numbers((40, 160), dtype)
    x, surrounded = rt.asarray(memory)[:37, :149], np.pad(memory[:37, :149], 400)
    for line, along in [(0, 0), (3, 16), (30, 96), (-5, -32), (100, 160)]:
        out = np.ones((16, 128), dtype)
        copy_window(read_window, x, (line, along), out, order)
        assert_array_equal(out, surrounded[400 + line :, 400 + along :][:16, :128])


@pytest.mark.needs("tma")
@layouts
def test_a_store_that_would_write_past_a_ragged_line_raises(dtype, order):
    memory = rt.asarray(np.full((40, 160), 255, dtype))
    with pytest.raises(ValueError, match="whole chunks of 16 bytes"):
        copy_window(write_window, numbers((16, 128), dtype), (30, 96), memory[:37, :149], order)
    assert (memory.to_numpy() == 255).all()


@pytest.mark.needs("tma")
@layouts
def test_a_store_leaves_what_is_beyond_the_edges_untouched(dtype, order):
    x, width = numbers((16, 128), dtype), 144
    for line, along in [(0, 0), (3, 16), (30, 96), (100, 160)]:
        expected = np.full((40, 160), 255, dtype)
        memory = rt.asarray(expected.copy())
        copy_window(write_window, x, (line, along), memory[:37, :width], order)
        window = expected[:37, :width][line:, along:][:16, :128]
        window[:] = x[: window.shape[0], : window.shape[1]]
        assert_array_equal(memory.to_numpy(), expected)


@pytest.mark.needs("tma")
@pytest.mark.parametrize(
    ("kernel", "corner", "error"),
    [
        (write_window, (-1, 0), IndexError),
        (write_window, (0, -8), IndexError),
        (write_window, (0, 4), ValueError),
        (read_window, (0, 1), ValueError),
        (read_window, (2**31, 0), OverflowError),
    ],
)
def test_a_corner_that_the_hardware_cannot_take_raises(kernel, corner, error):
    x, out = numbers((16, 128), ox.bf16), np.zeros((16, 128), ox.bf16)
    with pytest.raises(error):
        copy_window(kernel, x, corner, out, "C")
    copy_window(kernel, x, (0, 0), out, "C")
    assert_array_equal(out, x)


@pytest.mark.needs("tma")
@pytest.mark.parametrize("make", [lambda a: a[:, 1:], lambda a: a.reshape(160, 33)])
def test_a_misaligned_matrix_is_refused_before_the_launch(make):
    x = make(rt.zeros((33, 160), ox.bf16))
    with pytest.raises(rt.LaunchError, match="multiple of 16"):
        copy_window(read_window, x, (0, 0), np.zeros((16, 128), ox.bf16), "C")


def load_into(tiles, x):
    ox.tma.load(tiles[0], x, (0, 0), ox.MBarriers(1)[0])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: ox.Tiles(1, (8, 32), ox.f16, swizzle=ox.Swizzle(128)), "128 bytes"),
        (lambda x: ox.Tiles(1, (8, 12), ox.f16), "16 bytes"),
        (lambda x: ox.Tiles(1, (8, 64), ox.f16, swizzle=128), "ox.Swizzle"),
        (lambda x: ox.Swizzle(48), "128, 64, 32, 16"),
        (lambda x: ox.Tiles(1, (4, 64), ox.f16), "swizzled"),
        (lambda x: ox.Tiles(1, x.shape, ox.f16), "constant"),
        (lambda x: ox.Tiles(1, (8, 64), ox.f16, "K"), "order"),
        (lambda x: ox.Tiles(2, (16, 128), ox.f16)[1, 1], "integer"),
        (lambda x: ox.Tiles(1, (16, 64), ox.f16)[0].band(0, 4), "multiple of 8"),
        (lambda x: load_into(ox.Tiles(1, (8, 64), ox.bf16), x), "same dtype"),
        (lambda x: load_into(ox.Tiles(1, (64, 8), ox.f16, "F"), x), "contiguous columns"),
        (lambda x: load_into(ox.Tiles(1, (264, 64), ox.f16), x), "at most 256"),
        (lambda x: load_into(ox.Tiles(1, (8, 64), ox.f16), x[8:]), "whole argument"),
        (lambda x: ox.tma.store(x, (0, 0), ox.Tiles(1, (8, 64), ox.f16)[0]), "ox.Mut"),
    ],
)
def test_misuse_is_refused(misuse, message):
    @ox.kernel
    def run(x: ox.Array):
        misuse(x)

    with pytest.raises(ox.CompileError, match=message):
        run.compile(ox.spec(ox.f16, ndim=2, order="C"), target="sm_90a")
