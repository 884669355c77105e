"""Kernels that the GPU's assembler gets wrong unless their PTX is edited."""

import numpy as np
import pytest

import oxide.lang as ox


def test_choosing_an_argument_by_its_low_word_keeps_its_high_word():
    @ox.kernel
    def choose(a: ox.i64, b: ox.i64, c: ox.i64, out: ox.Mut):
        out[0] = a if ox.i32(a) < ox.i32(b) else b
        out[1] = a if ox.i32(a) == ox.i32(c) else c

    out = np.zeros(2, np.int64)
    choose[1, 1](7 << 32 | 1, 8 << 32 | 2, 9 << 32 | 1, out)
    assert out.tolist() == [7 << 32 | 1] * 2


def fold_downwards(i):
    total = 1
    while 0 <= i < 100:
        total = (total * 3 + int(i)) & 0xFFFF
        i -= 3
    return total


@ox.kernel
def fold_each(starts: ox.Array, out: ox.Disjoint):
    out[ox.index()] = fold_downwards(starts[ox.index()])


@pytest.mark.parametrize("dtype", [ox.i32, ox.i64])
def test_a_loop_that_counts_down_out_of_a_range(dtype):
    starts, out = np.arange(-8, 120, dtype=dtype), np.zeros(128, np.int64)
    assert '"nounroll"' in fold_each.compile(starts, out, target="sm_90a").ptx
    fold_each[1, 128](starts, out)
    assert out.tolist() == list(map(fold_downwards, starts))


@pytest.mark.parametrize("some_return", [False, True])
def test_barriers_after_a_part_of_a_warp_has_waited_for_another_block(some_return):
    @ox.kernel(block=160)
    def rotate(flags: ox.Mut, rounds: int, out: ox.Mut, some_return: ox.Const[bool]):
        cells, rank, block = ox.shared(128, ox.i32), ox.block.rank, ox.block_idx.x
        ox.grid.require_resident()
        if some_return and rank >= 128:
            return
        value = ox.i32(rank)
        for turn in range(1, 9):
            if rank == 0:
                ox.nanosleep(block * 20_000)
                ox.atomic.store(flags, block, turn)
            if rank < 60:
                while ox.atomic.load(flags, rank % ox.grid_dim.x) < turn:
                    pass
            for _ in range(rounds):
                if rank < 128:
                    cells[rank] = value
                ox.block.sync()
                value = cells[(rank + 33) % 128] + 1
                ox.block.sync()
        if rank < 128:
            out[block, rank] = value

    out = np.zeros((4, 128), np.int32)
    arguments = np.zeros(4, np.int32), 3, out, some_return
    ptx = rotate.compile(*arguments, target="sm_90a").ptx
    assert ptx.count("barrier.sync") == ptx.count("bar.warp.sync 0xffffffff; barrier.sync")
    assert ("barrier.sync" in ptx) == some_return
    rotate.configure(4)(*arguments)
    assert (out == (np.arange(128) + 24 * 33) % 128 + 24).all()
