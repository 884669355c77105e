"""Matching, electing, and the lanes that are active."""

import itertools
import operator
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt

pytestmark = pytest.mark.usefixtures("assembled")


@dataclass(frozen=True)
class Key:
    flag: bool
    number: complex


def tiles(threads, size):
    return [range(first, min(first + size, threads)) for first in range(0, threads, size)]


@pytest.mark.parametrize(
    ("choices", "key", "size"),
    [
        (np.array([1, 2, -1], ox.i8), lambda v: v, 32),
        (np.array([5, 5 + 2**32, 6], ox.i64), lambda v: v, 8),
        (np.array([0.0, -0.0, np.nan], ox.f32), lambda v: (v, 1), 4),
        (np.array([1 + 2j, 1 + 3j, 2j], ox.c128), lambda v: Key(v.real > 0, v), 2),
    ],
    ids=["i8", "i64", "tuple", "dataclass"],
)
def test_a_match_compares_all_the_bits(choices, key, size):
    @ox.kernel
    def match(x: ox.Array, out: ox.Disjoint):
        group, i = ox.warp.tile(size), ox.index()
        out[i] = group.match_any(key(x[i])), group.match_all(key(x[i]))

    picks = np.random.default_rng(0).integers(0, 3, 109)
    picks[32:64] = picks[96:] = 2
    out = np.zeros((109, 2), np.int64)
    match[1, 109](choices[picks], out)
    for group in tiles(109, size):
        for i in group:
            alike = picks[group] == picks[i]
            assert out[i].tolist() == [sum(1 << int(r) for r in np.flatnonzero(alike)), alike.all()]


@pytest.mark.parametrize("size", [ox.i32(4), 32])
def test_one_running_member_is_elected_and_always_the_same(size):
    @ox.kernel
    def elect(out: ox.Disjoint):
        group, i = ox.warp.tile(size), ox.index()
        if i % 32 < 2:
            return
        out[i] = group.elect(), group.elect(), group.match_any(())

    out = np.zeros((75, 3), np.int64)
    elect[1, 75](out)
    assert_array_equal(out[:, 0], out[:, 1])
    for group in tiles(75, size):
        assert out[group, 0].sum() == 1
        assert out[group[-1], 2] == sum(1 << r for r, i in enumerate(group) if i % 32 >= 2)
    assert "elect.sync" in elect.compile(out, target="sm_90a").ptx


def compose(f, g):
    return f[0] * g[0] % 10007, (f[1] * g[0] + g[1]) % 10007


def describe(group, x, out):
    i = ox.index()
    out[i] = (
        group.reduce(operator.or_, 1 << i % 32),
        *(group.rank, group.size),
        group.reduce(compose, (x[i], int(i)))[1],
        group.exclusive_scan(compose, (x[i], int(i)), (1, 0))[1],
        group.reduce(operator.add, ox.i32(x[i])),
        *(group.broadcast(i, group.size - 1), group.shuffle_down(i, 2), group.shuffle_xor(i, 1)),
        *(group.ballot(x[i] % 2), group.match_any(x[i] % 3), group.ballot(group.elect())),
    )


@ox.kernel
def on_two_paths(x: ox.Array, out: ox.Mut, size: ox.Const[int]):
    tile, path = ox.warp.tile(size), x[ox.index()] % 5
    if path == 4:
        return
    if path == 0:
        out[ox.index()] = -1
        group = tile.active()
    else:
        group = tile.active()
    describe(group, x, out)


@pytest.mark.parametrize("size", [8, 32])
@pytest.mark.slow
def test_whichever_lanes_are_active_work_as_a_group(size):
    x, out = np.random.default_rng(1).integers(1, 9999, 90), np.zeros((90, 12), np.int64)
    on_two_paths[1, 90](x, out, size)
    for i in np.flatnonzero(x % 5 < 4).tolist():
        group = [i // 32 * 32 + lane for lane in range(32) if out[i, 0] >> lane & 1]
        assert all(out[j, 0] == out[i, 0] and j // size == i // size for j in group)
        rank = group.index(i)
        running = [(1, 0), *itertools.accumulate(((int(x[j]), j) for j in group), compose)]
        others = [group[r] if r < len(group) else i for r in (len(group) - 1, rank + 2, rank ^ 1)]
        votes = x[group] % 2, x[group] % 3 == x[i] % 3
        assert out[i, 1:-1].tolist() == [
            *(rank, len(group), running[-1][1], running[rank][1], x[group].sum(), *others),
            *(sum(1 << int(r) for r in np.flatnonzero(vote)) for vote in votes),
        ]
        assert out[i, -1] in [1 << r for r in range(len(group))]


def test_the_model_groups_the_lanes_that_take_one_path():
    x, out = np.arange(1, 33), np.zeros((32, 12), np.int64)
    on_two_paths.configure(1, 32, device=rt.device("cpu"))(x, out, 32)
    assert_array_equal(out[:, 2], np.array([6, 20, 20, 20, 0])[x % 5])


def test_one_atomic_serves_all_the_active_lanes():
    @ox.kernel
    def keep_positive(x: ox.Array, kept: ox.Mut, count: ox.Mut):
        for i in ox.grid_stride(len(x)):
            if x[i] > 0:
                group = ox.warp.active()
                first = ox.atomic.add(count, 0, group.size) if group.rank == 0 else 0
                kept[group.broadcast(first, 0) + group.rank] = x[i]

    x = np.random.default_rng(2).standard_normal(1000)
    kept, count = np.zeros(1000), np.zeros(1, np.int32)
    keep_positive[2, 70](x, kept, count)
    assert_array_equal(np.sort(kept[: count[0]]), np.sort(x[x > 0]))
