"""A barrier that some threads skip gets a warning with its line, and no other does."""

import inspect
import operator
import warnings

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt


def under_a_branch(x, n):
    if ox.thread_idx.x < 16:
        ox.block.sync()  # warns
    x[0] = 1


def on_both_sides(x, n):
    if ox.index() % 2:
        ox.block.sync()  # warns
    else:
        ox.block.sync()  # warns
        x[0] = 1


def under_a_guard(x, n):
    i = ox.index()
    if i < n:
        x[i] = ox.block.reduce(operator.add, x[i])  # warns
    ox.block.sync()


def in_one_warp(x, n):
    if ox.warp.index_in_block() == 0:
        ox.block.sync()  # warns
    ox.block.sync()


def decided_by_an_element(x, n):
    while x[ox.index()] > 0:
        ox.block.sync()  # warns
    x[0] = 1


def decided_by_a_ticket(x, n):
    if ox.atomic.add(x, 0, 1) == 0:
        ox.block.sync()  # warns
    x[1] = 1


def decided_by_a_merged_constant(x, n):
    passes = 1 if ox.block.rank else 2
    for _ in range(passes):
        ox.block.sync()  # warns
    x[0] = 1


def in_a_strided_loop(x, n):
    for _ in ox.block.stride(n):
        ox.block.sync()  # warns
    x[0] = 1


def before_a_break(x, n):
    for step in range(n):
        ox.block.sync()  # warns
        if step == ox.block.rank:
            break
    x[0] = 1


def after_a_continue(x, n):
    for step in range(n):
        if step == ox.block.rank:
            continue
        x[0] = ox.block.any(step > 3)  # warns


def after_a_helpers_return(x, n):
    def helper():
        if ox.index() >= n:
            return
        ox.block.sync()  # warns

    helper()
    x[0] = 1


def in_one_block_of_the_grid(x, n):
    if ox.block_idx.x == 0:
        ox.grid.sync()  # warns
    x[0] = 1


def after_a_return(x, n):
    i = ox.index()
    if i >= n:
        x[0] = 1
        return
    for _ in range(n):
        ox.block.sync()
        if x[i] == 0:
            return
        ox.grid.sync()
    x[i] = 1


def after_a_raise(x, n):
    if n > 1:
        if x[ox.index()] < 0:
            raise ValueError
        ox.block.sync()
    x[0] = 1


def with_nothing_left_for_the_others(x, n):
    if ox.index() < n:
        ox.block.sync()
        x[0] = 1


def when_the_others_return(x, n):
    if ox.index() < n:
        ox.block.sync()
    else:
        return
    ox.block.sync()


def in_a_final_strided_loop(x, n):
    for i in ox.grid_stride(n):
        ox.block.sync()
        x[i] = 1


def decided_for_the_whole_block(x, n):
    box, mine = ox.shared(1, x.dtype), x[ox.index()]
    total, first = ox.block.reduce(operator.add, mine), ox.block.broadcast(mine, 0)
    for same in (ox.block_idx.x, x[ox.block_idx.x], box[0], total, first, ox.index() // 128):
        for _ in range(same):
            ox.block.sync()
    while ox.block.any(x[ox.index()] > 0) or ox.atomic.load(x, 0):
        ox.block.sync()
    x[0] = 1


def in_loops_of_one_length(x, n):
    for _ in ox.block.stride(1024):
        ox.block.sync()
    for _ in range(ox.index(), ox.index() + n):
        ox.block.sync()
    x[0] = 1


def after_the_threads_have_met_again(x, n):
    stride = 64
    while stride > 0:
        for k in range(ox.block.rank):
            if x[k]:
                break
        if ox.block.rank < stride and x[ox.block.rank] > 0:
            x[ox.block.rank] += x[ox.block.rank + stride]
        ox.block.sync()
        stride //= 2
    x[0] = 1


def before_a_continue(x, n):
    for step in range(n):
        x[ox.block.rank] += ox.block.any(ox.block.rank == 2 * step)
        if step == ox.block.rank:
            continue
        x[ox.block.rank] += 10
    x[ox.block.rank] += 100


KERNELS = [value for value in list(globals().values()) if inspect.isfunction(value)]


@pytest.mark.parametrize(("target", "block"), [("sm_90a", None), ("sm_80", 128), ("cpu", 128)])
@pytest.mark.parametrize("function", KERNELS)
def test_the_marked_lines_and_no_others_warn(function, target, block):
    lines, first = inspect.getsourcelines(function)
    with warnings.catch_warnings(record=True, action="always") as caught:
        ox.kernel(function, block=block).compile(ox.spec(ox.i64), 5, target=target)
    marked = [number for number, line in enumerate(lines, first) if "# warns" in line]
    assert [(w.category, w.filename, w.lineno) for w in caught] == [
        (ox.DivergenceWarning, __file__, number) for number in marked
    ]


def test_the_warning_says_where_the_threads_part():
    line = under_a_branch.__code__.co_firstlineno
    with pytest.warns(ox.DivergenceWarning, match=rf"py:{line + 2}, since .*py:{line + 1};"):
        ox.kernel(under_a_branch)[1, 32](np.zeros(1), 0)


def test_a_guard_that_the_declared_block_always_passes_is_uniform():
    def guarded(x):
        if ox.thread_idx.x < 64:
            ox.block.sync()
        x[0] = 1

    with warnings.catch_warnings(action="error"):
        ox.kernel(guarded, block=64)[1, 64](np.zeros(1))
    with pytest.warns(ox.DivergenceWarning):
        ox.kernel(guarded, block=65)[1, 65](np.zeros(1))


def test_a_loop_that_mixes_a_vote_with_continue_finishes():
    x = rt.zeros(64, ox.i64)
    ox.kernel(before_a_continue)[1, 64](x, 40)
    assert x.to_numpy().tolist() == [32 + 390 + 100] * 40 + [32 + 400 + 100] * 24
