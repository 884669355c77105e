"""Kernels that the GPU's assembler gets wrong unless their PTX is edited."""

import numpy as np
import pytest

import oxide.lang as ox


def test_choosing_an_argument_by_its_low_word_keeps_its_high_word():
    @ox.kernel
    def choose(a: ox.i64, b: ox.i64, c: ox.i64, out: ox.Mut):
        out[0] = a if ox.i32(a) < ox.i32(b) else b
        out[1] = a if ox.i32(a) == ox.i32(c) else c

    out = np.zeros(2, np.int64)
    choose[1, 1](7 << 32 | 1, 8 << 32 | 2, 9 << 32 | 1, out)
    assert out.tolist() == [7 << 32 | 1] * 2


def fold_downwards(i):
    total = 1
    while 0 <= i < 100:
        total = (total * 3 + int(i)) & 0xFFFF
        i -= 3
    return total


@ox.kernel
def fold_each(starts: ox.Array, out: ox.Disjoint):
    out[ox.index()] = fold_downwards(starts[ox.index()])


@pytest.mark.parametrize("dtype", [ox.i32, ox.i64])
def test_a_loop_that_counts_down_out_of_a_range(dtype):
    starts, out = np.arange(-8, 120, dtype=dtype), np.zeros(128, np.int64)
    assert '"nounroll"' in fold_each.compile(starts, out, target="sm_90a").ptx
    fold_each[1, 128](starts, out)
    assert out.tolist() == list(map(fold_downwards, starts))
