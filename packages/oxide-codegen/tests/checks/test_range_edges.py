"""Values at the edge of what the passes reason about: steps of 0, and numbers near 2^63."""

import numpy as np
import pytest

import oxide.lang as ox
from oxide import ir


def test_a_step_that_is_found_to_be_zero_raises():
    @ox.kernel
    def fill(out: ox.Mut, n: int):
        for i in range(5, 0, n - n):
            out[i] = 1

    out = np.zeros(8)
    assert ".entry" in fill.compile(out, 1, target="sm_90a").ptx
    with pytest.raises(ValueError, match="zero"):
        fill[1, 1](out, 1)


@pytest.mark.parametrize("cls", [int, ox.i8])
def test_a_quotient_that_overflows_is_no_index(cls):
    @ox.kernel
    def read(x: ox.Array, a, b, out: ox.Mut):
        out[0] = x[a // b % 5]

    out, least = np.zeros(1, np.int64), np.iinfo(cls).min
    read[1, 1](np.arange(5), cls(least + 1), cls(-1), out)
    assert out[0] == -(least + 1) % 5
    with pytest.raises(OverflowError, match="overflowed"):
        read[1, 1](np.arange(5), cls(least), cls(-1), out)


@pytest.mark.parametrize("rest", [(), (-1,)])
def test_a_shape_whose_product_wraps_round_to_the_size_is_refused(rest):
    @ox.kernel
    def read(x: ox.Array, rows: int, out: ox.Mut):
        out[0] = x.reshape(rows, 4, *rest).shape[0]

    x, out = np.arange(4), np.zeros(1, np.int64)
    read[1, 1](x, 1, out)
    assert out[0] == 1
    with pytest.raises(ValueError, match="another number of elements"):
        read[1, 1](x, 2**62 + 1, out)


def test_a_deferred_error_does_not_wait_for_an_endless_loop():
    @ox.kernel
    def chase(links: ox.Array, out: ox.Mut):
        at = 0
        for _ in range(2**62):
            at = links[at]
        out[0] = at

    with pytest.raises(IndexError, match="index 8 is out of bounds"):
        chase[1, 1](np.arange(1, 9), np.zeros(1, np.int64))


def test_dead_code_does_not_make_a_thread_go_on_after_a_check_that_was_relied_on():
    def choose(x, n):
        for _ in range(4):
            if n > 3:
                if len(x) >= 0:
                    return 1
            elif len(x) >= 0:
                return 2
            x[0] = 0
        return 0

    @ox.kernel
    def read(x: ox.Mut, n: int, out: ox.Mut):
        ox.cluster.sync()
        if ox.thread_idx.x == 0:
            out[1] = choose(x, n)
        assert 0 <= n < len(x)
        out[0] = x[n]

    kernel = ir.parse(read.compile(np.zeros(8), 0, np.zeros(8), target="sm_90a").ir)
    (check,) = ir.analysis.remaining_checks(kernel)
    assert ir.analysis.grid_uniformity(kernel).is_uniform(check)
