"""Positions, and the owned indices that open a `Disjoint`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt


def write_positions(out: ox.Mut):
    t, b = ox.thread_idx, ox.block_idx
    out[ox.grid.rank] = (
        *(b.z, b.y, b.x, t.z, t.y, t.x),
        *(ox.grid_dim.z, ox.grid_dim.y, ox.grid_dim.x),
        *(ox.block_dim.z, ox.block_dim.y, ox.block_dim.x),
        *(ox.block.index(), ox.block.rank, ox.block.size, ox.warp.index(), ox.warp.rank),
        ox.grid.size,
    )


@pytest.mark.parametrize("declared", [None, (5, 4, 2)])
def test_positions_and_ranks_have_x_running_fastest(declared):
    out = np.full((24 * 40, 18), -1)
    ox.kernel(block=declared)(write_positions)[(2, 3, 4), (5, 4, 2)](out)
    lengths = (4, 3, 2, 2, 4, 5)
    expected = []
    for rank, position in enumerate(np.ndindex(lengths)):
        block, thread = divmod(rank, 40)
        warp, lane = 2 * block + thread // 32, thread % 32
        expected.append((*position, *lengths, block, thread, 40, warp, lane, len(out)))
    assert_array_equal(out, expected)


@ox.kernel
def count_1d(out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] += i


@ox.kernel
def count_2d(out: ox.Disjoint):
    row, col = ox.index_2d()
    if row < out.shape[0] and col < out.shape[1]:
        out[row, col] += row * out.shape[1] + col


@ox.kernel
def count_3d(out: ox.Disjoint):
    z, y, x = ox.index_3d()
    if z < out.shape[0] and y < out.shape[1] and x < out.shape[2]:
        out[z, y, x] += (z * out.shape[1] + y) * out.shape[2] + x


@pytest.mark.parametrize(
    ("kernel", "shape"),
    [(count_1d, (1,)), (count_1d, (1031,)), (count_2d, (37, 70)), (count_3d, (5, 19, 41))],
)
def test_each_element_has_one_owner(kernel, shape):
    out = np.ones(shape, np.int64)
    kernel.over(shape)(out)
    assert_array_equal(out.ravel(), 1 + np.arange(out.size))


@pytest.mark.parametrize(
    ("kernel", "shape", "grid", "block"),
    [
        (count_1d, (8,), (1, 2), 32),
        (count_1d, (8,), 1, (32, 2)),
        (count_2d, (8, 8), (1, 1, 2), (8, 8)),
    ],
)
def test_a_geometry_that_repeats_an_index_is_refused(kernel, shape, grid, block):
    out = np.zeros(shape, np.int64)
    with pytest.raises(rt.LaunchError, match=r"grid \(1, .* block \(.*; the limit along [yz] is 1"):
        kernel[grid, block](out)
    assert not out.any()


@pytest.mark.parametrize("shares", [ox.grid_stride, ox.grid.stride], ids=["function", "group"])
def test_the_grid_strides_over_each_element_once(shares):
    @ox.kernel
    def fill(out: ox.Disjoint):
        for i in shares(len(out)):
            out[i] += 1 + ox.grid.rank

    for n in (0, 7, 120, 1000):
        out = np.zeros(n, np.int64)
        fill[3, 40](out)
        assert_array_equal(out, 1 + np.arange(n) % 120)


def test_a_chunk_is_cut_at_the_end():
    @ox.kernel
    def fill(out: ox.Disjoint):
        i = ox.index()
        mine = out.chunk(i, 4)
        for k in range(len(mine)):
            mine[k] = 100 * i + 10 * k + len(mine)

    memory = np.zeros(12, np.int32)
    fill[1, 32](memory[:10])
    assert memory.tolist() == [4, 14, 24, 34, 104, 114, 124, 134, 202, 212, 0, 0]


def test_an_index_owns_a_whole_row():
    @ox.kernel
    def fill(out: ox.Disjoint):
        i = ox.index()
        if i < len(out):
            out[i] = i, 2 * i, 3 * i

    out = np.zeros((50, 3), np.int32)
    fill.over(50)(out)
    assert_array_equal(out, np.outer(np.arange(50), [1, 2, 3]))


@pytest.mark.parametrize(
    ("group", "members"),
    [
        (lambda: ox.block, [44]),
        (lambda: ox.warp, [32, 12]),
        (lambda: ox.warp.tile(8), [8] * 5 + [4]),
    ],
    ids=["block", "warp", "tile"],
)
def test_a_group_shares_out_its_row(group, members):
    @ox.kernel
    def fill(out: ox.Disjoint):
        mine = group()
        for col in mine.stride(out.shape[1]):
            out[mine.index(), col] += 1 + mine.rank

    out = np.zeros((2 * len(members), 101), np.int64)
    fill[2, 44](out)
    assert_array_equal(out, [1 + np.arange(101) % count for count in 2 * members])


def computed_index(out: ox.Disjoint):
    out[ox.index() + 1, 0] = 1


def shuffled_index(out: ox.Disjoint):
    out[ox.warp.shuffle_xor(ox.index(), 1)] = 1


def mismatched_groups(out: ox.Disjoint):
    for col in ox.warp.stride(4):
        out[ox.block.index(), col] = 1


def group_index_alone(out: ox.Disjoint):
    out[ox.block.index()] = 1


def atomic_on_it(out: ox.Disjoint):
    ox.atomic.add(out, (0, 0), 1)


@pytest.mark.parametrize(
    "misuse", [computed_index, shuffled_index, mismatched_groups, group_index_alone, atomic_on_it]
)
def test_nothing_else_opens_a_disjoint(misuse):
    with pytest.raises(ox.CompileError, match="Disjoint"):
        ox.kernel(misuse).compile(ox.spec(ox.i32, ndim=2), target="sm_90a")
