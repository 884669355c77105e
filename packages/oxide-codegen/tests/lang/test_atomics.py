"""Atomics and fences."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

pytestmark = pytest.mark.usefixtures("assembled")

INTEGERS, FLOATS = [ox.i32, ox.u32, ox.i64, ox.u64], [ox.f16, ox.bf16, ox.f32, ox.f64]
ARITHMETIC = [
    (ox.atomic.add, np.add),
    (ox.atomic.sub, np.subtract),
    (ox.atomic.min, np.minimum),
    (ox.atomic.max, np.maximum),
]
INTEGER_ONLY = [
    (ox.atomic.and_, np.bitwise_and),
    (ox.atomic.or_, np.bitwise_or),
    (ox.atomic.xor, np.bitwise_xor),
]


def numbers(dtype, shape, seed):
    """Integers over their whole range, and floats whose sums are exact in any order."""
    rng = np.random.default_rng(seed)
    if dtype in FLOATS:
        reach = 999 if np.dtype(dtype).itemsize > 2 else 50
        return (rng.integers(-reach, reach, shape) / 4).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("in_shared", [False, True], ids=["global", "shared"])
@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_every_update_lands_and_gives_the_old_value(dtype, in_shared):
    operations, models = zip(*ARITHMETIC, *INTEGER_ONLY * (dtype in INTEGERS), strict=True)
    count = len(operations)

    @ox.kernel(block=129)
    def update(cells: ox.Mut, x: ox.Array, old: ox.Mut):
        i = ox.index()
        memory = ox.shared((count, 33), dtype) if in_shared else cells
        if in_shared and i < 33:
            for n in range(count):
                memory[n, i] = cells[n, i]
        ox.block.sync()
        for n, operation in enumerate(operations):
            old[n, i] = operation(memory, (n, i // 4), x[i])
        ox.block.sync()
        if in_shared and i < 33:
            for n in range(count):
                cells[n, i] = memory[n, i]

    start, x = numbers(dtype, (count, 33), 0), numbers(dtype, 129, 1)
    cells, old = start.copy(), np.zeros((count, 129), dtype)
    update[1, 129](cells, x, old)
    # The last thread has a cell to itself.
    assert_array_equal(old[:, -1], start[:, -1])
    for row, model in zip(start, models, strict=True):
        model.at(row, np.arange(129) // 4, x)
    assert_array_equal(cells, start)


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_exchanges_lose_nothing_and_one_comparison_wins(dtype):
    @ox.kernel
    def swap(cells: ox.Mut, old: ox.Disjoint):
        i = ox.index()
        mine = i + 1
        old[i] = ox.atomic.exchange(cells, 0, mine), ox.atomic.compare_exchange(cells, -1, 0, mine)

    # A bf16 holds every integer up to 256.
    cells, old = np.zeros(2, dtype), np.zeros((255, 2), dtype)
    swap[3, 85](cells, old)
    cells, old = cells.astype(int), old.astype(int)
    assert sorted([*old[:, 0], cells[0]]) == list(range(256))
    assert_array_equal(old[:, 1], np.where(np.arange(1, 256) == cells[1], 0, cells[1]))
    assert cells[1] != 0


@pytest.mark.parametrize("dtype", FLOATS)
def test_min_and_max_keep_a_nan_and_put_minus_zero_first(dtype):
    @ox.kernel
    def extremes(cells: ox.Mut, x: ox.Array):
        ox.atomic.min(cells, (0, ox.index()), x[ox.index()])
        ox.atomic.max(cells, (1, ox.index()), x[ox.index()], order="release")

    tiny = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    rising = np.array([-np.inf, -2, -1, -tiny, -0.0, 0.0, tiny, 3, np.inf, np.nan, -np.nan], dtype)
    first, second = np.indices((11, 11)).reshape(2, -1)
    cells = np.array([rising[first]] * 2)
    extremes[1, 121](cells, rising[second])
    has_nan = np.maximum(first, second) >= 9
    assert np.isnan(cells[:, has_nan]).all()
    expected = rising[[np.minimum(first, second), np.maximum(first, second)]]
    assert cells[:, ~has_nan].tobytes() == expected[:, ~has_nan].tobytes()


@pytest.mark.parametrize("dtype", FLOATS)
def test_only_an_add_of_f32_in_global_memory_loses_subnormals(dtype):
    @ox.kernel(block=4)
    def add(cells: ox.Mut, x: ox.Array):
        i, copy = ox.index(), ox.shared(4, dtype)
        copy[i] = cells[1, i]
        ox.atomic.add(cells, (0, i), x[i])
        ox.atomic.add(copy, i, x[i])
        cells[1, i] = ox.atomic.load(copy, i)

    least = float(ml_dtypes.finfo(dtype).smallest_normal)
    start, x = np.array([[0.5, 1, -1.5, 0.5], [0.25, 0.5, 1, 0]]) * least
    cells = np.array([start, start], dtype)
    add[1, 4](cells, x.astype(dtype))
    in_global = [0.0, least, -0.0, 0.0] if dtype is ox.f32 else start + x
    assert cells.tobytes() == np.array([in_global, start + x], dtype).tobytes()


@pytest.mark.parametrize("dtype", [ox.f16, ox.bf16])
def test_a_narrow_sum_is_rounded_to_even_and_spares_its_neighbours(dtype):
    @ox.kernel
    def add(cells: ox.Mut, x: ox.Array):
        ox.atomic.add(cells, ox.index(), x[ox.index()])

    cells, x = np.random.default_rng(3).standard_normal((2, 768)).astype(dtype)
    expected = cells.copy()
    expected[1::3] += x[:256]
    add[1, 256](cells[1::3], x)
    assert cells.tobytes() == expected.tobytes()


def test_compare_exchange_compares_bits():
    @ox.kernel
    def replace(cells: ox.Mut, expected: ox.Array):
        ox.atomic.compare_exchange(cells, ox.index(), expected[ox.index()], 1.0)

    cells = np.array([np.nan, 0.0, -0.0], np.float32)
    replace[1, 3](cells, np.array([np.nan, -0.0, -0.0], np.float32))
    assert cells.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    "scope",
    ["block", pytest.param("cluster", marks=pytest.mark.needs("cluster")), "device", "system"],
)
@pytest.mark.parametrize("dtype", [ox.i32, ox.bf16])
def test_every_order_in_every_scope(dtype, scope):
    @ox.kernel
    def count(counter: ox.Mut, tickets: ox.Mut, own: ox.Mut):
        i = ox.index()
        for n, order in enumerate(("relaxed", "acquire", "release", "acq_rel", "seq_cst")):
            tickets[n, i] = ox.atomic.add(counter, n, 1, order, scope)
            ox.atomic.compare_exchange(own, i, n, n + 1, order=order, scope=scope)
            if order != "relaxed":
                ox.fence(order, scope)
        for load, store in (("relaxed", "relaxed"), ("acquire", "release"), ("seq_cst", "seq_cst")):
            ox.atomic.store(own, i, 2 * ox.atomic.load(own, i, load, scope), store, scope)

    counter, tickets, own = (np.zeros(shape, dtype) for shape in (5, (5, 96), 96))
    count[1, 96](counter, tickets, own)
    assert (counter == 96).all()
    assert (np.sort(tickets.astype(int)) == np.arange(96)).all()
    assert (own == 5 * 8).all()


def test_a_spin_lock_guards_plain_accesses():
    @ox.kernel
    def count(lock: ox.Mut, total: ox.Mut):
        while ox.atomic.compare_exchange(lock, 0, 0, 1, order="acquire") != 0:
            pass
        before = total[0]
        # On the CPU device, other threads run during this call.
        ox.warp.tile(1).sync()
        total[0] = before + 1
        ox.atomic.store(lock, 0, 0, order="release")

    lock, total = np.zeros(1, np.int32), np.zeros(1, np.int64)
    count[3, 40](lock, total)
    assert (lock[0], total[0]) == (0, 120)


@ox.kernel(block=32)
def pass_backwards(ready: ox.Mut, values: ox.Mut):
    ox.grid.require_resident()
    me = ox.block.index()
    if ox.block.rank == 0:
        while ox.atomic.load(ready, me + 1, order="acquire") == 0:
            pass
        values[me] = values[me + 1] + me
        ox.atomic.store(ready, me, 1, order="release")


def relay(blocks):
    ready, values = np.zeros(blocks + 1, np.int32), np.zeros(blocks + 1, np.int64)
    ready[-1] = 1
    pass_backwards[blocks, 32](ready, values)
    return values


def test_resident_blocks_may_wait_for_later_ones():
    blocks = rt.default_device().sm_count
    assert relay(blocks).tolist() == [sum(range(n, blocks)) for n in range(blocks + 1)]


def test_more_blocks_than_can_be_resident_are_refused():
    with pytest.raises(rt.LaunchError, match=r"100,?000"):
        relay(100_000)


@pytest.mark.parametrize(("update", "result"), [(ox.atomic.add, 8), (ox.atomic.sub, 2)])
def test_the_value_must_fit_as_in_a_store(update, result):
    @ox.kernel
    def change(cells: ox.Mut, amount: ox.i64):
        update(cells, 0, amount)

    cells = np.array([5], np.int32)
    change[1, 1](cells, 3)
    assert cells[0] == result
    with pytest.raises(OverflowError, match="i32"):
        change[1, 1](cells, 2**40)


def test_the_index_is_checked():
    @ox.kernel
    def bump(cells: ox.Mut, at: int):
        ox.atomic.add(cells, at, 1)

    with pytest.raises(IndexError, match="4"):
        bump[1, 1](np.zeros(4, np.int32), 4)


@pytest.mark.parametrize(
    ("misuse", "dtype", "message"),
    [
        (lambda a, _: ox.atomic.add(a, 0, 1), ox.i16, "not i16"),
        (lambda a, _: ox.atomic.xor(a, 0, 1), ox.f32, "not f32"),
        (lambda a, _: ox.atomic.add(a, 0, 1, order="weak"), ox.i32, "relaxed, acquire"),
        (lambda a, _: ox.atomic.load(a, 0, order="release"), ox.i32, "not 'release'"),
        (lambda a, _: ox.atomic.store(a, 0, 1, order="acquire"), ox.i32, "not 'acquire'"),
        (lambda a, _: ox.atomic.add(a, 0, 1, scope="cluster"), ox.i32, "sm_80.*not 'cluster'"),
        (lambda a, _: ox.fence("relaxed"), ox.i32, "not 'relaxed'"),
        (lambda a, _: ox.atomic.add(np.zeros(2, a.dtype), 0, 1), ox.i32, "shared array"),
        (lambda _, read_only: ox.atomic.add(read_only, 0, 1), ox.i32, "ox.Mut"),
    ],
)
def test_misuse_is_refused(misuse, dtype, message):
    @ox.kernel
    def run(a: ox.Mut, read_only: ox.Array):
        misuse(a, read_only)

    with pytest.raises(ox.CompileError, match=message):
        run.compile(ox.spec(dtype), ox.spec(dtype), target="sm_80")
