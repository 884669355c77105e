"""Loads that start ahead of their iteration, in kernels that are not coarsened."""

import numpy as np
import pytest

import oxide.lang as ox

from .both_ways import BothWays, View

RANDOM = np.random.default_rng(0)


def early_loads(kernel):
    return max(build.ir.count("early=True") for build in kernel.builds)


def block_sums(x: ox.Array, n: int, out: ox.Disjoint):
    total = ox.f32(0)
    for i in ox.grid_stride(n):
        if i % 3:
            total += x[i]
    ox.block.sync()
    out[ox.index()] = total


def test_every_number_of_iterations():
    kernel = BothWays(block_sums)
    for n in range(0, 400, 13):
        x = RANDOM.integers(99, size=400).astype("f4")
        found = kernel.agree([1, 32], View(x, slice(n)), n, np.zeros(32, "f4"))[-1]
        terms = x * (np.arange(400) % 3 > 0) * (np.arange(400) < n)
        assert np.frombuffer(found, "f4").tolist() == [terms[k::32].sum() for k in range(32)]
    assert early_loads(kernel) == 4


def test_an_index_out_of_bounds_raises_and_loads_nothing():
    kernel = BothWays(block_sums)
    found = kernel.agree([1, 32], np.ones(100, "f4"), 256, np.zeros(32, "f4"))
    assert found == "raised" or "IndexError" in found
    assert early_loads(kernel) == 4


def test_a_load_that_waits_for_another():
    @BothWays
    def kernel(starts: ox.Array, columns: ox.Array, x: ox.Array, out: ox.Disjoint):
        row = ox.index()
        out[row] = sum(x[columns[k]] for k in range(starts[row], starts[row + 1]))

    starts, x = np.arange(33).cumsum(), RANDOM.integers(99, size=50)
    columns = RANDOM.integers(50, size=starts[-1])
    found = kernel.agree([1, 32], starts, columns, x, np.zeros(32, "i8"))[-1]
    assert found == np.add.reduceat(x[columns], starts[:-1]).tobytes()
    assert early_loads(kernel) == 16
    columns[-3] = 50
    assert type(kernel.agree([1, 32], starts, columns, x, np.zeros(32, "i8"))) is str


def recurrence(x: ox.Array, out: ox.Mut):
    for i in range(ox.index() + 32, len(out), ox.block_dim.x):
        out[i] = x[i - 32] + 1
    ox.block.sync()


def up_to_a_sentinel(x: ox.Array, out: ox.Mut):
    for i in range(ox.index(), 4096, ox.block_dim.x):
        if x[i] == 0:
            break
    ox.block.sync()
    out[ox.index()] += 1


@pytest.mark.parametrize("function", [recurrence, up_to_a_sentinel])
def test_loads_that_must_wait_for_their_iteration(function):
    kernel, x = BothWays(function, checks=False), np.zeros(320, "i4")
    other = x if function is up_to_a_sentinel else x.copy()
    assert type(kernel.agree([1, 32], x, other)) is list
    assert early_loads(kernel) == 0


@pytest.mark.parametrize("step", [1, 7, -3, 2**61, -(2**62)])
def test_ranges_at_the_ends_of_the_integers(step):
    @BothWays
    def kernel(x: ox.Array, start: int, stop: int, step: int, out: ox.Disjoint):
        total = sum(x[k & 15] for k in range(start, stop, step))
        ox.block.sync()
        out[ox.index()] = total

    x, span = RANDOM.random(16), min(9 * abs(step), 2**64 - 1)
    for low in -(2**63), -span // 2, 2**63 - 1 - span:
        ends = (low, low + span)[:: 1 if step > 0 else -1]
        found = kernel.agree([1, 1], x, *ends, step, np.zeros(1))[-1]
        assert np.frombuffer(found)[0] == sum(x[k & 15] for k in range(*ends, step))
    assert early_loads(kernel)
