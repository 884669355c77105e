"""What the threads of a tile, a warp and a block do together."""

import itertools
import operator
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

pytestmark = pytest.mark.usefixtures("assembled")

BLOCK = 0
"""Stands for the whole block, where a test takes the number of lanes in a group."""


def group_of(lanes):
    return ox.block if lanes == BLOCK else ox.warp.tile(lanes)


def members(threads, lanes):
    """The thread numbers of each group in two blocks."""
    size = lanes or threads
    return [
        range(block + first, block + min(first + size, threads))
        for block in (0, threads)
        for first in range(0, threads, size)
    ]


def compose(f, g):
    """`x -> a * x + b` as `(a, b)`: associative, and not commutative."""
    return f[0] * g[0] % 10007, (f[1] * g[0] + g[1]) % 10007


def compose_all(x: ox.Array, out: ox.Mut, lanes: ox.Const[int]):
    group, i = group_of(lanes), ox.grid.rank
    mine = x[i, 0], x[i, 1]
    out[i, 0] = group.reduce(compose, mine)
    out[i, 1] = group.scan(compose, mine)
    out[i, 2] = group.exclusive_scan(compose, mine, (1, 0))
    out[i, 3] = group.broadcast(mine, 0)


any_block = ox.kernel(compose_all)


def check_compositions(kernel, block, lanes):
    threads = int(np.prod(block))
    x = np.random.default_rng(threads).integers(1, 10007, (2 * threads, 2))
    out = np.zeros((len(x), 4, 2), np.int64)
    kernel[2, block](x, out, lanes)
    for group in members(threads, lanes):
        running = list(itertools.accumulate(x[group].tolist(), compose))
        before = [(1, 0), *running]
        expected = [(running[-1], running[r], before[r], running[0]) for r in range(len(group))]
        assert_array_equal(out[group], expected)


@pytest.mark.parametrize("block", [1, 5, 32, 33, 100, 1024, (7, 9), (4, 4, 5)], ids=str)
@pytest.mark.parametrize("lanes", [1, 8, 32, BLOCK])
def test_operands_come_in_rank_order_in_any_block(lanes, block):
    check_compositions(any_block, block, lanes)


@pytest.mark.parametrize(
    ("lanes", "block"),
    [(2, 64), (4, 30), (16, 41), (32, 64), (32, 45), (BLOCK, 20), (BLOCK, 96), (BLOCK, (10, 15))],
    ids=str,
)
def test_operands_come_in_rank_order_in_a_declared_block(lanes, block):
    check_compositions(ox.kernel(block=block)(compose_all), block, lanes)


@pytest.mark.parametrize(
    "dtype",
    [
        np.bool_,
        ox.i8,
        ox.f8e4m3,
        ox.u16,
        ox.f16,
        ox.bf16,
        ox.i32,
        ox.f32,
        ox.u64,
        ox.f64,
        ox.c64,
        ox.c128,
    ],
)
def test_every_dtype_travels_whole(dtype):
    @ox.kernel(block=64)
    def travel(x: ox.Array, out: ox.Mut):
        i = ox.index()
        out[0, i] = ox.warp.shuffle_xor(x[i], 5)
        out[1, i] = ox.block.exclusive_scan(lambda _, later: later, x[i], x[63])

    raw = np.random.default_rng(0).integers(0, 256, 64 * np.dtype(dtype).itemsize, np.uint8)
    # With this bit clear in every byte, no float is a NaN.
    x = (raw & (1 if dtype is np.bool_ else 0xBF)).view(dtype)
    out = np.zeros((2, 64), dtype)
    travel[1, 64](x, out)
    assert out[0].tobytes() == x[np.arange(64) ^ 5].tobytes()
    assert out[1].tobytes() == np.roll(x, 1).tobytes()


@dataclass(frozen=True)
class Best:
    value: float
    at: int
    tied: bool


def better(a, b):
    if a.value == b.value:
        return Best(a.value, a.at, True)
    return a if a.value > b.value else b


@pytest.mark.parametrize("lanes", [32, BLOCK])
def test_a_frozen_dataclass_is_reduced(lanes):
    @ox.kernel(block=70)
    def argmax(x: ox.Array, out: ox.Disjoint):
        i = ox.index()
        best = group_of(lanes).reduce(better, Best(x[i], i, x[i] < 0))
        out[i] = best.value, best.at, best.tied

    x = np.random.default_rng(1).integers(0, 30, 140).astype(np.float32)
    out = np.zeros((140, 3))
    argmax[2, 70](x, out)
    for group in members(70, lanes):
        part = x[group]
        expected = [part.max(), group[part.argmax()], (part == part.max()).sum() > 1]
        assert out[group].tolist() == [expected] * len(group)


def test_one_call_serves_every_turn_of_a_loop():
    @ox.kernel(block=200)
    def rounds(out: ox.Mut):
        for turn in range(len(out)):
            total = ox.block.reduce(operator.add, ox.block.rank * turn)
            out[turn, ox.block.rank] = total + ox.block.broadcast(-ox.block.rank, turn)

    out = np.zeros((50, 200), np.int64)
    rounds[1, 200](out)
    assert (np.arange(50) * (sum(range(200)) - 1) == out.T).all()


@ox.kernel
def shuffles(out: ox.Disjoint, lanes: ox.Const[int], distance: int):
    group, i = ox.warp.tile(lanes), ox.index()
    out[i] = (
        *(group.shuffle_up(i, distance), group.shuffle_up(i, 3)),
        *(group.shuffle_down(i, distance), group.shuffle_down(i, 3)),
        *(group.shuffle_xor(i, distance), group.shuffle_xor(i, 3)),
        group.shuffle(i, group.rank // 2),
    )


@pytest.mark.parametrize("distance", [0, 1, 7, 33, -2])
@pytest.mark.parametrize("lanes", [8, 32])
def test_a_shuffle_from_no_member_gives_the_threads_own_value(lanes, distance):
    out = np.zeros((90, 7), np.int64)
    shuffles[2, 45](out, lanes, distance)
    for group in members(45, lanes):
        for r, i in enumerate(group):
            sources = r - distance, r - 3, r + distance, r + 3, r ^ distance, r ^ 3, r // 2
            assert out[i].tolist() == [group[s] if 0 <= s < len(group) else i for s in sources]


@ox.kernel
def votes(flags: ox.Array, out: ox.Disjoint, lanes: ox.Const[int]):
    group, i = group_of(lanes), ox.index()
    out[i] = group.any(flags[i]), group.all(flags[i]), group.ballot(flags[i]) if lanes else 0


@pytest.mark.parametrize("chance", [0, 0.05, 0.9, 1])
@pytest.mark.parametrize("lanes", [4, 32, BLOCK])
def test_votes(lanes, chance):
    flags = np.random.default_rng(2).random(140) < chance
    out = np.full((140, 3), -1)
    votes[2, 70](flags, out, lanes)
    for group in members(70, lanes):
        ballot = sum(1 << r for r, i in enumerate(group) if flags[i]) if lanes else 0
        expected = [flags[group].any(), flags[group].all(), ballot]
        assert out[group].tolist() == [expected] * len(group)


def test_tiles_of_one_warp_may_take_different_paths():
    @ox.kernel(block=32)
    def diverge(out: ox.Disjoint):
        tile, i = ox.warp.tile(8), ox.index()
        if tile.index() % 2:
            out[i] = tile.reduce(operator.add, i)
        elif tile.index() == 0:
            out[i] = tile.reduce(max, i)

    out = np.zeros(32, np.int64)
    diverge[1, 32](out)
    assert_array_equal(out, np.repeat([7, sum(range(8, 16)), 0, sum(range(24, 32))], 8))


@pytest.mark.parametrize(
    ("group", "size", "running"),
    [(ox.warp, 32, 128), (ox.warpgroup, 128, 256), (ox.block, 256, 256), (ox.block, 41, 41)],
    ids=["warp", "warpgroup", "block", "block-after-returns"],
)
def test_sync_shows_the_writes_of_all_who_have_not_returned(group, size, running):
    @ox.kernel(block=256)
    def rotate(out: ox.Disjoint):
        i, buffer = ox.index(), ox.shared(256, ox.i64)
        if i >= running:
            return
        value = int(i)
        for _ in range(5):
            buffer[i] = value
            group.sync()
            value = buffer[i // size * size + (i + 1) % size]
            group.sync()
        out[i] = value

    out = np.full(running, -1)
    rotate[1, 256](out)
    assert_array_equal(out, np.roll(np.arange(running).reshape(-1, size), -5, axis=1).ravel())


@ox.kernel
def total_of_some(out: ox.Disjoint, running: int, lanes: ox.Const[int], method: ox.Const[str]):
    i = ox.index()
    if i < running:
        group = group_of(lanes)
        out[i] = (group.reduce if method == "reduce" else group.scan)(operator.add, 1)


@pytest.mark.parametrize(
    ("lanes", "method", "running"),
    [
        (32, "reduce", 63),
        (8, "scan", 60),
        (BLOCK, "reduce", 63),
        (BLOCK, "reduce", 32),
        (BLOCK, "scan", 32),
    ],
)
def test_a_missing_member_is_an_error(lanes, method, running):
    out = np.zeros(64, np.int64)
    with pytest.raises(rt.DeadlockError, match=r"test_collectives\.py"):
        total_of_some[1, 64](out, running, lanes, method)
    total_of_some[1, 64](out, 64, lanes, method)
    assert out[-1] == (lanes or 64)


@pytest.mark.filterwarnings("ignore:.*only some threads of a block")
@pytest.mark.parametrize(("lanes", "block"), [(8, 32), (32, 32), (BLOCK, 96), (BLOCK, 128)])
def test_a_member_at_another_collective_is_missing(lanes, block):
    @ox.kernel(block=block)
    def split(out: ox.Disjoint, first: int):
        i = ox.index()
        for side, op in enumerate((operator.add, max)):
            if (i >= first) == side:
                out[i] = group_of(lanes).reduce(op, i)

    out = np.zeros(block, np.int64)
    with pytest.raises(rt.DeadlockError, match="different collectives"):
        split[1, block](out, 4 if lanes else 64)
    split[1, block](out, 0)
    assert out[-1] == block - 1


@pytest.mark.filterwarnings("ignore:.*only some threads of a block")
@pytest.mark.parametrize("lanes", [32, BLOCK])
def test_a_member_at_a_vote_is_missing(lanes):
    @ox.kernel(block=64)
    def split(out: ox.Disjoint):
        group, i = group_of(lanes), ox.index()
        out[i] = group.any(True) if i == 5 else group.reduce(operator.add, 1)

    with pytest.raises(rt.DeadlockError):
        split.configure(1, device=rt.device("cpu"))(np.zeros(64, np.int64))


def test_each_warpgroup_has_a_row_of_a_disjoint():
    @ox.kernel(block=256)
    def rows(out: ox.Disjoint):
        for i in ox.warpgroup.stride(out.shape[1]):
            out[ox.warpgroup.index(), i] = 1000 * ox.warpgroup.index() + ox.warpgroup.rank

    out = np.zeros((4, 200), np.int64)
    rows[2, 256](out)
    assert_array_equal(out, 1000 * np.arange(4)[:, None] + np.arange(200) % 128)


@pytest.mark.parametrize(("lanes", "count"), [(32, 20), (BLOCK, 20)])
def test_a_broadcast_from_no_member_is_an_index_error(lanes, count):
    @ox.kernel
    def send(out: ox.Disjoint, rank: int):
        out[ox.index()] = group_of(lanes).broadcast(ox.index(), rank)

    out = np.zeros(count, np.int64)
    for rank in (count, -1):
        with pytest.raises(IndexError, match=str(rank)):
            send[1, count](out, rank)
    send[1, count](out, count - 1)
    assert (out == count - 1).all()


def test_a_blocks_threads_must_ask_for_one_rank():
    @ox.kernel
    def send(out: ox.Disjoint):
        out[ox.index()] = ox.block.broadcast(ox.index(), ox.index() // 32)

    with pytest.raises(ValueError, match="gave 0 and 1"):
        send[1, 64](np.zeros(64, np.int64))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: ox.warp.tile(3), "power of two"),
        (lambda x: ox.warp.tile(7).reduce(operator.add, 1), "power of two"),
        (lambda x: ox.warp.tile(64), "power of two"),
        (lambda x: ox.warp.tile(len(x)), "constant"),
        (lambda x: ox.warp.tile(2.0), "TypeError"),
        (lambda x: ox.warp.shuffle([x[0]], 0), "numbers, tuples and frozen"),
        (lambda x: ox.block.broadcast(x, 0), "numbers, tuples and frozen"),
        (lambda x: ox.warpgroup.sync(), "multiple of 128"),
        (lambda x: ox.warp.match_any(x), "numbers, tuples and frozen"),
        (lambda x: ox.warp.redux(operator.add, x[0]), "an i32 or a u32"),
        (lambda x: ox.warp.redux(operator.mul, ox.i32(x[0])), "an i32 or a u32"),
    ],
)
def test_misuse_is_refused(misuse, message):
    @ox.kernel
    def run(x: ox.Array):
        misuse(x)

    with pytest.raises(ox.CompileError, match=message):
        run.compile(ox.spec(ox.f32), target="sm_90a")
