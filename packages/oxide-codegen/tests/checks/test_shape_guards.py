"""What code assumes of the launch that it was compiled for never affects another launch."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt
from oxide import ir
from oxide.codegen.jit import Kernel


def checks(specialization):
    return len(ir.analysis.remaining_checks(ir.parse(specialization.ir)))


@pytest.fixture
def copy():
    @ox.kernel
    def copy(x: ox.Array, y: ox.Mut, shift: int):
        i = ox.index()
        if i < len(y):
            y[i] = x[i + shift]

    return copy


def test_a_shorter_array_raises_after_one_that_needed_no_check(copy):
    x, y = np.arange(9), np.zeros(8, np.int64)
    copy.over(8)(x, y, 1)
    assert checks(copy.specializations[0]) == 0
    with pytest.raises(IndexError, match="index 8 is out of bounds"):
        copy.over(8)(x[:8], y, 1)
    copy.over(8)(x, y, -1)
    assert_array_equal(y, [8, *range(7)])
    with pytest.raises(IndexError, match=f"index {2**32}"):
        copy.over(1, 1)(x, y, 2**32)
    assert len(copy.specializations) == 1


def test_many_reads_of_one_array_do_not_push_out_what_is_known_of_another():
    @ox.kernel(negative_indices=False)
    def run(at: ox.Array, x: ox.Array, y: ox.Mut):
        limit, i = min(len(x) + 99, len(y)), int(at[0])
        if 0 <= i < limit:
            y[i] = sum([x[i + n] for n in range(12)])

    compiled = run.compile(ox.spec(ox.i32), ox.spec(ox.f32), ox.spec(ox.f32))
    assert compiled.ir.count("= index ") == 13


def test_rebuilding_ends(copy, monkeypatch):
    builds, build = [], Kernel._compile
    monkeypatch.setattr(Kernel, "_compile", lambda *args: builds.append(1) or build(*args))
    x, y = np.arange(8), np.zeros(8, np.int64)
    for shift in [0, -1, 0, -2, 2**40, 5, -(2**40), -8, 1]:
        copy.over(8)(x, y[: 8 * (-8 <= shift <= 0)], shift)
    assert len(builds) <= 3


def test_a_prepared_launch_takes_other_lengths(copy):
    x, y = rt.view(rt.zeros(8, "f4")), rt.view(rt.zeros(8, "f4"))
    copy.over(8)(x, y, 0)
    launch = copy.over(8).prepare(x, y, 0)
    with pytest.raises(IndexError, match="length 4"):  # noqa: PT012
        launch(x[:4], y)
        rt.synchronize()


def test_a_larger_block_than_a_shared_array_raises():
    @ox.kernel
    def ranks(out: ox.Mut):
        tile = ox.shared(32, ox.i32)
        tile[ox.block.rank] = ox.block.rank
        out[ox.block.rank] = tile[ox.block.rank]

    out = np.zeros(64, np.int32)
    ranks[1, 32](out)
    assert checks(ranks.specializations[0]) == 0
    out[:] = 0
    ranks[1, (8, 4)](out)
    assert_array_equal(out[:32], range(32))
    with pytest.raises(IndexError, match="length 32"):
        ranks[1, 64](out)


def test_a_large_grid_counts_in_64_bits():
    @ox.kernel
    def last(out: ox.Mut):
        if ox.block_idx.x == ox.grid_dim.x - 1:
            out[0] = ox.block_idx.x * 1024 + 1023

    out = np.zeros(1, np.int64)
    for blocks in (3, 2**21 - 1, 2**21, 2**21 + 1):
        last[blocks, 1](out)
        assert out[0] == blocks * 1024 - 1


def test_no_checks_means_none_and_negative_indices_still_count_back():
    @ox.kernel(checks=False)
    def gather(x: ox.Array, at: ox.Array, out: ox.Disjoint):
        out[ox.index()] = x[at[ox.index()]]

    out = np.zeros(2, np.int64)
    gather[1, 2](np.arange(5), np.array([-2, 1]), out)
    assert_array_equal(out, [3, 1])
    assert checks(gather.specializations[0]) == 0
