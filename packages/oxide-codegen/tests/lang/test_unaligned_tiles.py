"""`ox.UnalignedTiles`: boxes of any shape and alignment, to shared memory and back."""

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt


def words(*numbers):
    return tuple(map(ox.u32, numbers))


@ox.kernel(block=64)
def negate_box(x: ox.Mut, corner, shape, strides):
    zero, one = ox.u32(0), ox.u32(1)
    memory = ox.shared(8192, ox.u8)
    tiles = ox.UnalignedTiles(memory, ox.u32(32), ox.u32(2), x, shape, strides, range(64))
    tiles.load(one, corner)
    if ox.target.has("async_copy"):
        ox.cp_async.commit()
        ox.cp_async.wait()
    ox.block.sync()
    if ox.block.rank == 0:
        tile = tiles.view(one, corner)
        for matrix in range(tile.shape[0]):
            for line in range(tile.shape[1]):
                at = ox.u32(matrix), ox.u32(line)
                for along in range(tile.shape[2]):
                    tile[*at, ox.u32(along)] = -tile.ahead((*at, zero), ox.u32(along))
                tile[*at, tile.shape[2]] = 99
    ox.block.sync()
    tiles.store(one, corner)


LAYOUTS = {
    "one run": ((2, 5, 21), (448, 210, 42)),
    "a run for each matrix": ((3, 2, 21), (448, 114, 42)),
    "one list of lines": ((3, 5, 13), (768, 210, 42)),
    "a list for each matrix": ((3, 3, 9), (512, 130, 42)),
    "single elements": ((2, 3, 9), (256, 60, 20)),
}
"""A box and its strides, for an array of (4, 5, 21) i16s."""


@pytest.mark.parametrize("corner", [(0, 0, 0), (1, 0, 0), (2, 3, 14), (3, 0, 1), (0, 5, 0)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_clipped_box_changes(layout, corner):
    (shape, strides), host = LAYOUTS[layout], np.arange(1, 424, dtype=np.int16)
    memory = rt.asarray(host)
    negate_box[1, 64](memory[3:].reshape(4, 5, 21), words(*corner), words(*shape), words(*strides))
    host[3:].reshape(4, 5, 21)[tuple(map(slice, corner, np.add(corner, shape)))] *= -1
    np.testing.assert_array_equal(memory.to_numpy(), host)


@pytest.mark.parametrize(
    "strides", [(432, 210, 42), (456, 210, 42), (4096, 210, 42), (464, 211, 42)]
)
def test_tiles_that_do_not_fit_or_are_misaligned_raise(strides):
    x = np.zeros(423, ox.i16)[3:].reshape(4, 5, 21)
    with pytest.raises(ValueError, match="do not fit their memory"):
        negate_box[1, 64](x, words(0, 0, 0), words(2, 5, 21), words(*strides))
