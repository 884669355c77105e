"""The atomics `inc`, `dec`, `nanmin` and `nanmax`."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

pytestmark = pytest.mark.usefixtures("assembled")

MODELS = {
    ox.atomic.inc: lambda old, limit: 0 if old >= limit else old + 1,
    ox.atomic.dec: lambda old, limit: limit if old == 0 or old > limit else old - 1,
    ox.atomic.nanmin: np.fmin,
    ox.atomic.nanmax: np.fmax,
}
COUNTING, SKIPPING = (ox.atomic.inc, ox.atomic.dec), (ox.atomic.nanmin, ox.atomic.nanmax)
RIVALS = 3
slow = pytest.mark.slow


@ox.kernel
def update(operations: ox.Const[tuple], cells: ox.Mut, operands: ox.Array, old: ox.Mut):
    """`cells[0]` is updated in place, and `cells[1]` in shared memory."""
    at, rival = ox.thread_idx.x, ox.thread_idx.y
    shared = ox.shared((2, 64), cells.dtype)
    for n, operation in enumerate(operations):
        if rival == 0:
            shared[n, at] = cells[1, n, at]
        ox.block.sync()
        old[0, n, at, rival] = operation(cells, (0, n, at), operands[at])
        old[1, n, at, rival] = operation(shared, (n, at), operands[at])
        ox.block.sync()
        if rival == 0:
            cells[1, n, at] = shared[n, at]


def edge_values(dtype):
    if np.dtype(dtype).kind in "iu":
        high = np.iinfo(dtype).max
        return np.array([0, 1, 2, 5, high // 2, high // 2 + 1, high - 1, high], dtype)
    return np.array([np.nan, -np.nan, np.inf, -np.inf, 0, 1.5, -1.5, -2], dtype)


@pytest.mark.parametrize(
    ("operations", "dtype", "context"),
    [
        (COUNTING, ox.u32, contextlib.nullcontext),
        (COUNTING, ox.u64, contextlib.nullcontext),
        (SKIPPING, ox.f32, contextlib.nullcontext),
        *(
            pytest.param(SKIPPING, dtype, contextlib.nullcontext, marks=slow)
            for dtype in (ox.f16, ox.bf16, ox.f64, ox.i32)
        ),
        pytest.param(COUNTING, ox.u64, rt.check, marks=slow),
        pytest.param(SKIPPING, ox.f32, rt.check, marks=slow),
    ],
)
def test_every_pair_of_edge_values(operations, dtype, context):
    values = edge_values(dtype)
    starts, operands = np.repeat(values, 8), np.tile(values, 8)
    cells, old = np.tile(starts, (2, 2, 1)), np.zeros((2, 2, 64, RIVALS), dtype)
    with context():
        update[1, (64, RIVALS)](operations, cells, operands, old)
    exact = int if values.dtype.kind in "iu" else float
    for n, operation in enumerate(operations):
        for at in range(64):
            history = [exact(starts[at])]
            for _ in range(RIVALS):
                history.append(exact(MODELS[operation](history[-1], exact(operands[at]))))
            for space in range(2):
                seen = np.sort(np.array([*map(exact, old[space, n, at])], object).astype(float))
                assert_array_equal(seen, np.sort(np.array(history[:-1], float)))
                np.testing.assert_equal(exact(cells[space, n, at]), history[-1])


@pytest.mark.parametrize(
    "dtype", [ox.f32, *(pytest.param(t, marks=slow) for t in (ox.f16, ox.f64))]
)
@pytest.mark.parametrize("operation", SKIPPING)
def test_aggregation_skips_nans(operation, dtype):
    @ox.kernel(coarsen=True)
    def reduce(x: ox.Array, at: ox.Array, total: ox.Mut, bins: ox.Mut):
        i = ox.index()
        if i < len(x):
            v, bin = x[i], at[i]
            operation(total, 0, v)
            operation(bins, bin, v)

    values = edge_values(dtype)
    x, at = np.tile(np.append(np.repeat(values, 8), np.tile(values, 8)), 40), np.arange(5120) % 64
    for start in values[[0, 1, 5]]:
        total, (bins, expected) = np.full(1, start), np.full((2, 64), start)
        reduce.over(len(x))(x, at, total, bins)
        MODELS[operation].at(expected, at, x)
        assert_array_equal(bins, expected)
        assert total[0] == MODELS[operation].reduce(x)
    notes = "\n".join(reduce.specializations[0].optimizations)
    assert "for each block" in notes
    assert "own bins" in notes


@pytest.mark.parametrize(("operation", "left"), [(ox.atomic.inc, 3), (ox.atomic.dec, 997)])
def test_a_coarsened_kernel_counts_every_thread(operation, left):
    @ox.kernel(coarsen=True)
    def count(counter: ox.Mut):
        if ox.index() < 5003:
            operation(counter, 0, 999)

    counter = np.zeros(1, ox.u32)
    count.over(5003)(counter)
    assert counter[0] == left


@slow
def test_the_checker_sees_a_race_with_a_plain_read():
    @ox.kernel
    def race(counter: ox.Mut, out: ox.Disjoint):
        ox.atomic.inc(counter, 0, 9)
        out[ox.index()] = counter[0]

    with pytest.raises(rt.RaceError), rt.check():
        race[1, 2](np.zeros(1, ox.u32), np.zeros(2, ox.u32))


@pytest.mark.parametrize("dtype", [ox.i32, ox.f32])
def test_counting_needs_an_unsigned_type(dtype):
    @ox.kernel
    def count(counter: ox.Mut):
        ox.atomic.dec(counter, 0, 9)

    with pytest.raises(ox.CompileError, match="atomic dec works on u32, u64"):
        count.compile(ox.spec(dtype))
