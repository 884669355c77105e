"""Copies that a thread starts for itself, and waits for in groups or at an mbarrier."""

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

from .verdicts import both_ways, marks


@pytest.fixture(autouse=True)
def on_hopper():
    with rt.Stream("cpu"):
        yield


def runs():
    return [rt.asarray(np.arange(256, dtype=np.float32)), rt.zeros(256, np.float32)]


NONE, NO_COMMIT, TOO_MANY_PENDING, NO_BARRIER, NO_LAST_WAIT = range(5)


@ox.kernel(block=32)
def two_groups(x: ox.Array, out: ox.Mut, mistake: int):
    stages, lane = ox.shared((2, 32), ox.f32), ox.warp.rank
    stages[0, lane] = 0
    for stage in range(2):
        ox.cp_async.load_vector(stages[stage], lane, x, lane, 1)  # copy
        if mistake != NO_COMMIT or stage:
            ox.cp_async.commit()
    if mistake == TOO_MANY_PENDING:
        ox.cp_async.wait(2)
    else:
        ox.cp_async.wait(1)
    if mistake != NO_BARRIER:
        ox.warp.sync()
    out[lane] = stages[0, lane ^ 1]  # read
    if mistake != NO_LAST_WAIT:
        ox.cp_async.wait()


@pytest.mark.parametrize("mistake", [NO_COMMIT, TOO_MANY_PENDING, NO_BARRIER])
def test_a_copy_needs_its_commit_its_wait_and_then_a_barrier(mistake):
    report = both_ways(two_groups[1, 32], runs, good=NONE, bad=mistake)
    assert report.startswith("data race on stages[0, ")
    assert "read" in marks(two_groups, report)


def test_a_block_must_outlast_its_copies():
    report = both_ways(two_groups[1, 32], runs, good=NONE, bad=NO_LAST_WAIT)
    assert "may end with work in flight" in report
    assert marks(two_groups, report) == ["copy"]


@ox.kernel(block=2)
def at_a_barrier(x: ox.Array, out: ox.Mut, counts: bool, which: int):
    stages, arrivals = ox.shared((2, 4), ox.f32), ox.MBarriers(2)
    if ox.block.rank == 0:
        for stage in range(2):
            ox.cp_async.load_vector(stages[stage], 0, x, 0, 4)  # copy
            if counts or stage:
                arrivals[stage].arrive_after_copies()
            else:
                arrivals[stage].arrive()
    else:
        arrivals[0].wait(0)
        out[0] = stages[which, 0]  # read
        arrivals[1].wait(0)


def test_a_plain_arrival_does_not_wait_for_copies():
    launch = at_a_barrier[1, 2]
    report = both_ways(lambda x, out, counts: launch(x, out, counts, 0), runs)
    assert marks(at_a_barrier, report) == ["copy", "read"]


def test_an_arrival_does_not_wait_for_later_copies():
    report = both_ways(at_a_barrier[1, 2], lambda: [*runs(), True], good=0, bad=1)
    assert marks(at_a_barrier, report) == ["copy", "read"]


@ox.kernel(block=128)
def for_the_tensor_cores(x: ox.Array, out: ox.Mut, fences: bool):
    tile, total = ox.Tiles(1, (64, 64), ox.f16)[0], ox.Accumulator(64)
    ox.cp_async.load(tile, x, (0, 0))  # copy
    ox.cp_async.commit()
    ox.cp_async.wait()
    if fences:
        ox.fence_async()
    ox.block.sync()
    total.multiply(tile, tile)  # multiply
    total.wait()


def test_a_wgmma_sees_a_copy_only_after_a_proxy_fence():
    report = both_ways(
        for_the_tensor_cores[1, 128], lambda: [rt.zeros((64, 64), ox.f16), runs()[1]]
    )
    assert report.startswith("missing proxy fence")
    assert marks(for_the_tensor_cores, report) == ["copy", "multiply"]
