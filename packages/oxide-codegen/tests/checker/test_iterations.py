"""Threads must meet at a barrier in the same iteration of every loop around it."""

import operator
from dataclasses import dataclass

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

from .verdicts import both_ways, report_of

pytestmark = pytest.mark.filterwarnings("ignore::oxide.codegen.errors.DivergenceWarning")


def counted(turn, meet):
    for n in range(2):
        if n == turn:
            meet()


def unrolled(turn, meet):
    for n in ox.unroll(range(2)):
        if n == turn:
            meet()


def endless(turn, meet):
    while True:
        if turn == 0:
            meet()
            return
        turn -= 1


def nested(turn, meet):
    for outer in range(2):
        for inner in range(2):
            if (outer, inner) == (turn, 1 - turn):
                meet()


def only_the_outer(turn, meet):
    for outer in range(2):
        for _ in range(3 * (outer == turn)):
            meet()


def recursive(turn, meet) -> None:
    if turn == 0:
        meet()
    else:
        recursive(turn - 1, meet)


def block_sync():
    ox.block.sync()


def block_reduce():
    ox.block.reduce(operator.add, 1)


def warp_scan():
    ox.warp.scan(operator.add, 1)


def grid_sync():
    ox.grid.sync()


@ox.kernel(block=32)
def take_turns(loop: ox.Const[object], meet: ox.Const[object], by_block: bool, together: bool):
    who = ox.block.index() if by_block else ox.block.rank
    loop(1 if together else who % 2, meet)


@pytest.mark.parametrize("loop", [counted, unrolled, endless, nested, only_the_outer, recursive])
def test_a_block_barrier_in_different_iterations(loop):
    report = both_ways(take_turns[2, 32], lambda: (loop, block_sync, False))
    assert report.startswith("divergent barrier")
    assert "in another loop iteration" in report


@pytest.mark.parametrize("meet", [block_reduce, warp_scan, grid_sync])
def test_a_collective_in_different_iterations(meet):
    assert "divergent" in both_ways(take_turns[2, 32], lambda: (counted, meet, False))


@pytest.mark.parametrize("loop", [counted, unrolled])
def test_blocks_at_the_grids_barrier_in_different_iterations(loop):
    assert "all blocks must" in both_ways(take_turns[2, 32], lambda: (loop, grid_sync, True))
    with rt.check():
        take_turns[2, 32](loop, block_sync, True, False)


def test_blocks_at_two_barriers_of_the_grid():
    @ox.kernel
    def apart():
        if ox.block.index() == 0:
            ox.grid.sync()
        else:
            grid_sync()

    assert "all blocks must" in report_of(apart[2, 1])


@ox.kernel(block=128)
def products(by_warpgroup: ox.Const[bool], together: bool):
    tile = ox.Tiles(1, (64, 64), ox.f16)[0]
    for at in ox.block.stride(64 * 64):
        tile[divmod(at, 64)] = 1
    ox.fence_async()
    ox.block.sync()
    if by_warpgroup:
        total, a, b = ox.Accumulator(64), tile, tile
    else:
        total = ox.WarpAccumulator((16, 8))
        a, b = ox.Fragment.left(tile, (0, 0), (16, 16)), ox.Fragment.right(tile, (0, 0), (16, 8))
    counted(1 if together else ox.block.rank % 2, lambda: total.multiply(a, b))
    if by_warpgroup:
        total.wait()


@pytest.mark.parametrize("by_warpgroup", [False, True])
def test_a_product_in_different_iterations(by_warpgroup):
    launch = products.configure(1, 128, device="cpu")
    assert "divergent use of the tensor cores" in both_ways(launch, lambda: (by_warpgroup,))


def test_a_warps_sync_may_be_in_different_iterations():
    def warp_sync():
        ox.warp.sync()

    with rt.check():
        take_turns[1, 32](counted, warp_sync, False, False)


@dataclass(frozen=True)
class Shape:
    def settle(self):
        ox.block.sync()


@dataclass(frozen=True)
class Square(Shape):
    pass


def halves(depth) -> int:
    ox.block.sync()
    total = 1
    for _ in range(2 * (depth > 0)):
        total += halves(depth - 1)
        ox.block.sync()
    return total


def depth_of(n) -> int:
    return 0 if n == 0 else depth_of(n - 1) + 1


def test_threads_may_differ_in_all_that_is_not_around_the_barrier():
    @ox.kernel
    def legal(out: ox.Mut, depth: int):
        i = ox.index()
        for start in range(i, i + 3):
            for _ in range(i):
                out[i] += 1
            out[i] += depth_of(i)
            (Square() if i % 2 else Shape()).settle()
            if start - i == 1 and i == 3:
                return
        out[i] += halves(depth)

    with rt.check():
        legal[1, 4](out := np.zeros(4, np.int64), 2)
    assert out.tolist() == [7, 13, 19, 12]
