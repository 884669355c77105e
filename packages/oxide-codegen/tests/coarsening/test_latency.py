"""What hides or shortens a tile's waits: pipelining, prefetches, cache hints, staged stores."""

import numpy as np
import pytest

import oxide.lang as ox

from .both_ways import BothWays, View, outcome
from .test_same_results import is_coarsened, numbers
from .test_tiles import SIDE, N, add, blur, compiled, empty, product, transpose

PIPELINED = "a loop starts some of its loads an iteration early"


def is_noted(builds, text):
    return all(any(text in note for note in build.optimizations) for build in builds)


@pytest.mark.slow
def test_a_pipelined_product_of_every_depth():
    kernel = BothWays(product)
    for depth in (100, *range(1, 30)):
        a, b = View(numbers(9, 128), (..., slice(depth))), numbers(depth, 16)
        assert type(kernel.agree((9, 16), a, b, numbers(9, 16))) is list
    assert is_noted(kernel.builds[:1], PIPELINED)


def pull(x: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] = sum(ox.rsqrt((x[j] - x[i]) ** 2 + 0.01) for j in range(len(x)))


@pytest.mark.slow
def test_a_pipelined_loop_in_a_launch_of_few_threads():
    tiled, scalar = ox.kernel(pull), ox.kernel(pull, coarsen=False)
    for n in range(512, 512 + 100, 11):
        x = numbers(n)
        found, expected = (outcome(kernel.over(n), [x, x * 0]) for kernel in (tiled, scalar))
        assert found == expected
    assert is_noted(tiled.specializations, PIPELINED)


def test_rsqrt_of_a_softened_square_needs_no_scaling():
    assert "rsqrt.approx.f32" not in compiled(pull, empty(4096), empty(4096)).ptx


def test_only_a_large_launch_with_much_arithmetic_prefetches():
    def prefetches(function, *shapes):
        return compiled(function, *(empty(*shape) for shape in shapes)).ptx.count("prefetch.global")

    assert prefetches(blur, (SIDE, SIDE), (5, 5), (SIDE, SIDE)) == 1
    assert prefetches(blur, (512, 512), (5, 5), (512, 512)) == prefetches(add, *[(N,)] * 3) == 0


def test_an_array_that_is_updated_in_place_counts_its_bytes_twice():
    def update(x: ox.Array, state: ox.Disjoint):
        i = ox.index()
        if i < len(state):
            state[i] = state[i] / x[i] + 1 / x[i] / 3

    assert "prefetch.global" not in compiled(update, empty(N), empty(N)).ptx


def test_loads_across_rows_fetch_whole_lines_only_if_the_rest_is_used():
    def column(x: ox.Array, out: ox.Disjoint):
        i = ox.index()
        if i < len(out):
            out[i] = x[i, 0]

    assert ".L2::128B" in compiled(transpose, empty(SIDE, SIDE), empty(SIDE, SIDE)).ptx
    assert ".L2::128B" not in compiled(column, empty(N, 100), empty(N)).ptx


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["u1", "f2", "f4"])
def test_staged_stores_of_records(dtype):
    @BothWays
    def kernel(at: ox.Array, x: ox.Array, out: ox.Disjoint):
        i = ox.index()
        if i < len(out):
            for k in range(3):
                out[i, k] = x[at[i]] + x[k]

    for n in (4096, 4097, 5000):
        x, at = numbers(9, dtype=dtype), numbers(n, dtype="i4")
        out = View(np.full((n + 99, 3), 77, dtype), slice(n))
        assert type(kernel.agree(n, at, x, out)) is list
        at[[70, 2000]] = -1  # These tiles run their fallback, while the rest of the warp votes.
        assert type(kernel.agree(n, at, x, out)) is list
        at[[300, 3000]] = 9
        assert type(kernel.agree(n, at, x, out)) is str
    assert is_coarsened(kernel)
    assert is_noted(kernel.builds, "staged through shared memory")


@pytest.mark.slow
@pytest.mark.parametrize("shift", [0, 1])
def test_staged_stores_of_a_filter(shift):
    @BothWays
    def kernel(x: ox.Array, out: ox.Disjoint):
        i = ox.index()
        if i < len(out):
            out[i] = sum(x[i + k] * k for k in range(9))

    for n in (32 * 11 * 12, 32 * 11 * 12 - 1, 5000):
        x, out = (View(numbers(n + 40), slice(shift, shift + n + more)) for more in (8, 0))
        assert type(kernel.agree(n, x, out)) is list
    assert is_noted(kernel.builds, "staged through shared memory")
