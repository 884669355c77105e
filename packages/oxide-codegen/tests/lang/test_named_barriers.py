"""Barriers for some of a block's warps."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

pytestmark = pytest.mark.usefixtures("assembled")


@pytest.mark.parametrize("threads", [128, 120])
def test_a_producer_runs_ahead_of_its_consumers(threads):
    @ox.kernel
    def relay(x: ox.Array, out: ox.Mut):
        """Warp 0 has no part in it, warp 1 fills two stages, and the others add them up."""
        stages, rank = ox.shared((2, 32), ox.i64), ox.block.rank
        full, empty = ([ox.NamedBarrier(96) for _ in range(2)] for _ in range(2))
        for step in range(len(x) if rank >= 32 else 0):
            stage = step % 2
            if rank < 64:
                if step >= 2:
                    empty[stage].sync()
                stages[stage, rank - 32] = x[step, rank - 32]
                full[stage].arrive()
            else:
                full[stage].sync()
                out[ox.block_idx.x, rank - 64] += (step + 1) * stages[stage, -1 - rank % 32]
                if step + 2 < len(x):
                    empty[stage].arrive()

    x, out = np.random.default_rng(0).integers(0, 99, (9, 32)), np.zeros((3, threads - 64), int)
    relay[3, threads](x, out)
    assert (out == np.tile(np.arange(1, 10) @ x[:, ::-1], 2)[: threads - 64]).all()


def rotate_halves(out: ox.Disjoint, count: ox.Const[int]):
    buffer, i = ox.shared(256, ox.i64), ox.index()
    value = int(i)
    for barrier in [ox.NamedBarrier(256) for _ in range(count)]:
        buffer[i] = value
        ox.warpgroup.sync()
        value = buffer[i // 128 * 128 + (i + 33) % 128]
        barrier.sync()
    out[i] = value


def test_the_warpgroups_have_some_of_the_fifteen():
    kernel, out = ox.kernel(block=256)(rotate_halves), np.zeros(256, np.int64)
    kernel[1, 256](out, 13)
    assert_array_equal(out, np.roll(np.arange(256).reshape(2, 128), -13 * 33, axis=1).ravel())
    for target in ("sm_75", "cpu"):
        with pytest.raises(ox.CompileError, match="needs 16 named barriers"):
            kernel.compile(out, 14, target=target)


@pytest.mark.parametrize(
    ("threads", "message"),
    [
        (lambda x: 48, "multiple of 32"),
        (lambda x: 0, "multiple of 32"),
        (len, "constant"),
        (lambda x: 96, "never open in a block of 64"),
    ],
)
def test_a_count_that_cannot_be_is_refused(threads, message):
    @ox.kernel(block=64)
    def run(x: ox.Array):
        ox.NamedBarrier(threads(x)).sync()

    with pytest.raises(ox.CompileError, match=message):
        run.compile(ox.spec(ox.f32), target="sm_80")


@pytest.mark.parametrize("in_every_thread", [True, False])
def test_a_launch_with_too_few_warps_raises(in_every_thread):
    @ox.kernel
    def run(out: ox.Disjoint):
        if in_every_thread or ox.block.rank < 96:
            ox.NamedBarrier(ox.i32(96)).sync()
        out[ox.index()] = 1

    with pytest.raises(ValueError, match="never open in a block of 64"):
        run[1, 64](np.zeros(64))


def too_few(first, second):
    if ox.block.rank < 32:
        first.sync()


def twice(first, second):
    if ox.block.rank < 32:
        first.arrive()
        first.arrive()


def split_warp(first, second):
    (first if ox.block.rank % 2 else second).sync()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (too_few, "32 threads"),
        (twice, "twice|before its last phase"),
        (split_warp, "different barriers"),
    ],
)
def test_the_cpu_reports_what_would_hang_a_gpu(misuse, message):
    @ox.kernel(block=64)
    def run():
        misuse(ox.NamedBarrier(64), ox.NamedBarrier(64))

    # The checker takes a second arrival for a race.
    with pytest.raises((rt.DeadlockError, rt.RaceError), match=message):
        run.configure(1, device=rt.device("cpu"))()


def test_the_lanes_of_a_warp_may_reach_a_warpgroups_barrier_by_different_paths():
    @ox.kernel(block=256)
    def swap(out: ox.Mut, period: ox.Const[int]):
        cells, rank = ox.shared(256, ox.i32), ox.block.rank
        if (rank if period == 1 else ox.warpgroup.index_in_block()) % 2:
            cells[rank] = rank
            ox.warpgroup.sync()
            ox.atomic.add(out, rank, cells[rank ^ 127])
        else:
            ox.atomic.store(cells, rank, -rank)
            ox.warpgroup.sync()
            out[rank] = cells[rank ^ 127]

    for period, instruction in [(1, "barrier.sync"), (128, "bar.sync")]:
        out, others = np.zeros(256, np.int32), np.arange(256) ^ 127
        swap.configure(1)(out, period)
        assert out.tolist() == np.where(others // period % 2, others, -others).tolist()
        ptx = swap.compile(out, period, target="sm_90a").ptx
        assert set(re.findall(r"(bar\w*\.sync) \S+ 128;", ptx)) == {instruction}
