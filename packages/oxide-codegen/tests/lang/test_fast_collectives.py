"""The ways that collectives take for operators that they recognise: raking, and `redux`."""

import functools
import itertools
import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

pytestmark = pytest.mark.usefixtures("assembled")

BITWISE = operator.and_, operator.or_, operator.xor


def combine(op, x: ox.Array, out: ox.Mut):
    i = ox.grid.rank
    for turn in range(len(x)):
        mine = x[turn, i]
        out[turn, 0, i] = ox.block.scan(op, mine)
        out[turn, 1, i] = ox.block.reduce(op, mine)
        out[turn, 2, i] = ox.block.exclusive_scan(op, mine, x.dtype.type(7))


def check_combined(op, x, block, declared=True):
    out = np.zeros((len(x), 3, x.shape[1]), x.dtype)
    ox.kernel(block=block if declared else None)(combine)[2, block](op, x, out)
    rows = x.reshape(len(x), 2, -1)
    with np.errstate(over="ignore"):
        running = np.array([[list(itertools.accumulate(r, op)) for r in turn] for turn in rows])
    before = np.roll(running, 1, axis=2)
    before[..., 0] = 7
    expected = np.stack([running, np.broadcast_to(running[..., -1:], rows.shape), before], axis=1)
    assert out.tobytes() == expected.astype(x.dtype).tobytes()


@pytest.mark.parametrize(
    ("dtype", "block"),
    [
        *((ox.f32, block) for block in (128, (16, 16), 384, 1024, 100)),
        (ox.f64, 384),
        *((ox.i32, block) for block in (20, 96, 512)),
        (ox.u64, 1024),
    ],
    ids=str,
)
def test_sums_in_a_loop(dtype, block):
    x = np.random.default_rng(0).integers(1, 999, (3, 2 * np.prod(block))).astype(dtype)
    check_combined(operator.add, x, block)


@pytest.mark.parametrize(("block", "declared"), [(256, True), (64, True), (100, False)])
def test_of_equal_numbers_max_keeps_the_earliest(block, declared):
    x = np.random.default_rng(1).choice([-0.0, 0.0, -1, -2, -3], (8, 2 * block)).astype(ox.f32)
    check_combined(max, x, block, declared)


def bits(op, dtype, shape):
    """Numbers over the whole range, which stay mixed when a hundred are combined."""
    rng = np.random.default_rng(2)
    x = rng.integers(0, 2**32, shape, np.uint32)
    if op in BITWISE[:2]:
        x = np.where(rng.random(shape) < 0.2, np.uint32(1) << x % 32, 0).astype(np.uint32)
    return (~x if op is operator.and_ else x).view(dtype)


@pytest.mark.parametrize(
    ("dtype", "ops"), [(ox.i32, (operator.add, min, operator.and_)), (ox.u32, (max, *BITWISE[1:]))]
)
def test_every_operator_of_redux_in_a_ragged_block(dtype, ops):
    @ox.kernel
    def totals(x: ox.Array, out: ox.Mut):
        i = ox.index()
        for n, op in enumerate(ops):
            out[n, 0, i] = ox.block.reduce(op, x[n, i])
            out[n, 1, i] = ox.warp.reduce(op, x[n, i])
            if ox.target.has("redux"):
                out[n, 2, i] = ox.warp.tile(8).redux(op, x[n, i])
            else:
                out[n, 2, i] = ox.warp.tile(8).reduce(op, x[n, i])

    x, out = np.array([bits(op, dtype, 77) for op in ops]), np.zeros((3, 3, 77), dtype)
    totals[1, 77](x, out)
    for (n, op), (way, size) in itertools.product(enumerate(ops), enumerate((77, 32, 8))):
        for part in (slice(first, first + size) for first in range(0, 77, size)):
            with np.errstate(over="ignore"):
                assert_array_equal(out[n, way, part], functools.reduce(op, x[n, part]))


@pytest.mark.parametrize("threads", [64, 44])
@pytest.mark.parametrize("size", [2, 4, 16])
@pytest.mark.parametrize(("op", "dtype"), [(max, ox.i32), (operator.add, ox.u64), (min, ox.f32)])
def test_tiles_agree_whether_or_not_their_warp_is_converged(op, dtype, size, threads):
    @ox.kernel(block=threads)
    def totals(x: ox.Array, out: ox.Mut):
        i, tile = ox.index(), ox.warp.tile(size)
        out[0, i], out[1, i] = tile.reduce(op, x[i]), tile.scan(op, x[i])
        if tile.index_in_block() % 3:
            out[2, i] = tile.reduce(op, x[i])

    x = np.random.default_rng(3).integers(1, 2**31, threads).astype(dtype)
    out = np.zeros((3, threads), dtype)
    totals[1, threads](x, out)
    for number, first in enumerate(range(0, threads, size)):
        part = slice(first, first + size)
        running = list(itertools.accumulate(x[part], op))
        assert_array_equal(out[0, part], running[-1])
        assert_array_equal(out[1, part], running)
        assert_array_equal(out[2, part], running[-1] if number % 3 else 0)


def test_a_tile_may_wait_for_another_tiles_total():
    @ox.kernel(block=32)
    def relay(totals: ox.Mut):
        tile = ox.warp.tile(4)
        number, before = tile.index_in_block(), ox.u32(0)
        while before == 0:
            before = ox.atomic.load(totals, number, "acquire")
        total = tile.reduce(operator.add, before)
        if tile.rank == 0:
            ox.atomic.store(totals, number + 1, total, "release")

    totals = np.array([1, *[0] * 8], ox.u32)
    relay[1, 32](totals)
    assert_array_equal(totals, 4 ** np.arange(9))


def ptx_of(collective, dtype, target="sm_90a"):
    @ox.kernel(block=256)
    def run(x: ox.Mut):
        x[ox.block.rank] = collective(x[ox.block.rank])

    return run.compile(ox.spec(dtype), target=target).ptx


def test_redux_is_used_where_the_chip_has_it():
    def total(value):
        return ox.block.reduce(operator.add, value)

    assert "redux.sync.add.s32" in ptx_of(total, ox.i32, "sm_80")
    assert "shfl" not in ptx_of(total, ox.i32, "sm_80")
    assert "redux" not in ptx_of(total, ox.i32, "sm_75")
    with pytest.raises(ox.CompileError, match="redux, which sm_75 lacks"):
        ptx_of(lambda value: ox.warp.redux(max, value), ox.i32, "sm_75")


@pytest.mark.filterwarnings("ignore:.*only some threads of a block")
def test_members_are_counted_only_where_one_could_be_missing():
    def total(value):
        return ox.block.reduce(operator.add, ox.warp.scan(max, value))

    everyone = ptx_of(lambda value: total(value) if ox.block_idx.x else value, ox.f32)
    some = ptx_of(lambda value: total(value) if value else value, ox.f32)
    for count in ("red.popc", "vote"):
        assert count in some
        assert count not in everyone


@pytest.mark.parametrize(
    ("chooser", "lanes", "is_counted"),
    [
        (ox.warpgroup.index_in_block, 32, False),
        (ox.warp.index, 32, False),
        (lambda: ox.warp.tile(8).index_in_block(), 8, False),
        (lambda: ox.warp.tile(8).index_in_block(), 16, True),
        (lambda: ox.warp.index_in_block() + ox.warp.rank, 32, True),
    ],
)
def test_a_branch_on_a_groups_number_parts_no_lanes_of_it(chooser, lanes, is_counted):
    @ox.kernel(block=256)
    def run(x):
        if chooser() == 1:
            x[ox.block.rank] = ox.warp.tile(lanes).reduce(operator.add, ox.f32(1))

    x = np.zeros(256, np.float32)
    assert ("vote" in run.compile(x, target="sm_90a").ptx) == is_counted
    if not is_counted:
        run[1, 256](x)
        assert set(x) == {0, lanes}


@pytest.mark.filterwarnings("ignore:.*only some threads of a block")
@pytest.mark.parametrize("method", ["reduce", "scan"])
@pytest.mark.parametrize("dtype", [ox.f32, ox.i32])
def test_a_thread_that_leaves_a_loop_early_is_missed(dtype, method):
    @ox.kernel(block=128)
    def leave(out: ox.Disjoint, leaver: int):
        for turn in range(3):
            out[ox.index()] = getattr(ox.block, method)(operator.add, dtype(1))
            if ox.block.rank == leaver + turn:
                return

    out = np.zeros(128, dtype)
    with pytest.raises(rt.DeadlockError, match="only 127"):
        leave[1, 128](out, 70)
    leave[1, 128](out, 128)
    assert out[-1] == 128


def test_all_of_a_kernels_calls_share_their_memory():
    @ox.kernel(block=1024)
    def many(x: ox.Mut, calls: ox.Const[int]):
        for _ in ox.unroll(range(calls)):
            x[ox.block.rank] = ox.block.scan(operator.add, x[ox.block.rank])

    sizes = {many.compile(ox.spec(ox.f32), n, target="sm_80").shared_bytes for n in (1, 3)}
    assert sizes == {4 * (1024 + 32)}


def test_raking_is_free_of_races():
    @ox.kernel(block=256)
    def mixed(out: ox.Disjoint):
        total = 0
        for _ in range(2):
            first = ox.block.reduce(max, ox.block.scan(operator.add, ox.i32(1)))
            second = ox.block.reduce(operator.add, ox.block.exclusive_scan(max, ox.f32(2), 0))
            total += ox.block.reduce(min, int(first) + int(second) + ox.block.rank)
        out[ox.index()] = total

    out = np.zeros(512, np.int64)
    with rt.check():
        mixed[2, 256](out)
    assert (out == 2 * (256 + 510)).all()
