import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

pytestmark = [pytest.mark.needs("cluster"), pytest.mark.usefixtures("assembled")]


def test_positions_in_a_two_dimensional_cluster():
    @ox.kernel(block=32, cluster=(2, 2))
    def where(out: ox.Disjoint):
        for i in ox.cluster.stride(ox.cluster.size):
            out[ox.cluster.index(), i] = ox.block_idx.x, ox.block_idx.y, ox.cluster.rank

    out = np.zeros((4, 128, 3), np.int64)
    where.configure((4, 4))(out)
    cluster, rank = np.indices(out.shape[:2])
    x, y = cluster % 2 * 2 + rank // 32 % 2, cluster // 2 * 2 + rank // 64
    assert_array_equal(out, np.stack([x, y, rank], axis=-1))


def test_sync_shows_each_block_the_others_writes():
    @ox.kernel(block=64, cluster=4)
    def rotate(x):
        row = x[ox.cluster.index()]
        for _ in range(3):
            value = row[ox.cluster.rank - 70]
            ox.cluster.sync()
            row[ox.cluster.rank] = value
            ox.cluster.sync()

    x = np.arange(3 * 256).reshape(3, 256)
    expected = np.roll(x, 210, axis=1)
    rotate.configure(12)(x)
    assert_array_equal(x, expected)


@pytest.mark.parametrize("blocks", [1, 2, 4])
def test_a_multicast_pipeline_gives_every_block_every_share(blocks):
    @ox.kernel(block=64, cluster=blocks)
    def column_sums(x: ox.Array, out):
        tiles, pipeline = ox.Tiles(2, (32, 32), ox.f32), ox.Pipeline(2, 32, multicast=True)
        rows = 32 // ox.cluster.blocks
        for first in range(0, len(x), 32):
            if ox.block.rank == 32:
                with pipeline.produce(tiles[0].nbytes) as (stage, arrival):
                    corner = first + rows * ox.cluster.block_rank, 0
                    share = tiles[stage].band(ox.cluster.block_rank, rows)
                    ox.tma.load(share, x, corner, arrival, multicast=True)
            elif ox.block.rank < 32:
                with pipeline.consume() as stage:
                    for row in range(32):
                        out[ox.block_idx.x, ox.block.rank] += tiles[stage][row, ox.block.rank]
        ox.cluster.sync()

    x = np.random.default_rng(0).integers(0, 99, (224, 32)).astype(np.float32)
    out = np.zeros((2 * blocks, 32), np.float32)
    column_sums.configure(2 * blocks)(x, out)
    assert_array_equal(out, np.broadcast_to(x.sum(axis=0), out.shape))


def test_a_kernel_that_took_its_block_to_be_alone_refuses_a_cluster():
    @ox.kernel
    def count(out):
        out[ox.block_idx.x] = ox.cluster.blocks

    out = np.zeros(2)
    count.configure(2, 1)(out)
    assert out.tolist() == [1, 1]
    with pytest.raises(rt.LaunchError, match="cluster"):
        count.configure(2, 1, cluster=2)(out)
